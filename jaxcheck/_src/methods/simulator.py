"""Simulation of replicates at given parameters, and tail probabilities estimated from them."""

import copy
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxcheck._src.compat.jaxpr import collect_primitives, get_max_array_size
from jaxcheck._src.core.device_config import get_chunk_size
from jaxcheck._src.core.draws import Draws, get_first_draw
from jaxcheck._src.core.model import MAX_FLOAT32_TRIALS
from jaxcheck._src.core.quantities import Bundle, Statistic
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Data, Params, as_float, is_discrete
from jaxcheck._src.inference.base import NUM_CHAINS, WeightedDraws
from jaxcheck._src.methods.base import CheckContext, PyTree
from jaxcheck._src.numerics.control_flow import map_draws
from jaxcheck._src.numerics.mcmc_diagnostics import effective_sample_size
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import (
    COMPARISON_VALUES,
    MAX_REFERENCE_PAIRS,
    Reference,
    Tails,
    compare,
)
from jaxcheck._src.rewrites.samplers import get_unresolved_tail_probability
from jaxcheck._src.rewrites.sorting import call_with_fast_sorts
from jaxcheck._src.runtime.compilation import jit_traced, trace_function
from jaxcheck._src.simulation.context import evaluate_quantity
from jaxcheck._src.simulation.replicates import simulate_and_evaluate

_MAX_ACCURATE_COUNT = 100_000  # JAX's samplers of counts lose accuracy above this

# Probability mass that a float32 sampler cannot reach is ignored up to the first value. Above it,
# a tail probability must be at least the second value times that mass.
_NEGLIGIBLE_TAIL_ERROR = 0.0019
_MIN_TAIL_TO_ERROR_RATIO = 4

_NEGLIGIBLE_WEIGHT = 1e-3  # relative to the mean weight

# This many replicates of a continuous value should span at least this many machine epsilons.
_NUM_ROUNDING_REPLICATES = 3
_MIN_RANGE_EPSILONS = 32

_MEMORY_INTENSIVE_REPEATS = 16


class RepeatedReplicates(NamedTuple):
    """Several replicates at each draw. Each array has leading axes (draws, repeats)."""

    keys: Array
    replicated: Array
    observed: Array


