"""Time `calibrate` without `fit` against NumPyro's NUTS under `jit`, and score both.

python -m benchmarks.refit [--only schools ...]
"""

import argparse
import json
import time
import warnings

import jax
import numpy as np

import jaxcheck
from benchmarks.measure import get_processor_name, run_in_subprocess
from benchmarks.refit_models import CASES, compute_nuts_p_values
from benchmarks.study import METHODS, Study

_NUM_SCORED_DATASETS = 200  # datasets, spread over jaxcheck's run


def time_call(fn):
    """Return the result of `fn`, the seconds of a second call, and the first call's excess."""
    seconds = []
    for _ in range(2):
        start_time = time.perf_counter()
        result = jax.block_until_ready(fn())
        seconds.append(time.perf_counter() - start_time)
    return result, seconds[1], max(seconds[0] - seconds[1], 0)


def compare_with_nuts(name, scale, reference_draws):
    case = CASES[name]
    key, peer_key, reference_key = jax.random.split(jax.random.key(0), 3)
    num_datasets = max(int(case.num_datasets * scale), _NUM_SCORED_DATASETS)
    warnings.simplefilter("ignore", jaxcheck.UnreliableWarning)  # counted below
    run, seconds, compile_seconds = time_call(
        lambda: jaxcheck.calibrate(
            key,
            case.make_model(),
            case.quantity,
            "posterior",
            num_datasets,
            keep_data=True,
            progress=False,
        )
    )
    rows = np.arange(_NUM_SCORED_DATASETS) * (num_datasets // _NUM_SCORED_DATASETS)
    datasets = run.data[rows]
    is_reliable = run.reliable["posterior"][rows]
    peer_p_values, map_seconds, _ = time_call(
        lambda: compute_nuts_p_values(name, peer_key, datasets)
    )
    vmap_datasets = datasets[: 32 if jax.default_backend() == "cpu" else None]
    _, vmap_seconds, _ = time_call(
        lambda: compute_nuts_p_values(name, peer_key, vmap_datasets, True)
    )
    vmap_seconds_per_dataset = vmap_seconds / len(vmap_datasets)
    expected = np.asarray(
        compute_nuts_p_values(name, reference_key, datasets, False, 1000, reference_draws, 0.95)
    )

    def compute_rms_error(p):
        return float(np.sqrt(np.mean((np.asarray(p) - expected)[is_reliable] ** 2)))

    return {
        "datasets": num_datasets,
        "ms": 1e3 * seconds / num_datasets,
        "compile_seconds": compile_seconds,
        "peer_ms": {
            "lax.map": 1e3 * map_seconds / _NUM_SCORED_DATASETS,
            "vmap": 1e3 * vmap_seconds_per_dataset,
        },
        "times_faster": min(map_seconds / _NUM_SCORED_DATASETS, vmap_seconds_per_dataset)
        / (seconds / num_datasets),
        "rms": compute_rms_error(run.p_upper["posterior"][rows]),
        "peer_rms": compute_rms_error(peer_p_values),
        "scored": int(is_reliable.sum()),
        "flagged": float(1 - run.reliable["posterior"].mean()),
        "fits": run.fits,
        "rank_distance_and_band": run.rank_distances(),
    }


def run_full_study(scale):
    """Run the normal-mean study from the NumPyro model alone, in one call with compilation."""
    study = Study()
    start_time = time.perf_counter()
    num_datasets = max(int(10**6 * scale), _NUM_SCORED_DATASETS)
    run = jaxcheck.calibrate(
        jax.random.key(0), CASES["normal"].make_model(), study.discrepancy(), METHODS, num_datasets,
        keep_data=True, progress=False,
    )  # fmt: skip
    result = {"seconds": time.perf_counter() - start_time}
    rows = slice(None, None, max(num_datasets // 5000, 1))
    for method in METHODS:
        errors = run.p_upper[method][rows] - study.exact(run.data[rows], method)
        result[method] = {"ks": run.ks_distance(method).value, "rms": np.sqrt(np.mean(errors**2))}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--scale", type=float, default=1, help="on the number of datasets")
    parser.add_argument("--reference-draws", type=int, default=10_000)
    args = parser.parse_args()
    print(get_processor_name(), "JAX", jax.__version__)
    if "normal" in args.only:
        print(
            json.dumps({"model": "study"} | run_in_subprocess(run_full_study, args.scale)),
            flush=True,
        )
    for name in args.only:
        result = run_in_subprocess(compare_with_nuts, name, args.scale, args.reference_draws)
        print(json.dumps({"model": name} | result), flush=True)


if __name__ == "__main__":
    main()
