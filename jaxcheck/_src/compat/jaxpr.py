"""Inspection and structural comparison of jaxprs, JAX's traced programs.

Other modules import the jaxpr classes from here.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.core import ShapedArray as ShapedArray
from jax.extend.core import ClosedJaxpr as ClosedJaxpr
from jax.extend.core import Jaxpr as Jaxpr
from jax.extend.core import JaxprEqn as JaxprEqn
from jax.extend.core import Literal as Literal
from jax.extend.core import Var as Var
from jax.extend.core import jaxprs_in_params

Atom = Var | Literal  # an operand of an equation

_CUSTOM_DERIVATIVE_PRIMITIVES = ("custom_jvp_call", "custom_vjp_call")


def cache_by_jaxpr[T](fn: Callable[[Jaxpr], T]) -> Callable[[Jaxpr], T]:
    """Memoise `fn` for the lifetime of each jaxpr. JAX reuses the jaxprs of `jit` functions."""
    cache: weakref.WeakKeyDictionary[Jaxpr, T] = weakref.WeakKeyDictionary()

    @functools.wraps(fn)
    def wrapper(jaxpr: Jaxpr) -> T:
        if jaxpr not in cache:
            cache[jaxpr] = fn(jaxpr)
        return cache[jaxpr]

    return wrapper


def bind_equation(equation: JaxprEqn, operands: Sequence[object], **changes: object) -> Any:
    """Apply the primitive of `equation` to `operands`, with `changes` overriding its parameters.

    Returns:
        A list of arrays if the primitive has multiple results, and otherwise one array.
    """
    with equation.ctx.manager:
        params = equation.primitive.get_bind_params(equation.params | changes)
        return equation.primitive.bind(*operands, **params)


def evaluate_jaxpr(jaxpr: Jaxpr, constants: Sequence[object], *args: object) -> list[Any]:
    """Compute the flattened outputs of `jaxpr`, given its constants and flattened arguments."""
    return jax.core.eval_jaxpr(jaxpr, constants, *args)


def eliminate_dead_code(jaxpr: Jaxpr, is_output_used: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Return the part of `jaxpr` that computes the used outputs, and which inputs it reads."""
    # Imported on use, so that `import jaxcheck` works if JAX moves it.
    from jax.interpreters.partial_eval import dce_jaxpr

    return dce_jaxpr(jaxpr, is_output_used)


def get_array_type(atom: Atom) -> ShapedArray:
    """Return the shape and the dtype of a variable or a literal that holds an array."""
    return cast(ShapedArray, atom.aval)


def get_function_name(jaxpr: Jaxpr) -> str:
    """Return the name of the function that was traced to `jaxpr`."""
    return jaxpr.debug_info.func_name


