"""A multi-start search for modes that a fit has missed, which its draws cannot reveal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.inference.gaussian import make_symmetric_design
from jaxcheck._src.inference.global_search import SearchResult
from jaxcheck._src.inference.multistart import (
    GRADIENT_TOLERANCE,
    compute_barrier_threshold,
    is_local_maximum,
)
from jaxcheck._src.inference.proposal import compute_squared_distance
from jaxcheck._src.inference.target import Target
from jaxcheck._src.numerics.control_flow import compute_if
from jaxcheck._src.numerics.linalg import matmul
from jaxcheck._src.numerics.optimize import (
    GaussianApproximation,
    compute_root_from_precision,
    run_gradient_ascent,
)
from jaxcheck._src.simulation.replicates import simulate

_MAX_LOG_MASS_RATIO = 5.5  # a mode with less than exp(-5.5) of the fit's mass is negligible

_MAX_ASCENT_STEPS = 80
_STEPS_TO_FIT = 8  # the first step of an ascent is its distance from the fit divided by this

# In posterior standard deviations. A gradient ascent ends only this near to its maximum.
_LABEL_SWITCH_TOLERANCE = 0.6

_MAX_HESSIAN_DIMENSION = 8  # up to this, a mode's volume is also computed from its Hessian
_NUM_CURVATURE_DIRECTIONS = 2
_MIN_CURVATURE = 1e-6  # relative to that of the fit

# Where the density is evaluated on the segment from a candidate mode (0) to a point of the fit (1).
_SEGMENT_FRACTIONS = np.array([0.05, 0.25, 0.5, 0.75, 0.95, 1], np.float32)[:, None]


class ModeReport(NamedTuple):
    """The findings of local optimizations about a fit.

    Attributes:
        has_missed_mode: Whether a separate mode has non-negligible mass.
        has_higher_point: Whether a point outside the fit has a higher density than its peak.
        missed_mode: That mode; meaningful only if `has_missed_mode`.
    """

    has_missed_mode: Array
    has_higher_point: Array
    missed_mode: Array

    @classmethod
    def create_empty(cls, point: Array) -> "ModeReport":
        """Create a report without findings, for vectors shaped like `point`."""
        return cls(jnp.bool_(False), jnp.bool_(False), point)


class _SearchState(NamedTuple):
    round_index: Array
    report: ModeReport


def find_missed_modes(
    target: Target,
    starts: Array,
    search: SearchResult,
    gaussian: GaussianApproximation,
    reference_points: Array,
    peak_log_density: Array,
) -> ModeReport:
    """Run gradient ascent from `search.points`, and then from `starts` if those differ.

    Args:
        target: The posterior.
        starts: Initial points of the global search.
        search: Its result.
        gaussian: Normal approximation of the fit.
        reference_points: Points of the fit. The first is its mode or its center.
        peak_log_density: Approximate maximum of the log density within the fit.
    """

    def search_from(points: Array) -> ModeReport:
        return _search_from_points(target, points, gaussian, reference_points, peak_log_density)

    if search.points is starts:  # no global search was compiled
        return search_from(starts)

    def is_unfinished(state: _SearchState) -> Array:
        num_rounds = 1 + search.is_multimodal
        return (state.round_index < num_rounds) & ~state.report.has_missed_mode

    def run_round(state: _SearchState) -> _SearchState:
        report = search_from(jnp.where(state.round_index == 0, search.points, starts))
        has_higher_point = report.has_higher_point | state.report.has_higher_point
        report = report._replace(has_higher_point=has_higher_point)
        return _SearchState(state.round_index + 1, report)

    initial_state = _SearchState(jnp.int32(0), ModeReport.create_empty(reference_points[0]))
    return jax.lax.while_loop(is_unfinished, run_round, initial_state).report


def _search_from_points(
    target: Target,
    starts: Array,
    gaussian: GaussianApproximation,
    reference_points: Array,
    peak_log_density: Array,
) -> ModeReport:
    """Run gradient ascent from each start, and test the highest maximum outside the fit."""

    def is_within_fit(point: Array) -> Array:
        # A normal draw's squared distance has mean `size` and standard deviation `sqrt(2 * size)`.
        return compute_squared_distance(gaussian, point) < target.size + 2 * target.size**0.5

    def maximize_from(start: Array) -> tuple[Array, Array, Array]:
        step_size = jnp.maximum(compute_squared_distance(gaussian, start) ** 0.5 / _STEPS_TO_FIT, 1)
        end_point, log_density, gradient_norm = run_gradient_ascent(
            target.compute_log_density,
            start,
            gaussian.factor,
            initial_step_size=step_size,
            steps=_MAX_ASCENT_STEPS,
            gradient_tolerance=GRADIENT_TOLERANCE,
            should_stop=is_within_fit,
        )
        main_mode = gaussian._replace(position=reference_points[0])
        is_at_main_mode = compute_squared_distance(main_mode, end_point) < 1
        is_sampled = is_within_fit(end_point) | is_at_main_mode
        return end_point, jnp.where(is_sampled, -jnp.inf, log_density), gradient_norm

    end_points, log_densities, gradient_norms = target.map_points(maximize_from, starts)
    if target.allows_label_switching:
        is_label_switch = _detect_label_switches(target, reference_points[0], end_points)
        log_densities = jnp.where(is_label_switch, -jnp.inf, log_densities)
    mode_log_densities = jnp.where(is_local_maximum(gradient_norms), log_densities, -jnp.inf)
    mode = end_points[mode_log_densities.argmax()]
    mode_log_density = mode_log_densities.max()

    def is_missed_mode() -> Array:
        is_separate, log_volume = _measure_mode(
            target, gaussian, reference_points, mode, mode_log_density
        )
        log_mass = mode_log_density + log_volume
        return is_separate & (log_mass > peak_log_density - _MAX_LOG_MASS_RATIO)

    return ModeReport(
        has_missed_mode=compute_if(mode_log_density > -jnp.inf, is_missed_mode, jnp.bool_(False)),
        has_higher_point=(log_densities > peak_log_density).any(),
        missed_mode=mode,
    )


def _detect_label_switches(target: Target, main_mode: Array, points: Array) -> Array:
    """Test which `points` give the data the same distribution as `main_mode`.

    The squared differences of the pointwise log likelihood sum to a squared distance in posterior
    standard deviations. Two distributions could fit the observed data equally, so a replicate is
    evaluated too.
    """
    model = target.model
    main_params = target.space.constrain(main_mode)[0]
    replicate, _, _ = simulate(jax.random.key(0), model, main_params)

    def compute_log_likelihood_terms(point: Array) -> Array:
        params = target.space.constrain(point)[0]
        terms = [model.pointwise_log_likelihood(y, params) for y in (model.y, replicate)]
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(terms)])

    all_points = jnp.concatenate([main_mode[None], points])
    terms = target.map_points(compute_log_likelihood_terms, all_points)
    return ((terms[1:] - terms[0]) ** 2).sum(1) < 2 * _LABEL_SWITCH_TOLERANCE**2


def _measure_mode(
    target: Target,
    gaussian: GaussianApproximation,
    reference_points: Array,
    mode: Array,
    mode_log_density: Array,
) -> tuple[Array, Array]:
    """Return whether `mode` is separate from the fit, and its log volume relative to the fit's.

    It is separate if the density has a barrier on the segments to both the first reference point
    and the nearest one. One call of the density evaluates these segments and a finite-difference
    stencil around `mode`.
    """
    offsets = reference_points - mode
    nearest_index = (matmul(offsets, gaussian.precision) * offsets).sum(1).argmin()
    segments = jnp.concatenate(
        [_SEGMENT_FRACTIONS * offsets[0], _SEGMENT_FRACTIONS * offsets[nearest_index]]
    )
    directions = _make_stencil_directions(target.size)
    whitened_stencil = jnp.asarray(np.concatenate([directions, -directions]), mode.dtype)
    stencil = matmul(whitened_stencil, gaussian.factor.T)
    log_densities = target.compute_log_densities(mode + jnp.concatenate([segments, stencil]))
    segment_values, stencil_values = jnp.split(log_densities, [len(segments)])

    segment_values = segment_values.reshape(2, -1)
    thresholds = compute_barrier_threshold(segment_values[:, -1], mode_log_density)
    has_barrier = segment_values.min(1) < thresholds
    second_differences = (mode_log_density - stencil_values).reshape(2, -1).sum(0)
    return has_barrier.all(), _estimate_log_volume(directions, second_differences)


def _make_stencil_directions(dimension: int) -> np.ndarray:
    """Return generic directions and, if `dimension` is small, each (e_i + e_j) / 2 after them."""
    directions = make_symmetric_design(dimension)[:_NUM_CURVATURE_DIRECTIONS]
    if dimension > _MAX_HESSIAN_DIMENSION:
        return directions
    identity = np.eye(dimension)
    return np.concatenate([directions, (identity[:, None] + identity).reshape(-1, dimension) / 2])


def _estimate_log_volume(directions: np.ndarray, second_differences: Array) -> Array:
    """Estimate -log det(H) / 2 from vᵀ H v for each stencil direction v.

    A low mode can have much mass if it is wide, and a high one little if it is narrow. The mean
    curvature in the generic directions can only raise the volume above the fit's. Only the full
    Hessian can lower it.
    """
    dimension = directions.shape[1]
    num_generic = _NUM_CURVATURE_DIRECTIONS
    curvature = second_differences[:num_generic].sum() / (directions[:num_generic] ** 2).sum()
    curvature = curvature.clip(_MIN_CURVATURE, 1)
    log_volume = -dimension / 2 * jnp.log(curvature)
    if dimension > _MAX_HESSIAN_DIMENSION:
        return log_volume
    pair_differences = second_differences[num_generic:].reshape(dimension, -1)
    hessian_log_volume = _compute_hessian_log_volume(pair_differences)
    return jnp.where((curvature == 1) & (hessian_log_volume < 0), hessian_log_volume, log_volume)


def _compute_hessian_log_volume(second_differences: Array) -> Array:
    """Compute -log det(H) / 2 from vᵀ H v for each v = (e_i + e_j) / 2.

    The result is NaN unless H is positive definite.
    """
    diagonal = jnp.diag(second_differences)
    hessian = 2 * second_differences - (diagonal[:, None] + diagonal) / 2
    log_volume = jnp.log(jnp.diag(compute_root_from_precision(hessian))).sum()
    return jnp.where(jnp.isfinite(log_volume), log_volume, jnp.nan)
