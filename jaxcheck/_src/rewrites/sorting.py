"""Faster sorts inside a user's statistic, which dominate the cost of medians and quantiles.

XLA sorts integers on a CPU three to six times faster than floats, whose order must handle NaN. If
only a few of the sorted values are read, each is selected by bisection, and nothing is sorted.
"""

import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.compat.jaxpr import Jaxpr, JaxprEqn, Var, bind_equation, get_array_type
from jaxcheck._src.core.device_config import get_device_config, materialize
from jaxcheck._src.core.types import PyTree
from jaxcheck._src.rewrites.interpreter import Substitution, call_rewritten

_INDEXING_PRIMITIVES = ("gather", "dynamic_slice", "slice")

# With more order statistics or a shorter array, sorting is faster than selection.
_MAX_ORDER_STATISTICS = 8
_MIN_SELECTION_LENGTH = 128

_NUM_SLICES = 16  # added elementwise before a reduction, which XLA vectorizes less well
_MAX_FLOAT32_COUNT = 2**24  # float32 represents the integers up to this exactly


def call_with_fast_sorts(fn: Callable[..., Array], *args: PyTree) -> Array:
    """Compute `fn(*args)`, with floats ordered by their bit patterns. It has no derivative.

    `fn` is called unchanged unless `DeviceConfig.rewrites_sorts` is true.
    """
    if not get_device_config().rewrites_sorts:
        return fn(*args)
    return call_rewritten(_find_sort_substitutions, frozenset({"sort"}), fn, *args)


def _find_sort_substitutions(jaxpr: Jaxpr) -> dict[int, Substitution]:
    substitutions: dict[int, Substitution] = {}
    for index, eqn in enumerate(jaxpr.eqns):
        if not _is_float_sort(eqn):
            continue
        (sorted_var,) = eqn.outvars
        consumers = {
            consumer_index: consumer
            for consumer_index, consumer in enumerate(jaxpr.eqns)
            if any(atom is sorted_var for atom in consumer.invars)
        }
        if _should_use_selection(jaxpr, sorted_var, consumers.values()):
            # `sorted_var` then holds the unsorted keys, from which each consumer selects.
            substitutions[index] = _encode_floats, eqn.invars
            for consumer_index, consumer in consumers.items():
                read_values = functools.partial(_read_order_statistics, consumer)
                substitutions[consumer_index] = read_values, consumer.invars
        else:
            sort_floats = functools.partial(_sort_floats, axis=eqn.params["dimension"])
            substitutions[index] = sort_floats, eqn.invars
    return substitutions


def _is_float_sort(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "sort":
        return False
    return [get_array_type(atom).dtype for atom in eqn.invars] in (["float32"], ["float64"])


def _should_use_selection(jaxpr: Jaxpr, sorted_var: Var, consumers: Collection[JaxprEqn]) -> bool:
    """Return whether `sorted_var` is a long vector of which only a few elements are read."""
    sorted_type = get_array_type(sorted_var)
    if sorted_type.ndim != 1 or sorted_type.size < _MIN_SELECTION_LENGTH:
        return False
    if any(atom is sorted_var for atom in jaxpr.outvars):
        return False
    if any(eqn.primitive.name not in _INDEXING_PRIMITIVES for eqn in consumers):
        return False
    read_counts = [get_array_type(eqn.outvars[0]).size for eqn in consumers]
    return 0 not in read_counts and sum(read_counts) <= _MAX_ORDER_STATISTICS


def _flip_negative_bits(bits: Array) -> Array:
    """Reverse the order of the bit patterns of negative floats. This is its own inverse."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _encode_floats(values: Array) -> Array:
    """Convert floats to integer keys of the same order, with NaN last."""
    integer_info = jnp.iinfo(f"int{8 * values.dtype.itemsize}")
    is_nan = jnp.isnan(values)
    return jnp.where(is_nan, integer_info.max, _flip_negative_bits(values.view(integer_info.dtype)))


def _sort_floats(values: Array, axis: int) -> Array:
    sorted_keys = jax.lax.sort(_encode_floats(values), dimension=axis, is_stable=False)
    return _flip_negative_bits(sorted_keys).view(values.dtype)


def _read_order_statistics(eqn: JaxprEqn, keys: Array, *indices: Array) -> Array:
    """Compute what the indexing equation `eqn` would read from the sorted floats."""
    overrides = {"fill_value": -1} if eqn.primitive.name == "gather" else {}
    ranks = bind_equation(eqn, [jnp.arange(len(keys)), *indices], **overrides)  # -1 if out of range
    selected_keys = jnp.stack([_select_key(keys, rank) for rank in ranks.ravel()])
    dtype = get_array_type(eqn.outvars[0]).dtype
    values = _flip_negative_bits(selected_keys).view(dtype).reshape(ranks.shape)
    fill_value = eqn.params.get("fill_value")
    return jnp.where(ranks < 0, jnp.nan if fill_value is None else fill_value, values)


@jax.jit
def _select_key(keys: Array, rank: Array) -> Array:
    """Find the largest integer that exceeds at most `rank` keys, one bit at a time."""
    integer_info = jnp.iinfo(keys.dtype)
    padded_keys = jnp.pad(keys, (0, -len(keys) % _NUM_SLICES), constant_values=integer_info.max)
    padded_keys = materialize(padded_keys)
    count_dtype = jnp.float32 if len(keys) < _MAX_FLOAT32_COUNT else jnp.int32

    def decide_bit(iteration: Array, lower_bound: Array) -> Array:
        bit_index = (integer_info.bits - 1 - iteration).astype(lower_bound.dtype)
        candidate = lower_bound + (jnp.ones_like(lower_bound) << bit_index)
        slices = jnp.split(padded_keys, _NUM_SLICES)
        counts = sum((key_slice < candidate).astype(count_dtype) for key_slice in slices)
        num_below = jnp.sum(materialize(counts))
        return jnp.where(num_below <= rank, candidate, lower_bound)

    smallest_key = jnp.full((), integer_info.min, keys.dtype)
    return jax.lax.fori_loop(0, integer_info.bits, decide_bit, smallest_key)
