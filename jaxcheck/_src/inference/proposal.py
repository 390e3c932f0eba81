"""A multivariate Student t importance proposal around a mode."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.device_config import materialize
from jaxcheck._src.inference.gaussian import MODE_TOLERANCE
from jaxcheck._src.numerics.optimize import (
    GaussianApproximation,
    LogDensity,
    matvec,
    maximize_newton,
)


def fit_proposal(
    log_density: LogDensity, points: Array, log_densities: Array
) -> GaussianApproximation:
    """Find a mode by Newton's method, from the row of `points` with the highest log density."""
    log_densities = jnp.where(jnp.isfinite(log_densities), log_densities, -jnp.inf)
    start = points[materialize(log_densities).argmax()]
    return maximize_newton(log_density, start, points.std(0), tolerance=MODE_TOLERANCE)


def draw_proposal(key: Array, mode: GaussianApproximation) -> tuple[Array, Array]:
    """Draw one point, and return it with its squared Mahalanobis distance from `mode`."""
    dimension = len(mode.position)
    # Squared normals give the chi-square several times faster than JAX's gamma sampler.
    num_normals = dimension + _get_degrees_of_freedom(dimension)
    normals = jax.random.normal(key, (num_normals,), mode.position.dtype)
    standard_t = normals[:dimension] * jax.lax.rsqrt((normals[dimension:] ** 2).mean())
    return mode.position + matvec(mode.factor, standard_t), (standard_t**2).sum()


def compute_squared_distance(mode: GaussianApproximation, point: Array) -> Array:
    """Compute the squared Mahalanobis distance of `point` from `mode`."""
    offset = point - mode.position
    return (offset * matvec(mode.precision, offset)).sum()


def compute_proposal_log_density(mode: GaussianApproximation, squared_distance: Array) -> Array:
    """Compute the proposal's log density at `squared_distance`, up to a constant."""
    dimension = len(mode.position)
    degrees_of_freedom = _get_degrees_of_freedom(dimension)
    return -(degrees_of_freedom + dimension) / 2 * jnp.log1p(squared_distance / degrees_of_freedom)


def _get_degrees_of_freedom(dimension: int) -> int:
    # In many dimensions, heavy tails would put most draws far from the posterior's mass.
    return dimension + 2
