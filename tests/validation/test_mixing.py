"""Rank-normalized R-hat, and detection of the draw axis."""

import arviz_stats.base
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from jaxcheck._src.validation.mixing import compute_rank_rhat, is_draw_axis_first


@given(st.integers(0, 10**6), st.floats(0, 2), st.floats(0.1, 3))
def test_compute_rank_rhat_matches_arviz(seed, offset, scale):
    chains = np.random.default_rng(seed).standard_t(2, (4, 200))
    chains[0] = offset + scale * chains[0]
    expected = arviz_stats.base.array_stats.rhat(chains, method="rank")
    assert compute_rank_rhat(chains) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("shape", [(4, 1000), (200, 50), (2, 500)])
@pytest.mark.parametrize("autocorrelation", [0.5, 0.99])
def test_is_draw_axis_first_uses_autocorrelation(shape, autocorrelation):
    chains = signal.lfilter([1], [1, -autocorrelation], np.random.default_rng(0).normal(size=shape))
    assert not is_draw_axis_first({"mu": chains})
    assert is_draw_axis_first({"mu": chains.T})
