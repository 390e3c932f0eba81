"""The partial posterior p-value of one dataset, when the density p(t | θ) must be learned.

The target π(θ | y) / p(t | θ) determines where the density is needed, and the density determines
the target. They are solved together, by fixed-point iteration in two kinds of round:

- An adaptation round fits the density around the chains, and then moves the chains to the
  resulting target. Such rounds repeat until the distribution of the chains is stationary.
- A refinement round adds simulations to the fit, and estimates the tails along the chains. Such
  rounds repeat until the standard error meets its target or the budget is exhausted.

The reported variance is the sum of the variance between chains and the squared effects of the
density's errors.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.draws import get_first_draw, thin_and_shuffle
from jaxcheck._src.core.quantities import Discrepancy
from jaxcheck._src.core.status import FATAL, Status, flag_status
from jaxcheck._src.inference.hmc_kernel import ChainState
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.partial.chains import ChainRunner
from jaxcheck._src.methods.partial.density.base import DensityEstimator
from jaxcheck._src.methods.partial.density.discrepancy import DiscrepancyDensityEstimator
from jaxcheck._src.methods.partial.density.likelihood import SamplingModel
from jaxcheck._src.methods.partial.density.single_dataset import (
    LocalDensityEstimator,
    PilotSimulation,
)
from jaxcheck._src.methods.partial.multimodality import has_competing_mode
from jaxcheck._src.methods.partial.pilot import PosteriorReplicates
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.random import RandomStream, draw_keys_and_uniforms
from jaxcheck._src.numerics.tail_probability import Tails, compute_poisson_upper_limit

# The number of chains.
_MIN_CHAINS = 256
_MAX_CHAINS = 2048
_MIN_CHAINS_PER_PARAMETER = 8  # to estimate the covariance of θ
_MAX_ELEMENTS = 2**21  # in the datasets of all chains, unless that leaves too few chains
_SORT_COST = 32  # relative to a statistic that does not sort

# The budget.
_MAX_ADAPTATION_ROUNDS = 14
_MAX_ROUNDS = _MAX_ADAPTATION_ROUNDS + 6
_MAX_WORK = 16  # as a multiple of the work of the first refinement round
_MAX_WORK_WITH_PRECISION = 1024  # the same, if `precision` is given
_MAX_WORK_GROWTH = 8  # from one round to the next

# Transitions in a round.
_ADAPTATION_WARMUP = 16
_REFINEMENT_WARMUP = 4  # fewer, because the density has changed little
_MIN_SAMPLES = 4

# The default target for `mcse`, as a fraction of the smaller tail and within a range.
_TARGET_RELATIVE_MCSE = 0.06
_TARGET_MCSE_RANGE = (0.0008, 0.006)
_FULL_PRECISION_DRAWS = 4000  # a smaller `num_draws` relaxes the target

# The fractions of the target variance that a round aims for. They sum to a little less than 1.
_DENSITY_VARIANCE_FRACTION = 0.5
_CHAIN_VARIANCE_FRACTION = 0.35

# The `mcse` above which the result is flagged, in the same form as the target.
_MAX_RELATIVE_MCSE = 0.25
_MAX_MCSE_RANGE = (0.004, 0.025)

# Adaptation resumes if the effect of extrapolation exceeds both of these fractions.
_MAX_TRUNCATION_OF_TARGET = 0.6  # of the target for `mcse`
_MAX_TRUNCATION_OF_TAIL = 0.02  # of the smaller tail

# The chains are stationary if their means and standard deviations change by less than a fixed
# number of standard deviations plus a number of standard errors, and few are extrapolated.
_MAX_SHIFT = 0.15
_MAX_SHIFT_Z = 4
_MAX_EXTRAPOLATED_CHAIN_FRACTION = 0.01

_MIN_TAIL_COUNT = 20  # pilot replicates in the smaller tail, below which only a bound is reported
_UNRECOVERABLE_STATUS = FATAL | Status.SUFFICIENT | Status.ALL_TIED

# A Python integer before the first round, and a traced scalar within the loop.
type _Counter = Any


class _RoundState[State](NamedTuple):
    key: Array
    chains: ChainState
    density_state: State
    tails: Tails
    is_done: Array
    num_samples: _Counter  # the transitions that the next refinement round records
    added_work: _Counter = 0  # by the next round; it adapts if this and `total_work` are 0
    total_work: _Counter = 0  # since the last adaptation round
    num_rounds: _Counter = 0


def compute_learned_tails(
    context: CheckContext, simulator: ReplicateSimulator, pilot: PosteriorReplicates
) -> Tails:
    """Compute the tails under the partial posterior, starting from the draws of `pilot`."""
    sampling_model = SamplingModel(context.model, context.quantity, get_first_draw(pilot.draws))
    sampling_model.validate_size()
    space = sampling_model.space
    num_chains = _choose_chain_count(context, sampling_model, has_sort=simulator.has_sort)
    num_samples = max(math.ceil(context.num_draws / num_chains), _MIN_SAMPLES)
    pilot_points = simulator.map(space.unconstrain, pilot.draws)
    points = thin_and_shuffle(pilot_points, num_chains)
    key = jax.random.fold_in(context.key, RandomStream.DENSITY)
    (keys,) = draw_keys_and_uniforms(key, num_chains + 1)
    estimator = _make_estimator(
        keys, simulator, sampling_model, pilot, pilot_points, points, num_samples=num_samples
    )

    comparisons = simulator.compare(pilot.replicated, pilot.observed).ravel()
    posterior_tails = context.compute_tails(comparisons).with_status(estimator.initial_status)
    is_extreme = posterior_tails.smaller * pilot.replicated.size < _MIN_TAIL_COUNT
    is_skipped = is_extreme | ((posterior_tails.status & int(_UNRECOVERABLE_STATUS)) != 0)
    runner = ChainRunner(context, simulator, sampling_model, estimator)
    chains = ChainState.from_points(points)
    state = jax.lax.while_loop(
        lambda state: ~state.is_done,
        lambda state: _run_round(runner, state, initial_num_samples=num_samples),
        _RoundState(
            keys[0], chains, estimator.initial_state, posterior_tails, is_skipped, num_samples
        ),
    )

    fallback_tails = _compute_fallback_tails(posterior_tails, is_extreme)
    learned_tails = _add_final_status(estimator, state)
    tails = jax.tree.map(lambda a, b: jnp.where(is_skipped, a, b), fallback_tails, learned_tails)
    has_other_mode = has_competing_mode(context, simulator, sampling_model, points)
    tails = tails.with_status(flag_status(has_other_mode, Status.OTHER_MODE))
    draws = simulator.map(lambda point: space.constrain(point)[0], state.chains.points)
    draws = {name: jnp.where(is_skipped, jnp.nan, values) for name, values in draws.items()}
    return tails._replace(draws=draws)


def _make_estimator(
    keys: Array,
    simulator: ReplicateSimulator,
    sampling_model: SamplingModel,
    pilot: PosteriorReplicates,
    pilot_points: Array,
    points: Array,
    *,
    num_samples: int,
) -> DensityEstimator[Any]:
    """Create the estimator for chains that start at `points`. `keys[0]` is left for the caller."""
    if isinstance(sampling_model.quantity, Discrepancy):
        return DiscrepancyDensityEstimator(
            sampling_model, simulator.map, simulator.evaluate_observed, points, 2 * num_samples
        )
    simulation = PilotSimulation(pilot_points, pilot.keys, pilot.replicated, pilot.observed[0, 0])
    return LocalDensityEstimator(
        keys[1:], sampling_model, simulator.map_memory_intensive, points, simulation
    )


def _get_tolerance_scale(context: CheckContext) -> float:
    """Return the factor, from 1 to 2, by which a small `num_draws` relaxes the target error."""
    return min(max(_FULL_PRECISION_DRAWS / context.num_draws, 1), 2)


def _choose_chain_count(
    context: CheckContext, sampling_model: SamplingModel, *, has_sort: bool
) -> int:
    """Choose a power of two that is smaller for costly datasets and larger for many parameters."""
    dataset_cost = sampling_model.model.size * (_SORT_COST if has_sort else 1)
    count = min(
        _MAX_ELEMENTS // dataset_cost, int(_MAX_CHAINS / _get_tolerance_scale(context) ** 2)
    )
    count = max(count, _MIN_CHAINS, _MIN_CHAINS_PER_PARAMETER * sampling_model.size)
    return min(1 << (count.bit_length() - 1), _MAX_CHAINS)


def _run_round[State](
    runner: ChainRunner[State], state: _RoundState[State], *, initial_num_samples: int
) -> _RoundState[State]:
    """Update the density, run the chains, and schedule the next round."""
    context = runner.context
    estimator = runner.estimator
    key, density_key, chain_key = jax.random.split(state.key, 3)
    total_work = state.total_work + state.added_work
    num_rounds = state.num_rounds + 1
    is_adapting = total_work == 0
    density_state = estimator.update_state(
        density_key, state.density_state, state.chains.points, state.added_work, total_work
    )
    chains, tails, error_effects = runner.run_chains(
        chain_key,
        density_state,
        state.chains,
        num_warmup=jnp.where(is_adapting, _ADAPTATION_WARMUP, _REFINEMENT_WARMUP),
        num_samples=jnp.where(is_adapting, 0, state.num_samples),
    )

    target_mcse = _get_target_mcse(context, tails)
    is_stationary = _are_chains_stationary(
        runner, density_state, state.chains.points, chains.points
    )
    is_truncated = estimator.is_refinable & _is_truncated(tails, error_effects, target_mcse)
    will_adapt = (~is_stationary | is_truncated) & (num_rounds < _MAX_ADAPTATION_ROUNDS)

    # Both variances are relative to the target variance.
    chain_variance = tails.mcse**2 / target_mcse**2
    density_variance = (error_effects**2).sum() / target_mcse**2
    max_work = _MAX_WORK if context.precision is None else _MAX_WORK_WITH_PRECISION
    required_work = _scale_work(total_work, density_variance / _DENSITY_VARIANCE_FRACTION, max_work)
    added_work = required_work - total_work
    num_samples = _scale_work(
        state.num_samples, chain_variance / _CHAIN_VARIANCE_FRACTION, max_work * initial_num_samples
    )
    is_exhausted = num_samples == state.num_samples
    is_exhausted &= (added_work == 0) | (not estimator.is_refinable)
    is_precise = ~(chain_variance + density_variance > 1)
    can_stop = is_precise | tails.is_bound | is_exhausted | ~is_stationary
    tails = tails.with_added_error(error_effects)
    return _RoundState(
        key=key,
        chains=chains,
        density_state=density_state,
        tails=tails.with_status(flag_status(~is_stationary, Status.DRIFTING)),
        is_done=(~is_adapting & ~will_adapt & can_stop) | (num_rounds == _MAX_ROUNDS),
        num_samples=jnp.where(is_adapting | will_adapt, state.num_samples, num_samples),
        added_work=jnp.where(will_adapt, 0, jnp.where(is_adapting, 1, added_work)),
        total_work=jnp.where(will_adapt, 0, total_work),
        num_rounds=num_rounds,
    )


def _get_target_mcse(context: CheckContext, tails: Tails) -> Array | float:
    if context.precision:
        return context.precision
    default_mcse = (_TARGET_RELATIVE_MCSE * tails.smaller).clip(*_TARGET_MCSE_RANGE)
    return _get_tolerance_scale(context) * default_mcse


def _is_truncated(tails: Tails, error_effects: Array, target_mcse: Array | float) -> Array:
    """Return whether the mass outside the region of the fit has a material effect on the tail."""
    extrapolation_effect = jnp.abs(error_effects[-1])
    return extrapolation_effect > jnp.maximum(
        _MAX_TRUNCATION_OF_TARGET * target_mcse, _MAX_TRUNCATION_OF_TAIL * tails.smaller
    )


def _are_chains_stationary[State](
    runner: ChainRunner[State], density_state: State, old_points: Array, new_points: Array
) -> Array:
    """Return whether the chains kept their distribution, within the region of the fit."""
    estimator = runner.estimator
    theta_indices = runner.sampling_model.theta_indices
    extrapolation = jax.vmap(
        lambda point: estimator.compute_extrapolation(density_state, point[theta_indices])
    )(new_points)
    old = estimator.project_points(density_state, old_points)
    new = estimator.project_points(density_state, new_points)
    tolerance = _MAX_SHIFT + _MAX_SHIFT_Z / len(old) ** 0.5
    is_shifted = jnp.abs(old.mean(0) - new.mean(0)) > tolerance * new.std(0)
    has_same_scale = jnp.abs(jnp.log(old.std(0) / new.std(0))) < tolerance
    is_unchanged = (~is_shifted & has_same_scale).all()
    return is_unchanged & ((extrapolation > 0).mean() < _MAX_EXTRAPOLATED_CHAIN_FRACTION)


def _scale_work(work: Array, variance_ratio: Array, max_work: int) -> Array:
    """Compute the work that divides a variance by `variance_ratio`, within the limits."""
    factor = jnp.nan_to_num(variance_ratio).clip(1, _MAX_WORK_GROWTH)
    return jnp.ceil(work * factor).astype(int).clip(max=max_work)


def _add_final_status[State](
    estimator: DensityEstimator[State], state: _RoundState[State]
) -> Tails:
    """Return the tails of the last round, with the status of the density and of their error."""
    tails = state.tails
    is_imprecise = tails.mcse > (_MAX_RELATIVE_MCSE * tails.smaller).clip(*_MAX_MCSE_RANGE)
    fit_status = estimator.compute_status(state.density_state, state.chains.points)
    return tails.with_status(
        estimator.initial_status | fit_status | flag_status(is_imprecise, Status.FEW_SIMULATIONS)
    )


def _compute_fallback_tails(posterior_tails: Tails, is_extreme: Array) -> Tails:
    """Compute the result without a density: a bound if `is_extreme`, and otherwise 1.

    Within one mode, division by the density moves mass to where t is still less probable. So an
    upper confidence limit of a tiny posterior predictive tail also bounds the partial one. A
    sufficient statistic rejects nothing.
    """
    ess = posterior_tails.ess
    tail_count = jnp.where(posterior_tails.is_bound, 0, posterior_tails.smaller * ess)
    bound = compute_poisson_upper_limit(tail_count) / ess
    is_upper = posterior_tails.upper <= posterior_tails.lower
    zero_or_nan = 0 * posterior_tails.upper  # propagates a NaN tail to the result
    return posterior_tails._replace(
        upper=jnp.where(is_extreme & is_upper, bound, 1) + zero_or_nan,
        lower=jnp.where(is_extreme & ~is_upper, bound, 1) + zero_or_nan,
        mcse=jnp.where(is_extreme, bound / 3, 0) + zero_or_nan,
        is_bound=is_extreme,
    )
