"""Data outside the support of a plain JAX model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from tests.cases import WAITS, exponential
from tests.validation.classic import KEY, run_classic_check


def test_check_rejects_data_outside_support_of_plain_model():
    def simulate_bernoulli(key, params):
        return jax.random.bernoulli(key, params["p"], (4,))

    with pytest.raises(ValueError, match=r"y\[2\] is 2, but simulate gives booleans"):
        run_classic_check(jaxcheck.Model([1, 1, 2, 1], simulate_bernoulli), jnp.mean, p=0.5)
    model = exponential(np.r_[WAITS[1:], -1])
    model = model.replace(
        log_likelihood=lambda y, p: jax.scipy.stats.expon.logpdf(y, 0, 1 / p["rate"])
    )
    with pytest.raises(ValueError, match=r"y\[19\] is -1, but log_likelihood"):
        jaxcheck.check(KEY, model, jnp.max)
