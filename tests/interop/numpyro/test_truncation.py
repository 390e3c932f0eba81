"""Truncated distributions at infinite bounds and in far tails, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import jaxcheck
from jaxcheck._src.interop.numpyro.distributions import check_parameters, stabilize_distribution

INF = np.inf
PROBABILITIES = np.array([0.001, 0.1, 0.5, 0.9, 0.999])[:, None]


def has_valid_parameters(distribution):
    return all(np.all(x) for x in check_parameters(distribution))


def test_truncated_normal_matches_scipy(precision):
    low = np.array([-INF, -INF, 0, -1, 6, 6, 15, 40, 40, -INF, -41, -0.01, 3, -300])
    high = np.array([INF, 1, INF, 2, INF, 6.1, 16, INF, 40.05, -40, -40, 0.01, 9, 300])

    def create_distribution(loc):
        return stabilize_distribution(
            dist.TruncatedNormal(loc, 2.0, low=2 * low, high=2 * high), is_observed=True
        )

    reference = stats.truncnorm(low, high, 0, 2)
    quantiles = reference.ppf(PROBABILITIES)
    sd = reference.std()
    truncated = create_distribution(0.0)
    assert has_valid_parameters(truncated)
    assert (np.abs(truncated.icdf(PROBABILITIES) - quantiles) < 1e-3 * sd).all()
    assert (np.abs(truncated.mean - reference.mean()) < 1e-3 * sd).all()
    assert np.sqrt(truncated.variance) == pytest.approx(sd, rel=1e-3)
    log_density = np.asarray(truncated.log_prob(quantiles))
    assert log_density == pytest.approx(reference.logpdf(quantiles), abs=3e-4)
    gradient = jax.grad(lambda loc: create_distribution(loc).log_prob(quantiles[1]).sum())(
        jnp.zeros(len(low))
    )
    expected = (quantiles[1] - reference.mean()) / 4
    assert (np.abs(gradient - expected) < 0.01 * sd / 4).all()


@pytest.mark.parametrize(
    ("base", "reference"),
    [
        (dist.Laplace, stats.laplace),
        pytest.param(dist.Logistic, stats.logistic, marks=pytest.mark.slow),
        (dist.Cauchy, stats.cauchy),
        pytest.param(dist.SoftLaplace, stats.hypsecant, marks=pytest.mark.slow),
        (lambda *args: dist.StudentT(1.5, *args), stats.t(1.5)),
        pytest.param(
            lambda *args: dist.StudentT(200.0, *args), stats.t(200), marks=pytest.mark.slow
        ),
    ],
)
def test_other_truncated_bases_match_scipy(base, reference):
    low = np.array([-INF, -1, 2, 40, 40, -INF])
    high = np.array([INF, 2, INF, INF, 41, -40])
    truncated = stabilize_distribution(
        dist.TruncatedDistribution(base(0.0, 1.0), low=low, high=high), is_observed=True
    )
    quantiles = np.asarray(truncated.icdf(PROBABILITIES), float)

    def compute_mass(start, stop):
        upper = reference.sf(start) - reference.sf(stop)
        return np.where(start > 0, upper, reference.cdf(stop) - reference.cdf(start))

    mass = compute_mass(low, high)
    assert np.abs(compute_mass(low, quantiles) / mass - PROBABILITIES).max() < 2e-4
    expected = reference.logpdf(quantiles) - np.log(mass)
    assert np.asarray(truncated.log_prob(quantiles)) == pytest.approx(expected, abs=3e-4)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(dist, "TruncatedGamma"), reason="needs NumPyro 0.22")
def test_truncated_gamma_matches_scipy():
    low = np.array([0, 1, 100, 100, 0, 0.5])
    high = np.array([INF, INF, INF, 101, 1e-9, 3])
    truncated = stabilize_distribution(
        dist.TruncatedGamma(3.0, 2.0, low=low, high=high), is_observed=True
    )
    reference = stats.gamma(3, scale=0.5)

    def compute_mass(stop, reference=reference):
        upper = reference.sf(low) - reference.sf(stop)
        return np.where(low > 0, upper, reference.cdf(stop))

    quantiles = np.asarray(truncated.icdf(PROBABILITIES), float)
    mass = compute_mass(high)
    assert np.abs(compute_mass(quantiles) / mass - PROBABILITIES).max() < 2e-4
    expected = reference.logpdf(quantiles) - np.log(mass)
    assert np.asarray(truncated.log_prob(quantiles)) == pytest.approx(expected, abs=3e-4)
    mean = 1.5 * compute_mass(high, stats.gamma(4, scale=0.5)) / mass
    variance = 3 * compute_mass(high, stats.gamma(5, scale=0.5)) / mass - mean**2
    assert np.asarray(truncated.mean) == pytest.approx(mean, rel=1e-3)
    assert np.asarray(truncated.variance) == pytest.approx(variance, rel=5e-3)


@pytest.mark.slow
def test_check_redraws_truncated_site_in_far_tail(key):
    def model(y):
        effect = numpyro.sample("effect", dist.TruncatedNormal(low=30.0, high=INF).expand([5]))
        numpyro.sample("y", dist.Normal(effect, 1e-4), obs=y)

    y = 30 + np.array([0.01, 0.02, 0.05, 0.03, 0.08])
    wrapped_model = jaxcheck.from_numpyro(model, (y,), redraw=["effect"])
    result = jaxcheck.check(key, wrapped_model, jnp.max, method="prior")
    expected = 1 - stats.truncnorm.cdf(y.max(), 30, INF) ** 5
    assert result.reliable
    assert abs(result.p_upper - expected) < 4 * result.mcse


@pytest.mark.slow
def test_check_fits_prior_and_response_with_infinite_bounds(key):
    y = np.array([0.3, 1.2, 0.8, -0.4, 2.0, 0.9])
    low = np.array([0, 0, 0, -INF, -INF, 0.5])

    def model(low, y):
        mu = numpyro.sample("mu", dist.TruncatedNormal(0.0, 2.0, low=0.0, high=INF))
        numpyro.sample("y", dist.TruncatedNormal(mu, 1.0, low=low, high=INF), obs=y)

    grid = np.linspace(0, 6, 601)[:, None]
    reference = stats.truncnorm(low - grid, INF, grid)
    weights = stats.norm.pdf(grid[:, 0], 0, 2) * reference.pdf(y).prod(1)
    tails = 1 - reference.cdf(y.max()).prod(1)
    expected = integrate.trapezoid(weights * tails) / integrate.trapezoid(weights)
    wrapped_model = jaxcheck.from_numpyro(model, (low, y))
    result = jaxcheck.check(key, wrapped_model, jnp.max, method="posterior")
    assert result.reliable
    assert abs(result.p_upper - expected) < 4 * result.mcse
