"""The partial posterior p-value when the density p(t | θ) is given or already fitted.

The target is π(θ) p(y | θ) / p(t | θ) in unconstrained coordinates. By default, θ_i are drawn from
a Student t proposal q at its mode, with one replicate T_i each, and the estimator is
self-normalised importance sampling:

    p = Σ w_i 1[T_i ≥ t] / Σ w_i,    w_i = π(θ_i) p(y | θ_i) / (p(t | θ_i) q(θ_i)).

Degenerate weights are Pareto smoothed. The effect of an error δ(θ) in a fitted log density is
estimated by the weighted covariance of δ with the tail indicator. With `sampler="nuts"`, NUTS
samples the same target, and the estimator is unweighted.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.draws import Draws, get_first_draw, thin_and_shuffle
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.transforms import UnconstrainedSpace
from jaxcheck._src.core.types import Params, as_float
from jaxcheck._src.inference.multistart import draw_prior_point
from jaxcheck._src.inference.nuts import sample_nuts
from jaxcheck._src.inference.proposal import (
    compute_proposal_log_density,
    compute_squared_distance,
    draw_proposal,
    fit_proposal,
)
from jaxcheck._src.methods.base import NUM_RETAINED_DRAWS, CheckContext
from jaxcheck._src.methods.partial.density.base import (
    MAX_EXTRAPOLATED_FRACTION,
    FittedDensity,
    SharedDensity,
)
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.control_flow import compute_if
from jaxcheck._src.numerics.importance import (
    compute_relative_weights,
    get_pareto_k_limit,
    pareto_smooth,
    partial_log_weights,
)
from jaxcheck._src.numerics.mcmc_diagnostics import compute_chain_status
from jaxcheck._src.numerics.optimize import GaussianApproximation
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import Tails
from jaxcheck._src.simulation.context import evaluate_log_density

# The failures of importance sampling that NUTS can overcome.
PROPOSAL_FAILURE_STATUS = Status.HEAVY_WEIGHTS | Status.MISSED_MASS | Status.FEW_DRAWS

# The posterior draws that start the search for the mode and test the proposal.
_NUM_PILOT_DRAWS = 1000
_NUM_BATCHED_PILOT_DRAWS = 16

_NUM_NUTS_DRAWS = 8000

# A prior draw is added to the pilot draws if its log target is within this of their median.
_MAX_LOG_DENSITY_DEFICIT = 4

# A weight matters if it is this many times another. Below that, a Pareto fit is only noise.
_MAX_WEIGHT_RATIO = 10

_MAX_NONFINITE_FRACTION = 0.05  # of the draws
_MAX_BOUNDARY_MASS = 0.002  # near or beyond the innermost draw that is not finite


class _Evaluation(NamedTuple):
    """The values at one unconstrained point."""

    log_target: Array
    observed: Array
    params: Params


class _Target(NamedTuple):
    """The partial posterior of one dataset."""

    space: UnconstrainedSpace
    theta_indices: np.ndarray
    density: FittedDensity | None  # None if the user gave `log_density`
    evaluate_point: Callable[[Array], _Evaluation]

    def compute_log_density(self, point: Array) -> Array:
        return self.evaluate_point(point).log_target


class _DensityErrors(NamedTuple):
    """The errors of a fitted density at each draw."""

    errors: Array
    is_extrapolated: Array


class _ProposalDraws(NamedTuple):
    log_weights: Array
    replicated: Array
    observed: Array
    squared_distances: Array  # from the mode, in the scale of the proposal
    density_errors: _DensityErrors | None


def compute_weighted_tails(context: CheckContext) -> Tails:
    """Compute the tails with `context.shared_density`, or else with the user's `log_density`."""
    num_pilot_draws = _NUM_BATCHED_PILOT_DRAWS if context.is_batched else _NUM_PILOT_DRAWS
    pilot_draws = context.complete_draws(context.select_draws(num_pilot_draws))
    space = UnconstrainedSpace(context.model, get_first_draw(pilot_draws))
    simulator = ReplicateSimulator(context, get_first_draw(pilot_draws))
    points = simulator.map(space.unconstrain, pilot_draws)
    target = _make_target(context, simulator, space, pilot_draws, points)

    log_targets, observed, _ = simulator.map(target.evaluate_point, points)
    # At a posterior draw, unlike in the tails of the proposal, an overflow cannot be ignored.
    has_overflow = ~(log_targets < jnp.inf).all()
    if not context.is_batched and context.model.sample_prior is not None:
        points, log_targets = _append_prior_draws(context, simulator, target, points, log_targets)
    if context.sampler == "nuts":
        tails = _estimate_by_nuts(context, simulator, target, points)
    else:
        tails = _estimate_by_importance(context, simulator, target, points, log_targets)
    tails = tails.with_status(jnp.uint32(0) if target.density is None else target.density.status)
    tails = tails.with_status(flag_status(has_overflow, Status.LOST_DRAWS))
    tails = tails.with_status(context.get_posterior_status() & int(Status.NOT_MIXED))
    return simulator.finalize_tails(tails, observed[0])


