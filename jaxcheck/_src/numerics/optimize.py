"""Maximisation of a log density, and the Gaussian approximation at its mode."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcheck._src.numerics.linalg import invert_triangular, matmul

LogDensity = Callable[[Array], Array]

# The largest dimension for which a dense Hessian is computed.
MAX_DIMENSION = 1000

# Up to this dimension, unrolled linear algebra fuses, and is faster than a library call for each
# dataset.
_MAX_UNROLLED_DIMENSION = 4

_MAX_NEWTON_STEPS = 40
_MAX_UNSCALED_NEWTON_STEPS = 120  # when the caller knows no scale
_NEWTON_BACKTRACKING_DIVISOR = 4

# A Newton step may decrease the log density by this many machine epsilons of its magnitude.
_NEWTON_ROUNDING_EPSILONS = 8

# A Hessian is numerically singular if the reciprocal of a variance inflation factor is at most
# this many machine epsilons.
_SINGULARITY_EPSILONS = 16

_MAX_ASCENT_STEPS = 200
_MIN_ASCENT_STEP_SIZE = 1e-4  # in standard deviations
_ASCENT_GROWTH_FACTOR = 1.5
_ASCENT_BACKTRACKING_DIVISOR = 3
_MIN_GRADIENT_NORM = 1e-6  # prevents division by zero

_MAX_LBFGS_STEPS = 500
_NUM_LBFGS_ROUNDS = 3
_MIN_LBFGS_IMPROVEMENT = 1e-6  # of the log density in one step
_LBFGS_MODE_TOLERANCE = 0.03  # in standard deviations


class GaussianApproximation(NamedTuple):
    """The distribution of `position + factor @ z`, for a standard normal vector z.

    Attributes:
        position: The mean, which is the estimate of the mode.
        factor: A square root of the covariance matrix.
        precision: The inverse of the covariance matrix.
        converged: Whether the optimiser met its tolerance at a point of strict concavity.
    """

    position: Array
    factor: Array
    precision: Array
    converged: Array


class _NewtonState(NamedTuple):
    iteration: Array | int
    log_density: Array
    step: Array
    approximation: GaussianApproximation


class _AscentState(NamedTuple):
    iteration: Array | int
    should_continue: Array
    position: Array
    log_density: Array
    whitened_gradient: Array
    step_size: Array


class _LbfgsState(NamedTuple):
    iteration: Array | int
    is_improving: Array
    position: Array
    solver_state: optax.OptState


class _ScaledPosition(NamedTuple):
    position: Array
    scale: Array


def validate_dimension(dimension: int) -> None:
    """Raise a `ValueError` if `dimension` is too large for a dense Hessian."""
    if dimension > MAX_DIMENSION:
        raise ValueError(
            f"the model has {dimension:,} parameters; this method takes up to {MAX_DIMENSION:,}"
        )


def matvec(matrix: Array, vector: Array) -> Array:
    """Compute `matrix @ vector`, unrolled in low dimensions so that XLA can fuse it."""
    if len(vector) > _MAX_UNROLLED_DIMENSION:
        return matmul(matrix, vector)
    product = matrix[:, 0] * vector[0]
    for index in range(1, len(vector)):
        product = product + matrix[:, index] * vector[index]
    return product


def compute_root_from_precision(precision: Array) -> Array:
    """Compute a matrix A with A Aᵀ = precision⁻¹; not finite unless it is positive definite."""
    if len(precision) > _MAX_UNROLLED_DIMENSION:
        return invert_triangular(jnp.linalg.cholesky(precision)).T
    # Gram-Schmidt orthonormalisation of the identity, in the inner product of `precision`.
    columns: list[Array] = []
    for column in jnp.eye(len(precision), dtype=precision.dtype):
        for previous in columns:
            column -= (previous * matvec(precision, column)).sum() * previous
        norm = jnp.sqrt((column * matvec(precision, column)).sum())
        columns.append(column / jnp.where(jnp.isfinite(norm), norm, 0))
    return jnp.stack(columns, axis=1)


def maximize_newton(
    log_density: LogDensity, start: Array, scale: Array | None = None, *, tolerance: float
) -> GaussianApproximation:
    """Maximise `log_density` by Newton's method, shortening any step that decreases it.

    Args:
        log_density: The function of a vector to maximise.
        start: The initial position.
        scale: Standard deviations that replace the curvature where the density is not concave;
            the search cannot converge at such a point. If None, they are estimated from the
            diagonal of the Hessian, and more iterations are allowed.
        tolerance: The distance to the mode, in standard deviations, at which to stop.
    """
    validate_dimension(len(start))
    max_steps = _MAX_UNSCALED_NEWTON_STEPS if scale is None else _MAX_NEWTON_STEPS
    initial_scale = jnp.ones_like(start) if scale is None else scale

    def should_continue(state: _NewtonState) -> Array:
        return (state.iteration < max_steps) & ~state.approximation.converged

    def take_step(state: _NewtonState) -> _NewtonState:
        position = state.approximation.position + state.step
        value, gradient, hessian = _compute_derivatives(log_density, position)
        factor = compute_root_from_precision(-hessian)
        is_concave = _is_concave(hessian, factor, start.dtype)
        fallback_scale = _estimate_scale(hessian, initial_scale) if scale is None else scale
        factor = jnp.where(is_concave, factor, jnp.diag(fallback_scale))
        precision = jnp.where(is_concave, -hessian, jnp.diag(fallback_scale**-2))
        whitened_gradient = matvec(factor.T, gradient)
        has_converged = is_concave & ((whitened_gradient**2).sum() < tolerance**2)
        approximation = GaussianApproximation(position, factor, precision, has_converged)

        relative_error = _NEWTON_ROUNDING_EPSILONS * jnp.finfo(start.dtype).eps
        min_value = state.log_density - relative_error * jnp.abs(state.log_density)
        is_accepted = (value >= min_value) & jnp.isfinite(value + gradient.sum())
        newton_step = matvec(factor, whitened_gradient)
        return _NewtonState(
            iteration=state.iteration + 1,
            log_density=jnp.where(is_accepted, value, state.log_density),
            step=jnp.where(is_accepted, newton_step, state.step / _NEWTON_BACKTRACKING_DIVISOR),
            approximation=jax.tree.map(
                lambda new, old: jnp.where(is_accepted, new, old),
                approximation,
                state.approximation,
            ),
        )

    state = jax.lax.while_loop(should_continue, take_step, _initialize_newton(start, initial_scale))
    mode = state.approximation
    return mode._replace(position=mode.position + jnp.where(mode.converged, state.step, 0))


def _initialize_newton(start: Array, scale: Array) -> _NewtonState:
    """Create a state whose first step has length 0, and so evaluates the density at `start`."""
    approximation = GaussianApproximation(
        start, factor=jnp.diag(scale), precision=jnp.diag(scale**-2), converged=jnp.bool_(False)
    )
    return _NewtonState(
        iteration=0,
        log_density=jnp.full((), -jnp.inf, start.dtype),
        step=jnp.zeros_like(start),
        approximation=approximation,
    )


def _compute_derivatives(log_density: LogDensity, position: Array) -> tuple[Array, Array, Array]:
    """Compute the value, the gradient and the Hessian in one pass."""

    def compute_gradient(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(log_density)(x)
        return gradient, (value.astype(x.dtype), gradient)

    hessian, (value, gradient) = jax.jacfwd(compute_gradient, has_aux=True)(position)
    return value, gradient, hessian


def _is_concave(hessian: Array, covariance_factor: Array, dtype: jnp.dtype) -> Array:
    """Return whether `hessian` is negative definite by more than its rounding error.

    Along a flat direction, rounding alone would decide the sign of the curvature.
    """
    variance_inflation = (covariance_factor**2).sum(1) * -jnp.diag(hessian)
    max_inflation = 1 / (_SINGULARITY_EPSILONS * jnp.finfo(dtype).eps)
    return ((variance_inflation > 0) & (variance_inflation < max_inflation)).all()


def _estimate_scale(hessian: Array, default_scale: Array) -> Array:
    """Estimate each coordinate's conditional standard deviation from the Hessian's diagonal."""
    scale = jnp.abs(jnp.diag(hessian)) ** -0.5
    return jnp.where(jnp.isfinite(scale) & (scale > 0), scale, default_scale)


def maximize_lbfgs(log_density: LogDensity, start: Array) -> GaussianApproximation:
    """Find a local maximum with Optax's L-BFGS, then refine and verify it with Newton steps.

    L-BFGS stalls when the parameters differ in scale, so it is restarted in coordinates that are
    rescaled by the curvature.
    """

    def run_round(_: Array, state: _ScaledPosition) -> _ScaledPosition:
        offset = _run_lbfgs(
            lambda z: log_density(state.position + state.scale * z), jnp.zeros_like(state.position)
        )
        position = state.position + state.scale * offset
        hessian = jax.hessian(log_density)(position)
        return _ScaledPosition(position, _estimate_scale(hessian, state.scale))

    validate_dimension(len(start))
    initial_state = _ScaledPosition(start, jnp.ones_like(start))
    position, scale = jax.lax.fori_loop(0, _NUM_LBFGS_ROUNDS, run_round, initial_state)
    return maximize_newton(log_density, position, scale, tolerance=_LBFGS_MODE_TOLERANCE)


def _run_lbfgs(log_density: LogDensity, start: Array) -> Array:
    solver = optax.lbfgs()

    def compute_loss(position: Array) -> Array:
        value = log_density(position).astype(position.dtype)
        return jnp.where(jnp.isnan(value), jnp.inf, -value)

    def should_continue(state: _LbfgsState) -> Array:
        return (state.iteration < _MAX_LBFGS_STEPS) & state.is_improving

    def take_step(state: _LbfgsState) -> _LbfgsState:
        position = state.position
        compute_loss_and_gradient = optax.value_and_grad_from_state(compute_loss)
        loss, gradient = compute_loss_and_gradient(position, state=state.solver_state)
        step, solver_state = solver.update(
            gradient, state.solver_state, position, value=loss, grad=gradient, value_fn=compute_loss
        )
        improvement = loss - optax.tree_utils.tree_get(solver_state, "value")
        return _LbfgsState(
            iteration=state.iteration + 1,
            is_improving=improvement > _MIN_LBFGS_IMPROVEMENT,
            position=jnp.where(improvement > 0, position + step, position),
            solver_state=solver_state,
        )

    initial_state = _LbfgsState(
        iteration=0, is_improving=jnp.bool_(True), position=start, solver_state=solver.init(start)
    )
    return jax.lax.while_loop(should_continue, take_step, initial_state).position


def run_gradient_ascent(
    log_density: LogDensity,
    start: Array,
    covariance_factor: Array,
    *,
    initial_step_size: Array | float = 1,
    steps: int = _MAX_ASCENT_STEPS,
    gradient_tolerance: float = 0,
    should_stop: Callable[[Array], Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Run preconditioned, normalised gradient ascent: imprecise, but cheap for many starts.

    Args:
        log_density: The function of a vector to maximise.
        start: The initial position.
        covariance_factor: A square root of the covariance that preconditions the gradient.
        initial_step_size: The initial step size, in standard deviations.
        steps: The maximum number of iterations.
        gradient_tolerance: The norm of the whitened gradient at which to stop.
        should_stop: A predicate of the position; the ascent stops when it is true.

    Returns:
        The final position, its log density, and the norm of the whitened gradient there. The norm
        is infinite if no point with a finite density and gradient was found.
    """

    def take_step(state: _AscentState) -> _AscentState:
        direction = matvec(covariance_factor, state.whitened_gradient)
        norm = jnp.maximum(jnp.linalg.norm(state.whitened_gradient), _MIN_GRADIENT_NORM)
        proposal = state.position + state.step_size * direction / norm
        value, gradient = jax.value_and_grad(log_density)(proposal)
        is_accepted = (value > state.log_density) & jnp.isfinite(value + gradient.sum())

        position = jnp.where(is_accepted, proposal, state.position)
        value = jnp.where(is_accepted, value.astype(state.position.dtype), state.log_density)
        whitened_gradient = jnp.where(
            is_accepted, matvec(covariance_factor.T, gradient), state.whitened_gradient
        )
        step_size = jnp.where(
            is_accepted,
            _ASCENT_GROWTH_FACTOR * state.step_size,
            state.step_size / _ASCENT_BACKTRACKING_DIVISOR,
        )
        should_continue = (
            (state.iteration < steps)
            & (step_size > _MIN_ASCENT_STEP_SIZE)
            & ((whitened_gradient**2).sum() > gradient_tolerance**2)
        )
        if should_stop is not None:
            should_continue &= ~should_stop(position)
        return _AscentState(
            state.iteration + 1, should_continue, position, value, whitened_gradient, step_size
        )

    initial_state = _initialize_ascent(start, initial_step_size)
    state = jax.lax.while_loop(lambda state: state.should_continue, take_step, initial_state)
    gradient_norm = jnp.where(
        state.log_density > -jnp.inf, jnp.linalg.norm(state.whitened_gradient), jnp.inf
    )
    return state.position, state.log_density, gradient_norm


def _initialize_ascent(start: Array, step_size: Array | float) -> _AscentState:
    """Create a state whose first step has length 0, and so evaluates the density at `start`."""
    one = jnp.ones((), start.dtype)
    return _AscentState(
        iteration=1,
        should_continue=jnp.bool_(True),
        position=start,
        log_density=-jnp.inf * one,
        whitened_gradient=jnp.zeros_like(start),
        step_size=step_size * one,
    )
