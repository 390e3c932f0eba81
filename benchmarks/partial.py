"""The partial p-value without a density: `python -m benchmarks.partial power` or `coverage`."""

import argparse
import time
import warnings

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import jaxcheck
from benchmarks.solved import EXAMPLES, Example

_NUM_COMPARED_DATASETS = 5000  # datasets whose exact p-value is computed


def measure_power(example: Example, count: int) -> str:
    """Report size and power at the 5% level, and the error of the p-values under the model."""
    key = jax.random.key(0)
    source = jax.tree_util.Partial(example.sample_alternative, example.effect_size)
    model = jaxcheck.from_numpyro(example.model, (source(key),), redraw=example.redraw)
    options = {"fit": example.fit, "keep_data": True, "progress": False}
    start_time = time.perf_counter()
    null = jaxcheck.calibrate(key, model, example.statistic, num_datasets=count, **options)
    seconds = time.perf_counter() - start_time
    alternative = jaxcheck.calibrate(
        key, model, example.statistic, num_datasets=count // 5, data_from=source, **options
    )
    expected = np.array(
        [example.compute_exact_p_value(y.astype(float)) for y in null.data[:_NUM_COMPARED_DATASETS]]
    )
    is_reliable = null.reliable["partial"][:_NUM_COMPARED_DATASETS]
    errors = (null.p_upper["partial"][:_NUM_COMPARED_DATASETS] - expected)[is_reliable]
    lines = [
        f"{seconds:.0f} s, RMS error {np.sqrt((errors**2).mean()):.4f}, "
        f"KS distance {null.ks_distance('partial').value:.4f}"
    ]
    for name, run in {"size": null, "power": alternative}.items():
        rates = (f"{method} {run.rejection_rate(method).value:.4f}" for method in run.methods)
        lines.append(
            f"{name}: {', '.join(rates)}; unreliable {1 - run.reliable['partial'].mean():.4f}"
        )
    return "\n  ".join(lines)


def measure_coverage(example: Example, count: int) -> str:
    """Report how often ±2 `mcse` covers the exact value, with a new NUTS fit for every seed."""
    y = np.asarray(example.sample_alternative(0.7 * example.effect_size, jax.random.key(1)))
    model = jaxcheck.from_numpyro(example.model, (y,), redraw=example.redraw)

    @jax.jit
    def refit(key):
        mcmc = MCMC(NUTS(example.model), num_warmup=500, num_samples=4000, progress_bar=False)
        mcmc.run(key, y)
        return mcmc.get_samples()

    results = []
    for seed in range(count):
        fit_key, key = jax.random.split(jax.random.key(seed))
        results.append(jaxcheck.check(key, model, example.statistic, refit(fit_key)))
    expected = example.compute_exact_p_value(y.astype(float))
    errors, mcse = np.array([(result.p_upper - expected, result.mcse) for result in results]).T
    return (
        f"exact {expected:.4f}, RMS error {np.sqrt((errors**2).mean()):.5f}, "
        f"median mcse {np.median(mcse):.5f}, covered {(np.abs(errors) <= 2 * mcse).mean():.2f}, "
        f"unreliable {sum(not result.reliable for result in results)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("power", "coverage"))
    parser.add_argument("--only", choices=EXAMPLES, nargs="+", default=list(EXAMPLES))
    parser.add_argument("--count", type=int, help="datasets (20,000) or seeds (100)")
    args = parser.parse_args()
    run_study, default_count = {
        "power": (measure_power, 20_000),
        "coverage": (measure_coverage, 100),
    }[args.study]
    warnings.simplefilter("ignore", jaxcheck.UnreliableWarning)  # they are counted
    for name in args.only:
        print(f"{name}: {run_study(EXAMPLES[name], args.count or default_count)}", flush=True)
