"""A normal mean with a nearly flat prior, and its exact posterior draws."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import jaxcheck

KEY = jax.random.key(0)
SECONDS = np.arange(60.0) - 29.5
Y = 0.01 * SECONDS + np.random.default_rng(0).normal(size=60)
DRAWS = {"mu": np.random.default_rng(1).normal(Y.mean(), 60**-0.5, 4000)}
MAXIMUM_TAIL = 1 - (stats.norm.cdf(Y.max() - DRAWS["mu"]) ** 60).mean()


def normal_mean(y, *unused):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1e12)), 1.0), obs=y)


def run_check(model, statistic, draws=DRAWS):
    result = jaxcheck.check(KEY, model, statistic, draws, "posterior")
    assert not jax.config.jax_enable_x64
    return result
