"""An exponential model with a conjugate gamma prior, and its exact posterior."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import jaxcheck
from tests.cases import WAITS

Y = WAITS / 6  # so that the rate's logarithm is a possible rate too
POSTERIOR = stats.gamma(2 + len(Y), scale=1 / (0.1 + Y.sum()))
EXPECTED_TAIL = POSTERIOR.expect(lambda rate: np.exp(-rate * Y[0]))


def waiting_time_model(y):
    numpyro.sample("y", dist.Exponential(numpyro.sample("rate", dist.Gamma(2.0, 0.1))), obs=y)


def get_first_observation(y):
    return y[0]


def run_check(posterior):
    model = jaxcheck.from_numpyro(waiting_time_model, (Y,))
    return jaxcheck.check(jax.random.key(0), model, get_first_observation, posterior, "posterior")