def _make_target(
    context: CheckContext,
    simulator: ReplicateSimulator,
    space: UnconstrainedSpace,
    pilot_draws: Params,
    pilot_points: Array,
) -> _Target:
    model = context.model
    theta_indices = space.indices(pilot_draws.keys() - set(model.backend.redrawn))
    shared_density: SharedDensity | None = context.shared_density
    density = None
    if shared_density is not None:
        t = as_float(simulator.evaluate_observed(get_first_draw(pilot_draws)))
        density = shared_density.select_density(t, pilot_points.mean(0)[theta_indices])

    @jax.jit
    def evaluate_point(point: Array) -> _Evaluation:
        params, log_jacobian = space.constrain(point)
        observed = simulator.evaluate_observed(params)
        if density is None:
            log_density = evaluate_log_density(context.quantity, model, observed, params)
        else:
            log_density = density.compute_log_density(as_float(observed), point[theta_indices])
        log_target = partial_log_weights(model.log_joint(params), log_density, -log_jacobian)
        return _Evaluation(log_target, observed, params)

    return _Target(space, theta_indices, density, evaluate_point)


def _append_prior_draws(
    context: CheckContext,
    simulator: ReplicateSimulator,
    target: _Target,
    points: Array,
    log_targets: Array,
) -> tuple[Array, Array]:
    """Append the prior draws with a log target near `log_targets`, which may reveal another mode.

    The other prior draws are replaced by copies of `points`, so that the shapes are static.
    """

    def draw_candidate(key: Array) -> tuple[Array, Array]:
        point = draw_prior_point(context.model, target.space, key).astype(points.dtype)
        return point, target.compute_log_density(point)

    keys = context.make_keys(RandomStream.STARTS, _NUM_PILOT_DRAWS)
    new_points, new_log_targets = simulator.map(draw_candidate, keys)
    is_plausible = new_log_targets > jnp.median(log_targets) - _MAX_LOG_DENSITY_DEFICIT
    is_plausible &= new_log_targets < jnp.inf
    rows = jnp.arange(_NUM_PILOT_DRAWS) % len(points)
    new_points = jnp.where(is_plausible[:, None], new_points, points[rows])
    new_log_targets = jnp.where(is_plausible, new_log_targets, log_targets[rows])
    return jnp.concatenate([points, new_points]), jnp.concatenate([log_targets, new_log_targets])


