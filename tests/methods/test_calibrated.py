"""The calibrated posterior predictive p-value, against closed forms."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import jaxcheck
from jaxcheck import Status, UnreliableWarning
from tests import cases
from tests.cases import NORMALS, assert_tail
from tests.methods.closed_forms import EXPONENTIAL_MINIMUM_TAILS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def normal_model():
    return jaxcheck.from_numpyro(cases.normal_mean, (NORMALS,))


def check_contrast_with_prior_refits(rho, **options):
    """Return the result and the exact tail for a contrast, of which the fit absorbs `rho`.

    The posterior p-value of a linear statistic decreases in its residual, which is normal.
    """
    weights = rho**0.5 * np.full(12, 12**-0.5) + (1 - rho) ** 0.5 * np.resize([1, -1], 12) / 12**0.5
    residual_weights = weights - weights.sum() / 12.25
    residual_variance = residual_weights @ residual_weights + 4 * residual_weights.sum() ** 2
    y = NORMALS + np.resize([0.5, -0.5], 12)
    expected = stats.norm.sf(residual_weights @ y, 0, residual_variance**0.5)
    model = jaxcheck.from_numpyro(cases.normal_mean, (y,))
    result = jaxcheck.check(
        jax.random.key(0),
        model,
        lambda y: (weights * y).sum(),
        method="calibrated",
        fit=cases.normal_fit,
        refit_from="prior",
        num_refits=20_000,
        **options,
    )
    return result, expected


def test_calibrated_matches_closed_form_for_exponential_minimum(key):
    """The posterior p-value decreases in min / sum, whose tail equals the partial p-value."""
    result = jaxcheck.check(
        key,
        cases.exponential(),
        jnp.min,
        method="calibrated",
        fit=cases.exponential_fit,
        num_refits=10_000,
    )
    assert_tail(result, EXPONENTIAL_MINIMUM_TAILS["partial"])
    assert result.posterior.p_upper > result.p_upper
    assert result.fits is None


def test_calibrated_corrects_bias_from_few_refit_draws():
    result, expected = check_contrast_with_prior_refits(0.9, refit_draws=100)
    assert_tail(result, expected)
    binomial_error = (expected * (1 - expected) / 20_000) ** 0.5
    assert result.mcse > 1.5 * binomial_error
    assert "from the prior predictive" in repr(result)


def test_calibrated_flags_noisy_refits():
    with pytest.warns(UnreliableWarning, match="raise refit_draws"):
        result, _ = check_contrast_with_prior_refits(1.0, refit_draws=100)
    assert result.status == Status.NOISY_REFITS


def test_calibrated_gives_no_false_bound_for_noisy_posterior_draws(key, normal_model):
    """Every refit of the mean gives 0.5, from which the estimate from 150 draws can differ."""
    draws = {"mu": np.random.RandomState(0).normal(NORMALS.mean() - 0.08, 12**-0.5, 150)}
    model = normal_model.replace(log_prior=lambda *_: 0.0)
    with pytest.warns(UnreliableWarning, match="refit_draws"):
        result = jaxcheck.check(
            key, model, jnp.mean, draws, "calibrated", num_refits=100, refit_draws=4000
        )
    assert result.status & Status.NOISY_REFITS
    assert result.p_value > 0.05


def test_calibrated_checks_several_discrepancies(key, normal_model):
    """Each discrepancy is a normal residual, so its calibrated tail has a closed form."""
    discrepancies = {
        index: jaxcheck.Discrepancy(lambda y, params, index=index: y[index] - params["mu"])
        for index in (0, 3)
    }
    results = jaxcheck.check(key, normal_model, discrepancies, fit=cases.normal_fit)
    for index, result in results.items():
        expected = stats.norm.sf(NORMALS[index] - NORMALS.mean(), 0, (11 / 12) ** 0.5)
        assert_tail(result, expected, slack=0.005)

    ax = jaxcheck.plots.discrepancy_scatter(results[0])
    observed, replicated = ax.collections[0].get_offsets().T
    assert (replicated > observed).mean() == pytest.approx(results[0].posterior.p_upper, abs=0.03)
    plt.close(ax.figure)
