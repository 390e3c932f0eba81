"""The blocks of a dataset that are independent given θ: p(x | θ) = ∏_b p(x_b | θ).

A block is one observation or, with `redraw`, one group's redrawn values and its observations.
If two datasets exchange blocks, their log densities exchange the terms of those blocks. The
level-set chains rely on this, so it is verified on simulated datasets.
"""

import math
from typing import NamedTuple

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.methods.partial.density.likelihood import Dataset, SamplingModel, flatten_tree
from jaxcheck._src.numerics.random import draw_keys_and_uniforms

_NUM_EXAMPLE_PAIRS = 16  # pairs of datasets on which the blocks are inferred and verified
_TERM_TOLERANCE = 1e-5  # relative and absolute, between terms that should be equal

# The scale of the proposal in each Metropolis step for the redrawn values.
_PROPOSAL_SCALES = np.array([2, 0.7, 0.7, 0.2], np.float32)


class IndependentBlocks(NamedTuple):
    """One value, usually the block index, for each element of x and each term of log p(x | θ)."""

    elements: Dataset
    terms: Array


class _MetropolisState(NamedTuple):
    dataset: Dataset
    log_densities: Array  # of each block


def find_independent_blocks(
    sampling_model: SamplingModel, theta: Array, examples: Dataset
) -> IndependentBlocks:
    """Assign a block index to each element and each term, and verify the assignment.

    Args:
        sampling_model: The family of distributions.
        theta: The parameters at which `examples` were drawn.
        examples: At least `2 * _NUM_EXAMPLE_PAIRS` datasets, along the leading axis.

    Returns:
        The block indices. If the verification fails, as it does for a time series, the whole
        dataset is block 0.
    """
    originals = jax.tree.map(lambda x: x[0:_NUM_EXAMPLE_PAIRS], examples)
    donors = jax.tree.map(lambda x: x[_NUM_EXAMPLE_PAIRS : 2 * _NUM_EXAMPLE_PAIRS], examples)
    example = jax.tree.map(lambda x: x[0], originals)
    term_shapes = jax.eval_shape(sampling_model.compute_pointwise_terms, theta, example)
    single_block = IndependentBlocks(
        _make_zero_indices(example), flatten_tree(_make_zero_indices(term_shapes))
    )
    if not _are_terms_aligned(term_shapes, example):
        return single_block

    def compute_terms(datasets: Dataset) -> Array:
        return jax.vmap(sampling_model.compute_terms, (None, 0))(theta, datasets)

    original_terms = compute_terms(originals)
    donor_terms = compute_terms(donors)
    if sampling_model.model.backend.redrawn:
        # The group index of each redrawn term. That of each response term is unknown: -1.
        groups = Dataset(
            jax.tree.map(lambda x: jnp.full(x.shape, -1), term_shapes.y),
            jax.tree.map(_make_row_indices, term_shapes.redrawn),
        )

        def infer_index_bit(bit: Array) -> Array:
            """Set `bit` for the terms that change with the groups whose index has that bit."""
            mask = jax.tree.map(lambda index: (index >= 0) & (index >> bit & 1 == 1), groups)
            mixed = select_elements(_broadcast_to_elements(mask, example), donors, originals)
            return ~_are_terms_close(compute_terms(mixed), original_terms) << bit

        num_groups = max(math.prod(x.shape[:1]) for x in jax.tree.leaves(term_shapes.redrawn))
        indices = jax.vmap(infer_index_bit)(jnp.arange(num_groups.bit_length())).sum(0)
        indices = jnp.where(flatten_tree(groups) < 0, indices, flatten_tree(groups))
    else:
        indices = jnp.arange(original_terms.shape[1])
    _, unflatten = jax.flatten_util.ravel_pytree(_make_zero_indices(term_shapes))
    blocks = IndependentBlocks(_broadcast_to_elements(unflatten(indices), example), indices)

    def is_exchange_consistent(bit: Array) -> Array:
        """Return whether exchanging the blocks whose index has `bit` exchanges their terms."""
        mask = jax.tree.map(lambda index: index >> bit & 1 == 1, blocks)
        mixed_terms = compute_terms(select_elements(mask.elements, donors, originals))
        expected_terms = jnp.where(mask.terms, donor_terms, original_terms)
        return _are_terms_close(mixed_terms, expected_terms).all()

    is_verified = jax.lax.map(is_exchange_consistent, jnp.arange(len(indices).bit_length())).all()
    return jax.tree.map(lambda a, b: jnp.where(is_verified, a, b), blocks, single_block)


