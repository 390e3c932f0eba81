"""The supremum p-value, against classical tests and closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import jaxcheck
from tests import cases
from tests.cases import WAITS, assert_tail
from tests.methods.closed_forms import BERNOULLI_TRIALS, bernoulli_model, count_switches


@pytest.mark.slow
def test_supremum_over_box_matches_barnard_test(key):
    """The tail probability is largest in the interior of the region, at p = 1/2."""
    y = np.r_[np.arange(12) < 8, np.arange(12) < 3]
    model = jaxcheck.from_numpyro(bernoulli_model, (y,))
    result = jaxcheck.check(
        key, model, lambda y: y[:12].sum() - y[12:].sum(), method="supremum", region={"p": (0, 1)}
    )
    assert_tail(result, stats.binom.sf(16, 24, 0.5))
    assert result.p_lower == 1


@pytest.mark.slow
def test_supremum_over_confidence_set_matches_berger_boos(key):
    beta = 0.01
    log_likelihood_margin = stats.chi2.isf(beta, 1) / 2
    min_rate_ratio = optimize.brentq(
        lambda ratio: len(WAITS) * (np.log(ratio) - ratio + 1) + log_likelihood_margin, 0.1, 1
    )
    min_rate = min_rate_ratio / WAITS.mean()
    result = jaxcheck.check(key, cases.exponential(), jnp.min, method="supremum", beta=beta)
    assert_tail(result, np.exp(-len(WAITS) * min_rate * WAITS.min()) + beta)


@pytest.mark.slow
def test_supremum_finds_one_of_several_maxima(key):
    """The tail is largest when one mean equals the radius of the confidence set."""

    def normal_means_model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal().expand([6])), 1), obs=y)

    y = np.zeros((20, 6))
    y[:2, 0] = [4.2, -4.2]
    model = jaxcheck.from_numpyro(normal_means_model, (y,))
    result = jaxcheck.check(key, model, jnp.max, method="supremum")
    radius = (stats.chi2.isf(0.001, 6) / 20) ** 0.5
    assert_tail(result, 1.001 - stats.norm.cdf(4.2 - radius) ** 20 * stats.norm.cdf(4.2) ** 100)


def test_supremum_rejects_region_of_simplex(key):
    def categorical_model(y):
        probabilities = numpyro.sample("p", dist.Dirichlet(np.ones(3)))
        numpyro.sample("y", dist.Categorical(probabilities), obs=y)

    model = jaxcheck.from_numpyro(categorical_model, (BERNOULLI_TRIALS,))
    with pytest.raises(ValueError, match="constrain each other"):
        jaxcheck.check(key, model, count_switches, method="supremum", region={"p": (0.2, 0.4)})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"region": {"q": (0, 1)}}, ValueError, "must bound exactly"),
        ({"region": {"p": 0.5}}, TypeError, "must be a pair"),
        ({"region": {"p": (1, 0)}}, ValueError, "low <= high"),
        pytest.param(
            {"region": {"p": (0, 2)}}, ValueError, "invalid parameters", marks=pytest.mark.slow
        ),
        ({"beta": 2.0}, ValueError, "beta .* between 0 and 1"),
    ],
)
def test_supremum_rejects_invalid_option(key, options, error, message):
    model = jaxcheck.from_numpyro(bernoulli_model, (BERNOULLI_TRIALS,))
    with pytest.raises(error, match=message):
        jaxcheck.check(key, model, count_switches, method="supremum", **options)
