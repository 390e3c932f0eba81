"""Array backends: NumPy float64 for concrete values, and JAX in the caller's dtype for tracers.

P-values and Bayes factors exceed the range of float32, which is 1e-38 to 3e38. Each formula is
written once against an `ArrayBackend`, so it also runs under `jit`, `vmap` and `grad`.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.core.types import as_float, is_traced, is_tracing

type FloatArray = np.ndarray | jax.Array


class ArrayBackend(NamedTuple):
    """An array namespace, and the operations whose APIs differ between NumPy and JAX.

    Attributes:
        xp: `numpy` or `jax.numpy`.
        special: `scipy.special` or `jax.scipy.special`.
        cumulative_max: Computes the running maximum of a vector.
        cumulative_min: Computes the running minimum of a vector.
        scatter: Maps `(permutation, values)` to `result` with `result[permutation] == values`.
        count_bins: Maps `(indices, weights, bin_count)` to the total weight of each bin.
        map_batches: Applies `(fn, vector, batch_size)` elementwise, one batch at a time.
    """

    xp: ModuleType
    special: ModuleType
    cumulative_max: Callable[..., FloatArray]
    cumulative_min: Callable[..., FloatArray]
    scatter: Callable[..., FloatArray]
    count_bins: Callable[..., FloatArray]
    map_batches: Callable[..., FloatArray]


def _scatter_on_host(permutation: np.ndarray, values: np.ndarray) -> np.ndarray:
    result = np.empty_like(values)
    result[permutation] = values
    return result


def _map_batches_on_host(
    fn: Callable[[np.ndarray], np.ndarray], values: np.ndarray, batch_size: int
) -> np.ndarray:
    batch_count = max(math.ceil(len(values) / batch_size), 1)
    return np.concatenate([fn(batch) for batch in np.array_split(values, batch_count)])


_NUMPY_BACKEND = ArrayBackend(
    xp=np,
    special=scipy.special,
    cumulative_max=np.maximum.accumulate,
    cumulative_min=np.minimum.accumulate,
    scatter=_scatter_on_host,
    count_bins=np.bincount,
    map_batches=_map_batches_on_host,
)

_JAX_BACKEND = ArrayBackend(
    xp=jnp,
    special=jax.scipy.special,
    cumulative_max=jax.lax.cummax,
    cumulative_min=jax.lax.cummin,
    scatter=lambda permutation, values: jnp.empty_like(values).at[permutation].set(values),
    count_bins=lambda indices, weights, bin_count: jnp.bincount(indices, weights, length=bin_count),
    map_batches=lambda fn, values, batch_size: jax.lax.map(fn, values, batch_size=batch_size),
)


def get_backend(*values: FloatArray | float) -> ArrayBackend:
    """Return the JAX backend if any of `values` is traced, and otherwise the NumPy backend."""
    return _JAX_BACKEND if is_traced(values) else _NUMPY_BACKEND


def enable_float64(*values: object) -> contextlib.AbstractContextManager[object]:
    """Return a context in which JAX computes in float64, unless any of `values` is traced.

    The precision cannot change inside a trace, so there the context has no effect.
    """
    if is_traced(values) or is_tracing():
        return contextlib.nullcontext()
    return jax.enable_x64(True)


def convert_results[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function so that its concrete results are NumPy float64.

    If the first argument is a JAX array, the results are JAX arrays of its precision instead.
    """
    first_parameter = next(iter(inspect.signature(fn).parameters))

    @with_jax_options
    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        first_argument = args[0] if args else kwargs.get(first_parameter)

        def convert_leaf(result: FloatArray) -> FloatArray:
            if is_traced(result):
                return result
            host_result = np.asarray(result, np.float64)[()]
            if isinstance(first_argument, jax.Array):
                return jnp.asarray(host_result, as_float(first_argument).dtype)
            return host_result

        with np.errstate(all="ignore"):  # NaN and infinity are valid values, as in JAX
            return jax.tree.map(convert_leaf, fn(*args, **kwargs))

    return wrapper
