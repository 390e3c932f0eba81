"""The initial points and the criteria that the multi-start searches for modes share."""

import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.transforms import UnconstrainedSpace

GRADIENT_TOLERANCE = 0.3  # a whitened gradient of smaller norm indicates a local maximum

_MIN_BARRIER_DEPTH = 1  # in log density, between two separate modes


def draw_prior_point(model: Model, space: UnconstrainedSpace, key: Array) -> Array:
    """Draw an initial point from the prior, in unconstrained coordinates."""
    return space.unconstrain(model.draw_prior(key))


def is_local_maximum(gradient_norm: Array) -> Array:
    """Test whether `run_gradient_ascent` has converged, given the norm that it returned."""
    return gradient_norm < GRADIENT_TOLERANCE


def compute_barrier_threshold(first_log_density: Array, second_log_density: Array) -> Array:
    """Compute the value below which the log density must drop between two points in separate modes.

    Along a flat ridge, or within one mode, it does not drop so far.
    """
    return jnp.minimum(first_log_density, second_log_density) - _MIN_BARRIER_DEPTH
