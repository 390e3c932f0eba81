"""The U-conditional predictive p-value (Bayarri and Berger 2000)."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.draws import get_first_draw
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Statistic
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Params
from jaxcheck._src.inference.proposal import compute_proposal_log_density, draw_proposal
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.options import CheckOptions
from jaxcheck._src.methods.partial.density.diagnostics import get_tie_tolerance
from jaxcheck._src.methods.partial.density.likelihood import SamplingModel
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.linalg import compute_inverse_root, matmul
from jaxcheck._src.numerics.optimize import GaussianApproximation
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import COMPARISON_VALUES, Tails
from jaxcheck._src.simulation.context import evaluate_vector

_MIN_BATCH_SIZE = 512
_MAX_BATCH_SIZE = 4096

_NUM_ADAPTATION_ROUNDS = 12

# The fraction of the simulations that is accepted while the proposal adapts, and afterwards.
_ADAPTATION_ACCEPTANCE = 0.2
_FINAL_ACCEPTANCE = 0.02

_MAX_SIMULATIONS_PER_DRAW = 50

_MAX_SQUARED_WEIGHT_FRACTION = 0.25  # one simulation's part of the sum of squared weights

# The window is too wide if halving it changes the tail by more than both of these.
_MAX_WINDOW_BIAS = 0.02
_MAX_BIAS_STANDARD_ERRORS = 4

# U is matched exactly if this factor times the fraction of simulations that tie with the observed U
# exceeds the window's half-width in quantile levels.
_EXACT_MATCH_FACTOR = 4

_PROPOSAL_INFLATION = 1.5  # the covariance is multiplied by 1 + this / √dimension


class _Simulations(NamedTuple):
    """A batch of simulations. Each array has a leading batch axis."""

    positions: Array  # unconstrained parameters
    log_weights: Array
    replicated_u: Array  # U of the replicate
    replicated: Array
    observed: Array


class _Adaptation(NamedTuple):
    proposal: GaussianApproximation
    windows: Array  # shape (2 scales: 1 and 0.5, 2 bounds, components of U)
    max_log_weight: Array
    brackets_observed: Array  # whether simulations lie on both sides of the observed U


class _WeightSums(NamedTuple):
    batch_count: Array | int
    counts: Array  # summed weights, shape (2 window scales, batch size, comparison values)
    sum_of_squares: Array
    max_weight: Array
    has_invalid_replicate: Array | bool


# Maps a key, a proposal, and whether to use the initial draws in its place, to a batch.
_SimulateBatch = Callable[[Array, GaussianApproximation, Array], _Simulations]


class ConditionalMethod(Method):
    """The prior predictive tail probability given U = u_obs. Uniform over the prior predictive.

    Parameters come from an adapted importance proposal. A replicate is accepted if its U ties with
    the observed one or, for a continuous U, is among the nearest.
    """

    name = "conditional"
    title = "Conditional predictive check"
    option_names = ("given",)

    def needs_posterior(self, model: Model) -> bool:
        return model.sample_prior is None  # the posterior then supplies the initial draws

    def configure_context(self, context: CheckContext, options: CheckOptions) -> CheckContext:
        given = Statistic(options.given) if callable(options.given) else options.given
        return replace(context, given=given)

    def validate_limits(self, context: CheckContext) -> None:
        if (given := context.given) is not None:
            jax.eval_shape(lambda: evaluate_vector(given, context.model, context.model.y))

    def compute_tails(self, context: CheckContext) -> Tails:
        model = context.model
        if context.given is None:
            raise ValueError("method='conditional' needs given=, the statistic to condition on")
        batch_size = min(_MAX_BATCH_SIZE, max(context.num_draws, _MIN_BATCH_SIZE))
        draws = _draw_initial_params(context, batch_size)
        example = get_first_draw(draws)
        sampling_model = SamplingModel(model, context.quantity, example)
        simulator = ReplicateSimulator(context, example)
        starts = jax.vmap(sampling_model.space.unconstrain)(draws)[:, sampling_model.theta_indices]
        simulate_batch = _make_batch_simulator(
            model, context.given, sampling_model, simulator, starts
        )

        observed_u = evaluate_vector(context.given, model, model.y)
        key = jax.random.fold_in(context.key, RandomStream.REPLICATES)
        adaptation = _adapt_proposal(key, simulate_batch, observed_u, starts)
        sums = _accumulate_weights(
            key, simulate_batch, simulator, adaptation, batch_size, context.num_draws
        )
        tails = _estimate_tails(context, sums)
        tails = tails.with_status(
            flag_status(~adaptation.brackets_observed, Status.FEW_SIMULATIONS)
        )
        observed = simulator.evaluate_observed(sampling_model.params(adaptation.proposal.position))
        return simulator.finalize_tails(tails, jnp.append(observed_u, observed))


def _draw_initial_params(context: CheckContext, count: int) -> Params:
    model = context.model
    if model.sample_prior is None:
        return context.complete_draws(context.select_shuffled_draws(count))
    draws = jax.vmap(model.draw_prior)(context.make_keys(RandomStream.STARTS, count))
    return model.drop_discrete_latents(draws)


def _make_batch_simulator(
    model: Model,
    given: Statistic,
    sampling_model: SamplingModel,
    simulator: ReplicateSimulator,
    starts: Array,
) -> _SimulateBatch:
    """Build the function that simulates one replicate for each row of `starts`."""

    @jax.jit
    def simulate_batch(
        key: Array, proposal: GaussianApproximation, uses_starts: Array
    ) -> _Simulations:
        def simulate_row(keys: Array, start: Array) -> _Simulations:
            position, squared_distance = draw_proposal(keys[0], proposal)
            log_prior = sampling_model.log_prior(position)
            log_weight = log_prior - compute_proposal_log_density(proposal, squared_distance)
            position = jnp.where(uses_starts, start, position)
            log_weight = jnp.where(uses_starts, 0, log_weight)
            dataset, replicated = sampling_model.draw(keys[1], position)
            is_finite = jnp.isfinite(log_weight + position.sum())
            return _Simulations(
                positions=position,
                log_weights=jnp.where(is_finite, log_weight, -jnp.inf),
                replicated_u=evaluate_vector(given, model, dataset.y),
                replicated=replicated,
                observed=simulator.evaluate_observed(sampling_model.params(position)),
            )

        return simulator.map(simulate_row, jax.random.split(key, (len(starts), 2)), starts)

    return simulate_batch


def _adapt_proposal(
    key: Array, simulate_batch: _SimulateBatch, observed_u: Array, starts: Array
) -> _Adaptation:
    """Refit the proposal, round by round, to the simulations whose U is near the observed one."""

    def run_round(index: Array, previous: _Adaptation) -> _Adaptation:
        batch = simulate_batch(jax.random.fold_in(key, index), previous.proposal, index == 0)
        replicated_u = batch.replicated_u
        wide_window, _ = _compute_window(replicated_u, observed_u, _ADAPTATION_ACCEPTANCE)
        log_weights = jnp.where(_is_inside(replicated_u, wide_window), batch.log_weights, -jnp.inf)
        window, brackets_observed = _compute_window(replicated_u, observed_u, _FINAL_ACCEPTANCE)
        half_window, _ = _compute_window(replicated_u, observed_u, _FINAL_ACCEPTANCE, 0.5)
        # The last round only sets the window, for the proposal that it used.
        refitted = _fit_proposal(batch.positions, log_weights)
        is_last_round = index == _NUM_ADAPTATION_ROUNDS - 1
        keeps_previous = is_last_round | ~jnp.isfinite(refitted.factor).all()
        return _Adaptation(
            proposal=jax.tree.map(
                lambda old, new: jnp.where(keeps_previous, old, new), previous.proposal, refitted
            ),
            windows=jnp.stack([window, half_window]).astype(observed_u.dtype),
            max_log_weight=log_weights.max().astype(batch.positions.dtype),
            brackets_observed=brackets_observed,
        )

    # The first round simulates at `starts`, so these values mainly fix shapes and dtypes.
    identity = jnp.eye(starts.shape[1], dtype=starts.dtype)
    initial = _Adaptation(
        proposal=GaussianApproximation(0 * identity[0], identity, identity, jnp.bool_(True)),
        windows=jnp.broadcast_to(observed_u, (2, 2, len(observed_u))),
        max_log_weight=identity[0, 0],
        brackets_observed=jnp.bool_(True),
    )
    return jax.lax.fori_loop(0, _NUM_ADAPTATION_ROUNDS, run_round, initial)


def _accumulate_weights(
    key: Array,
    simulate_batch: _SimulateBatch,
    simulator: ReplicateSimulator,
    adaptation: _Adaptation,
    batch_size: int,
    target_ess: int,
) -> _WeightSums:
    """Simulate until the accepted replicates reach `target_ess`, or the budget is exhausted."""
    max_log_weight = adaptation.max_log_weight
    true = jnp.bool_(True)

    def add_batch(sums: _WeightSums) -> _WeightSums:
        batch_key = jax.random.fold_in(key, _NUM_ADAPTATION_ROUNDS + sums.batch_count)
        batch = simulate_batch(batch_key, adaptation.proposal, ~true)
        is_inside = jax.vmap(_is_inside, (None, 0))(batch.replicated_u, adaptation.windows)
        is_accepted = is_inside & (batch.log_weights > -jnp.inf)
        weights = jnp.where(is_accepted, jnp.exp(batch.log_weights - max_log_weight), 0)
        weights = weights.astype(max_log_weight.dtype)
        replicated = jnp.where(is_accepted[0], batch.replicated, batch.observed)
        comparisons = simulator.compare(replicated, batch.observed)
        is_invalid = is_accepted[0] & jnp.isnan(comparisons)
        return _WeightSums(
            batch_count=sums.batch_count + 1,
            counts=sums.counts + weights[..., None] * (comparisons[:, None] == COMPARISON_VALUES),
            sum_of_squares=sums.sum_of_squares + (weights[0] ** 2).sum(),
            max_weight=jnp.maximum(sums.max_weight, weights.max()),
            has_invalid_replicate=sums.has_invalid_replicate | is_invalid.any(),
        )

    def needs_batch(sums: _WeightSums) -> Array:
        has_budget = sums.batch_count < _MAX_SIMULATIONS_PER_DRAW * target_ess / batch_size
        has_target_ess = sums.counts[0].sum() ** 2 > target_ess * sums.sum_of_squares
        return has_budget & ~has_target_ess

    zero = jnp.zeros_like(max_log_weight)
    counts = jnp.zeros((2, batch_size, len(COMPARISON_VALUES)), max_log_weight.dtype)
    return jax.lax.while_loop(needs_batch, add_batch, _WeightSums(0, counts, zero, zero, False))


def _estimate_tails(context: CheckContext, sums: _WeightSums) -> Tails:
    """Estimate the tails. Their error includes the effect of halving the window, net of noise."""
    total_weight = sums.counts[0].sum()
    tails, half_tails = (
        context.compute_tails_from_counts(counts * total_weight / sums.sum_of_squares)
        for counts in sums.counts
    )
    change = jnp.where(
        tails.upper <= tails.lower, half_tails.upper - tails.upper, half_tails.lower - tails.lower
    )
    change = jnp.where(half_tails.is_bound, 0, jnp.nan_to_num(change))
    change_variance = jnp.nan_to_num(jnp.abs(half_tails.mcse**2 - tails.mcse**2))
    variance = jnp.maximum(change_variance, tails.mcse**2)
    is_significant = change**2 > _MAX_BIAS_STANDARD_ERRORS**2 * variance
    is_biased = (jnp.abs(change) > _MAX_WINDOW_BIAS) & is_significant
    is_empty = ~(total_weight > 0)
    is_degenerate = sums.max_weight**2 > _MAX_SQUARED_WEIGHT_FRACTION * sums.sum_of_squares
    tails = tails._replace(status=tails.status & ~flag_status(is_empty, Status.BAD_REPLICATE))
    # A bias that is quadratic in the window's width is 4/3 of the change.
    bias = 4 / 3 * jnp.sqrt(jnp.maximum(change**2 - change_variance, 0))
    return tails.with_added_error(bias).with_status(
        flag_status(sums.has_invalid_replicate, Status.BAD_REPLICATE)
        | flag_status(is_empty | is_biased, Status.FEW_SIMULATIONS)
        | flag_status(is_degenerate, Status.HEAVY_WEIGHTS)
    )


def _compute_window(
    replicated_u: Array, observed: Array, acceptance: float, scale: float = 1
) -> tuple[Array, Array]:
    """Compute a box around `observed` that contains about `acceptance` of the rows.

    A component with enough ties is matched exactly. `scale` multiplies the width in ranks.

    Returns:
        The low and high bounds, shape (2, components), and whether rows lie on both sides.
    """
    tolerance = get_tie_tolerance(observed)
    fraction_below = (replicated_u < observed - tolerance).mean(0)
    fraction_tied = (jnp.abs(replicated_u - observed) <= tolerance).mean(0)
    half_width = acceptance ** (1 / len(observed)) / 2
    is_exact = _EXACT_MATCH_FACTOR * fraction_tied > half_width
    levels = fraction_below + fraction_tied / 2 + jnp.array([[-half_width], [half_width]]) * scale
    indices = (levels.clip(0, 1) * (len(replicated_u) - 1)).round().astype(int)
    quantiles = jnp.take_along_axis(jnp.sort(replicated_u, 0), indices, 0)
    low, high = jnp.where(is_exact, observed, quantiles)
    is_interior = jnp.minimum(fraction_below, 1 - fraction_below) > half_width / 2
    window = jnp.stack([jnp.fmin(low, observed - tolerance), jnp.fmax(high, observed + tolerance)])
    return window, (is_exact | is_interior).all()


def _is_inside(replicated_u: Array, window: Array) -> Array:
    return ((replicated_u >= window[0]) & (replicated_u <= window[1])).all(1)


def _fit_proposal(positions: Array, log_weights: Array) -> GaussianApproximation:
    """Fit an inflated Gaussian to the rows, with normalised weights truncated at 1 / √count."""
    weights = jax.nn.softmax(log_weights)
    weights = weights.clip(max=(log_weights > -jnp.inf).sum() ** -0.5)
    weights = (weights / weights.sum()).astype(positions.dtype)
    positions = jnp.where(weights[:, None] > 0, positions, 0)
    mean = matmul(weights, positions)
    covariance = matmul((positions - mean).T * weights, positions - mean)
    inflation = 1 + _PROPOSAL_INFLATION / len(mean) ** 0.5
    inverse_factor = compute_inverse_root(inflation * covariance)
    precision = matmul(inverse_factor.T, inverse_factor)
    return GaussianApproximation(mean, jnp.linalg.inv(inverse_factor), precision, jnp.bool_(True))