def update_redrawn_sites(
    key: Array,
    sampling_model: SamplingModel,
    blocks: IndependentBlocks,
    theta: Array,
    dataset: Dataset,
) -> Dataset:
    """Apply random-walk Metropolis steps that target p(z_b | y_b, θ) in each block b.

    A proposal adds a multiple of the difference between two draws from p(z | θ), so it is
    symmetric. The responses, and therefore the statistic, do not change.
    """
    model = sampling_model.model
    backend = model.backend
    if not backend.redrawn:
        return dataset
    params = sampling_model.params(theta)
    num_terms = len(blocks.terms)
    keys, uniforms = draw_keys_and_uniforms(key, 2, (len(_PROPOSAL_SCALES), 2, num_terms))
    prior_pair = jax.vmap(lambda key: backend.redraw(key, params, *model.inputs))(keys)

    def compute_block_log_densities(dataset: Dataset) -> Array:
        supports = backend.get_supports(model, params | dataset.redrawn)
        terms = sampling_model.compute_pointwise_terms(theta, dataset)
        redrawn_terms = {
            name: jnp.where(supports[name](value), terms.redrawn[name], -jnp.inf)
            for name, value in dataset.redrawn.items()
        }
        return jax.ops.segment_sum(flatten_tree((terms.y, redrawn_terms)), blocks.terms, num_terms)

    def apply_step(
        state: _MetropolisState, inputs: tuple[Array, Array]
    ) -> tuple[_MetropolisState, None]:
        scale, (size_uniforms, acceptance_uniforms) = inputs
        step_sizes = scale * (2 * size_uniforms - 1)
        redrawn = {}
        for name, value in state.dataset.redrawn.items():
            element_step_sizes = step_sizes[blocks.elements.redrawn[name]]
            difference = prior_pair[name][0] - prior_pair[name][1]
            redrawn[name] = value + (element_step_sizes * difference).astype(value.dtype)
        proposal = Dataset(state.dataset.y, redrawn)
        log_densities = compute_block_log_densities(proposal)
        is_accepted = jnp.log(acceptance_uniforms) < log_densities - state.log_densities
        mask = jax.tree.map(lambda index: is_accepted[index], blocks.elements)
        next_state = _MetropolisState(
            select_elements(mask, proposal, state.dataset),
            jnp.where(is_accepted, log_densities, state.log_densities),
        )
        return next_state, None

    state = _MetropolisState(dataset, compute_block_log_densities(dataset))
    state, _ = jax.lax.scan(apply_step, state, (jnp.asarray(_PROPOSAL_SCALES), uniforms))
    return state.dataset


def select_elements(mask: Dataset, on_true: Dataset, on_false: Dataset) -> Dataset:
    """Take the elements of `on_true` where `mask` is set, and those of `on_false` elsewhere."""
    return jax.tree.map(jnp.where, mask, on_true, on_false)


def _are_terms_close(a: Array, b: Array) -> Array:
    """Return for each term whether it agrees in every example."""
    return jnp.isclose(a, b, rtol=_TERM_TOLERANCE, atol=_TERM_TOLERANCE).all(0)


def _make_zero_indices(shapes: Dataset) -> Dataset:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, int), shapes)


def _make_row_indices(x: jax.ShapeDtypeStruct) -> Array:
    return jax.lax.broadcasted_iota(int, x.shape, 0) if x.shape else jnp.zeros((), int)


def _are_terms_aligned(terms: Dataset, dataset: Dataset) -> bool:
    """Return whether each term belongs to one element, or to one row, of `dataset`."""
    if len({jax.tree.structure(terms), jax.tree.structure(dataset)}) > 1:
        return False
    pairs = zip(jax.tree.leaves(terms), jax.tree.leaves(dataset), strict=True)
    return all(term.shape == value.shape[: term.ndim] for term, value in pairs)


def _broadcast_to_elements(term_values: Dataset, dataset: Dataset) -> Dataset:
    """Repeat the value of each term for every element of its row."""
    return jax.tree.map(
        lambda term, value: jax.lax.broadcast_in_dim(term, value.shape, tuple(range(term.ndim))),
        term_values,
        dataset,
    )
