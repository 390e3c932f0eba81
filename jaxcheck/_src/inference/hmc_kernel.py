"""A Hamiltonian Monte Carlo transition for many chains that share their tuning.

All chains take the same number of leapfrog steps, and the metric is estimated across them. NUTS
under `vmap` would wait for the deepest tree, and repeat its warm-up whenever the target changes.

A transition has three stages. Each makes a proposal and accepts it if `log(u) < H - H'`, where `u`
is uniform and `H = -log_density(x) + |p|² / 2` is the energy of position `x` and momentum `p`.

1. Initialization proposes `x` itself. The state begins with log density -inf, so any finite
   density is accepted, which stores the log density and the gradient at `x`.
2. The jump proposes `x + a - b` for two reference points `a` and `b`. This differential evolution
   move can carry a chain between modes. It is omitted if there are no reference points.
3. The trajectory proposes the end point of a leapfrog integration.

Stages 1 and 2 run the integrator too, for one step of size 0. That step evaluates the density and
changes neither `x` nor `p`, so `H - H'` is the difference of the log densities. The three stages
are thus iterations of one loop, and the density is compiled only once.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.device_config import materialize
from jaxcheck._src.inference.target import MapFunction
from jaxcheck._src.numerics.linalg import compute_covariance_root, matmul
from jaxcheck._src.numerics.optimize import LogDensity

_TARGET_ACCEPTANCE = 0.8
_TRAJECTORY_LENGTH = 1.7  # in standard deviations
_MAX_LEAPFROG_STEPS = 24

_INITIAL_STEP_SIZE = 0.4  # in standard deviations, as are both limits
_MIN_STEP_SIZE = 1e-3
_MAX_STEP_SIZE = 0.9
_ADAPTATION_RATE = 1.5  # change of the log step size per unit of excess acceptance probability

# A chain's step size is the shared one times `_MAX_JITTER - _JITTER_RANGE * u²`. The occasional
# short step lets it enter a region of high curvature, such as the narrow end of a funnel.
_MAX_JITTER = 1.35
_JITTER_RANGE = 1.3

_MAX_ENERGY_ERROR = 1000  # a trajectory whose energy rises by more is divergent

_JUMP_STAGE = 1  # index in the loop over the stages
_NUM_SCALAR_UNIFORMS = 4  # of each chain, before those for its momentum


class ChainState(NamedTuple):
    """The positions of the chains, and their shared tuning.

    Attributes:
        points: Positions, of shape `(num_chains, dimension)`.
        scale_tril: Cholesky factor of the estimated covariance, which is the inverse mass matrix.
        step_size: Leapfrog step size in the coordinates that `scale_tril` whitens.
    """

    points: Array
    scale_tril: Array
    step_size: Array

    @classmethod
    def from_points(cls, points: Array) -> "ChainState":
        """Start one chain at each row of `points`, with their covariance as the metric."""
        scale_tril = compute_covariance_root(points)
        return cls(points, scale_tril, jnp.full((), _INITIAL_STEP_SIZE, points.dtype))


class Transition(NamedTuple):
    """Each chain's next position, and the diagnostics of its trajectory."""

    points: Array
    acceptance_probability: Array
    is_divergent: Array


# The chain axis is last in the records below, because a CPU vectorizes over that axis.
class _RandomInputs(NamedTuple):
    jump_uniforms: Array  # for the accept step of the jump; (num_chains,)
    trajectory_uniforms: Array  # for the accept step of the trajectory; (num_chains,)
    momentum: Array  # standard normal; (dimension, num_chains)
    step_sizes: Array  # (num_chains,)


class _Point(NamedTuple):
    position: Array  # (dimension, num_chains)
    log_density: Array  # (num_chains,)
    gradient: Array  # in whitened coordinates; (dimension, num_chains)


class _LeapfrogState(NamedTuple):
    point: _Point
    momentum: Array  # half a step behind `point`


class _StageState(NamedTuple):
    point: _Point
    log_acceptance_ratio: Array  # of the latest proposal


