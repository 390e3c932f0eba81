"""Markov chains over the datasets whose statistic lies in a narrow window.

Each chain has a fixed θ and targets p(x | θ) 1[low ≤ T(x) ≤ high]. The level set {x: T(x) = t}
does not depend on θ, so differentiation under the integral gives

    ∇ log p(t | θ) = E[∇ log p(X | θ) | T(X) = t, θ].

The mean score of a chain estimates the right side, however improbable t is under θ.

A sweep draws an auxiliary dataset x' from p(· | θ'), where θ' makes the window typical. Gibbs steps
then exchange independent blocks between x and x'. They leave the joint density
p(x | θ) 1[low ≤ T(x) ≤ high] p(x' | θ') invariant.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.methods.partial.density.base import MapFunction
from jaxcheck._src.methods.partial.density.blocks import (
    IndependentBlocks,
    select_elements,
    update_redrawn_sites,
)
from jaxcheck._src.methods.partial.density.likelihood import Dataset, SamplingModel
from jaxcheck._src.numerics.random import draw_keys_and_uniforms

# A Gibbs step partitions the blocks at random into this many cells that it may exchange, and one
# last cell that it never exchanges.
_NUM_CELLS = 4

# One row for each subset of the cells, as a mask. Row 0 is the empty subset.
_CELL_SUBSETS = np.array(
    [(*mask, False) for mask in itertools.product([False, True], repeat=_NUM_CELLS)]
)

# For each Gibbs step of a sweep, 1 / the fraction of the blocks that it may exchange.
_INVERSE_EXCHANGE_FRACTIONS = np.array([1, 1, 2, 1, 3, 8], np.float32)

# The probability of drawing the auxiliary dataset at θ itself, in case θ' is a poor choice.
_DEFENSIVE_PROBABILITY = 0.25

_MIXED_INITIAL_FRACTION = 0.1  # a chain has mixed if it retains at most this much of its start
_MAX_UNMIXED_CHAIN_FRACTION = 0.1  # at the end of the burn-in
_STUCK_INITIAL_FRACTION = 3 * _MIXED_INITIAL_FRACTION
_MAX_STUCK_CHAIN_FRACTION = 0.05


class LevelSetChains(NamedTuple):
    """The state of the chains, each field with one row for each chain."""

    theta: Array
    auxiliary_theta: Array  # θ': near θ, and such that the window is typical
    low: Array  # the ends of the window
    high: Array
    dataset: Dataset
    t: Array  # the statistic of `dataset`
    initial_fraction: Array  # the expected fraction of the initial dataset that remains


class ScoreSums(NamedTuple):
    """Sums over sweeps of 1, τ, τ², the score and τ × score, where τ is the offset in the bin.

    Each is shaped `(2, num_chains, ...)`: the first half of the sweeps, then the second half.
    """

    num_samples: Array
    tau: Array
    tau_squared: Array
    score: Array
    tau_score: Array

    @classmethod
    def make_zeros(cls, theta: Array) -> "ScoreSums":
        """Create empty sums for chains at the rows of `theta`."""
        scalars = jnp.zeros_like(theta, shape=(2, len(theta)))
        vectors = jnp.stack([theta * 0] * 2)
        return cls(scalars, scalars, scalars, jnp.zeros_like(vectors), jnp.zeros_like(vectors))


class StatisticBin(NamedTuple):
    """The interval of the statistic that one regression covers."""

    center: Array
    half_width: Array

    def compute_offset(self, t: Array) -> Array:
        """Compute τ = (t - center) / half_width, or 0 if the bin is a single value."""
        return jnp.where(self.half_width > 0, (t - self.center) / self.half_width, 0)


class _ExchangeState(NamedTuple):
    """One chain during a sweep. The last two fields have one value for each term."""

    dataset: Dataset
    auxiliary_dataset: Dataset
    t: Array
    log_ratios: Array  # the change in the joint log density if the term is exchanged
    is_exchanged: Array


class _RunState(NamedTuple):
    sweep_index: Array
    num_burn_in: Array
    key: Array
    chains: LevelSetChains
    score_sums: ScoreSums


def run_level_set_chains(
    key: Array,
    sampling_model: SamplingModel,
    blocks: IndependentBlocks,
    statistic_bin: StatisticBin,
    chains: LevelSetChains,
    score_sums: ScoreSums,
    map_fn: MapFunction,
    *,
    max_burn_in: Array | int,
    num_sweeps: Array | int,
) -> tuple[Array, LevelSetChains, ScoreSums, Array]:
    """Run the chains until they have mixed, and then add their scores to `score_sums`.

    The burn-in takes `num_burn_in <= max_burn_in` sweeps. Scores are then recorded for
    `max(num_sweeps, num_burn_in // 2)` sweeps.

    Returns:
        The next key, the chains, the updated sums and `num_burn_in`.
    """

    def count_total_sweeps(num_burn_in: Array) -> Array:
        return num_burn_in + jnp.maximum(num_sweeps, num_burn_in // 2)

    def is_running(state: _RunState) -> Array:
        return state.sweep_index < count_total_sweeps(state.num_burn_in)

    def advance_state(state: _RunState) -> _RunState:
        index, num_burn_in, key, chains, score_sums = state
        is_burn_in = (index == num_burn_in) & (index < max_burn_in)
        unmixed_fraction = (chains.initial_fraction > _MIXED_INITIAL_FRACTION).mean()
        is_burn_in &= unmixed_fraction > _MAX_UNMIXED_CHAIN_FRACTION
        key, chains = _sweep_chains(key, sampling_model, blocks, chains, map_fn)

        def record_scores() -> ScoreSums:
            scores = map_fn(sampling_model.compute_score, chains.theta, chains.dataset)
            increments = _compute_increments(scores, chains.t, statistic_bin)
            half = (2 * index >= num_burn_in + count_total_sweeps(num_burn_in)).astype(int)
            return jax.tree.map(lambda total, x: total.at[half].add(x), score_sums, increments)

        return _RunState(
            sweep_index=index + 1,
            num_burn_in=num_burn_in + is_burn_in,
            key=key,
            chains=chains,
            score_sums=jax.lax.cond(is_burn_in, lambda: score_sums, record_scores),
        )

    state = _RunState(jnp.zeros((), int), jnp.zeros((), int), key, chains, score_sums)
    state = jax.lax.while_loop(is_running, advance_state, state)
    return state.key, state.chains, state.score_sums, state.num_burn_in


def are_chains_stuck(chains: LevelSetChains) -> Array:
    """Return whether too many chains retain a large fraction of their initial dataset."""
    return (chains.initial_fraction > _STUCK_INITIAL_FRACTION).mean() > _MAX_STUCK_CHAIN_FRACTION


def _compute_increments(scores: Array, t: Array, statistic_bin: StatisticBin) -> ScoreSums:
    """Compute one sweep's terms of the sums. A chain with a non-finite value contributes 0."""
    is_finite = jnp.isfinite(scores.sum(1) + t)
    tau = jnp.where(is_finite, statistic_bin.compute_offset(t), 0).astype(scores.dtype)
    scores = jnp.where(is_finite[:, None], scores, 0)
    return ScoreSums(is_finite.astype(scores.dtype), tau, tau**2, scores, tau[:, None] * scores)


