"""A rewrite of a batched program that XLA compiles to a few vectorized loops.

A block of datasets has arrays shaped (datasets, draws, observations), built by broadcasting far
smaller ones. XLA writes such an array to memory before it sums over the observations, and
recomputes the small arrays, random variates included, for every element. The rewrite avoids both:

- A reduction of an elementwise expression becomes a sum of the expression's slices, so the
  large array is never materialized.
- A small array that is broadcast is computed once, behind an optimization barrier.
- A long reduction becomes a few sums of wide slices, which avoids XLA's slower routines.
- Common subexpressions, such as the random variates that two methods share, are computed once.

Only the order of floating-point additions changes.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcheck._src.compat.jaxpr import (
    Atom,
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    bind_equation,
    describe_literal,
    describe_operation,
    get_array_type,
)
from jaxcheck._src.core.device_config import materialize
from jaxcheck._src.core.types import Shape
from jaxcheck._src.rewrites.interpreter import retrace_body

BinaryOperator = Callable[[Array, Array], Array]

ELEMENTWISE_PRIMITIVES = frozenset(
    """abs add add_any and atan cbrt ceil clamp convert_element_type copy cos digamma div eq erf
    erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt max min
    mul ne neg not or pow rem round rsqrt select_n sign sin sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)

REDUCTION_OPERATORS: dict[str, BinaryOperator] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}

# For each call primitive, the parameter that contains the called program.
CALL_BODY_PARAMS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}

_LOOP_BODY_PARAMS = {"while": "body_jaxpr", "scan": "jaxpr"}

_MIN_OUTPUT_SIZE = 32  # a smaller result has too few elements to vectorize over
_MIN_BROADCAST_FACTOR = 8  # repetitions of an array that justify a barrier
_MAX_MATERIALIZED_SIZE = 2**14  # an array this small costs less to store than to compute in slices
_MAX_OPERATION_COUNT = 80  # slices of a longer expression take minutes to compile
_ROWS_PER_LOOP = 16  # slices of width 1 in one fused loop
_WIDE_SLICES_PER_LOOP = 25
_VECTOR_WIDTH = 16  # elements in the longest vector register; wide slices are a multiple of it


@dataclass(eq=False)
class _Node:
    """A value and, if it can be computed slice by slice, the equation that produced it."""

    value: Array
    eqn: JaxprEqn | None = None
    operands: Sequence["_Node"] = field(default_factory=tuple)
    _flattened_by_axis: dict[int, Array] = field(default_factory=dict)

    def read_row(self, axis: int, index: Array | int) -> Array:
        """Read one index along `axis` contiguously, because a stride prevents vectorization."""
        if axis not in self._flattened_by_axis:
            # Unless it is flattened, XLA turns the transpose into a strided read again.
            flattened = jnp.moveaxis(self.value, axis, 0).ravel()
            self._flattened_by_axis[axis] = materialize(flattened)
        row_size = self.size // self.shape[axis]
        row = lax.dynamic_slice_in_dim(self._flattened_by_axis[axis], index * row_size, row_size)
        return row.reshape(*self.shape[:axis], 1, *self.shape[axis + 1 :])

    @property
    def shape(self) -> Shape:
        return jnp.shape(self.value)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def max_source_size(self) -> int:
        """The size of the largest stored array that a slice has to read."""
        return max(x.max_source_size for x in self.operands) if self.operands else self.size

    @property
    def operation_count(self) -> int:
        """The number of operations that each slice repeats."""
        visited = set()
        pending = [self]
        while pending:
            node = pending.pop()
            if node not in visited and node.eqn is not None:
                visited.add(node)
                pending += node.operands
        return len(visited)

    @functools.cached_property
    def materialized(self) -> "_Node":
        """This value behind a barrier. A broadcast scalar gets none, so XLA can still fold it."""
        if self.max_source_size <= 1:
            return self
        if self.eqn is None:
            return _Node(materialize(self.value))
        return _Node(_materialize_array(self.value))


class _Slice(NamedTuple):
    """`width` elements from `start` along an axis. If `width` is None, the single row `start`."""

    start: Array | int
    width: int | None = None

    def read_from(self, node: _Node, axis: int) -> Array:
        if self.width:
            start = int(self.start)  # only a row can have a traced index
            return lax.slice_in_dim(node.value, start, start + self.width, axis=axis)
        return node.read_row(axis, self.start)