def _estimate_by_nuts(
    context: CheckContext, simulator: ReplicateSimulator, target: _Target, pilot_points: Array
) -> Tails:
    key = jax.random.fold_in(context.key, RandomStream.PARAMETERS)
    points, divergences = sample_nuts(
        key, target.compute_log_density, pilot_points, num_draws=_NUM_NUTS_DRAWS
    )
    params = jax.vmap(jax.vmap(lambda point: target.space.constrain(point)[0]))(points)
    draws = Draws(params, compute_chain_status(params, divergences))
    tails = simulator.estimate_from_chains(draws)
    return tails._replace(draws=thin_and_shuffle(draws.pool_chains(), NUM_RETAINED_DRAWS))


def _estimate_by_importance(
    context: CheckContext,
    simulator: ReplicateSimulator,
    target: _Target,
    pilot_points: Array,
    pilot_log_targets: Array,
) -> Tails:
    """Estimate the tails by importance sampling, and test the proposal at the pilot points."""
    proposal = fit_proposal(target.compute_log_density, pilot_points, pilot_log_targets)
    params_keys, replicate_keys = simulator.make_key_pairs()
    draw_weighted = functools.partial(_draw_weighted_replicate, simulator, target, proposal)
    draws = simulator.map(draw_weighted, params_keys, replicate_keys)
    log_weights = jax.lax.optimization_barrier(draws.log_weights)
    comparisons = simulator.compare(draws.replicated, draws.observed)
    pilot_log_weights = pilot_log_targets - jax.vmap(
        lambda x: compute_proposal_log_density(proposal, compute_squared_distance(proposal, x))
    )(pilot_points)

    def redraw_params(key: Array) -> Params:
        point, _ = draw_proposal(key, proposal)
        return target.evaluate_point(point).params

    def estimate_tails(comparisons: Array, raw_log_weights: Array, log_weights: Array) -> Tails:
        max_log_weight = raw_log_weights.max() + math.log(_MAX_WEIGHT_RATIO)
        has_missed_mass = (pilot_log_weights > max_log_weight).any()
        tails = context.compute_tails(comparisons, log_weights)
        tails = tails.with_status(flag_status(has_missed_mass, Status.MISSED_MASS))
        if not context.is_batched:
            rows = _resample_rows(log_weights)
            return tails._replace(draws=simulator.map(redraw_params, params_keys[rows]))
        if draws.density_errors is None:
            return tails
        return _add_density_errors(tails, comparisons, log_weights, draws.density_errors)

    def estimate_robust_tails() -> Tails:
        # Far in the tails of the proposal, a density or a statistic can overflow.
        is_nonfinite = ~(log_weights < jnp.inf)
        is_nonfinite |= jnp.isnan(comparisons) & (log_weights > -jnp.inf)
        raw_log_weights = jnp.where(is_nonfinite, -jnp.inf, log_weights)
        smoothed_log_weights, pareto_k, is_heavy = _smooth_weights(
            raw_log_weights, context.num_draws
        )
        finite_comparisons = jnp.where(jnp.isnan(comparisons), 0, comparisons)
        tails = estimate_tails(finite_comparisons, raw_log_weights, smoothed_log_weights)
        # This bit is set only if no draw is finite, which `LOST_DRAWS` reports.
        status = tails.status & ~jnp.uint32(int(Status.BAD_REPLICATE))
        status |= flag_status(is_heavy, Status.HEAVY_WEIGHTS)
        has_lost_mass = _has_lost_mass(raw_log_weights, is_nonfinite, draws.squared_distances)
        status |= flag_status(has_lost_mass, Status.LOST_DRAWS)
        return tails._replace(status=status, pareto_k=pareto_k.astype(tails.ess.dtype))

    if not context.is_batched:
        return estimate_robust_tails()
    tails = estimate_tails(comparisons, log_weights, log_weights)
    needs_smoothing = jnp.isnan(tails.upper) | _are_weights_degenerate(log_weights)
    return compute_if(needs_smoothing, estimate_robust_tails, tails)