def get_uniforms_shape(chains: ChainState) -> tuple[int, int]:
    """Return the shape of the uniform variates that one transition consumes.

    Each chain has a row. Column 0 selects the jump's reference points, and only its first two
    rows are read. Columns 1 and 2 accept the jump and the trajectory, column 3 jitters the step
    size, and the remaining columns give the momentum.
    """
    num_chains, dimension = chains.points.shape
    return num_chains, dimension + _NUM_SCALAR_UNIFORMS


def advance_chains(
    uniforms: Array,
    log_density: LogDensity,
    chains: ChainState,
    map_fn: MapFunction,
    *,
    adapt: Array,
) -> tuple[ChainState, Array]:
    """Apply one transition whose reference points are the chains' current positions.

    Args:
        uniforms: Variates in (0, 1), of shape `get_uniforms_shape(chains)`.
        log_density: Log density of one point.
        chains: Current state.
        map_fn: Computes `vmap(fn)(points)` when called as `map_fn(fn, points)`.
        adapt: Whether to re-estimate the metric first. The step size is always adapted.

    Returns:
        The next state, and whether each chain's trajectory diverged.
    """
    scale_tril = jnp.where(adapt, compute_covariance_root(chains.points), chains.scale_tril)
    chains = chains._replace(scale_tril=scale_tril)
    num_steps = jnp.ceil(_TRAJECTORY_LENGTH / chains.step_size)
    num_steps = jnp.minimum(num_steps, _MAX_LEAPFROG_STEPS).astype(int)
    transition = apply_hmc_transition(
        uniforms, log_density, chains, map_fn, chains.points, num_steps
    )
    step_size = adapt_step_size(chains.step_size, transition.acceptance_probability)
    return ChainState(transition.points, scale_tril, step_size), transition.is_divergent


def adapt_step_size(
    step_size: Array, acceptance_probability: Array, target_acceptance: float = _TARGET_ACCEPTANCE
) -> Array:
    """Update `step_size` so that the mean acceptance probability approaches `target_acceptance`."""
    excess_acceptance = acceptance_probability.mean() - target_acceptance
    adapted_size = step_size * jnp.exp(_ADAPTATION_RATE * excess_acceptance)
    return adapted_size.clip(_MIN_STEP_SIZE, _MAX_STEP_SIZE).astype(step_size.dtype)


def apply_hmc_transition(
    uniforms: Array,
    log_density: LogDensity,
    chains: ChainState,
    map_fn: MapFunction,
    reference_points: Array | None,
    num_steps: Array | int,
) -> Transition:
    """Run the stages of the module docstring for every chain, with fixed tuning.

    Args:
        uniforms: Variates in (0, 1), of shape `get_uniforms_shape(chains)`.
        log_density: Log density of one point.
        chains: Current state.
        map_fn: Computes `vmap(fn)(points)` when called as `map_fn(fn, points)`.
        reference_points: Points shaped like `chains.points`, or None to omit the jump.
        num_steps: Number of leapfrog steps in the trajectory.
    """
    uniforms = uniforms.astype(chains.points.dtype)
    inputs = _transform_uniforms(uniforms, chains.step_size)
    trajectory_stage = 1 if reference_points is None else 2
    evaluate = functools.partial(_evaluate_density, log_density, chains.scale_tril)
    integrate = functools.partial(_integrate_leapfrog, evaluate, chains.scale_tril, map_fn)

    def run_stage(stage: Array, state: _StageState) -> _StageState:
        current = state.point
        is_trajectory = stage == trajectory_stage
        step_sizes = is_trajectory * inputs.step_sizes  # 0 in the earlier stages
        position = current.position
        if reference_points is not None:
            position += (stage == _JUMP_STAGE) * _compute_jumps(uniforms, reference_points)

        # After a jump this gradient is that of the old position, but the step size is then 0.
        start = current._replace(position=position)
        step_count = jnp.where(is_trajectory, num_steps, 1)
        proposal, final_momentum = integrate(start, inputs.momentum, step_sizes, step_count)

        kinetic_energy_loss = (inputs.momentum**2 - final_momentum**2).sum(0) / 2
        log_ratio = proposal.log_density - current.log_density + kinetic_energy_loss
        log_ratio = jnp.where(jnp.isnan(log_ratio), -jnp.inf, log_ratio)
        accept_uniforms = jnp.where(is_trajectory, inputs.trajectory_uniforms, inputs.jump_uniforms)
        is_accepted = jnp.log(accept_uniforms) < log_ratio
        point = jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), proposal, current)
        return _StageState(point, log_ratio)

    minus_infinity = jnp.full_like(inputs.step_sizes, -jnp.inf)
    unevaluated_point = _Point(chains.points.T, minus_infinity, jnp.zeros_like(inputs.momentum))
    initial_state = _StageState(unevaluated_point, minus_infinity)
    point, log_ratio = jax.lax.fori_loop(0, trajectory_stage + 1, run_stage, initial_state)
    return Transition(
        points=point.position.T,
        acceptance_probability=jnp.exp(jnp.minimum(log_ratio, 0)),
        is_divergent=log_ratio < -_MAX_ENERGY_ERROR,
    )


