"""A bound on the memory that JAX retains for the array shapes of earlier checks.

JAX caches a trace of each `jax.numpy` function for each shape, and an executable for each operation
that ran outside `jit`: 6 MB for a check of a new data size. `jax.clear_caches` would release them,
but would make the user's `jit` functions compile again too.
"""

from collections.abc import Hashable

from jaxcheck._src.compat.jax_caches import clear_jit_caches

_MAX_SIGNATURES = 16
_LIBRARY_MODULE_PREFIXES = ("jax.", "jaxcheck.")

_signatures: set[Hashable] = set()


def record_shapes(signature: Hashable) -> None:
    """Record the input shapes of a new program, and clear the caches after `_MAX_SIGNATURES`."""
    _signatures.add(signature)
    if len(_signatures) > _MAX_SIGNATURES:
        _signatures.clear()
        clear_library_caches()


def clear_library_caches() -> None:
    """Clear the caches of the `jit` functions that JAX and jaxcheck define, and of no others."""
    clear_jit_caches(_LIBRARY_MODULE_PREFIXES)
