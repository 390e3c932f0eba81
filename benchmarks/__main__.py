"""Time the normal-mean study in jaxcheck and its peers; print a table, then JSON."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.measure import describe_machine, measure_study, run_in_subprocess
from benchmarks.study import Study

# By name: the function to time, and the fraction of the datasets that it runs on a CPU.
IMPLEMENTATIONS = {
    "jaxcheck": ("measure:run_jaxcheck", 1),
    "jaxcheck-jit": ("measure:run_under_jit", 1),
    "numba": ("numba_peers:independent", 1),
    "numpy": ("numpy_peer:run", 0.2),
    "numpyro": ("numpyro_peer:run", 0.05),
    "numba-shared": ("numba_peers:shared", 1),
}


def format_table(results):
    header = ["", "datasets", "seconds", "datasets/s", "jaxcheck is", "compile s", "peak MB"]
    rows = [[*header, "RMS posterior", "RMS partial"]]
    jaxcheck_rate = results.get("jaxcheck", {}).get("datasets_per_second")
    for name, result in results.items():
        rate = result["datasets_per_second"]
        speedup = f"{jaxcheck_rate / rate:.1f}x" if jaxcheck_rate else ""
        speed = [f"{result['seconds']:.3g}", f"{rate:,.0f}", speedup]
        costs = [f"{result['compile_seconds']:.1f}", f"{result['peak_host_mb']:.0f}"]
        errors = [f"{error:.4f}" for error in result["rms_error"].values()]
        rows.append([name, f"{result['datasets']:,}", *speed, *costs, *errors])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def parse_positive_float(text):
    value = float(text)
    if value <= 0:
        raise argparse.ArgumentTypeError("must be positive")
    return value


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--datasets", type=parse_positive_float, default=1e6)
    parser.add_argument("--draws", type=int, default=800)
    parser.add_argument(
        "--repeats", type=parse_positive_float, default=3, help="timed runs after the first"
    )
    parser.add_argument("--n", type=int, default=10, help="observations in a dataset")
    parser.add_argument("--sigma", type=parse_positive_float, default=1.0)
    parser.add_argument("--prior-mean", type=float, default=0.0)
    parser.add_argument("--prior-sd", type=parse_positive_float, default=10.0)
    parser.add_argument("--only", nargs="+", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS)
    parser.add_argument("--json", type=Path, help="write the JSON here instead of printing it")
    args = parser.parse_args()

    study = Study(args.n, args.sigma, args.prior_mean, args.prior_sd)
    report = describe_machine(["numba"] if any("numba" in name for name in args.only) else [])
    backend = report["hardware"]["backend"]
    results = {}
    for name in args.only:
        target, fraction = IMPLEMENTATIONS[name]
        if name == "numpyro" and backend != "cpu":
            fraction = 1
        num_datasets = max(int(args.datasets * fraction), 1)
        repeats = max(int(args.repeats), 1)
        print(f"timing {name} on {num_datasets:,} datasets", file=sys.stderr)
        results[name] = run_in_subprocess(
            measure_study, target, study, num_datasets, args.draws, repeats
        )

    report |= {"study": study._asdict() | {"draws": args.draws}, "results": results}
    print(format_table(results))
    for section in ("hardware", "versions"):
        print(", ".join(f"{name} {value}" for name, value in report[section].items()))
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    else:
        print(json.dumps(report))


if __name__ == "__main__":
    main()
