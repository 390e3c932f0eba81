"""Type aliases, and helpers that inspect dtypes, shapes and tracers."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.compat.jax import is_tracer

# A dataset: one array, or one array for each response.
Data = Array | dict[str, Array]

# Parameter values by name: one draw, or draws stacked along leading axes.
Params = dict[str, Array]

# Nested containers of arrays. A static type cannot express the registered containers.
type PyTree = Any

Shape = tuple[int, ...]


def is_traced(tree: object) -> bool:
    """Return whether any leaf of `tree` is a tracer of an enclosing `jit` or `vmap`."""
    return any(is_tracer(leaf) for leaf in jax.tree.leaves(tree))


def get_namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` if any leaf is traced, and otherwise NumPy, which compiles nothing."""
    return jnp if is_traced(trees) else np


def is_tracing() -> bool:
    """Return whether the caller runs under `jit`, even if none of its arguments is traced."""
    return is_traced(jnp.zeros(()) + 0)


def as_float(x: object) -> Array:
    """Convert `x` to the default float dtype, unless it is already float32 or float64."""
    array = jnp.asarray(x)
    return array if array.dtype in (jnp.float32, jnp.float64) else array.astype(float)


def is_discrete(x: Array | np.ndarray | jax.ShapeDtypeStruct) -> bool:
    """Return whether the dtype of `x` is an integer or boolean type."""
    return not jnp.issubdtype(x.dtype, jnp.inexact)


def get_shapes(data: Data) -> Shape | dict[str, Shape]:
    """Return the shape of an array, or the shape of each array in a dict."""
    if isinstance(data, dict):
        return {name: jnp.shape(array) for name, array in data.items()}
    return jnp.shape(data)
