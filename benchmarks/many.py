"""Time `check_many` on regressions against a loop of `MCMC.run` and `Predictive`.

python -m benchmarks.many [--models 1000]
"""

import argparse
import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive

import jaxcheck
from benchmarks.measure import get_processor_name, run_in_subprocess


def regression(x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([x.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def generate_datasets(num_datasets, num_rows, num_columns):
    rng = np.random.default_rng(0)
    for _ in range(num_datasets):
        x = rng.normal(size=(num_rows, num_columns))
        beta = rng.normal(size=num_columns)
        sigma = rng.lognormal(0, 0.5)
        yield x, x @ beta + sigma * rng.normal(size=num_rows)


def time_check_many(method, *shape):
    """Time one call of `check_many`, including model conversion, compilation and fitting."""
    start_time = time.perf_counter()
    models = [jaxcheck.from_numpyro(regression, pair) for pair in generate_datasets(*shape)]
    wrap_end_time = time.perf_counter()
    table = jaxcheck.check_many(jax.random.key(0), models, [jnp.max], method, progress=False)
    seconds = {
        "wrapping": wrap_end_time - start_time,
        "check_many": time.perf_counter() - wrap_end_time,
    }
    return seconds, table.to_pandas()


def time_numpyro_loop(num_looped, num_rows, num_columns):
    """Return the median seconds per model after the first, and the upper tail areas."""
    mcmc = MCMC(
        NUTS(regression), num_warmup=500, num_samples=1000, jit_model_args=True, progress_bar=False
    )
    seconds = []
    tails = []
    for seed, (x, y) in enumerate(generate_datasets(num_looped, num_rows, num_columns)):
        start_time = time.perf_counter()
        fit_key, key = jax.random.split(jax.random.key(seed))
        mcmc.run(fit_key, x, y)
        replicates = Predictive(regression, mcmc.get_samples())(key, x)["y"]
        tails.append(float((replicates.max(1) >= y.max()).mean()))
        seconds.append(time.perf_counter() - start_time)
    return float(np.median(seconds[1:])), np.array(tails)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"models": 1000, "rows": 100, "columns": 3, "looped": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    shape = (args.models, args.rows, args.columns)
    num_looped = min(args.looped, args.models)
    seconds_per_model, tails = run_in_subprocess(
        time_numpyro_loop, num_looped, args.rows, args.columns
    )
    print(
        get_processor_name(),
        "JAX",
        jax.__version__,
        json.dumps({"loop_seconds_per_model": seconds_per_model}),
    )
    for method in ("posterior", "auto"):
        seconds, frame = run_in_subprocess(time_check_many, method, *shape)
        report = {
            "method": method,
            "seconds": seconds,
            "times_faster": seconds_per_model * args.models / sum(seconds.values()),
            "unreliable": int((~frame.reliable).sum()),
            "median_mcse": frame.mcse.median(),
            "rejects_at_5%": (frame.p_value <= 0.05).mean(),
        }
        if method == "posterior":
            report["rms_from_loop"] = np.sqrt(np.mean((frame.p_upper[:num_looped] - tails) ** 2))
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