class ReplicateSimulator:
    """A simulator of the test quantity, which traces the user's functions once.

    Args:
        context: The model, the quantity and the settings.
        example: One draw, with the shapes and dtypes of the parameters to simulate at.

    Attributes:
        sorts: Whether simulating and evaluating a replicate includes a sort.
    """

    def __init__(self, context: CheckContext, example: Params) -> None:
        self._context = context
        self._model = context.model
        self._quantity = context.quantity
        self._example = example
        self._traces: dict[Hashable, Partial] = {}

        trace: Any = self._trace_simulation(example).func
        jaxpr = trace.closed.jaxpr
        y, member_values, _ = trace.tree.unflatten(trace.outputs)
        parameter_count = sum(x.size for x in example.values())
        self.has_sort = "sort" in collect_primitives(jaxpr)
        self._elements_per_replicate = max(get_max_array_size(jaxpr), parameter_count)
        self._unresolved_probability = get_unresolved_tail_probability(jaxpr)
        self._is_response_discrete = [is_discrete(x) for x in jax.tree.leaves(y)]
        self._is_member_integer = [is_discrete(x) for x in member_values]
        self._is_integer: Array | bool = self._is_member_integer[0]

    def _trace_simulation(self, example: Params) -> Partial:
        """Return `simulate_and_evaluate` as a cached trace of a key and parameters."""

        def simulate_once(key: Array, params: Params) -> PyTree:
            return simulate_and_evaluate(key, self._model, self._quantity, params)

        signature = tuple(sorted((name, jax.typeof(x)) for name, x in example.items()))
        if signature not in self._traces:
            self._traces[signature] = trace_function(simulate_once, self._context.key, example)
        return self._traces[signature]

    def map[T](self, fn: Callable[..., T], *xs: PyTree, repeats: int = 1) -> T:
        """Compute `vmap(fn)(*xs)` in bounded memory, where `fn` draws `repeats` replicates."""
        chunk_size = get_chunk_size(self._elements_per_replicate * repeats)
        return map_draws(fn, *xs, chunk_size=chunk_size)

    def map_memory_intensive[T](self, fn: Callable[..., T], *xs: PyTree) -> T:
        """Call `map` for a function that stores a few dozen datasets at once."""
        return self.map(fn, *xs, repeats=_MEMORY_INTENSIVE_REPEATS)

    def map_members(self, fn: Callable[..., Tails], *xs: Array) -> Tails:
        """Call `fn(simulator, *xs)` for each member of a bundle, along the last axis of `xs`."""
        if not isinstance(self._quantity, Bundle):
            return fn(self, *xs)

        def call_for_member(is_integer: Array, member_xs: tuple[Array, ...]) -> Tails:
            simulator = copy.copy(self)
            simulator._is_integer = is_integer
            return fn(simulator, *member_xs)

        return jax.vmap(call_for_member, (0, -1))(jnp.asarray(self._is_member_integer), xs)

    def make_key_pairs(self) -> tuple[Array, Array]:
        """Make, for each draw, a key for its parameters and a key for its replicate."""
        context = self._context
        parameter_keys = context.make_keys(RandomStream.PARAMETERS, context.num_draws)
        replicate_keys = context.make_keys(RandomStream.REPLICATES, context.num_draws)
        return parameter_keys, replicate_keys

    def evaluate_observed(self, params: Params) -> Array:
        """Evaluate the quantity on the observed data."""
        return evaluate_quantity(self._quantity, self._model, self._model.y, params)

    def evaluate_dataset(self, y: Data, params: Params) -> Array:
        """Evaluate the quantity on `y`, with any sorts rewritten as for a replicate."""
        evaluate = functools.partial(evaluate_quantity, self._quantity, self._model)
        return call_with_fast_sorts(evaluate, y, params) if self.has_sort else evaluate(y, params)

    def draw_replicate(self, key: Array, params: Params) -> Array:
        """Simulate one dataset at `params`, and return its value of the quantity."""
        return _draw_replicate(self._trace_simulation(params), key, params)

    def compare(self, replicated: Array, observed: Array) -> Array:
        """Call `compare` with the tie tolerance that suits the data and the quantity."""
        is_discrete_valued = any(self._is_response_discrete) or self._is_integer
        return compare(replicated, observed, discrete=is_discrete_valued)

    def estimate_from_independent_draws(
        self, draw_params: Callable[..., Params], *xs: PyTree
    ) -> Tails:
        """Estimate the tails from one replicate at each independent `draw_params(key, *row)`."""

        def draw_pair(params_key: Array, replicate_key: Array, *row: PyTree) -> tuple[Array, Array]:
            params = draw_params(params_key, *row)
            return self.draw_replicate(replicate_key, params), self.evaluate_observed(params)

        def estimate(simulator: ReplicateSimulator, replicated: Array, observed: Array) -> Tails:
            tails = self._context.compute_tails(simulator.compare(replicated, observed))
            return simulator.finalize_tails(tails, observed[0], Reference(observed, replicated))

        replicated, observed = self.map(draw_pair, *self.make_key_pairs(), *xs)
        return self.map_members(estimate, replicated, observed)

    def estimate_at_params(self, params: Params) -> Tails:
        """Estimate the tails with the parameters fixed at one value."""
        return self.estimate_from_independent_draws(lambda _key: params)

    def draw_repeated(self, draws: Params, *, min_repeats: int = 1) -> RepeatedReplicates:
        """Draw about `num_draws` replicates in all, and at least `min_repeats` at each draw."""
        draw_count = len(next(iter(draws.values())))
        repeats = max(math.ceil(self._context.num_draws / draw_count), min_repeats)
        keys = self._context.make_keys(RandomStream.REPLICATES, draw_count * repeats)
        keys = keys.reshape(draw_count, repeats)
        simulation = self._trace_simulation(get_first_draw(draws))
        chunk_size = get_chunk_size(self._elements_per_replicate)
        replicated = _draw_replicate_grid(simulation, keys, draws, chunk_size)
        observed = self._broadcast_observed(draws, replicated.shape)
        return RepeatedReplicates(keys, replicated, observed)

    def _broadcast_observed(self, draws: Params, shape: tuple[int, ...]) -> Array:
        """Evaluate the quantity on the data at each draw; a statistic is evaluated only once."""
        members = self._quantity.members if isinstance(self._quantity, Bundle) else [self._quantity]
        if all(isinstance(member, Statistic) for member in members):
            return jnp.broadcast_to(self.evaluate_dataset(self._model.y, {}), shape)
        values = self.map(functools.partial(self.evaluate_dataset, self._model.y), draws)
        return jnp.broadcast_to(values[:, None], shape)

    def estimate_from_chains(self, draws: Draws) -> Tails:
        """Estimate the tails from Markov chains, with one or more replicates at each draw."""

        def estimate(simulator: ReplicateSimulator, replicated: Array, observed: Array) -> Tails:
            replicated = replicated.reshape(*draws.shape, -1)
            observed = observed.reshape(*draws.shape, -1)
            chain_ess = effective_sample_size((replicated - observed).mean(-1))
            comparisons = simulator.compare(replicated, observed)
            tails = self._context.compute_tails(comparisons, chain_ess=chain_ess)
            return simulator.finalize_tails(tails, observed, Reference(observed, replicated))

        replicates = self.draw_repeated(draws.pool_chains())
        tails = self.map_members(estimate, replicates.replicated, replicates.observed)
        return tails.with_status(jnp.asarray(draws.status))

    def estimate_from_weighted_draws(self, fit: WeightedDraws) -> Tails:
        """Estimate the tails from a fit. The error comes from the variance between its chains."""

        def estimate(simulator: ReplicateSimulator, replicated: Array, observed: Array) -> Tails:
            counts = _count_by_chain(simulator.compare(replicated, observed).T, fit.weights)
            tails = self._context.compute_tails_from_counts(counts, ess=fit.ess)
            tails = simulator.finalize_tails(tails, observed)
            if self._context.is_batched:
                return tails
            pairs: PyTree = Reference(observed[:, 0], replicated[:, 0])
            pairs = fit._replace(values=pairs).resample(min(len(observed), MAX_REFERENCE_PAIRS))
            return tails._replace(reference=pairs.thin())

        replicates = self.draw_repeated(fit.values)
        return self.map_members(estimate, replicates.replicated, replicates.observed)

    def finalize_tails(
        self, tails: Tails, observed: Array, reference: Reference | None = None
    ) -> Tails:
        """Add the diagnostics of the data and of their quantity to `tails`.

        Args:
            tails: The estimated tails.
            observed: The quantity of the observed data, at one or more draws.
            reference: Pairs of observed and replicated values, for plots.

        Returns:
            The tails, which are NaN if the data or `observed` are not finite.
        """
        if reference is not None and not self._context.is_batched:
            tails = tails._replace(reference=reference.thin())
        status = self._diagnose_data(observed)
        if self._unresolved_probability > _NEGLIGIBLE_TAIL_ERROR:
            min_tail = _MIN_TAIL_TO_ERROR_RATIO * self._unresolved_probability
            status |= flag_status(tails.smaller < min_tail, Status.ROUNDING)
        # Every replicate of a count can truly tie; a float that is always 0 may have underflowed.
        is_nonzero_and_discrete = all(self._is_response_discrete) & (observed != 0).all()
        return _apply_status(tails, status, self._is_integer | is_nonzero_and_discrete)

    def _diagnose_data(self, observed: Array) -> Array:
        model = self._model
        status = flag_status(~jnp.isfinite(observed).all(), Status.BAD_STATISTIC)
        for y, is_count in zip(jax.tree.leaves(model.y), self._is_response_discrete, strict=True):
            status |= flag_status(~jnp.isfinite(y).all(), Status.BAD_DATA)
            if is_count:
                status |= flag_status(y.max() > _MAX_ACCURATE_COUNT, Status.LARGE_COUNTS)
        if model.backend.max_trials > MAX_FLOAT32_TRIALS and not jax.config.jax_enable_x64:
            status |= int(Status.LARGE_COUNTS)
        if not all(self._is_response_discrete):
            keys = self._context.make_keys(RandomStream.DIAGNOSTICS, _NUM_ROUNDING_REPLICATES)
            simulation = self._trace_simulation(self._example)
            status |= _diagnose_rounding(simulation, keys, self._example, model.y)
        return status