def _draw_weighted_replicate(
    simulator: ReplicateSimulator,
    target: _Target,
    proposal: GaussianApproximation,
    params_key: Array,
    replicate_key: Array,
) -> _ProposalDraws:
    """Draw one point from the proposal, with its weight and a replicate."""
    point, squared_distance = draw_proposal(params_key, proposal)
    log_target, observed, params = target.evaluate_point(point)
    log_weight = log_target - compute_proposal_log_density(proposal, squared_distance)
    replicated = simulator.draw_replicate(replicate_key, params)
    density_errors = None
    if target.density is not None:
        t = as_float(observed)
        theta = point[target.theta_indices]
        density_errors = _DensityErrors(
            target.density.compute_errors(t, theta), target.density.is_extrapolated(t, theta)
        )
    return _ProposalDraws(log_weight, replicated, observed, squared_distance, density_errors)


def _resample_rows(log_weights: Array) -> Array:
    """Select `NUM_RETAINED_DRAWS` indices by deterministic systematic resampling."""
    quantile_levels = (np.arange(NUM_RETAINED_DRAWS) + 0.5) / NUM_RETAINED_DRAWS
    return jnp.searchsorted(jax.nn.softmax(log_weights).cumsum(), quantile_levels)


def _smooth_weights(log_weights: Array, num_draws: int) -> tuple[Array, Array, Array]:
    """Apply Pareto smoothing if the weights are degenerate.

    Returns:
        The log weights to use, the Pareto k, and whether the weights are too heavy-tailed to use.
    """
    smoothed = pareto_smooth(log_weights)
    is_degenerate = _are_weights_degenerate(log_weights)
    # Smoothing can remove a single draw in a second mode while k stays small, so the mass that it
    # moves must also be within the Monte Carlo error.
    moved_mass = jnp.abs(jax.nn.softmax(log_weights) - jnp.exp(smoothed.log_weights)).sum()
    is_reliable = smoothed.pareto_k <= get_pareto_k_limit(num_draws)
    is_reliable &= moved_mass**2 * smoothed.ess < 1
    is_heavy = is_degenerate & ~is_reliable
    return jnp.where(is_degenerate, smoothed.log_weights, log_weights), smoothed.pareto_k, is_heavy


def _add_density_errors(
    tails: Tails, comparisons: Array, log_weights: Array, density_errors: _DensityErrors
) -> Tails:
    """Add to `mcse` the weighted covariance of each error with the smaller tail's indicator."""
    weights = jax.nn.softmax(log_weights)
    is_in_tail = jnp.where(tails.upper <= tails.lower, comparisons >= 0, comparisons <= 0)
    influences = weights * (is_in_tail - (weights * is_in_tail).sum())
    has_weight = weights[:, None] > 0
    effects = jnp.where(has_weight, influences[:, None] * density_errors.errors, 0).sum(0)
    extrapolated_mass = (weights * density_errors.is_extrapolated).sum()
    # Truncation of the far side only raises the smaller tail, so a bound remains valid.
    is_extrapolated = (extrapolated_mass > MAX_EXTRAPOLATED_FRACTION) & ~tails.is_bound
    tails = tails.with_added_error(effects)
    return tails.with_status(flag_status(is_extrapolated, Status.FEW_SIMULATIONS))


def _are_weights_degenerate(log_weights: Array) -> Array:
    """Return whether the largest weight is at least `_MAX_WEIGHT_RATIO` times the mean, or NaN."""
    return ~(compute_relative_weights(log_weights).mean() * _MAX_WEIGHT_RATIO > 1)


def _has_lost_mass(log_weights: Array, is_nonfinite: Array, squared_distances: Array) -> Array:
    """Return whether non-finite draws are frequent, or begin where the weights still matter."""
    weights = jax.nn.softmax(log_weights)
    boundary = jnp.where(is_nonfinite, squared_distances, jnp.inf).min() / 2
    boundary_mass = jnp.where(squared_distances >= boundary, weights, 0).sum()
    return ~(boundary_mass < _MAX_BOUNDARY_MASS) | (is_nonfinite.mean() > _MAX_NONFINITE_FRACTION)
