"""Conversion and range validation of the arguments of `jaxcheck.evidence`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxcheck._src.core.types import as_float, is_traced
from jaxcheck._src.evidence.backends import FloatArray


def as_floats(values: ArrayLike, name: str) -> FloatArray:
    """Convert the argument `name` to NumPy float64 or, if it is traced, to JAX floats."""
    if is_traced(values):
        return as_float(values)
    if isinstance(values, jax.Array) and not jnp.iscomplexobj(values):
        return np.asarray(values, np.float64)
    if np.ma.is_masked(values):
        raise ValueError(f"{name} is a NumPy masked array; fill the masked elements with NaN")
    try:
        array = np.asarray(values)
        if array.dtype == object and values is not None:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must contain real numbers, not {array.dtype}")
    return array.astype(np.float64, copy=False)


def validate_range(values: ArrayLike, name: str, low: float = 0, high: float = 1) -> FloatArray:
    """Convert `values` to floats, and raise if any is outside [`low`, `high`].

    A traced value cannot raise, so it becomes NaN instead.
    """
    array = as_floats(values, name)
    is_outside = (array < low) | (array > high)
    if is_traced(array):
        return jnp.where(is_outside, math.nan, array)
    if is_outside.any():
        invalid_value = float(array[is_outside][0])
        raise ValueError(f"{name} must lie between {low:g} and {high:g}, not {invalid_value!r}")
    return array


def clip_p_values(p_values: ArrayLike) -> FloatArray:
    """Validate `p_values`, and replace 0 and 1 by the nearest normal floats in (0, 1)."""
    p_array = validate_range(p_values, "p-values")
    float_info = np.finfo(p_array.dtype)
    return p_array.clip(2 * float_info.tiny, 1 - float_info.epsneg)
