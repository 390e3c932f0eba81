"""Data, draws and helpers for NumPyro models with a normal mean `mu`."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxcheck
from tests.cases import NORMALS, skip_validation, squares

MU_DRAWS = np.random.default_rng(0).normal(1, 0.3, 2000)
IS_OBSERVED = np.arange(12) % 3 > 0
INCOMPLETE_NORMALS = np.where(IS_OBSERVED, NORMALS, np.nan)


def sample_mu():
    return numpyro.sample("mu", dist.Normal(0, 2))


def run_posterior_check(model, statistic=squares, draws=None):
    posterior = skip_validation(draws or {"mu": MU_DRAWS})
    return jaxcheck.check(jax.random.key(0), model, statistic, posterior, "posterior")
