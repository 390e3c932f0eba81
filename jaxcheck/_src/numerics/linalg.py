"""Small dense linear algebra in full precision; NVIDIA GPUs default to TF32."""

import jax
import jax.numpy as jnp
from jax import Array

# The least jitter on the unit diagonal of a Gram matrix, in machine epsilons.
_MIN_JITTER_EPSILONS = 8

# With fewer rows for each column, correlations are not estimated.
_MIN_ROWS_PER_COLUMN = 4

# The jitter on the diagonal of a correlation matrix, for each of its columns.
_CORRELATION_JITTER = 1e-6


def matmul(a: Array, b: Array) -> Array:
    """Compute `a @ b` in the full precision of the dtype."""
    return jnp.matmul(a, b, precision="highest")


def compute_inverse_root(gram: Array) -> Array:
    """Compute a matrix R with Rᵀ R = gram⁻¹, for a positive semi-definite `gram`.

    The matrix is scaled to a unit diagonal before jitter is added, so its columns may differ in
    scale by many orders of magnitude.
    """
    dimension = len(gram)
    inverse_scale = jax.lax.rsqrt(jnp.where(jnp.diag(gram) > 0, jnp.diag(gram), 1))
    jitter = jnp.finfo(gram.dtype).eps * max(dimension / 2, _MIN_JITTER_EPSILONS)
    normalized = gram * jnp.outer(inverse_scale, inverse_scale)
    regularized = normalized + jitter * jnp.eye(dimension, dtype=gram.dtype)
    return invert_triangular(jnp.linalg.cholesky(regularized)) * inverse_scale


def solve_positive_semidefinite(gram: Array, right_hand_side: Array) -> Array:
    """Compute `gram⁻¹ @ right_hand_side`, for a positive semi-definite `gram`."""
    inverse_root = compute_inverse_root(gram)
    return matmul(inverse_root.T, matmul(inverse_root, right_hand_side))


def compute_covariance_root(samples: Array, *, floor: float = 0.0) -> Array:
    """Compute the lower Cholesky factor of a sample covariance; diagonal if there are few rows.

    Args:
        samples: An array shaped (rows, columns).
        floor: A value added to each standard deviation.
    """
    num_rows, num_columns = samples.shape
    centered = samples - samples.mean(0)
    scale = jnp.sqrt((centered**2).mean(0)) + floor
    scale = jnp.where(scale > 0, scale, 1)
    if num_rows < _MIN_ROWS_PER_COLUMN * num_columns:
        return jnp.diag(scale)
    correlation = matmul((centered / scale).T, centered / scale) / num_rows
    # The diagonal is below 1 where a column is constant or `floor` has increased its scale.
    diagonal_deficit = jnp.maximum(1 - jnp.diag(correlation), 0)
    regularization = diagonal_deficit + _CORRELATION_JITTER * num_columns
    return scale[:, None] * jnp.linalg.cholesky(correlation + jnp.diag(regularization))


def invert_triangular(matrix: Array) -> Array:
    """Invert a lower triangular matrix."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(matrix, identity, lower=True)
