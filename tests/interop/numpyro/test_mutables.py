"""Mutable sites, such as the statistics of batch normalization."""

import jax.numpy as jnp
import numpyro
import pytest
from scipy import stats

import jaxcheck
from tests.interop.numpyro.regression import LIMITS, TIMES, regression_model


def batch_norm_model(x, y):
    state = numpyro.primitives.mutable("statistics", {"layer": {"mean": jnp.zeros(())}})
    regression_model(x - state["layer"]["mean"], y)
    state["layer"]["mean"] = x.mean()


def test_from_numpyro_requires_fitted_values_of_mutable_sites():
    with pytest.raises(ValueError, match=r"'statistics'.*svi_result\.state\.mutable_state"):
        jaxcheck.from_numpyro(batch_norm_model, (LIMITS, TIMES))
    fitted_values = {"statistics": {"layer": {"mean": 10.0}}}
    model = jaxcheck.from_numpyro(batch_norm_model, (LIMITS, TIMES), param_values=fitted_values)
    expected = stats.norm.logpdf(TIMES, LIMITS - 10).sum()
    assert model.total_log_likelihood({"slope": 1.0}) == pytest.approx(expected)
