"""The partial p-value with a learned density, against closed forms and quadrature."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxcheck
from jaxcheck import Status, UnreliableWarning
from tests import cases
from tests.cases import NORMALS, assert_tail
from tests.methods.closed_forms import check_contrast

pytestmark = pytest.mark.slow


@settings(max_examples=4)
@given(rho=st.floats(0, 0.95), z_score=st.floats(-2.3, 2.3), seed=st.integers(0, 99))
def test_partial_estimates_tail_and_rho_of_contrast(rho, z_score, seed):
    result, exact = check_contrast(rho, z_score, seed=seed)
    assert result.method == "partial"
    assert_tail(result, exact.tail)
    assert result.rho == pytest.approx(rho, abs=0.02 + 0.08 * rho)


def test_partial_samples_and_plots_distant_partial_posterior():
    """The partial posterior is 20 standard deviations from the posterior."""
    result, exact = check_contrast(0.99)
    assert_tail(result, exact.tail)
    assert exact.tail < 0.05
    assert result.posterior.p_upper > 0.4
    draws = result.draws["beta"]
    exact_sd = np.diag(exact.covariance) ** 0.5
    assert (np.abs(draws.mean(0) - exact.mean) < 0.15 * exact_sd).all()
    np.testing.assert_allclose(draws.std(0), exact_sd, rtol=0.1)
    assert "rho" in repr(result)

    assert jaxcheck.plots.partial_posterior(result).get_xlabel() == "beta[1]"
    assert jaxcheck.plots.partial_posterior(result, "beta", 0).get_xlabel() == "beta[0]"
    with pytest.raises(ValueError, match="no entry 5"):
        jaxcheck.plots.partial_posterior(result, "beta", 5)
    plt.close("all")


def test_partial_reaches_requested_precision():
    result, exact = check_contrast(0.5, precision=0.0003)
    default_result, _ = check_contrast(0.5)
    assert_tail(result, exact.tail)
    assert result.mcse <= 0.0003 < default_result.mcse


def test_partial_returns_bound_for_statistic_beyond_every_replicate():
    result, exact = check_contrast(0.3, 9.0)
    assert result.reliable
    assert result.is_bound
    assert exact.tail < result.p_upper < 0.001
    with pytest.raises(ValueError, match="no partial posterior draws"):
        jaxcheck.plots.partial_posterior(result)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"rho": 0.5, "scale": 0.0}, Status.ALL_TIED, "constant"),
        ({"rho": 1.0}, Status.SUFFICIENT, "has no power"),
        ({"rho": 0.998, "z_score": 0.5, "prior_sd": 0.7}, Status.PRIOR_GOVERNED, "tests the prior"),
    ],
    ids=["constant", "sufficient", "prior_governed"],
)
def test_partial_flags_uninformative_statistic(options, status, message):
    with pytest.warns(UnreliableWarning, match=message):
        result, _ = check_contrast(**options)
    assert result.status & status


def build_flat_prior_model(simulator_sd_factor=1.0):
    """Build a normal model with a flat prior on the mean and the log standard deviation."""

    def simulate_data(key, params, sd_factor):
        return params["mu"] + sd_factor * params["sigma"] * jax.random.normal(key, NORMALS.shape)

    return jaxcheck.Model(
        NORMALS,
        simulate_data,
        inputs=(simulator_sd_factor,),
        log_prior=lambda params, _: -jnp.log(params["sigma"]),
        log_likelihood=lambda y, params, _: dist.Normal(params["mu"], params["sigma"]).log_prob(y),
        supports={"mu": "real", "sigma": "positive"},
        shapes={"mu": (), "sigma": ()},
    )


def fit_flat_prior_model(key, y, num_draws):
    z = jax.random.normal(key, (len(y), num_draws))
    sigma = jnp.sqrt(cases.squares(y) / (z[1:] ** 2).sum(0))
    return {"mu": y.mean() + sigma * z[0] / len(y) ** 0.5, "sigma": sigma}


def make_weighted_statistic(*weights):
    """Combine three statistics with an array of weights, so that tests share one compilation."""
    weights = np.array(weights, float)
    return lambda y: (weights * jnp.stack([y.var(), y[0] - y[1], jnp.cos(1e3 * y).sum()])).sum()


def test_partial_flags_drifting_improper_partial_posterior(key):
    """Given the variance, only the mean is informative, and it cannot identify two parameters."""
    statistic = make_weighted_statistic(1, 0, 0)
    with pytest.warns(UnreliableWarning, match="drifts"):
        result = jaxcheck.check(key, build_flat_prior_model(), statistic, fit=fit_flat_prior_model)
    assert result.status & Status.DRIFTING
    assert "propriety is unverified" in repr(result)


def test_partial_flags_simulator_inconsistent_with_likelihood(key):
    model = build_flat_prior_model(simulator_sd_factor=1.2)
    statistic = make_weighted_statistic(0, 1, 0)
    with pytest.warns(UnreliableWarning, match="disagrees with simulations"):
        result = jaxcheck.check(key, model, statistic, fit=fit_flat_prior_model)
    assert result.status & Status.DENSITY_MISFIT


def test_partial_flags_few_simulations_near_observed_value(key):
    """The observed value is an atom that no simulation attains."""
    first_observation = np.float32(NORMALS[0])

    def compute_statistic(y):
        return jnp.where(y[0] == first_observation, 0.5, y[0] > y[1])

    with pytest.warns(UnreliableWarning, match="few simulated datasets"):
        result = jaxcheck.check(
            key, build_flat_prior_model(), compute_statistic, fit=fit_flat_prior_model
        )
    assert result.status & Status.FEW_SIMULATIONS


def test_partial_matches_quadrature_for_discrete_statistic(key):
    y = np.random.RandomState(3).uniform(size=(30, 2)).cumsum(1) > [0.5, 0.8]

    def bernoulli_model(y):
        numpyro.sample("y", dist.Bernoulli(numpyro.sample("p", dist.Beta(1, 1))), obs=y)

    def count_double_successes(y):
        return y.prod(1).sum()

    grid = np.linspace(0.001, 0.999, 2000)
    distribution = stats.binom(30, grid**2)
    observed = count_double_successes(y)
    weights = special.softmax(stats.binom.logpmf(y.sum(), 60, grid) - distribution.logpmf(observed))
    draws = {"p": stats.beta(1 + y.sum(), 61 - y.sum()).rvs(4000, random_state=0)}
    model = jaxcheck.from_numpyro(bernoulli_model, (y,))
    result = jaxcheck.check(key, model, count_double_successes, draws)
    assert_tail(result, weights @ distribution.sf(observed - 1))
