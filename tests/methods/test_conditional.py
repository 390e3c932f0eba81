"""The conditional predictive p-value, against classical conditional tests."""

import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from tests import cases
from tests.cases import NORMALS, WAITS, assert_tail
from tests.methods.closed_forms import BERNOULLI_TRIALS, bernoulli_model, count_switches


@pytest.mark.slow
def test_conditional_given_sum_of_squares_matches_t_test(key):
    def zero_mean_model(y):
        log_sd = numpyro.sample("s", dist.Normal(0, 100))
        numpyro.sample("y", dist.Normal(0, jnp.exp(log_sd)), obs=y)

    model = jaxcheck.from_numpyro(zero_mean_model, (NORMALS,))
    result = jaxcheck.check(
        key, model, lambda y: abs(y.mean()), method="conditional", given=cases.squares
    )
    assert_tail(result, stats.ttest_1samp(NORMALS, 0).pvalue)


@pytest.mark.slow
def test_conditional_given_total_matches_runs_test(key):
    model = jaxcheck.from_numpyro(bernoulli_model, (BERNOULLI_TRIALS,))
    result = jaxcheck.check(key, model, count_switches, method="conditional", given=jnp.sum)
    expected = (2 + 6 + 12 + 2 * 6 * 12) / math.comb(20, 7)  # two, three or four runs
    assert round(expected, 5) == 0.00212
    assert_tail(result, lower=expected)


@pytest.mark.slow
def test_conditional_accepts_two_statistics_under_improper_prior(key):
    """Given the sums of both halves, y[0] / y[:10].sum() has the distribution Beta(1, 9)."""
    result = jaxcheck.check(
        key,
        cases.exponential(),
        lambda y: y[0],
        method="conditional",
        fit=cases.exponential_fit,
        given=lambda y: (y[:10].sum(), y[10:].sum()),
    )
    assert_tail(result, stats.beta.sf(WAITS[0] / WAITS[:10].sum(), 1, 9))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "needs given="),
        ({"given": 3}, TypeError, "given must be a function of the data"),
        ({"given": jnp.sort}, ValueError, "from 1 to 4 numbers"),
        ({"method": "prior", "given": jnp.sum}, ValueError, "is for method='conditional'"),
    ],
)
def test_conditional_rejects_invalid_given(key, options, error, message):
    model = jaxcheck.from_numpyro(bernoulli_model, (BERNOULLI_TRIALS,))
    with pytest.raises(error, match=message):
        jaxcheck.check(key, model, count_switches, **{"method": "conditional"} | options)
