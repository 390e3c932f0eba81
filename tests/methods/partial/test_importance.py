"""The partial p-value of a statistic with a known density, against closed forms and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import jaxcheck
from jaxcheck import UnreliableWarning
from tests import cases
from tests.cases import WAITS, assert_tail
from tests.methods.closed_forms import EXPONENTIAL_MINIMUM_TAILS

pytestmark = pytest.mark.slow


def test_partial_with_nuts_sampler_matches_closed_form(key):
    result = jaxcheck.check(
        key, cases.exponential(), cases.minimum(), fit=cases.exponential_fit, sampler="nuts"
    )
    assert_tail(result, EXPONENTIAL_MINIMUM_TAILS["partial"])


def test_partial_matches_quadrature_for_poisson_zeros(key):
    """The partial posterior is too far from the posterior to be sampled by reweighting it."""
    y = np.repeat(np.arange(4), [74, 18, 6, 2])

    def poisson_model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(1.0, 0.1))), obs=y)

    def fit_model(key, y, num_draws):
        return {"rate": jax.random.gamma(key, 1 + y.sum(), (num_draws,)) / 100.1}

    zero_count = jaxcheck.Statistic(
        lambda y: (y == 0).sum(),
        lambda t, params: dist.Binomial(100, jnp.exp(-params["rate"])).log_prob(t),
    )
    rates = np.linspace(0.01, 4, 4000)
    distribution = stats.binom(100, np.exp(-rates))
    log_posterior = stats.gamma.logpdf(rates, 1 + y.sum(), scale=1 / 100.1)
    weights = special.softmax(log_posterior - distribution.logpmf(74))
    result = jaxcheck.check(
        key, jaxcheck.from_numpyro(poisson_model, (y,)), zero_count, fit=fit_model
    )
    assert_tail(result, weights @ distribution.sf(73))
    assert result.p_upper < 0.02
    assert result.posterior.p_upper > 0.2


@pytest.mark.parametrize(("parameter_count", "rho"), [(2, 0.99), (20, 0.9)])
def test_partial_matches_closed_form_for_absorbed_contrast(key, parameter_count, rho):
    rng = np.random.default_rng(parameter_count)
    row_count = 100
    x = rng.normal(size=(row_count, parameter_count))
    *_, fitted_direction, residual_direction = np.linalg.qr(np.c_[x, rng.normal(size=row_count)])[
        0
    ].T
    weights = np.sqrt(rho) * fitted_direction + np.sqrt(1 - rho) * residual_direction
    y = x @ rng.normal(size=parameter_count) + rng.normal(size=row_count)
    y += (2 - y @ residual_direction) * residual_direction

    def compute_posterior_moments(projection):
        covariance = np.linalg.inv(x.T @ projection @ x + np.eye(parameter_count) / 9)
        return covariance @ x.T @ projection @ y, covariance

    def regression_model(x, y):
        beta = numpyro.sample("beta", dist.Normal(0, 3).expand([parameter_count]))
        numpyro.sample("y", dist.Normal(x @ beta, 1), obs=y)

    slope = weights @ x
    contrast = jaxcheck.Statistic(
        lambda y: weights @ y, lambda t, params: -((t - slope @ params["beta"]) ** 2) / 2
    )
    draws = {"beta": rng.multivariate_normal(*compute_posterior_moments(np.eye(row_count)), 2000)}
    mean, covariance = compute_posterior_moments(np.eye(row_count) - np.outer(weights, weights))
    expected = stats.norm.sf(weights @ y, slope @ mean, np.sqrt(1 + slope @ covariance @ slope))
    model = jaxcheck.from_numpyro(regression_model, (x, y))
    assert_tail(jaxcheck.check(key, model, contrast, draws), expected)


def test_partial_matches_quadrature_for_dependent_support(key):
    y = np.array([0.9, 1.4, 0.2, 2.9, 1.1])

    def bounded_mean_model(y):
        upper_bound = numpyro.sample("top", dist.Uniform(0, 2))
        mu = numpyro.sample("mu", dist.Uniform(0, upper_bound))
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)

    def compute_density(mu):
        return np.log(2 / mu) * stats.norm.pdf(np.delete(y, 3), mu).prod()

    tail_integral, _ = integrate.quad(
        lambda mu: compute_density(mu) * stats.norm.sf(y[3], mu), 0, 2
    )
    normalizer, _ = integrate.quad(compute_density, 0, 2)
    statistic = jaxcheck.Statistic(lambda y: y[3], lambda t, params: -((t - params["mu"]) ** 2) / 2)
    model = jaxcheck.from_numpyro(bounded_mean_model, (y,))
    result = jaxcheck.check(key, model, statistic, cases.run_nuts(bounded_mean_model, y))
    assert_tail(result, tail_integral / normalizer)


def test_partial_flags_improper_partial_posterior():
    """The sum is sufficient, so the partial posterior is the prior 1 / rate."""
    total = jaxcheck.Statistic(
        jnp.sum, lambda t, params: dist.Gamma(len(WAITS), params["rate"]).log_prob(t)
    )
    for seed in range(4):
        # The suite raises warnings as errors.
        with pytest.raises((ValueError, UnreliableWarning), match="improper|not mixed"):
            jaxcheck.check(
                jax.random.key(seed), cases.exponential(), total, fit=cases.exponential_fit
            )
