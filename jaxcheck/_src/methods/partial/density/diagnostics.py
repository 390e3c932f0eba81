"""Diagnostics from unconditional simulations X ~ p(x | θ), before and after a density is fitted.

Before the fit, they test the regularity condition E[∇ log p(X | θ)] = 0, estimate how much of T
the score explains, and choose the window of values that count as equal to the observed t. After
it, they test the fit: given θ, T falls in the window with probability proportional to p(t | θ).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from jaxcheck._src.core.device_config import materialize
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.methods.partial.density.base import MapFunction
from jaxcheck._src.methods.partial.density.blocks import IndependentBlocks, find_independent_blocks
from jaxcheck._src.methods.partial.density.likelihood import Dataset, SamplingModel
from jaxcheck._src.methods.partial.density.score_regression import ScoreRegression
from jaxcheck._src.numerics.linalg import (
    compute_covariance_root,
    invert_triangular,
    matmul,
    solve_positive_semidefinite,
)
from jaxcheck._src.numerics.tail_probability import DISCRETE_EPSILONS

# The test of sufficiency. Standard deviations are relative to that of the statistic.
_SUFFICIENT_RESIDUAL_SD = 0.02  # the statistic is sufficient if the score leaves less than this
_MIN_FITTED_SD = 0.5
_MIN_SIDE_COUNT = 20  # the replicates on each side of the mean must outnumber this

# The test of regularity.
_MAX_MEAN_SCORE_Z = 6
_MEAN_SCORE_TOLERANCE = 1e-6
_MAX_OUT_OF_SUPPORT_FRACTION = 0.005

# The half-width of the window, in log odds of rank, is a multiple of the residual standard
# deviation, within a range.
_HALF_WIDTH_FACTOR = 1.3
_HALF_WIDTH_RANGE = (0.05, 0.27)
_TIE_MASS_FACTOR = 4  # the window holds only ties if they are over 1 / this of its mass

# The test of the fit tolerates a shift of so many standard deviations plus so many standard errors.
_MAX_SHIFT = 0.15
_MAX_SHIFT_Z = 5
_LOG_DENSITY_TOLERANCE = 0.1  # is also tolerated in the mean log density


class PilotDiagnostics(NamedTuple):
    """The results of simulations at one θ."""

    blocks: IndependentBlocks
    residual_sd: Array  # of the standardised statistic given the score; about √(1 - ρ)
    status: Array


def inspect_pilot(
    sampling_model: SamplingModel, theta: Array, keys: Array, map_fn: MapFunction
) -> PilotDiagnostics:
    """Simulate at the central row of `theta`, with one of `keys` for each row.

    The status has `SUFFICIENT` if the score determines the statistic. It has `DENSITY_MISFIT` if
    the mean score is not 0, or if the support of the data changes between the rows of `theta`.
    """
    center = find_central_point(theta)

    def simulate_dataset(key: Array, other_theta: Array) -> tuple[Dataset, Array, Array, Array]:
        dataset, t = sampling_model.draw(key, center)
        nearby_theta = center + (other_theta - center) / 4
        is_out_of_support = (sampling_model.compute_terms(nearby_theta, dataset) == -jnp.inf).any()
        return dataset, t, sampling_model.compute_score(center, dataset), is_out_of_support

    examples, t, scores, is_out_of_support = map_fn(simulate_dataset, keys, theta)
    bias = jnp.abs(scores.mean(0))
    max_bias = scores.std(0) * _MAX_MEAN_SCORE_Z / len(t) ** 0.5 + _MEAN_SCORE_TOLERANCE
    is_irregular = ~(bias <= max_bias).all()
    is_irregular |= is_out_of_support.mean() > _MAX_OUT_OF_SUPPORT_FRACTION

    residual_sd = _estimate_residual_sd(t, scores)
    status = flag_status(residual_sd < _SUFFICIENT_RESIDUAL_SD, Status.SUFFICIENT)
    status |= flag_status(is_irregular, Status.DENSITY_MISFIT)
    blocks = find_independent_blocks(sampling_model, center, examples)
    return PilotDiagnostics(blocks, residual_sd, status)


def find_central_point(points: Array) -> Array:
    """Find the row nearest to the mean. Unlike the mean, it never lies between two modes."""
    return points[((points - points.mean(0)) ** 2).sum(1).argmin()]


def get_tie_tolerance(t: Array) -> Array:
    """Return the largest distance from `t` at which a value of a statistic is tied with it."""
    return DISCRETE_EPSILONS * jnp.finfo(t.dtype).eps * jnp.abs(t)


def choose_window(replicated: Array, observed: Array, residual_sd: Array) -> tuple[Array, Array]:
    """Choose the interval `(low, high)` of the values that count as equal to `observed`.

    It holds the ties of `observed` if they are frequent, and otherwise a range of ranks.
    """
    tolerance = get_tie_tolerance(observed)
    tiny = jnp.finfo(replicated.dtype).tiny
    fraction_below = (replicated < observed - tolerance).mean()
    fraction_tied = (jnp.abs(replicated - observed) <= tolerance).mean()
    half_width = (_HALF_WIDTH_FACTOR * residual_sd).clip(*_HALF_WIDTH_RANGE)
    log_odds = logit(fraction_below + fraction_tied / 2)
    ranks = jax.nn.sigmoid(log_odds + jnp.stack([-half_width, half_width]))
    ends = jnp.sort(replicated.ravel())[(ranks * (replicated.size - 1)).round().astype(int)]
    ends = jnp.where(_TIE_MASS_FACTOR * fraction_tied > ranks[1] - ranks[0], observed, ends)
    # The ends are excluded: either may be an atom, or lie beyond an interval of zero density.
    low = jnp.minimum(ends[0] + get_tie_tolerance(ends[0]) + tiny, observed - tolerance)
    high = jnp.maximum(ends[1] - get_tie_tolerance(ends[1]) - tiny, observed + tolerance)
    return materialize((low, high))


def contradicts_simulations(
    regression: ScoreRegression, theta: Array, window_counts: Array
) -> Array:
    """Return whether replicates fall in the window at other θ than `regression` predicts.

    `window_counts` holds their number at each row of `theta`. The test compares the means of the
    basis coordinates and of the log density under the observed and the predicted counts. It uses
    no score, so it is independent evidence.
    """
    is_inside = jax.vmap(regression.basis.compute_distance)(theta) <= 0
    log_densities = jnp.where(is_inside, jax.vmap(regression.compute_log_density)(theta), 0)
    probabilities = jax.nn.softmax(log_densities, where=is_inside)
    counts = jnp.where(is_inside, window_counts, 0)
    coordinates = jax.vmap(regression.basis.project_theta)(theta)
    summaries = jnp.concatenate([coordinates, log_densities[:, None]], axis=1)
    summaries -= matmul(probabilities, summaries)
    shifts = jnp.abs(matmul(counts.astype(summaries.dtype), summaries)) / counts.sum()
    sds = jnp.sqrt(matmul(probabilities, summaries**2))
    max_shifts = sds * (_MAX_SHIFT + _MAX_SHIFT_Z / jnp.sqrt(counts.sum()))
    return (shifts > max_shifts.at[-1].add(_LOG_DENSITY_TOLERANCE)).any()


def find_dominant_direction(theta: Array, t: Array) -> tuple[Array, Array]:
    """Regress the replicates `t`, shaped `(num_draws, num_repeats)`, on the rows of `theta`.

    Returns:
        The slope, and the step in θ for a unit increase in T. The step is Cov(θ, T) / Var(T | θ),
        so that slope · step is ρ. It is shortened if that product would exceed 1.
    """
    scale_tril = compute_covariance_root(theta)
    whitened = matmul(theta - theta.mean(0), invert_triangular(scale_tril).T)
    whitened_slope = matmul(t.mean(1) - t.mean(), whitened) / len(theta)
    variance = jnp.maximum(t.var(1, ddof=1).mean(), (whitened_slope**2).sum())
    slope = matmul(whitened_slope, invert_triangular(scale_tril))
    step = matmul(scale_tril, whitened_slope) / jnp.where(variance > 0, variance, 1)
    return slope, step


def _estimate_residual_sd(t: Array, scores: Array) -> Array:
    """Estimate the fraction of the statistic's standard deviation that the score leaves."""
    t = _standardize_columns(t)
    fitted = _compute_fitted_values(t, _standardize_columns(scores))
    # A nonlinear function of a sufficient statistic is sufficient too.
    powers = _standardize_columns(jnp.stack([t, t**2, t**3], axis=1))
    cubic = _compute_fitted_values(fitted, powers)
    residual_sd = jnp.minimum((t - fitted).std(), (fitted - cubic).std() / fitted.std())
    has_variation = (t > 0).sum().clip(max=(t < 0).sum()) > _MIN_SIDE_COUNT
    # Any function of a statistic with few values is a cubic in it, so the linear fit must also
    # explain the statistic.
    return jnp.where(has_variation & (fitted.std() > _MIN_FITTED_SD), residual_sd, 1)


def _standardize_columns(x: Array) -> Array:
    x -= x.mean(0)
    return x / jnp.where(x.std(0) > 0, x.std(0), 1)


def _compute_fitted_values(response: Array, design: Array) -> Array:
    gram = matmul(design.T, design)
    return matmul(design, solve_positive_semidefinite(gram, matmul(response, design)))
