"""`evidence` in float64 on concrete values while JAX is in float32, and on tracers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from jaxcheck import evidence
from tests.tiers import mark_slow_except

MODERATE_P_VALUES = np.array([0.001, 0.02, 0.3173, 0.3174, 0.7, 0.04])
FUNCTIONS = {
    "bh": evidence.adjust,
    "by": lambda p: evidence.adjust(p, "by"),
    "holm": lambda p: evidence.adjust(p, "holm"),
    "q_values": evidence.q_values,
    "local": evidence.local_false_discovery_rates,
    "max": lambda p: evidence.max_bayes_factor(p, 2),
    "sellke": evidence.sellke_bayes_factor,
    "johnson": evidence.johnson_bayes_factor,
    "sample": lambda p: evidence.bayes_factor(p, [0.5, 2.0]),
    "half_normal": lambda p: evidence.bayes_factor(p, dist.HalfNormal(2.0)),
    "min_rate": evidence.min_false_discovery_rate,
}


@pytest.mark.parametrize("name", mark_slow_except(FUNCTIONS, "q_values", "local", "max"))
def test_traced_values_and_gradients_match_host_values(name):
    fn = FUNCTIONS[name]
    rows = np.stack(
        [MODERATE_P_VALUES, np.where(MODERATE_P_VALUES > 0.5, np.nan, MODERATE_P_VALUES)]
    )
    np.testing.assert_allclose(jax.jit(jax.vmap(fn))(rows), list(map(fn, rows)), rtol=1e-4)
    difference = (
        fn(MODERATE_P_VALUES * (1 + 1e-7)) - fn(MODERATE_P_VALUES * (1 - 1e-7))
    ).sum() / 2e-7
    gradient = jax.jit(jax.grad(lambda scale: fn(scale * MODERATE_P_VALUES).sum()))(1.0)
    assert gradient == pytest.approx(difference, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_result_type_follows_first_argument(name):
    fn = FUNCTIONS[name]
    assert isinstance(fn(MODERATE_P_VALUES), np.ndarray)
    assert isinstance(fn(0.01), np.float64)
    assert fn([]).shape == (0,)
    assert np.isnan(fn([np.nan, np.nan])).all()
    result = fn(jnp.asarray(MODERATE_P_VALUES))
    assert isinstance(result, jax.Array)
    np.testing.assert_allclose(result, fn(MODERATE_P_VALUES), rtol=1e-5)


def test_concrete_p_value_retains_precision_with_traced_effect():
    factor = jax.jit(lambda effect: evidence.bayes_factor(1e-50, effect))(2.0)
    assert factor == pytest.approx(np.exp(2 * stats.norm.isf(1e-50) - 2), rel=1e-4)
