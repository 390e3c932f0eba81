"""A regression basis for smooth functions of θ.

θ is whitened and projected onto the at most eight directions along which given gradients are
largest: u = R (θ - origin). The features are, in order:

1. the linear terms u_i, and the quadratic terms u_i u_j for i ≤ j;
2. multiquadric radial functions √(w_k² + |u - c_k|²) of the first three coordinates;
3. the interactions u_i u_j u_0 / √(4 + u_0²) for 0 < i ≤ j, which let the curvature along the
   other directions vary with the first.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.numerics.linalg import compute_covariance_root, invert_triangular, matmul
from jaxcheck._src.numerics.optimize import matvec

NUM_RADIAL_DIRECTIONS = 3  # the leading directions, along which any smooth shape can be fitted

_MAX_DIRECTIONS = 8
_NUM_CENTERS = (12, 48, 64)  # for one, two and three radial directions
_INVERSE_GOLDEN_RATIO = 0.6180339887  # its multiples modulo 1 are a low-discrepancy sequence
_INITIAL_SQUARED_DISTANCE = 1e3  # from every design point, before there is any center
_EXCLUDED_SQUARED_DISTANCE = 1e2  # replaces the distance 0 from a center to itself

# w² is this multiple of the squared distance to the nearest other center, within the range.
_SQUARED_WIDTH_FACTOR = 3
_SQUARED_WIDTH_RANGE = (0.1, 4)

_SQRT_EPSILON = 1e-6  # keeps the gradient of a square root finite at 0


class Basis(NamedTuple):
    """The features of θ, and the region of the design points from which they were chosen."""

    origin: Array
    projection: Array  # R
    centers: Array
    inverse_squared_widths: Array  # 1 / w² for each center
    covering_radius: Array  # the largest distance from a design point to its nearest center
    low: Array  # the bounding box of the design points, in u
    high: Array

    def project_theta(self, theta: Array) -> Array:
        """Compute the coordinates u of `theta`."""
        return matvec(self.projection, theta - self.origin)

    def expand_coordinates(self, u: Array) -> Array:
        """Compute the features at the coordinates `u`."""
        rows, columns = np.triu_indices(len(u))
        quadratic = u[rows] * u[columns]
        squared_distances = _compute_squared_distances(u, self.centers)
        interactions = quadratic[len(u) :] * u[0] * jax.lax.rsqrt(4 + u[0] ** 2)
        radial = jnp.sqrt(1 / self.inverse_squared_widths + squared_distances)
        return jnp.concatenate([u, quadratic, radial, interactions])

    def compute_features(self, theta: Array) -> Array:
        """Compute the features at `theta`."""
        return self.expand_coordinates(self.project_theta(theta))

    def compute_distance(self, theta: Array) -> Array:
        """Compute how far `theta` lies outside the design points, in their standard deviations.

        The result is negative inside their region.
        """
        u = self.project_theta(theta)
        squared_distance = _compute_squared_distances(u, self.centers).min()
        radial_distance = jnp.sqrt(squared_distance + _SQRT_EPSILON) - self.covering_radius
        box_distance = jnp.maximum(self.low - u, u - self.high).max()
        return jnp.maximum(box_distance, radial_distance)


def choose_basis(theta: Array, gradients: Array) -> tuple[Basis, Array]:
    """Choose a basis along the directions in which the linear trend of `gradients` is largest.

    Args:
        theta: The design points, shaped `(num_points, theta_size)`.
        gradients: A noisy gradient of the function at each design point, with the same shape.

    Returns:
        The basis, and the matrix by which to right-multiply gradients in θ to get gradients in u.
    """
    origin = theta.mean(0)
    scale_tril = compute_covariance_root(theta)
    whitened = matmul(theta - origin, invert_triangular(scale_tril).T)
    design = jnp.concatenate([jnp.ones_like(whitened[:, :1]), whitened], axis=1)
    trend = matmul(matmul(gradients, scale_tril).T, design) / len(theta)
    _, eigenvectors = jnp.linalg.eigh(matmul(trend, trend.T))
    directions = eigenvectors[:, ::-1][:, :_MAX_DIRECTIONS]
    u = matmul(whitened, directions)
    radial_u = u[:, :NUM_RADIAL_DIRECTIONS]

    def add_center(squared_distances: Array, uniform: Array) -> tuple[Array, Array]:
        # Sample in proportion to the distance from the existing centers. Always taking the
        # farthest point would select isolated outliers.
        cumulative_distances = jnp.sqrt(squared_distances).cumsum()
        center = radial_u[(cumulative_distances > uniform * cumulative_distances[-1]).argmax()]
        return jnp.minimum(squared_distances, ((radial_u - center) ** 2).sum(1)), center

    num_centers = _NUM_CENTERS[radial_u.shape[1] - 1]
    uniforms = jnp.arange(1, num_centers + 1) * _INVERSE_GOLDEN_RATIO % 1
    squared_distances = jnp.full_like(u[:, 0], _INITIAL_SQUARED_DISTANCE)
    squared_distances, centers = jax.lax.scan(add_center, squared_distances, uniforms)
    pairwise = ((centers[:, None] - centers) ** 2).sum(2)
    squared_spacings = jnp.where(pairwise > 0, pairwise, _EXCLUDED_SQUARED_DISTANCE).min(1)
    squared_widths = (_SQUARED_WIDTH_FACTOR * squared_spacings).clip(*_SQUARED_WIDTH_RANGE)
    basis = Basis(
        origin=origin,
        projection=matmul(directions.T, invert_triangular(scale_tril)),
        centers=centers,
        inverse_squared_widths=1 / squared_widths,
        covering_radius=jnp.sqrt(squared_distances.max()),
        low=u.min(0),
        high=u.max(0),
    )
    return basis, matmul(scale_tril, directions)


def _compute_squared_distances(u: Array, centers: Array) -> Array:
    first, *others = ((u[i] - centers[:, i]) ** 2 for i in range(centers.shape[1]))
    return sum(others, first)
