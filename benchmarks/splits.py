"""The size of holdout and calibrated checks under true models, and their power against others.

python -m benchmarks.splits
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxcheck
from jaxcheck import Split

NUM_ROWS = 120
NUM_DATASETS = 2000
GROUPS = np.arange(NUM_ROWS) // 10
TIMES = np.linspace(-1, 1, NUM_ROWS)


def trend(y):
    level, slope = numpyro.sample("beta", dist.Normal(0, 0.2).expand([2]))
    numpyro.sample("y", dist.Normal(level + slope * TIMES, 1), obs=y)


def grouped(y):
    mu = numpyro.sample("mu", dist.Normal(0, 0.2))
    effects = numpyro.sample("effects", dist.Normal(mu, 0.5).expand([12]))
    numpyro.sample("y", dist.Normal(effects[GROUPS], 1), obs=y)


def sample_overdispersed(key):
    """Draw data whose standard deviation is 1.25 times either model's within a group."""
    return 1.25 * jax.random.normal(key, (NUM_ROWS,))


SUM_OF_SQUARES = jaxcheck.Discrepancy(
    lambda y, params, context: jnp.nansum((y - context.distribution.mean) ** 2)
)
CHECKS = {
    "random": (trend, "holdout", {"split": Split()}),
    "by time": (trend, "holdout", {"split": Split(time=True)}),
    "by group": (grouped, "holdout", {"split": Split(groups=GROUPS)}),
    "random, divided": (trend, "holdout", {"split": Split(folds="auto")}),
    "by time, divided": (trend, "holdout", {"split": Split(time=True, folds="auto")}),
    "by group, divided": (grouped, "holdout", {"split": Split(groups=GROUPS, folds="auto")}),
    "calibrated": (trend, "calibrated", {"refit_draws": 200}),
}

if __name__ == "__main__":
    for name, (model_fn, method, options) in CHECKS.items():
        model = jaxcheck.from_numpyro(model_fn, (np.zeros(NUM_ROWS),))
        num_datasets = NUM_DATASETS // (4 if method == "calibrated" else 1)
        null, alternative = (
            jaxcheck.calibrate(
                jax.random.key(0), model, SUM_OF_SQUARES, method, num_datasets,
                data_from=source, progress=False, **options,
            )
            for source in (None, sample_overdispersed)
        )  # fmt: skip
        size = null.rejection_rate(method)
        power = alternative.rejection_rate(method)
        print(
            f"{name:18} KS {null.ks_distance(method).value:.3f} (< {null.uniform_band(method):.3f})"
            f"  size {size.value:.3f} ± {size.error:.3f}  power {power.value:.2f}",
            flush=True,
        )