def _count_by_chain(comparisons: Array, weights: Array) -> Array:
    """Sum the weights by chain and comparison value. `comparisons` has shape (repeats, draws)."""
    # A NaN propagates to every count, unless its weight is negligible: at an extreme draw, a
    # simulated time series can overflow.
    comparisons = jnp.where(jnp.isnan(comparisons) & (weights < _NEGLIGIBLE_WEIGHT), 0, comparisons)
    counts = [((comparisons == value) + 0 * comparisons) * weights for value in COMPARISON_VALUES]
    return jnp.stack([x.reshape(-1, NUM_CHAINS).sum(0) for x in counts], 1)


def _draw_replicate(simulation: Partial, key: Array, params: Params) -> Array:
    def draw_value(key: Array, params: Params) -> Array:
        _, _, value = simulation(key, params)
        return value

    return call_with_fast_sorts(draw_value, key, params)


@jit_traced(3)
def _draw_replicate_grid(simulation: Partial, keys: Array, draws: Params, chunk_size: int) -> Array:
    """Draw a replicate for each of `keys`, which has shape (draws, repeats)."""

    def draw_row(row_keys: Array, params: Params) -> Array:
        return map_draws(
            lambda key: _draw_replicate(simulation, key, params), row_keys, chunk_size=chunk_size
        )

    return map_draws(draw_row, keys, draws, chunk_size=max(chunk_size // keys.shape[1], 1))


@jax.jit
def _apply_status(tails: Tails, status: Array, has_exact_ties: Array) -> Tails:
    is_invalid = (status & int(Status.BAD_DATA | Status.BAD_STATISTIC)) != 0
    tails = tails._replace(
        upper=jnp.where(is_invalid, jnp.nan, tails.upper),
        lower=jnp.where(is_invalid, jnp.nan, tails.lower),
        mcse=jnp.where(is_invalid, jnp.nan, tails.mcse),
        is_bound=tails.is_bound & ~is_invalid,
        status=tails.status & ~flag_status(has_exact_ties, Status.ALL_TIED),
    )
    return tails.with_status(status)


@jit_traced()
def _diagnose_rounding(simulation: Partial, keys: Array, params: Params, observed: Data) -> Array:
    """Flag a continuous response whose variation is mostly near its floating-point resolution."""

    def draw_dataset(key: Array) -> Data:
        y, _, _ = simulation(key, params)
        return y

    is_rounded = jnp.bool_(False)
    replicates = jax.vmap(draw_dataset)(keys)
    for y, data in zip(jax.tree.leaves(replicates), jax.tree.leaves(observed), strict=True):
        if is_discrete(y):
            continue
        value_range = y.max(0) - y.min(0)
        epsilon = max(jnp.finfo(x.dtype).eps for x in (y, as_float(data)))
        is_narrow = value_range < _MIN_RANGE_EPSILONS * epsilon * jnp.abs(y[0])
        votes = jnp.where(value_range > 0, jnp.where(is_narrow, 1, -1), 0)
        is_rounded |= votes.sum() > 0
    return flag_status(is_rounded, Status.ROUNDING)
