"""Detection of out-of-range and positional indices in the user's functions.

JAX clamps an index that is out of range, where NumPy raises.
"""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import GatherScatterMode

from jaxcheck._src.compat.jaxpr import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    bind_equation,
    collect_primitives,
    get_array_type,
    iterate_bodies,
)
from jaxcheck._src.rewrites.interpreter import Substitution, call_rewritten
from jaxcheck._src.runtime.compilation import Program, run_compiled

_INDEXED_READS = frozenset({"gather", "dynamic_slice"})

_SELECTIONS = _INDEXED_READS | {"slice"}

_ORDERINGS = frozenset({"sort", "top_k", "argmax", "argmin"})

OUT_OF_RANGE = (
    "an index that is out of range, which JAX replaces by the nearest valid one; indices start "
    "at 0, so subtract 1 from codes that start at 1"
)


def find_out_of_range_reads[T](fn: Callable[..., T], *args: object) -> T | None:
    """Find the outputs of `fn(*args)` that an out-of-range index changes.

    A read whose value is masked or discarded does not count.

    Returns:
        A boolean in the place of each output, or None if `fn` has no indexed read.
    """

    def compare(*args: object) -> T:
        outputs = [call_rewritten(_make_rule(fill), _INDEXED_READS, fn, *args) for fill in (0, 1)]
        return jax.tree.map(lambda a, b: ~jnp.isclose(a, b, 1e-6, 0, True).all(), *outputs)

    if _INDEXED_READS.isdisjoint(collect_primitives(Program(fn, *args).jaxpr)):
        return None
    return run_compiled(compare, *args)


def _make_rule(fill: int) -> Callable[[Jaxpr], dict[int, Substitution]]:
    """Make a rewrite rule under which out-of-range reads give `fill`."""

    def find_swaps(jaxpr: Jaxpr) -> dict[int, Substitution]:
        return {
            index: (functools.partial(_read_or_fill, eqn, fill), eqn.invars)
            for index, eqn in enumerate(jaxpr.eqns)
            if _is_unchecked_read(eqn)
        }

    return find_swaps


def _is_unchecked_read(eqn: JaxprEqn) -> bool:
    """An explicit mode, such as "clip" or "fill", says that the index may be out of range."""
    mode = eqn.params.get("mode", GatherScatterMode.PROMISE_IN_BOUNDS)
    is_read = eqn.primitive.name in _INDEXED_READS and mode == GatherScatterMode.PROMISE_IN_BOUNDS
    return is_read and not jnp.issubdtype(get_array_type(eqn.outvars[0]).dtype, jax.dtypes.extended)


def _read_or_fill(eqn: JaxprEqn, fill: int, operand: Array, *indices: Array) -> Array:
    fill_value = np.asarray(fill, operand.dtype)
    if eqn.primitive.name == "gather":
        mode = GatherScatterMode.FILL_OR_DROP
        return bind_equation(eqn, [operand, *indices], mode=mode, fill_value=fill_value.item())
    limits = np.subtract(operand.shape, eqn.params["slice_sizes"]).tolist()
    is_inside = [(start >= 0) & (start <= end) for start, end in zip(indices, limits, strict=True)]
    return jnp.where(
        jnp.asarray(is_inside).all(), bind_equation(eqn, [operand, *indices]), fill_value
    )


def selects_fixed_rows(fn: Callable[[object], Array], y: object) -> bool:
    """Return whether `fn` selects rows of `y` by absolute position, as `y[:10]` and `y[3]` do.

    Such a selection stays the same when the number of rows doubles. Lags, selections from the
    end, and selections of sorted values do not count.
    """

    def trace_selections(factor: int) -> set[Hashable]:
        def resize(x: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((factor * len(x), *x.shape[1:]), x.dtype)

        def call_inlined(y: object) -> Array:
            return call_rewritten(lambda _: {}, _SELECTIONS, fn, y)

        return _find_row_selections(jax.make_jaxpr(call_inlined)(jax.tree.map(resize, y)).jaxpr)

    return not trace_selections(1).isdisjoint(trace_selections(2))


def _find_row_selections(jaxpr: Jaxpr) -> set[Hashable]:
    """Describe each selection from an array that is in the row order of the inputs."""
    row_count = get_array_type(jaxpr.invars[0]).shape[0]
    in_row_order = set(jaxpr.invars)
    reordered: set[Var] = set()
    selections: set[Hashable] = set()
    for eqn in jaxpr.eqns:
        inputs = [x for x in eqn.invars if not isinstance(x, Literal)]
        inner = [collect_primitives(x) for x in iterate_bodies(eqn)]
        names = frozenset({eqn.primitive.name}).union(*inner)
        if names & _ORDERINGS or reordered.intersection(inputs):
            reordered.update(eqn.outvars)
        elif in_row_order.intersection(inputs):
            in_row_order.update(eqn.outvars)
            is_selection = eqn.primitive.name in _SELECTIONS and inputs[0] in in_row_order
            if is_selection and get_array_type(inputs[0]).shape[:1] == (row_count,):
                output_shape = get_array_type(eqn.outvars[0]).shape
                selections.add((eqn.params.get("start_indices"), output_shape))
    return selections
