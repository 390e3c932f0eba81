"""Selective eviction from two of JAX's caches, for which it has no public API.

- The traces and executables of `jit` functions. `jax.clear_caches` clears those of every function,
  so the user's would compile again too.
- The copies of NumPy arrays that were converted to the default precision. While a trace holds such
  a copy, JAX 0.12 reuses it whatever `jax_enable_x64` is, and `jax.clear_caches` does not remove
  it. An entry is removed by the callback of a weak reference to its copy.
"""

import gc
import weakref
from collections.abc import Iterable

import jax
import numpy as np

_JIT_FUNCTION_TYPE: type = type(jax.jit(lambda: None))


def clear_jit_caches(module_prefixes: tuple[str, ...]) -> None:
    """Clear the cache of each `jit` function whose module starts with one of `module_prefixes`."""
    # JAX has no registry of its `jit` functions, but each one refers to its type.
    for referrer in gc.get_referrers(_JIT_FUNCTION_TYPE):
        is_jit_function = type(referrer) is _JIT_FUNCTION_TYPE
        if is_jit_function and str(referrer.__module__).startswith(module_prefixes):
            referrer.clear_cache()


def evict_all_converted_arrays() -> None:
    """Search the heap for the converted arrays, and evict each of them."""
    evict_converted_arrays(gc.get_referrers(*_get_converted_types()))  # instances refer to types


def evict_converted_arrays(objects: Iterable[object]) -> None:
    """Evict the converted arrays among `objects`, and ignore the other objects."""
    converted_types = set(_get_converted_types())
    for array in objects:
        if type(array) not in converted_types:
            continue
        for reference in weakref.getweakrefs(array):
            callback = reference.__callback__
            if type(callback).__module__ == "nanobind":  # JAX's, and not another library's
                callback(reference)


def _get_converted_types() -> list[type]:
    return [cls for cls in np.ndarray.__subclasses__() if cls.__module__.startswith("jax.")]
