"""A statistic must depend on its argument, and must not capture the observed data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcheck
from tests.cases import NORMALS, assert_tail
from tests.validation.classic import run_classic_check

WEIGHTS = np.linspace(-1, 2, 12)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda y: ((y - NORMALS) ** 2).mean(),
        lambda y: jnp.abs(jnp.sort(y) - np.sort(NORMALS)).max(),
        lambda y: y @ stats.zscore(NORMALS),
        lambda y: y[1:] @ NORMALS[:-1],
        jax.jit(lambda y: y @ NORMALS),
        lambda y, context: y @ context.args[0],
        jaxcheck.Discrepancy(lambda y, params: ((NORMALS - params["mu"]) * y).sum()),
        jaxcheck.stats.trend(np.roll(NORMALS, 1)),
    ],
)
def test_check_rejects_statistic_that_captures_observed_data(normal_model, statistic):
    with pytest.raises(ValueError, match="reads the observed data"):
        run_classic_check(normal_model, statistic)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda y: NORMALS.max(),
        lambda y: jnp.sum(NORMALS > 0),
        jaxcheck.Discrepancy(lambda y, params: (NORMALS - params["mu"]).max()),
    ],
)
def test_check_rejects_statistic_that_ignores_its_argument(normal_model, statistic):
    with pytest.raises(ValueError, match="does not depend on its argument"):
        run_classic_check(normal_model, statistic)


def test_check_accepts_statistic_that_captures_other_constants(normal_model):
    result = run_classic_check(normal_model, lambda y: y @ WEIGHTS / len(NORMALS) / NORMALS.std())
    assert_tail(result, stats.norm.sf((NORMALS - 1) @ WEIGHTS / np.linalg.norm(WEIGHTS)))
