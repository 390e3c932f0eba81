"""Time every kind of call against its peers, on whichever backend JAX finds.

Each tool runs each cell in a new process. A peer that is not installed is skipped, and named.
With --compare, the exit status is 1 if a repeated call has become much slower.
"""

import argparse
import functools
import importlib.util
import json
import sys
from pathlib import Path

from benchmarks.matrix.cells import generate_cells
from benchmarks.matrix.timing import measure_cell
from benchmarks.measure import describe_machine, run_in_subprocess

_JAXCHECK_TOOLS = ("jaxcheck", "pure_check")
_OPTIONAL_PEERS = ("pymc", "simuk")
_MAX_SLOWDOWN = 1.4  # timings vary by a quarter between runs


def format_row(name, timings):
    jaxcheck_timing = timings["jaxcheck"]
    peers = {tool: x["again"] for tool, x in timings.items() if tool not in _JAXCHECK_TOOLS}
    speedup = f"{min(peers.values()) / jaxcheck_timing['again']:.2f}x" if peers else ""
    others = ", ".join(
        f"{tool} {x['again']:.3g}" for tool, x in timings.items() if tool != "jaxcheck"
    )
    times = "{first:8.2f} {again:9.4f} {peak_host_mb:8.0f}".format_map(jaxcheck_timing)
    return f"{name:36} {times} {speedup:>9}  {others}"


def find_slowdowns(saved, results):
    """Return the ratio of new to `saved` time for each cell where it exceeds `_MAX_SLOWDOWN`."""
    ratios = {
        name: timings["jaxcheck"]["again"] / saved[name]["jaxcheck"]["again"]
        for name, timings in results.items()
        if name in saved
    }
    if not ratios:
        sys.exit("the saved result has none of these cells")
    return {name: ratio for name, ratio in ratios.items() if ratio > _MAX_SLOWDOWN}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matrix", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cells' names")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--save", type=Path, help="write the results as JSON")
    parser.add_argument("--compare", type=Path, help="a file that --save wrote")
    args = parser.parse_args()
    saved = json.loads(args.compare.read_text()) if args.compare else None
    selected_cells = {
        name: jobs
        for name, jobs in generate_cells()
        if any(pattern in name for pattern in args.only)
    }
    if not selected_cells:
        parser.error(f"no cell matches; they are {', '.join(dict(generate_cells()))}")
    missing = [name for name in _OPTIONAL_PEERS if not importlib.util.find_spec(name)]
    report = describe_machine([name for name in _OPTIONAL_PEERS if name not in missing]) | {
        "results": {}
    }
    print(report["hardware"], report["versions"], f"not installed: {missing}", sep="\n")
    print(f"{'':36} {'first, s':>8} {'again, s':>9} {'peak MB':>8} {'lead':>9}  others again, s")

    measure_cached = functools.cache(
        functools.partial(run_in_subprocess, measure_cell)
    )  # cells share their peers
    for name, jobs in selected_cells.items():
        tools = [
            x for x in jobs if x not in missing and (x in _JAXCHECK_TOOLS or not args.no_peers)
        ]
        timings = {tool: measure_cached(*jobs[tool]) for tool in tools}
        report["results"][name] = timings
        print(format_row(name, timings), flush=True)
        if args.save:
            args.save.write_text(json.dumps(report, indent=1) + "\n")
    if saved:
        if saved["hardware"] != report["hardware"]:
            print(f"The saved result is from other hardware: {saved['hardware']}")
        slow_cells = find_slowdowns(saved["results"], report["results"])
        print("Slower:", ", ".join(f"{name} {x:.2f}x" for name, x in slow_cells.items()) or "none")
        sys.exit(bool(slow_cells))


if __name__ == "__main__":
    main()