def _transform_uniforms(uniforms: Array, step_size: Array) -> _RandomInputs:
    """Convert the columns that `get_uniforms_shape` describes, except column 0."""
    jump_uniforms, trajectory_uniforms, jitter_uniforms = uniforms[:, 1:_NUM_SCALAR_UNIFORMS].T
    momentum_uniforms = uniforms[:, _NUM_SCALAR_UNIFORMS:].T
    momentum = 2**0.5 * jax.lax.erf_inv(2 * momentum_uniforms - 1)  # the normal quantile function
    step_sizes = step_size * (_MAX_JITTER - _JITTER_RANGE * jitter_uniforms**2)
    return _RandomInputs(jump_uniforms, trajectory_uniforms, momentum, step_sizes)


def _compute_jumps(uniforms: Array, reference_points: Array) -> Array:
    """Return `reference_points[i - j] - reference_points[i - k]` in column `i`.

    The cyclic shifts `j` and `k` are nonzero, so no chain reads its own row. They are independent
    and identically distributed, so the proposal is symmetric.
    """
    shifts = 1 + (uniforms[:2, 0] * (len(reference_points) - 1)).astype(int)
    first, second = (jnp.roll(reference_points.T, shift, axis=1) for shift in shifts)
    return first - second


def _evaluate_density(
    log_density: LogDensity, scale_tril: Array, position: Array
) -> tuple[Array, Array]:
    """Return the log density and the whitened gradient, or -inf and 0 unless both are finite."""
    value, gradient = jax.value_and_grad(log_density)(position)
    is_finite = jnp.isfinite(value + gradient.sum())
    value = jnp.where(is_finite, value, -jnp.inf).astype(position.dtype)
    return value, jnp.where(is_finite, matmul(gradient, scale_tril), 0)


def _integrate_leapfrog(
    evaluate: Callable[[Array], tuple[Array, Array]],
    scale_tril: Array,
    map_fn: MapFunction,
    start: _Point,
    momentum: Array,
    step_sizes: Array,
    num_steps: Array,
) -> tuple[_Point, Array]:
    """Return the point and the momentum after `num_steps` leapfrog steps.

    With step size `e` and whitened gradient `g`, one step is

        p += e / 2 * g(x);  x += e * scale_tril @ p;  p += e / 2 * g(x).

    Consecutive half steps of `p` are merged. So `p` is moved half a step back before the loop,
    takes a full step in each iteration, and is moved half a step forward after the loop.
    """

    def take_step(_: Array, state: _LeapfrogState) -> _LeapfrogState:
        momentum = state.momentum + step_sizes * state.point.gradient
        velocity = map_fn(lambda row: matmul(scale_tril, row), momentum.T).T
        position = materialize(state.point.position + step_sizes * velocity)
        log_density, gradient = map_fn(evaluate, position.T)
        return _LeapfrogState(_Point(position, log_density, gradient.T), momentum)

    initial_state = _LeapfrogState(start, momentum - step_sizes / 2 * start.gradient)
    end, lagged_momentum = jax.lax.fori_loop(0, num_steps, take_step, initial_state)
    return end, lagged_momentum + step_sizes / 2 * end.gradient
