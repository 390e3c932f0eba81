"""False discovery rates of one test against closed forms and simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.tree_util import Partial
from scipy import optimize, special, stats

import jaxcheck
from jaxcheck import evidence
from tests.evidence.float64 import assert_close_in_float64


def test_false_discovery_rates_match_reference_values():
    assert evidence.min_false_discovery_rate(0.05, [0.5, 0.1]).tolist() == pytest.approx(
        [0.205, 0.699], abs=5e-4
    )
    factor = evidence.bayes_factor(0.05, dist.HalfNormal(3.0))
    assert evidence.false_discovery_rate(factor, [0.5, 0.1]).tolist() == pytest.approx(
        [0.332, 0.817], abs=5e-4
    )
    bounds = evidence.false_discovery_rate(evidence.sellke_bayes_factor([0.05, 0.01, 0.37, 1, 0]))
    assert bounds.tolist() == pytest.approx([0.289, 0.111, 0.5, 0.5, 0], abs=5e-4)


def test_required_p_value_inverts_false_discovery_rate():
    p_values = evidence.required_p_value([0.05, 0.05, 0.9, 0], [0.5, 0.1, 0.5, 0.5])
    expected = stats.norm.sf(np.sqrt(2 * np.log([19, 171])))
    assert p_values[:3].tolist() == pytest.approx([*expected, 1], rel=1e-3)
    assert np.isnan(p_values[3])
    # One-sided, a symmetric effect also favors p-values near 1.
    p_values = evidence.required_p_value(
        0.2, factor=lambda p: evidence.bayes_factor(p, dist.Normal(0.0, 1.0))
    )
    z = optimize.brentq(lambda z: stats.norm.pdf(z, 0, 2**0.5) / stats.norm.pdf(z) - 4, 0, 9)
    assert p_values == pytest.approx(stats.norm.sf(z), rel=1e-3)


@pytest.mark.slow
def test_simulated_false_discovery_rate_matches_half_normal_formula(key):
    def simulate_z_score(sd, key):
        effect, noise = jax.random.normal(key, (2,))
        return (sd * jnp.abs(effect) + noise)[None]

    model = jaxcheck.Model([0.0], lambda key, params: jax.random.normal(key, (1,)))
    null, alternative = (
        jaxcheck.calibrate(
            key,
            model,
            jnp.sum,
            "classic",
            500_000,
            data_from=Partial(simulate_z_score, sd),
            progress=False,
        )
        for key, sd in zip(jax.random.split(key), (0.0, 3.0), strict=True)
    )
    for prior, expected in [(0.5, 0.332), (0.1, 0.817)]:
        rate, error = null.false_discovery_rate(alternative, "classic", 0.05, prior, "upper")
        assert abs(rate - expected) < 4 * error < 0.015
    with pytest.raises(ValueError, match="raise num_draws"):
        null.false_discovery_rate(alternative, "classic", 0.001)


def test_required_p_value_returns_tiny_p_values():
    expected = special.ndtr(-np.sqrt(2 * np.log([19, 1e60, 1e290])))
    assert_close_in_float64(evidence.required_p_value([0.05, 1e-60, 1e-290]), expected)
    assert_close_in_float64(
        evidence.required_p_value(1e-80, factor=lambda p: 1 / jnp.sqrt(p)), 1e-160
    )
    assert not jax.config.jax_enable_x64


def test_required_p_value_accepts_traced_rates_and_closures():
    def compute_required_p_value(rate, scale):
        return evidence.required_p_value(rate, factor=lambda p: scale / p)

    scales = jnp.array([0.1, 0.2])
    by_scale = jax.vmap(lambda scale: compute_required_p_value(0.05, scale))(scales)
    assert by_scale.dtype == np.float32
    np.testing.assert_allclose(by_scale, scales / 19, rtol=1e-5)
    assert jax.jit(compute_required_p_value)(0.05, 0.1) == pytest.approx(0.1 / 19, rel=1e-5)
    assert jax.jit(lambda: compute_required_p_value(0.05, 0.1))() == pytest.approx(
        0.1 / 19, rel=1e-5
    )