def fuse_reductions(fn: Callable[..., list[Array]], *args: Array) -> list[Array]:
    """Compute `fn(*args)` with the rewrites of the module docstring. Call it while tracing."""
    return _evaluate_fused(jax.make_jaxpr(lambda *xs: fn(*xs))(*args), *args)


def _evaluate_fused(closed_jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
    return [node.value for node in _evaluate_jaxpr(closed_jaxpr, [_Node(x) for x in args], {})]


def _evaluate_jaxpr(
    closed_jaxpr: ClosedJaxpr, args: Sequence[_Node], cache: dict[Hashable, list[_Node]]
) -> list[_Node]:
    """Evaluate a program. `cache` holds the literals and the operations evaluated so far."""
    jaxpr = closed_jaxpr.jaxpr
    environment = dict(zip(jaxpr.constvars, map(_Node, closed_jaxpr.consts), strict=True))
    environment.update(zip(jaxpr.invars, args, strict=True))

    def read_node(atom: Atom) -> _Node:
        if isinstance(atom, Literal):
            return cache.setdefault(describe_literal(atom), [_Node(atom.val)])[0]
        return environment[atom]

    for eqn in jaxpr.eqns:
        operands = [read_node(atom) for atom in eqn.invars]
        if eqn.primitive.name in CALL_BODY_PARAMS:
            body = eqn.params[CALL_BODY_PARAMS[eqn.primitive.name]]
            outputs = _evaluate_jaxpr(body, operands, cache)
        else:
            cache_key = (describe_operation(eqn), *operands)
            if eqn.effects or cache_key not in cache:
                cache[cache_key] = _evaluate_equation(eqn, operands)
            outputs = cache[cache_key]
        environment.update(zip(eqn.outvars, outputs, strict=True))
    return [read_node(atom) for atom in jaxpr.outvars]


def _evaluate_equation(eqn: JaxprEqn, operands: list[_Node]) -> list[_Node]:
    name = eqn.primitive.name
    if name in REDUCTION_OPERATORS and (result := _reduce_node(eqn, operands[0])) is not None:
        return [_Node(result)]
    if name in ELEMENTWISE_PRIMITIVES or name in ("broadcast_in_dim", "transpose"):
        output_size = get_array_type(eqn.outvars[0]).size
        operands = [
            x.materialized if x.size * _MIN_BROADCAST_FACTOR <= output_size else x for x in operands
        ]
        return [_Node(bind_equation(eqn, [x.value for x in operands]), eqn, operands)]
    if name == "erf_inv":  # the expensive step of a normal variate
        return [_Node(_materialize_array(bind_equation(eqn, [operands[0].value])))]
    if name == "optimization_barrier" and len(operands) == 1 and operands[0].eqn is not None:
        return [_Node(_materialize_array(operands[0].value))]

    overrides = {}
    if name in _LOOP_BODY_PARAMS:
        body_param = _LOOP_BODY_PARAMS[name]
        overrides[body_param] = retrace_body(eqn.params[body_param], _evaluate_fused)
    outputs = bind_equation(eqn, [x.value for x in operands], **overrides)
    return [_Node(x) for x in (outputs if eqn.primitive.multiple_results else [outputs])]


def _materialize_array(value: Array) -> Array:
    """Force `value` into memory, flattened if its last axis is too short to vectorize."""
    last_length = next((length for length in reversed(value.shape) if length > 1), _VECTOR_WIDTH)
    if last_length == _VECTOR_WIDTH or last_length >= 2 * _VECTOR_WIDTH:
        return materialize(value)
    return materialize(value.ravel()).reshape(value.shape)


def _reduce_node(eqn: JaxprEqn, node: _Node) -> Array | None:
    """Compute the reduction `eqn` slice by slice, or return None if XLA's is as fast."""
    axes = [axis for axis in eqn.params["axes"] if node.shape[axis] != 1]
    output_shape = get_array_type(eqn.outvars[0]).shape
    if not axes:
        return jnp.reshape(node.value, output_shape)
    if len(axes) > 1 or node.size == 0 or math.prod(output_shape) < _MIN_OUTPUT_SIZE:
        return None
    (axis,) = axes
    operator = REDUCTION_OPERATORS[eqn.primitive.name]
    if node.operation_count > _MAX_OPERATION_COUNT:
        node = _Node(_materialize_array(node.value))
    if node.max_source_size != node.size:
        return _reduce_by_rows(node, axis, operator).reshape(output_shape)
    if node.size <= _MAX_MATERIALIZED_SIZE:
        node = node.materialized
    result = _reduce_by_wide_slices(node, axis, operator)
    return materialize(result.reshape(output_shape))


def _reduce_by_rows(node: _Node, axis: int, operator: BinaryOperator) -> Array:
    """Reduce `axis` to length 1, for a broadcast of smaller arrays that is never materialized."""

    def combine_rows(indices: Iterable[Array | int]) -> Array:
        rows = (_compute_slice(node, axis, _Slice(index), {}) for index in indices)
        return functools.reduce(operator, rows)

    length = node.shape[axis]
    if length <= 2 * _ROWS_PER_LOOP:
        return combine_rows(range(length))
    prefix_length = (length - 1) % _ROWS_PER_LOOP + 1

    def add_group(group_index: Array, total: Array) -> Array:
        indices = (prefix_length + group_index * _ROWS_PER_LOOP + i for i in range(_ROWS_PER_LOOP))
        return operator(total, combine_rows(indices))

    # The prefix is read outside the loop, so that the sources are transposed only once.
    prefix_total = combine_rows(range(prefix_length))
    return lax.fori_loop(0, (length - prefix_length) // _ROWS_PER_LOOP, add_group, prefix_total)


def _reduce_by_wide_slices(node: _Node, axis: int, operator: BinaryOperator) -> Array:
    """Reduce `axis` to length 1 by combining a few wide slices recursively."""
    length = node.shape[axis]
    width = _select_slice_width(length)
    remainder = length % width
    starts = range(0, length - remainder, width)
    slices = (_compute_slice(node, axis, _Slice(start, width), {}) for start in starts)
    total = functools.reduce(operator, slices)
    if width == 1:
        return total
    total = _reduce_by_wide_slices(_Node(materialize(total)), axis, operator)
    if remainder:
        suffix = _Node(_compute_slice(node, axis, _Slice(length - remainder, remainder), {}))
        total = operator(total, _reduce_by_wide_slices(suffix, axis, operator))
    return total


def _select_slice_width(length: int) -> int:
    """Return 1 for a short axis; else a multiple of the vector width, preferably a divisor."""
    if length <= _ROWS_PER_LOOP:
        return 1
    min_width = math.ceil(length / (_VECTOR_WIDTH * _WIDE_SLICES_PER_LOOP)) * _VECTOR_WIDTH
    widths = range(min_width, 2 * min_width, _VECTOR_WIDTH)
    return next((width for width in widths if length % width == 0), min_width)


def _compute_slice(
    node: _Node, axis: int, selection: _Slice, cache: dict[tuple[_Node, int], Array]
) -> Array:
    """Compute a slice of `node` along `axis` from the same slice of its operands."""
    if not node.shape or node.shape[axis] == 1:
        return node.value
    if (node, axis) in cache:
        return cache[node, axis]
    if node.eqn is None:
        result = selection.read_from(node, axis)
    elif node.eqn.primitive.name == "broadcast_in_dim":
        (operand,) = node.operands
        operand_axes = node.eqn.params["broadcast_dimensions"]
        value = operand.value
        if axis in operand_axes:
            value = _compute_slice(operand, operand_axes.index(axis), selection, cache)
        shape = (*node.shape[:axis], selection.width or 1, *node.shape[axis + 1 :])
        result = lax.broadcast_in_dim(value, shape, operand_axes)
    else:
        params = node.eqn.params
        operand_axis = params["permutation"][axis] if "permutation" in params else axis
        slices = [_compute_slice(x, operand_axis, selection, cache) for x in node.operands]
        result = bind_equation(node.eqn, slices)
    cache[node, axis] = result
    return result