def iterate_bodies(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """Yield the programs that `equation` calls, such as a loop's body and its condition."""
    return jaxprs_in_params(equation.params)


def _iterate_subjaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    for equation in jaxpr.eqns:
        yield from iterate_bodies(equation)


def iterate_nested_constants(jaxpr: Jaxpr) -> Iterator[object]:
    """Yield the constants that the jaxprs nested in `jaxpr` close over, at any depth."""
    for subjaxpr in _iterate_subjaxprs(jaxpr):
        yield from getattr(subjaxpr, "consts", ())
        yield from iterate_nested_constants(subjaxpr)


@cache_by_jaxpr
def collect_primitives(jaxpr: Jaxpr) -> frozenset[str]:
    """Return the names of the primitives in `jaxpr`, at any depth."""
    names = frozenset(equation.primitive.name for equation in jaxpr.eqns)
    return names.union(*map(collect_primitives, _iterate_subjaxprs(jaxpr)))


@cache_by_jaxpr
def get_max_array_size(jaxpr: Jaxpr) -> int:
    """Return the number of elements in the largest array that `jaxpr` computes, at any depth."""
    sizes = (getattr(var.aval, "size", 1) for equation in jaxpr.eqns for var in equation.outvars)
    return max([1, *sizes, *map(get_max_array_size, _iterate_subjaxprs(jaxpr))])


@cache_by_jaxpr
def has_nested_constants(jaxpr: Jaxpr) -> bool:
    """Return whether any jaxpr nested in `jaxpr` closes over constant arrays."""
    return any(
        subjaxpr.constvars or has_nested_constants(subjaxpr)
        for subjaxpr in _iterate_subjaxprs(jaxpr)
    )


class _CachedHashTuple(tuple):
    """A tuple that computes its hash only once."""

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


@cache_by_jaxpr
def describe_jaxpr(jaxpr: Jaxpr) -> tuple[Hashable, ...]:
    """Return a key that is equal only for jaxprs that compute the same function.

    The function's arguments are the constants and the inputs, so the key omits their values.
    """
    variable_indices: dict[Var, int] = {}

    def describe_atom(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return describe_literal(atom)
        return atom.aval, variable_indices.setdefault(atom, len(variable_indices))

    def describe_equation(equation: JaxprEqn) -> Hashable:
        atoms = [*equation.invars, *equation.outvars]
        return describe_operation(equation), tuple(map(describe_atom, atoms))

    inputs = tuple(map(describe_atom, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(map(describe_equation, jaxpr.eqns))
    outputs = tuple(map(describe_atom, jaxpr.outvars))
    return _CachedHashTuple((inputs, equations, outputs))


def describe_literal(literal: Literal) -> tuple[Hashable, ...]:
    """Return a key that is equal only for literals of the same type and value."""
    return literal.aval, get_bytes(literal.val)


def describe_operation(equation: JaxprEqn) -> tuple[Hashable, ...]:
    """Return a key that is equal only for equations that apply the same function to operands."""
    if equation.primitive.name in _CUSTOM_DERIVATIVE_PRIMITIVES:
        # The derivative rules are new objects in each trace, so they are omitted.
        return equation.primitive, _describe_parameter(equation.params["call_jaxpr"])
    parameters = ((name, _describe_parameter(value)) for name, value in equation.params.items())
    return equation.primitive, *parameters


def _describe_parameter(value: object) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return describe_jaxpr(value.jaxpr), tuple(map(get_bytes, value.consts))
    if isinstance(value, Jaxpr):
        return describe_jaxpr(value)
    if isinstance(value, tuple | list):
        return tuple(map(_describe_parameter, value))
    return value


def get_bytes(array: object) -> bytes:
    """Return the bytes of an array or a random key."""
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()


def to_shape_dtype(aval: Any) -> jax.ShapeDtypeStruct:
    """Convert the abstract value of an array to an argument for tracing."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def find_dependencies[K](
    fn: Callable[..., Mapping[K, object]], *args: object
) -> tuple[list[Any], dict[K, set[int]]]:
    """Find the arrays that each output of `fn(*args)` depends on.

    Args:
        fn: A function that returns a dict with sortable keys and one array for each key.
        *args: The pytrees to trace `fn` with.

    Returns:
        The leaves of `args` followed by the constants that `fn` closes over, and for each output
        the indices in that list of the arrays that it depends on.
    """
    # The lambda is a new object, so JAX cannot return a cached trace of `fn`.
    closed_jaxpr, outputs = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
    leaves = jax.tree.leaves(args)

    def evaluate_trace(inputs: list[object], constants: list[object]) -> list[object]:
        return evaluate_jaxpr(closed_jaxpr.jaxpr, constants, *inputs)

    # In this jaxpr the constants are inputs too, so dead code elimination reports their use.
    jaxpr = jax.make_jaxpr(evaluate_trace)(leaves, closed_jaxpr.consts).jaxpr
    names = sorted(outputs)
    dependencies = {}
    for name in names:
        _, used_inputs = eliminate_dead_code(jaxpr, [name == other for other in names])
        dependencies[name] = {index for index, is_used in enumerate(used_inputs) if is_used}
    return [*leaves, *closed_jaxpr.consts], dependencies
