"""Rounding, overflow and underflow give the correct p-value, a warning or an error."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from jaxcheck import Status, UnreliableWarning
from tests.cases import NORMALS, assert_tail


def build_model(make_distribution, y):
    return jaxcheck.from_numpyro(lambda y: numpyro.sample("y", make_distribution(), obs=y), (y,))


@pytest.mark.slow
def test_check_flags_extreme_beyond_float32_uniform_resolution(key):
    """The exact tail is 0.022, but the inverse CDF of a float32 uniform is at most 15.95."""
    y = np.append(np.ones(199_999), 16.0)

    def run_check(draw_variates):
        model = jaxcheck.Model(y, lambda key, params: draw_variates(key, y.shape))
        return jaxcheck.check(key, model, jnp.max, method="classic", num_draws=1000)

    assert_tail(run_check(jax.random.exponential), -np.expm1(-len(y) * np.exp(-16)))
    with pytest.warns(UnreliableWarning, match="float64"):
        run_check(lambda key, shape: -jnp.log1p(-jax.random.uniform(key, shape)))


@pytest.mark.slow
def test_pure_check_promotes_timestamps_unless_already_rounded(key, precision):
    model = build_model(lambda: dist.Normal(1.7e9, 100), 1.7e9 + 100 * NORMALS)
    result = jaxcheck.pure_check(key, model, jnp.var, method="classic")
    assert_tail(result, stats.chi2.sf(12 * NORMALS.var(), 11))
    rounded_model = model.with_data(np.float32(1.7e9 + 100 * NORMALS))
    result = jaxcheck.pure_check(key, rounded_model, jnp.var, method="classic")
    assert result.status & int(Status.ROUNDING)


@pytest.mark.slow
def test_check_flags_large_trial_count_in_float32(key):
    model = build_model(lambda: dist.Binomial(10**8, 1e-6), np.array([90, 100, 115]))
    with pytest.warns(UnreliableWarning, match="trials exceed"):
        jaxcheck.check(key, model, jnp.var, method="classic")


@pytest.mark.parametrize("log_rate", [30.0, 100.0])
def test_check_rejects_overflowing_counts(key, log_rate):
    model = build_model(
        lambda: dist.Poisson(jnp.exp(numpyro.sample("a", dist.Normal()))), [1, 2, 5]
    )
    with pytest.raises(ValueError, match="overflow"):
        jaxcheck.check(key, model, jnp.var, method="classic", params={"a": log_rate})


@pytest.fixture(scope="module")
def poisson_model():
    return build_model(lambda: dist.Poisson(50.0), np.full(100, 50))


@pytest.mark.slow
def test_check_flags_underflowing_statistic_of_counts(key, poisson_model):
    with pytest.warns(UnreliableWarning, match="underflows"):
        jaxcheck.check(
            key, poisson_model, lambda y: (1e-3 / y).prod(), method="classic", num_draws=200
        )


@pytest.mark.slow
def test_check_accepts_exact_ties_of_counts(key, poisson_model):
    result = jaxcheck.check(
        key, poisson_model, lambda y: (y == 0).sum(), method="classic", num_draws=200
    )
    assert result.p_value == 1
