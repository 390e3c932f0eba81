"""Linear regression that estimates and removes the bias due to ABC's tolerance.

A draw's discrepancy is its simulated summaries minus the observed ones. The adjustment is that of
Beaumont, Zhang and Balding (2002).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.types import Params, as_float, is_discrete
from jaxcheck._src.numerics.linalg import compute_inverse_root, matmul, solve_positive_semidefinite

MIN_DRAWS_PER_COLUMN = 4  # for each summary and each whitened parameter

_MAX_R_SQUARED = 0.2  # of the regression of a parameter on the discrepancies
_MAX_MEAN_DISCREPANCY = 2  # in standard deviations of the discrepancies

# Both are in Monte Carlo standard errors of the most biased expectation.
_MAX_BIAS = 2.5
_MAX_CORRECTABLE_BIAS = 8  # the adjustment reduces this to less than `_MAX_BIAS`

_MAX_LEVERAGE = 1  # of a zero discrepancy; the adjustment's variance over that of the draws' mean
_MAX_OUT_OF_RANGE_FRACTION = 0.02  # of the adjusted draws
_MAX_TIED_FRACTION = 0.05  # of a continuous parameter's draws


class _Regressors(NamedTuple):
    """The discrepancies in coordinates that give them unit covariance."""

    centered: Array
    mean: Array


def correct_draws(values: Params, discrepancies: Array) -> tuple[Params, Array]:
    """Apply the regression adjustment if it is both necessary and valid.

    Args:
        values: Accepted draws of each parameter.
        discrepancies: Simulated minus observed summaries, of shape `(num_draws, num_summaries)`.

    Returns:
        The draws, and whether their remaining bias is negligible.
    """
    discrepancies = _scale_columns(discrepancies)
    columns = [as_float(x).reshape(len(discrepancies), -1) for x in values.values()]
    draws = jnp.concatenate(columns, axis=1)
    regressors = _whiten_discrepancies(discrepancies)
    squared_bias = _estimate_squared_bias(regressors, _center_columns(draws))
    is_tolerance_small = _is_tolerance_small(discrepancies, _center_columns(draws))
    is_unbiased = squared_bias < _MAX_BIAS**2
    if any(map(is_discrete, values.values())):
        return values, is_tolerance_small & is_unbiased

    adjusted_draws, is_valid = _adjust_draws(regressors, draws)
    is_correctable = squared_bias < _MAX_CORRECTABLE_BIAS**2
    is_adjusted = is_tolerance_small & ~is_unbiased & is_valid & is_correctable
    draws = jnp.where(is_adjusted, adjusted_draws, draws)
    column_counts = [math.prod(x.shape[1:]) for x in values.values()]
    blocks = jax.lax.split(draws, column_counts, axis=1)
    values = {
        name: block.reshape(original.shape).astype(original.dtype)
        for (name, original), block in zip(values.items(), blocks, strict=True)
    }
    return values, is_tolerance_small & (is_unbiased | is_adjusted)


def _whiten_discrepancies(discrepancies: Array) -> _Regressors:
    centered = _center_columns(discrepancies)
    whitening_matrix = compute_inverse_root(matmul(centered.T, centered) / len(discrepancies))
    mean = jnp.where((centered != 0).any(0), discrepancies.mean(0), 0)
    return _Regressors(matmul(centered, whitening_matrix.T), matmul(whitening_matrix, mean))


def _adjust_draws(regressors: _Regressors, draws: Array) -> tuple[Array, Array]:
    """Move the draws along the regression to zero discrepancy, and report whether that is valid.

    The supports may be unknown, so a draw that would leave the range of `draws` is not moved.
    """
    slopes = matmul(regressors.centered.T, _center_columns(draws)) / len(draws)
    adjusted_draws = draws - matmul(regressors.centered + regressors.mean, slopes)
    sorted_draws = jnp.sort(draws, axis=0)
    minimum = sorted_draws[0]
    maximum = sorted_draws[-1]
    is_out_of_range = ((adjusted_draws < minimum) | (adjusted_draws > maximum)).any(1)
    tied_fraction = (sorted_draws[1:] == sorted_draws[:-1]).mean(0)
    is_continuous = (tied_fraction < _MAX_TIED_FRACTION) | (minimum == maximum)
    is_precise = (regressors.mean**2).sum() < _MAX_LEVERAGE
    is_mostly_in_range = is_out_of_range.mean() < _MAX_OUT_OF_RANGE_FRACTION
    is_valid = is_continuous.all() & is_precise & is_mostly_in_range
    return jnp.where(is_out_of_range[:, None], draws, adjusted_draws), is_valid


def _estimate_squared_bias(regressors: _Regressors, centered_draws: Array) -> Array:
    """Estimate the largest squared bias of any expectation, over its Monte Carlo variance.

    That is the number of draws times the chi-square divergence of the posterior from their
    distribution. Zero tolerance would move the whitened draws' mean by d and lower their
    covariance by L, so for normal draws the divergence is |d|² + |L|² / 2. This counts small
    errors in many parameters, and a large one in any linear combination of them.
    """
    num_draws = len(centered_draws)
    # More columns cannot be whitened; `_is_tolerance_small` still tests each of them.
    scaled = _scale_columns(centered_draws[:, : num_draws // MIN_DRAWS_PER_COLUMN])
    whitened = matmul(scaled, compute_inverse_root(matmul(scaled.T, scaled) / num_draws).T)
    covariance = matmul(whitened.T, whitened) / num_draws  # the identity in directions that vary
    slopes = matmul(whitened.T, regressors.centered) / num_draws

    regressor_rank = (regressors.centered**2).sum() / num_draws
    draw_rank = jnp.trace(covariance)
    null_r_squared = regressor_rank / (num_draws - 1)  # expected if the true slopes are 0
    explained = (matmul(slopes, slopes.T) - null_r_squared * covariance) / (1 - null_r_squared)
    mean_shift = matmul(slopes, regressors.mean)
    squared_bias = num_draws * ((mean_shift**2).sum() + (explained**2).sum() / 2)

    # Subtract the mean that pure noise would give, less two of its standard deviations: a
    # regression too noisy to show a bias must not pass.
    shift_noise = (regressors.mean**2).sum()
    covariance_noise = null_r_squared / (1 - null_r_squared)
    pair_count = draw_rank * (draw_rank + 1) / 2
    noise_mean = draw_rank * shift_noise + pair_count * covariance_noise
    noise_variance = 2 * (draw_rank * shift_noise**2 + pair_count * covariance_noise**2)
    return squared_bias - jnp.maximum(noise_mean - 2 * noise_variance**0.5, 0)


def _is_tolerance_small(discrepancies: Array, centered_draws: Array) -> Array:
    """Test that the discrepancies are centered near 0 and explain little of any parameter."""
    num_draws = len(discrepancies)
    # Without the absolute values, a parameter whose sign is not identified would pass.
    design = _center_columns(jnp.concatenate([discrepancies, jnp.abs(discrepancies)], 1))
    responses = jnp.concatenate([centered_draws, _center_columns(jnp.abs(centered_draws))], 1)
    num_regressors = (design != 0).any(0).sum()  # a constant column fits no noise
    slopes = solve_positive_semidefinite(matmul(design.T, design), matmul(design.T, responses))
    residuals = responses - matmul(design, slopes)
    residual_variance = (residuals**2).sum(0) / (num_draws - num_regressors - 1)

    # The limit includes three standard errors of the regression's noise.
    max_r_squared = _MAX_R_SQUARED + 3 * (2 * num_regressors) ** 0.5 / (num_draws - num_regressors)
    min_residual_variance = (1 - max_r_squared) * (responses**2).sum(0) / (num_draws - 1)
    is_unexplained = residual_variance >= min_residual_variance
    is_centered = jnp.abs(discrepancies.mean(0)) <= _MAX_MEAN_DISCREPANCY * discrepancies.std(0)
    return is_unexplained.all() & is_centered.all()


def _scale_columns(matrix: Array) -> Array:
    """Scale each nonzero column to a largest magnitude of 1, so that squares cannot overflow."""
    max_magnitude = jnp.abs(matrix).max(0)
    return matrix / jnp.where(max_magnitude > 0, max_magnitude, 1)


def _center_columns(matrix: Array) -> Array:
    """Subtract each column's mean, such that a constant column becomes exactly 0."""
    return matrix - matrix[0] - (matrix - matrix[0]).mean(0)