def _sweep_chains(
    key: Array,
    sampling_model: SamplingModel,
    blocks: IndependentBlocks,
    chains: LevelSetChains,
    map_fn: MapFunction,
) -> tuple[Array, LevelSetChains]:
    """Apply one sweep to every chain, and return the next key with the new states."""
    num_chains = len(chains.t)
    num_steps = len(_INVERSE_EXCHANGE_FRACTIONS)
    keys, cell_uniforms, chain_uniforms = draw_keys_and_uniforms(
        key, 2 * num_chains + 1, (num_steps, len(blocks.terms)), (num_chains, num_steps + 1)
    )
    block_cells = cell_uniforms * _NUM_CELLS * _INVERSE_EXCHANGE_FRACTIONS[:, None]
    block_cells = block_cells.astype(int).clip(max=_NUM_CELLS)
    cells = jax.tree.map(lambda index: block_cells[:, index], blocks)  # shared by all chains
    subsets = jnp.asarray(_CELL_SUBSETS)

    def sweep_chain(
        auxiliary_key: Array, redraw_key: Array, uniforms: Array, chain: LevelSetChains
    ) -> LevelSetChains:
        is_defensive = uniforms[-1] < _DEFENSIVE_PROBABILITY
        auxiliary_theta = jnp.where(is_defensive, chain.theta, chain.auxiliary_theta)
        auxiliary_dataset, auxiliary_t = sampling_model.draw(auxiliary_key, auxiliary_theta)

        def compute_log_likelihood_ratios(dataset: Dataset) -> Array:
            terms = sampling_model.compute_terms(chain.theta, dataset)
            return terms - sampling_model.compute_terms(auxiliary_theta, dataset)

        log_ratios = jnp.where(
            jnp.isnan(auxiliary_t),
            jnp.nan,
            compute_log_likelihood_ratios(auxiliary_dataset)
            - compute_log_likelihood_ratios(chain.dataset),
        )
        is_exchanged = jnp.zeros(log_ratios.shape, bool)
        state = _ExchangeState(chain.dataset, auxiliary_dataset, chain.t, log_ratios, is_exchanged)
        exchange_blocks = functools.partial(_exchange_blocks, sampling_model, subsets, chain)
        state, _ = jax.lax.scan(exchange_blocks, state, (cells, uniforms[:-1]))
        initial_fraction = chain.initial_fraction * (1 - state.is_exchanged.mean())
        initial_fraction = initial_fraction.astype(chain.initial_fraction.dtype)
        dataset = update_redrawn_sites(
            redraw_key, sampling_model, blocks, chain.theta, state.dataset
        )
        return chain._replace(dataset=dataset, t=state.t, initial_fraction=initial_fraction)

    return keys[0], map_fn(sweep_chain, keys[1::2], keys[2::2], chain_uniforms, chains)


