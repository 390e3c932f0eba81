"""Validation of a statistic's `log_density`."""

import jax.numpy as jnp
import pytest

import jaxcheck
from tests.cases import WAITS, exponential, exponential_fit
from tests.validation.classic import KEY


@pytest.mark.parametrize(
    "log_density",
    [
        pytest.param(lambda t, params: -len(WAITS) * params["rate"] * t, marks=pytest.mark.slow),
        lambda t, params: jnp.log(params["rate"]) - 4 * params["rate"] * t,
    ],
)
def test_check_flags_wrong_log_density(log_density):
    statistic = jaxcheck.Statistic(jnp.min, log_density)
    with pytest.warns(jaxcheck.UnreliableWarning, match="log_density"):
        result = jaxcheck.check(KEY, exponential(), statistic, fit=exponential_fit)
    assert result.status & jaxcheck.Status.DENSITY_MISFIT
