"""`vmap` with the batch on the last axis of every intermediate array.

JAX puts the batch first, so a model with ten parameters becomes loops of length ten, which XLA
does not vectorize on a CPU. With the batch last, each operation fills whole vector registers.
"""

import functools
from collections.abc import Callable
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
    get_array_type,
)
from jaxcheck._src.core.types import PyTree
from jaxcheck._src.rewrites.reductions import (
    CALL_BODY_PARAMS,
    ELEMENTWISE_PRIMITIVES,
    REDUCTION_OPERATORS,
)

_MAX_UNROLLED_TERMS = 16  # of a reduction or an inner product


class _Value(NamedTuple):
    array: Array
    is_batched: bool

    def broadcast_to_batch(self, batch_size: int) -> Array:
        """Return the array with a trailing batch axis."""
        if self.is_batched:
            return self.array
        shape = (*jnp.shape(self.array), batch_size)
        return jnp.broadcast_to(jnp.asarray(self.array)[..., None], shape)


def vmap_batch_last[T](fn: Callable[..., T], *args: PyTree) -> T:
    """Compute `jax.vmap(fn)(*args)`. Custom derivatives are lost, so differentiate inside `fn`."""
    leaves = jax.tree.leaves(args)
    batch_size = len(leaves[0])
    first_row = jax.tree.map(lambda x: x[0], args)
    closed_jaxpr, output_shapes = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*first_row)
    inputs = [_Value(jnp.moveaxis(leaf, 0, -1), is_batched=True) for leaf in leaves]
    outputs = _evaluate_jaxpr(closed_jaxpr, inputs, batch_size)
    arrays = [jnp.moveaxis(output.broadcast_to_batch(batch_size), -1, 0) for output in outputs]
    return jax.tree.unflatten(jax.tree.structure(output_shapes), arrays)


def _evaluate_jaxpr(closed_jaxpr: ClosedJaxpr, args: list[_Value], batch_size: int) -> list[_Value]:
    jaxpr = closed_jaxpr.jaxpr
    constants = [_Value(constant, is_batched=False) for constant in closed_jaxpr.consts]
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read_value(atom: Atom) -> _Value:
        if isinstance(atom, Literal):
            return _Value(atom.val, is_batched=False)
        return environment[atom]

    for eqn in jaxpr.eqns:
        operands = [read_value(atom) for atom in eqn.invars]
        is_batched = any(operand.is_batched for operand in operands)
        if is_batched and eqn.primitive.name in CALL_BODY_PARAMS:
            body = eqn.params[CALL_BODY_PARAMS[eqn.primitive.name]]
            outputs = _evaluate_jaxpr(body, operands, batch_size)
        else:
            if is_batched:
                result = _bind_batched(eqn, operands, batch_size)
            else:
                result = bind_equation(eqn, [operand.array for operand in operands])
            arrays = result if eqn.primitive.multiple_results else [result]
            outputs = [_Value(array, is_batched) for array in arrays]
        environment.update(zip(eqn.outvars, outputs, strict=True))
    return [read_value(atom) for atom in jaxpr.outvars]


def _bind_batched(eqn: JaxprEqn, operands: list[_Value], batch_size: int) -> PyTree:
    """Apply `eqn` to operands of which at least one has a trailing batch axis."""
    name = eqn.primitive.name
    first_array = operands[0].array
    output_shape = (*get_array_type(eqn.outvars[0]).shape, batch_size)
    if name in ELEMENTWISE_PRIMITIVES:
        arrays = [
            jnp.broadcast_to(x.broadcast_to_batch(batch_size), output_shape) for x in operands
        ]
        return bind_equation(eqn, arrays)
    if name == "broadcast_in_dim":
        operand_axes = (*eqn.params["broadcast_dimensions"], len(output_shape) - 1)
        return lax.broadcast_in_dim(first_array, output_shape, operand_axes)
    if name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None):
        return first_array.reshape(output_shape)
    if name == "concatenate":
        arrays = [x.broadcast_to_batch(batch_size) for x in operands]
        return lax.concatenate(arrays, eqn.params["dimension"])
    if name in REDUCTION_OPERATORS and len(eqn.params["axes"]) == 1:
        (axis,) = eqn.params["axes"]
        if 0 < first_array.shape[axis] <= _MAX_UNROLLED_TERMS:
            return functools.reduce(REDUCTION_OPERATORS[name], jnp.unstack(first_array, axis=axis))
    if name == "dot_general" and (product := _unroll_matvec(eqn, *operands)) is not None:
        return product
    in_axes = [-1 if x.is_batched else None for x in operands]
    bind_over_batch = jax.vmap(lambda *xs: bind_equation(eqn, list(xs)), in_axes, out_axes=-1)
    return bind_over_batch(*(x.array for x in operands))


def _unroll_matvec(eqn: JaxprEqn, left: _Value, right: _Value) -> Array | None:
    """Multiply an unbatched matrix by a short batched vector; return None for other products."""
    (left_axes, right_axes), (dot_batch_axes, _) = eqn.params["dimension_numbers"]
    vector = left if left.is_batched else right
    matrix = right if left.is_batched else left
    contracted_axes = right_axes if left.is_batched else left_axes
    if dot_batch_axes or len(contracted_axes) != 1 or matrix.is_batched or vector.array.ndim != 2:
        return None
    if not 0 < len(vector.array) <= _MAX_UNROLLED_TERMS:
        return None
    dtype = get_array_type(eqn.outvars[0]).dtype
    columns = jnp.unstack(jnp.asarray(matrix.array, dtype)[..., None], axis=contracted_axes[0])
    return functools.reduce(lax.add, map(jnp.multiply, columns, vector.array.astype(dtype)))
