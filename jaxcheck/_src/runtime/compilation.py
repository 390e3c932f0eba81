"""A compilation cache whose key is the traced program.

`jax.jit` keys its cache on a function's identity: a new closure recompiles, and a changed notebook
global does not. Here each call is traced again, so an outdated executable is never reused.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array
from jax.stages import Compiled
from jax.tree_util import Partial, PyTreeDef

from jaxcheck._src.compat.jaxpr import (
    ClosedJaxpr,
    Jaxpr,
    collect_primitives,
    describe_jaxpr,
    evaluate_jaxpr,
    get_bytes,
    get_max_array_size,
    has_nested_constants,
    to_shape_dtype,
)
from jaxcheck._src.core.device_config import CompilerOptions, get_device_config
from jaxcheck._src.core.types import PyTree, is_traced, is_tracing
from jaxcheck._src.runtime.eviction import record_shapes

# Without loops, optimizing for arrays of up to this many elements costs more than it saves.
_MAX_UNOPTIMIZED_SIZE = 2**16

# A large executable uses 100 MB and over 1,000 memory maps, of which Linux allows 65,000.
_MAX_CACHED_EXECUTABLES = 16
_MAX_CACHED_TRACES = 32


class ProgramInputs(NamedTuple):
    """The arrays that a traced function closed over, and its flattened arguments."""

    constants: list[Array]
    args: list[Array]


class Program:
    """The trace of `fn(*args)`, as a function of its constants and flattened arguments.

    Attributes:
        jaxpr: The operations.
        inputs: The values that the function was traced with.
        outputs: Shape and dtype of each flattened output.
        output_tree: Structure of the function's result.
        is_traced: Whether the call is inside a JAX transformation such as `jit` or `vmap`.
    """

    def __init__(self, fn: Callable[..., PyTree], *args: PyTree) -> None:
        closed_jaxpr, output_shapes = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
        self.jaxpr = closed_jaxpr.jaxpr
        self.outputs, self.output_tree = jax.tree.flatten(output_shapes)
        self.inputs = ProgramInputs(list(closed_jaxpr.consts), jax.tree.leaves(args))
        self.is_traced = is_traced(self.inputs) or is_tracing()

    def __call__(self, constants: list[Array], args: list[Array]) -> list[Array]:
        return evaluate_jaxpr(self.jaxpr, constants, *args)

    def fingerprint(self, *arrays: PyTree) -> str:
        """Hash the operations, the constants and `arrays`, identically in every process."""
        operations = re.sub(" at 0x[0-9a-f]+", "", repr(describe_jaxpr(self.jaxpr)))
        digest = hashlib.sha256(operations.encode())
        for array in jax.tree.leaves((self.inputs.constants, arrays)):
            digest.update(get_bytes(array))
        return digest.hexdigest()

    def get_executable(self, build: Callable[[], Compiled], settings: Hashable) -> Compiled:
        """Return the executable for these operations and `settings`; call `build` on a cache miss.

        The cache holds no trace. While a trace is alive, JAX 0.12 reuses its float32 copy of each
        NumPy array in it, even after the user has modified the array.
        """
        cache_key = (describe_jaxpr(self.jaxpr), jax.config.jax_enable_x64, settings)
        slot = _get_executable_slot(cache_key)
        if not slot:
            record_shapes(frozenset(jax.typeof(arg).shape for arg in self.inputs.args))
            slot.append(build())
        return slot[0]


@dataclass(frozen=True, eq=False)
class TracedFunction:
    """A trace that takes its constants as the first argument. It is compared by identity.

    Attributes:
        closed: The operations.
        outputs: Shape and dtype of each flattened output.
        tree: Structure of the result.
        is_cached: Whether equal traces share this instance.
    """

    closed: ClosedJaxpr
    outputs: list[jax.ShapeDtypeStruct]
    tree: PyTreeDef
    is_cached: bool

    def __call__(self, constants: list[Array], *args: PyTree) -> PyTree:
        leaves = jax.tree.leaves((constants, args))
        outputs = evaluate_jaxpr(self.closed.jaxpr, self.closed.consts, *leaves)
        return self.tree.unflatten(outputs)


def run_compiled[T](fn: Callable[..., T], *args: PyTree) -> T:
    """Compute `jax.jit(fn)(*args)`, with the executable cached by what `fn` computes."""
    return execute_program(Program(fn, *args))


def execute_program(program: Program) -> PyTree:
    """Run `program` on the arguments that it was traced with."""
    if program.is_traced:
        return jax.tree.unflatten(program.output_tree, program(*program.inputs))

    def compile_program() -> Compiled:
        options = dict(_select_compiler_options(program.jaxpr))
        return jax.jit(lambda *xs: program(*xs)).lower(*program.inputs).compile(options)

    shardings = tuple(getattr(x, "sharding", None) for x in jax.tree.leaves(program.inputs))
    executable = program.get_executable(compile_program, shardings)
    return jax.tree.unflatten(program.output_tree, executable(*program.inputs))


def trace_function(fn: Callable[..., PyTree], *args: PyTree) -> Partial:
    """Trace `fn` for arguments of these types, and return the trace as a callable pytree.

    Its leaves are the constants of `fn`, and it has no derivative. A function under `jit_traced`
    that receives it is traced again only if the operations differ.
    """
    program = Program(fn, *args)
    # The cache must hold none of the user's arrays; see `Program.get_executable`.
    is_cached = not has_nested_constants(program.jaxpr)
    slot: list[TracedFunction] = []
    if is_cached:
        slot = _get_trace_slot((describe_jaxpr(program.jaxpr), program.output_tree))
    if not slot:
        input_types = jax.tree.map(lambda x: to_shape_dtype(jax.typeof(x)), program.inputs)
        closed_jaxpr = jax.make_jaxpr(lambda *xs: program(*xs))(*input_types)
        slot.append(TracedFunction(closed_jaxpr, program.outputs, program.output_tree, is_cached))
    return Partial(slot[0], program.inputs.constants)


def jit_traced[T](*static_argnums: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Create a `jax.jit` decorator for a function whose first argument is from `trace_function`.

    If that trace is not cached, the function is called without `jit`.
    """

    def decorate(fn: Callable[..., T]) -> Callable[..., T]:
        jitted_fn = jax.jit(fn, static_argnums=static_argnums)

        def call_function(traced_fn: PyTree, *args: PyTree) -> T:
            selected_fn = jitted_fn if traced_fn.func.is_cached else fn
            return selected_fn(traced_fn, *args)

        return call_function

    return decorate


def _select_compiler_options(jaxpr: Jaxpr) -> CompilerOptions:
    config = get_device_config(jax.default_backend())  # where `execute_program` runs
    has_loops = not collect_primitives(jaxpr).isdisjoint({"while", "scan"})
    if has_loops or get_max_array_size(jaxpr) > _MAX_UNOPTIMIZED_SIZE:
        return config.default_compiler_options
    return config.small_compiler_options


# A slot is a list that is empty until the caller appends the value for `cache_key`.
@functools.lru_cache(maxsize=_MAX_CACHED_EXECUTABLES)
def _get_executable_slot(cache_key: Hashable) -> list[Compiled]:
    return []


@functools.lru_cache(maxsize=_MAX_CACHED_TRACES)
def _get_trace_slot(cache_key: Hashable) -> list[TracedFunction]:
    return []