def _exchange_blocks(
    sampling_model: SamplingModel,
    subsets: Array,
    chain: LevelSetChains,
    state: _ExchangeState,
    inputs: tuple[IndependentBlocks, Array],
) -> tuple[_ExchangeState, None]:
    """Apply one Gibbs step, given the cell of each block and a uniform variate as `inputs`.

    Among the subsets of cells whose exchange leaves the statistic in the chain's window, one is
    drawn with probability proportional to the joint density of the two resulting datasets.
    """
    cells, uniform = inputs
    is_in_cell = cells.terms == jnp.arange(_NUM_CELLS + 1)[:, None]
    cell_log_ratios = jnp.where(is_in_cell, state.log_ratios, 0).sum(1)
    log_weights = jnp.where(subsets, cell_log_ratios, 0).sum(1)
    masks = jax.tree.map(lambda cell: subsets[:, cell], cells)

    def evaluate_candidate(mask: Dataset) -> Array:
        candidate = select_elements(mask, state.auxiliary_dataset, state.dataset)
        return sampling_model.evaluate_statistic(candidate)

    # The empty subset is the current state, and is always allowed.
    candidate_t = jax.vmap(evaluate_candidate)(masks.elements).at[0].set(state.t)
    is_allowed = (candidate_t >= chain.low) & (candidate_t <= chain.high)
    is_allowed &= jnp.isfinite(log_weights)
    log_weights = jnp.where(is_allowed, log_weights, -jnp.inf).at[0].set(0)
    cumulative_weights = jnp.exp(log_weights - log_weights.max()).cumsum()
    index = (cumulative_weights > uniform * cumulative_weights[-1]).argmax()
    mask = jax.tree.map(lambda x: x[index], masks)
    next_state = _ExchangeState(
        dataset=select_elements(mask.elements, state.auxiliary_dataset, state.dataset),
        auxiliary_dataset=select_elements(mask.elements, state.dataset, state.auxiliary_dataset),
        t=candidate_t[index],
        log_ratios=jnp.where(mask.terms, -state.log_ratios, state.log_ratios),
        is_exchanged=state.is_exchanged ^ mask.terms,
    )
    return next_state, None
