"""A global search for the modes of a density that has too many for a few local optimizations.

A cheap scan of the likelihood decides whether it runs, so a unimodal model skips it. The search
is MAP-Elites (Mouret and Clune 2015): it stores the best point in each interval of one coordinate,
so that it retains modes below the highest. It uses no gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.numerics.control_flow import compute_if

# Maps points of shape (num_points, dimension) to log densities (-inf for NaN) and log likelihoods.
BatchedDensity = Callable[[Array], tuple[Array, Array]]

# Along one coordinate. With fewer local minima, the modes are wide and the short search suffices.
_MIN_MINIMA_FOR_LONG_SEARCH = 4
_SHORT_STEPS_PER_COORDINATE = 32

_COARSE_POINTS_PER_START = 16  # in the first scan, over all axes
_MAX_COARSE_REFINEMENT = 3  # points per start along one axis
_FINE_POINTS_PER_AXIS = 640  # in the second scan

_LOG_PRIOR_RANGE = 12  # further below the maximum, rounding error causes spurious local minima
_RELATIVE_TOLERANCE = 5e-6  # of the log likelihood

_LOG_MIN_STEP_SCALE = float(np.log(1e-5))  # of a local mutation, relative to the starts' range
_UNIMODAL_RESAMPLE_RATE = 0.2  # divided by the dimension, for a coordinate with few minima
_MEAN_PERTURBED_COORDINATES = 2
_MAX_PERTURBATION_RATE = 0.7


class SearchResult(NamedTuple):
    """The result of the global search.

    Attributes:
        points: The best point of each interval; the starts unless `is_multimodal`.
        best_point: The row of `points` with the highest density.
        is_multimodal: Whether the first scan found a local minimum of the likelihood.
    """

    points: Array
    best_point: Array
    is_multimodal: Array


class _Archive(NamedTuple):
    points: Array
    log_densities: Array


def search_modes(evaluate: BatchedDensity, starts: Array, *, num_steps: int) -> SearchResult:
    """Improve on `starts` if the likelihood is multimodal.

    A short search runs first. If a finer scan then finds many local minima, `num_steps` more
    generations follow. With `num_steps=0`, only the first scan is compiled.
    """
    dimension = starts.shape[1]
    sorted_starts = jnp.sort(starts, axis=0)

    def create_archive(points: Array) -> _Archive:
        log_densities, _ = evaluate(points)
        return _Archive(points, log_densities)

    def scan_axes(archive: _Archive, refinement: int) -> Array:
        grid = _refine_grid(sorted_starts, refinement)
        return _count_local_minima(evaluate, _get_best_point(archive), grid)

    def evolve_archive(archive: _Archive, minima_counts: Array, step_count: Array) -> _Archive:
        axis = minima_counts.argmax()

        def advance_generation(generation: Array, archive: _Archive) -> _Archive:
            candidates = _mutate_points(generation, archive.points, sorted_starts, minima_counts)
            cell_indices = jnp.abs(candidates[:, axis, None] - starts[:, axis]).argmin(1)
            return _insert_points(archive, create_archive(candidates), cell_indices)

        return jax.lax.fori_loop(0, step_count, advance_generation, archive)

    archive = create_archive(starts)
    coarse_refinement = min(max(_COARSE_POINTS_PER_START // dimension, 1), _MAX_COARSE_REFINEMENT)
    coarse_counts = scan_axes(archive, coarse_refinement)
    is_multimodal = coarse_counts.max() > 0

    def search_in_two_stages() -> _Archive:
        # Under `vmap` this runs for the whole batch, so a unimodal member takes 0 steps.
        num_short_steps = min(_SHORT_STEPS_PER_COORDINATE * dimension, num_steps)
        improved_archive = evolve_archive(archive, coarse_counts, num_short_steps * is_multimodal)
        fine_counts = scan_axes(improved_archive, _FINE_POINTS_PER_AXIS // len(starts))
        has_many_modes = is_multimodal & (fine_counts.max() >= _MIN_MINIMA_FOR_LONG_SEARCH)
        return evolve_archive(improved_archive, fine_counts, num_steps * has_many_modes)

    if num_steps:
        archive = compute_if(is_multimodal, search_in_two_stages, archive)
    return SearchResult(archive.points, _get_best_point(archive), is_multimodal)


def _get_best_point(archive: _Archive) -> Array:
    return archive.points[archive.log_densities.argmax()]


def _refine_grid(grid: Array, refinement: int) -> Array:
    """Interpolate `refinement` rows from each row of `grid` towards the next."""
    next_rows = jnp.concatenate([grid[1:], grid[-1:]])
    fractions = jnp.asarray(np.arange(refinement)[:, None] / refinement, grid.dtype)
    rows = _interpolate_in_asinh(grid[:, None], next_rows[:, None], fractions[None], grid)
    return rows.reshape(-1, grid.shape[1])


def _interpolate_in_asinh(low: Array, high: Array, fraction: Array, sorted_starts: Array) -> Array:
    """Interpolate linearly near the starts' median, and geometrically in their sparse tails."""
    num_starts = len(sorted_starts)
    median = sorted_starts[num_starts // 2]
    interquartile_range = sorted_starts[3 * num_starts // 4] - sorted_starts[num_starts // 4]
    scale = jnp.where(interquartile_range > 0, interquartile_range, 1)
    low = jnp.arcsinh((low - median) / scale)
    high = jnp.arcsinh((high - median) / scale)
    return median + scale * jnp.sinh(low + fraction * (high - low))


def _count_local_minima(evaluate: BatchedDensity, center: Array, grid: Array) -> Array:
    """Count the likelihood's local minima along each axis through `center`, at `grid`'s values."""
    dimension = len(center)

    def count_along_axis(axis: Array) -> Array:
        points = jnp.where(jnp.arange(dimension) == axis, grid, center)
        log_densities, log_likelihoods = evaluate(points)
        is_finite = jnp.isfinite(log_densities)
        log_priors = jnp.where(is_finite, log_densities - log_likelihoods, -jnp.inf)
        is_plausible = log_priors > log_priors.max() - _LOG_PRIOR_RANGE
        values = jnp.where(is_plausible, log_likelihoods, -jnp.inf)
        left_maxima = jax.lax.cummax(values)
        right_maxima = jax.lax.cummax(values, reverse=True)
        depths = jnp.minimum(left_maxima, right_maxima) - values
        exceeds_rounding = depths > _RELATIVE_TOLERANCE * (1 + jnp.abs(values))
        is_minimum = (values[1:-1] < values[:-2]) & (values[1:-1] <= values[2:])
        return (is_minimum & exceeds_rounding[1:-1]).sum()

    return jax.lax.map(count_along_axis, jnp.arange(dimension))


def _mutate_points(
    generation: Array, points: Array, sorted_starts: Array, minima_counts: Array
) -> Array:
    """Resample some coordinates of each point, or perturb them by a step of random magnitude."""
    num_points, dimension = points.shape
    uniforms = _compute_weyl_sequence(generation, (4, num_points, dimension)).astype(points.dtype)
    selection, quantile, magnitude, direction = uniforms

    # Resample from the starts' interpolated quantile function, extended at both ends.
    fractional_row = quantile * (num_points + 1) - 1
    row = fractional_row.astype(int).clip(0, num_points - 2)
    low, high = (jnp.take_along_axis(sorted_starts, row + i, axis=0, mode="clip") for i in (0, 1))
    resampled = _interpolate_in_asinh(low, high, fractional_row - row, sorted_starts)

    tail_count = num_points // 8
    central_range = sorted_starts[num_points - 1 - tail_count] - sorted_starts[tail_count]
    step_scale = central_range * jnp.exp(_LOG_MIN_STEP_SCALE * magnitude)
    perturbed = points + step_scale * (2 * direction - 1)

    # Even generations resample the multimodal coordinates; odd ones perturb any coordinate.
    has_many_minima = 2 * minima_counts >= minima_counts.max()
    resample_rate = jnp.where(
        has_many_minima, 1 / has_many_minima.sum(), _UNIMODAL_RESAMPLE_RATE / dimension
    )
    perturbation_rate = min(_MEAN_PERTURBED_COORDINATES / dimension, _MAX_PERTURBATION_RATE)
    is_resampling = generation % 2 == 0
    is_mutated = selection < jnp.where(is_resampling, resample_rate, perturbation_rate)
    return jnp.where(is_mutated, jnp.where(is_resampling, resampled, perturbed), points)


def _compute_weyl_sequence(index: Array, shape: tuple[int, ...]) -> Array:
    """Compute term `index` of an equidistributed sequence in [0, 1) for each element of `shape`.

    The starts are random already, and JAX's generator would double the search's compilation time.
    """
    increments = np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32)
    bits = (index + 1).astype(jnp.uint32) * increments
    return (bits >> 8).astype(jnp.float32) / 2**24  # float32 represents 24 bits exactly


def _insert_points(archive: _Archive, candidates: _Archive, cell_indices: Array) -> _Archive:
    """Replace each row of `archive` by the best candidate in its cell, if that is better."""
    is_in_cell = cell_indices == jnp.arange(len(cell_indices))[:, None]
    log_densities = jnp.where(is_in_cell, candidates.log_densities, -jnp.inf)
    is_better = log_densities.max(1) > archive.log_densities
    return _Archive(
        jnp.where(is_better[:, None], candidates.points[log_densities.argmax(1)], archive.points),
        jnp.where(is_better, log_densities.max(1), archive.log_densities),
    )
