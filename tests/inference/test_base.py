"""The resampling of `WeightedDraws`."""

import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxcheck._src.inference.base import WeightedDraws


@given(st.integers(0, 2**31))
def test_resample_counts_are_proportional_to_weights(seed):
    weights = np.random.default_rng(seed).exponential(size=320) ** 2
    weights = jnp.asarray(weights / weights.mean())
    weighted_draws = WeightedDraws(
        values={"index": jnp.arange(320)},
        log_likelihood=None,
        weights=weights,
        ess=None,
        status=None,
        engine=None,
    )
    counts = np.bincount(weighted_draws.resample(3200)["index"], minlength=320)
    assert np.abs(counts - 10 * weights).max() < 1.01
