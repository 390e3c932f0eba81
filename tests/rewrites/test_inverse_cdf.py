"""The inverse-CDF samplers against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import stats

from jaxcheck._src.rewrites import inverse_cdf
from jaxcheck._src.rewrites.inverse_cdf import (
    draw_bernoulli,
    draw_binomial,
    draw_bits,
    draw_cauchy,
    draw_exponential,
    draw_gamma,
    draw_gumbel,
    draw_laplace,
    draw_logistic,
    draw_normal,
    draw_poisson,
    draw_weibull,
)
from tests.rewrites.goodness_of_fit import SHAPE, assert_distributed_as

# 32-bit integers that cover both tails to the limit of resolution, and a uniform grid between.
_TAIL_BITS = np.unique(np.geomspace(1, 2**31, 2000).astype(np.uint32)) - 1
RANDOM_BITS = np.concatenate(
    [_TAIL_BITS, ~_TAIL_BITS, np.arange(0, 2**32, 2**20).astype(np.uint32)]
)
UNIFORMS = (RANDOM_BITS + 0.5) / 2**32


def assert_upper_quantiles(counts, distribution, tolerance):
    """Assert that `UNIFORMS` are the counts' upper tails, within `tolerance` and within 2%."""
    counts = np.asarray(counts, float)
    tolerance = np.minimum(tolerance, 0.02 * UNIFORMS + 2e-10)
    assert (distribution.sf(counts) <= UNIFORMS + tolerance).all(), distribution.args
    assert (distribution.sf(counts - 1) >= UNIFORMS - tolerance).all(), distribution.args


@pytest.fixture
def fixed_random_bits(monkeypatch):
    monkeypatch.setattr(inverse_cdf, "draw_bits", lambda key, shape: jnp.asarray(RANDOM_BITS))


def test_draw_bits_matches_jax_random_bits(key):
    for shape in [(), (7,), (3, 50)]:
        assert (draw_bits(key, shape) == random.bits(key, shape, "uint32")).all()


def test_continuous_samplers_return_exact_quantiles_in_both_tails(
    key, precision, fixed_random_bits
):
    for sampler, distribution in [
        (draw_normal, stats.norm),
        (draw_exponential, stats.expon),
        (draw_laplace, stats.laplace),
        (draw_logistic, stats.logistic),
        (draw_cauchy, stats.cauchy),
        (lambda *xs: -draw_gumbel(*xs), stats.gumbel_l),
        (lambda key, shape: draw_weibull(key, 2.0, 0.7, shape), stats.weibull_min(0.7, 0, 2)),
    ]:
        x = np.asarray(jax.jit(sampler, static_argnums=1)(key, RANDOM_BITS.shape), float)
        assert np.abs(distribution.cdf(x) - UNIFORMS).max() < 1e-6
        assert distribution.cdf(x) == pytest.approx(UNIFORMS, rel=1e-3)
        assert distribution.sf(x) == pytest.approx(1 - UNIFORMS, rel=1e-3)


def test_count_samplers_return_exact_quantiles(key, precision, fixed_random_bits):
    poisson = jax.jit(lambda rate: draw_poisson(key, rate, RANDOM_BITS.shape))
    for rate in [0.0, 1e-9, 1e-4, 0.3, 4.0, 11.999, 12.0, 13.5, 40.0, 777.25, 1e5]:
        assert_upper_quantiles(poisson(rate), stats.poisson(rate), 1e-6)
    # At this rate SciPy's distribution function is inexact in the tails, but its mass is not.
    large_poisson = stats.poisson(1e7)
    support = np.arange(10**7 + 30_000, 10**7 - 30_000, -1)
    large_poisson.sf = lambda x: np.interp(
        x + 1, support[::-1], large_poisson.pmf(support).cumsum()[::-1]
    )
    assert_upper_quantiles(poisson(1e7), large_poisson, 1e-6)
    binomial = jax.jit(
        lambda probability, total_count: draw_binomial(
            key, probability, total_count, RANDOM_BITS.shape
        )
    )
    for total_count in [0, 1, 5, 40, 41, 100, 3000, 10**6]:
        for probability in [0, 2**-30, 2**-10, 0.125, 0.3125, 0.5]:
            assert_upper_quantiles(
                binomial(float(probability), total_count),
                stats.binom(total_count, probability),
                2e-6,
            )
        assert (binomial(0.875, total_count) == total_count - binomial(0.125, total_count)).all()


def test_draw_bernoulli_resolves_small_probabilities(key, precision, fixed_random_bits):
    for probability in [0, 1e-9, 1e-6, 0.3, 1]:
        events = draw_bernoulli(key, probability, RANDOM_BITS.shape)
        assert (events == (probability > UNIFORMS))[
            np.abs(probability - UNIFORMS) > 1e-6 * probability
        ].all()


def test_draw_gamma_matches_scipy_over_concentration_range(key, precision):
    draw_variates = jax.jit(
        lambda concentration, log: draw_gamma(key, concentration, SHAPE, log=log), static_argnums=1
    )
    for concentration in [0.2, 0.5, 1.0, 3.0, 50.0, 1e4, 1e7]:
        assert_distributed_as(draw_variates(concentration, False), stats.gamma(concentration))
    for concentration in [1e-5, 0.01, 2.0]:
        assert_distributed_as(draw_variates(concentration, True), stats.loggamma(concentration))
