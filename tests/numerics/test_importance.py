"""Pareto smoothing, and the importance weights of the partial posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from jaxcheck.kernels import pareto_smooth, partial_log_weights

smooth_weights = jax.jit(pareto_smooth)


@pytest.mark.parametrize("pareto_k", [0.2, 0.6, 1.1])
def test_pareto_smooth_estimates_tail_shape(pareto_k, precision):
    log_weights = pareto_k * np.random.default_rng(0).exponential(size=(40, 20_000))
    smoothed = jax.vmap(smooth_weights)(jnp.asarray(log_weights))
    assert smoothed.log_weights.dtype == precision
    assert smoothed.pareto_k.mean() == pytest.approx(pareto_k, abs=0.05)


def test_pareto_smooth_matches_arviz():
    base = pytest.importorskip("arviz_stats.base")
    log_weights = 1.5 * np.random.default_rng(0).normal(size=3600)
    expected, pareto_k = base.array_stats.psislw(-log_weights, r_eff=1)  # it negates its input
    with jax.enable_x64():
        smoothed = smooth_weights(log_weights)
    assert smoothed.pareto_k == pytest.approx(pareto_k, abs=1e-3)
    np.testing.assert_allclose(smoothed.log_weights, expected, atol=1e-3)


@given(st.integers(0, 2**31), st.floats(0.1, 3), st.integers(-500, 500))
def test_pareto_smooth_normalizes_and_ignores_constant_shift(seed, sd, shift):
    # On this grid the shift is exact in float32, so rounding cannot swap the ranks of two weights.
    log_weights = np.round(sd * np.random.default_rng(seed).normal(size=400) * 2**14) / 2**14
    original = smooth_weights(log_weights)
    shifted = smooth_weights(log_weights + shift)
    assert special.logsumexp(original.log_weights) == pytest.approx(0, abs=1e-5)
    assert 1 <= original.ess <= 400
    np.testing.assert_allclose(original.log_weights, shifted.log_weights, atol=5e-3)


def test_pareto_smooth_flags_degenerate_weights():
    equal = smooth_weights(jnp.zeros(200))
    assert equal.ess == pytest.approx(200, rel=1e-4)
    assert equal.pareto_k == -np.inf
    assert smooth_weights(jnp.full(200, -jnp.inf).at[:3].set(0)).pareto_k == np.inf
    assert np.isnan(smooth_weights(jnp.zeros(200).at[0].set(jnp.nan)).pareto_k)


def test_partial_log_weights_give_zero_weight_to_impossible_draw():
    log_weights = partial_log_weights(jnp.array([-jnp.inf, -1]), jnp.array([-jnp.inf, -3]), 0.5)
    assert log_weights.tolist() == [-np.inf, 1.5]
