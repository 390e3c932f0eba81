"""The density that all datasets of a calibration run share."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxcheck
from jaxcheck import UnreliableWarning


@pytest.mark.slow
def test_calibrate_with_binned_density_matches_closed_form(key):
    def exponential_model(y):
        numpyro.sample("y", dist.Exponential(numpyro.sample("rate", dist.Gamma(1, 0.1))), obs=y)

    def fit_model(key, y, num_draws):
        return {"rate": jax.random.exponential(key, (9, num_draws)).sum(0) / (y.sum() + 0.1)}

    model = jaxcheck.from_numpyro(exponential_model, (np.ones(8),))
    with pytest.warns(UnreliableWarning):
        run = jaxcheck.calibrate(key, model, jnp.min, "partial", 8000, fit_model, keep_data=True)
    is_reliable = run.reliable["partial"]
    expected = (1 - 8 * run.data.min(1) / (run.data.sum(1) + 0.1)) ** 8
    errors = (run.p_upper["partial"] - expected)[is_reliable]
    assert is_reliable.mean() > 0.99
    assert np.sqrt((errors**2).mean()) < 0.017
    assert (np.abs(errors) < 2 * run.mcse["partial"][is_reliable]).mean() > 0.9
