"""Switching to float64 without reusing the arrays that JAX has converted to float32.

`compat.jax_caches` describes the cache that would otherwise return them, in both directions.
"""

import contextlib
import gc
from collections.abc import Iterator

import jax

from jaxcheck._src.compat.jax_caches import evict_all_converted_arrays, evict_converted_arrays
from jaxcheck._src.compat.jaxpr import iterate_nested_constants
from jaxcheck._src.runtime.compilation import Program


@contextlib.contextmanager
def enable_float64(is_enabled: bool = True) -> Iterator[None]:
    """Enable float64 in this thread, and evict the converted arrays on entry and on exit."""
    if jax.config.jax_enable_x64 or not is_enabled:
        yield
        return
    evict_all_converted_arrays()
    try:
        with jax.enable_x64(True):
            yield
    finally:
        evict_all_converted_arrays()


@contextlib.contextmanager
def enable_float64_briefly() -> Iterator[None]:
    """Enable float64, and on exit evict the arrays converted meanwhile, without a heap search.

    The garbage collector is paused, so those arrays are still in its youngest generation.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with jax.enable_x64(True):
            yield
    finally:
        evict_converted_arrays(gc.get_objects(0))
        if was_enabled:
            gc.enable()


def evict_constants(program: Program) -> None:
    """Evict the arrays of one trace, which is far faster than searching the heap for all."""
    evict_converted_arrays([*program.inputs.constants, *iterate_nested_constants(program.jaxpr)])
