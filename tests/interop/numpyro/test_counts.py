"""Count distributions against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxcheck
from jaxcheck._src.interop.numpyro.counts import compute_gamma_poisson_log_mass
from jaxcheck._src.interop.numpyro.distributions import stabilize_distribution
from jaxcheck._src.rewrites.samplers import substitute_samplers


def test_gamma_poisson_log_mass_and_gradient_match_scipy(precision):
    y, mean, concentration = np.meshgrid(
        [0, 1, 7, 300], [1e-3, 0.8, 250], [1e-4, 0.3, 6, 1e3, 1e6], indexing="ij"
    )

    def compute_log_mass(log_concentration):
        return compute_gamma_poisson_log_mass(
            y, jnp.exp(log_concentration), jnp.exp(log_concentration) / mean
        )

    log_mass, gradient = jax.jit(lambda x: jax.jvp(compute_log_mass, (x,), (jnp.ones_like(x),)))(
        np.log(concentration)
    )
    expected_log_mass = stats.nbinom.logpmf(
        y, concentration, concentration / (concentration + mean)
    )
    tolerance = 3e-4 if precision == "float32" else 1e-6
    assert np.asarray(log_mass) == pytest.approx(expected_log_mass, rel=1e-5, abs=tolerance)
    digamma_difference = special.digamma(concentration + y) - special.digamma(concentration)
    expected_gradient = concentration * (
        digamma_difference - np.log1p(mean / concentration) + (mean - y) / (concentration + mean)
    )
    assert np.asarray(gradient) == pytest.approx(expected_gradient, rel=1e-4, abs=3e-4)


def test_wrapped_negative_binomial_log_likelihood_matches_scipy():
    y = np.array([0, 3, 0, 9])
    mask = np.array([True, True, False, True])
    distribution = dist.ZeroInflatedNegativeBinomial2(2.0, 1.5, gate=0.2).expand([4]).mask(mask)
    model = jaxcheck.from_numpyro(lambda y: numpyro.sample("y", distribution, obs=y), (y,))
    expected_log_mass = np.log(0.2 * (y == 0) + 0.8 * stats.nbinom.pmf(y, 1.5, 1.5 / 3.5))[
        mask
    ].sum()
    assert model.total_log_likelihood({}) == pytest.approx(expected_log_mass, abs=1e-5)


@pytest.mark.skipif(not hasattr(dist, "HurdleDistribution"), reason="needs NumPyro 0.22")
@pytest.mark.parametrize(
    ("create_distribution", "reference"),
    [
        (dist.Poisson, stats.poisson),
        (lambda x: dist.NegativeBinomial2(x, 0.5), lambda x: stats.nbinom(0.5, 0.5 / (0.5 + x))),
        pytest.param(
            lambda x: dist.GammaPoisson(x, 1.0),
            lambda x: stats.nbinom(x, 0.5),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda x: dist.Binomial(8, x / 8),
            lambda x: stats.binom(8, x / 8),
            marks=pytest.mark.slow,
        ),
        (
            lambda x: dist.Geometric(1 / (1 + x + 1e-3)),
            lambda x: stats.nbinom(1, 1 / (1 + x + 1e-3)),
        ),
        pytest.param(
            lambda x: dist.BetaBinomial(x + 0.01, 5.0, 6),
            lambda x: stats.betabinom(6, x + 0.01, 5),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_hurdle_counts_match_scipy(key, create_distribution, reference):
    rates = np.array([1e-8, 1e-3, 0.3, 4])
    counts = np.arange(200)[:, None]
    draw_count = 20_000
    hurdle = stabilize_distribution(
        dist.HurdleDistribution(create_distribution(rates), gate=0.25), is_observed=True
    )
    mass = reference(rates).pmf(counts) * (counts > 0)
    mass = 0.75 * mass / mass.sum(0) + 0.25 * (counts == 0)
    draws = jax.jit(
        lambda key: substitute_samplers(lambda key: hurdle.sample(key, (draw_count,)), key)
    )(key)
    frequencies = (np.asarray(draws)[:, None] == counts[:5]).mean(0)
    assert (np.abs(frequencies - mass[:5]) < 4 * np.sqrt(mass[:5] / draw_count) + 1e-4).all()
    evaluate_hurdle = jax.jit(lambda: (hurdle.log_prob(counts[:3]), hurdle.mean, hurdle.variance))
    log_mass, mean, variance = map(np.asarray, evaluate_hurdle())
    assert log_mass == pytest.approx(np.log(mass[:3]), abs=1e-3)
    assert mean == pytest.approx((counts * mass).sum(0), rel=1e-3)
    assert variance == pytest.approx(((counts - mean) ** 2 * mass).sum(0), rel=3e-3)
