"""Randomised quantile residuals, computed from simulations as in DHARMa."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.types import as_float

# Keeps the random offset away from 0 and 1, where a residual's normal quantile is infinite.
_OFFSET_MARGIN = 1e-4


def compute_quantile_residuals(key: Array, y: Array, simulated: Array) -> Array:
    """Compute the normalised rank of each observation among its simulations.

    Args:
        key: The key that breaks ties.
        y: The observations.
        simulated: Simulated datasets, shaped (datasets, *y.shape).

    Returns:
        Residuals shaped like `y`, and NaN where `y` is NaN. A residual is uniform on (0, 1) if the
        observation is exchangeable with its simulations.
    """
    y = as_float(y)
    num_below = (simulated < y).sum(0)
    num_tied = (simulated == y).sum(0)
    offset = jax.random.uniform(key, y.shape, y.dtype, _OFFSET_MARGIN, 1 - _OFFSET_MARGIN)
    residuals = (num_below + offset * (num_tied + 1)) / (len(simulated) + 1)
    return jnp.where(jnp.isnan(y), jnp.nan, residuals)
