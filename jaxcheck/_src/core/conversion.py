"""Validated conversion of user input (lists, NumPy, pandas) to JAX arrays and scalars."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.types import Data, PyTree, get_shapes, is_traced

# The largest acceptable rounding error of data or an input, in its standard deviations.
MAX_ROUNDING_ERROR = 1e-4


def as_array(value: object, name: str) -> Array:
    """Convert `value` to a JAX array. Error messages refer to it as `name`.

    Raises:
        TypeError: If `value` is not a rectangular array of real numbers.
        ValueError: If it has masked elements, or integers that overflow the default integer dtype.
    """
    if isinstance(value, jax.Array) or is_traced(value):
        return jnp.asarray(value)
    if np.ma.is_masked(value):  # type: ignore[arg-type]
        raise ValueError(
            f"{name} is a NumPy masked array; pass a plain array, and give the mask to the model"
        )
    try:
        array = np.array(value)  # copy, because JAX assumes that arrays are immutable
        if array.dtype == object and value is not None:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must contain real numbers, but has dtype {array.dtype}")
    if array.dtype.kind in "iu":
        # Narrow and unsigned integers wrap in arithmetic, so all become the default integer.
        converted = array.astype(jax.dtypes.canonicalize_dtype(np.int64))
        if (converted != array).any():
            raise ValueError(
                f"{name} contains integers too large for {converted.dtype}; convert them to floats"
            )
        array = converted
    return jnp.asarray(array)


def as_data(value: object, name: str) -> PyTree:
    """Convert a mapping to a dict of JAX arrays, and any other value to one JAX array."""
    if isinstance(value, Mapping):
        return {site: as_array(item, f"{name}[{site!r}]") for site, item in value.items()}
    return as_array(value, name)


def as_mask(mask: object, y: Data) -> Data:
    """Convert `mask` to booleans, and require the shapes of `y`."""
    converted = as_data(mask, "mask")
    if get_shapes(converted) != get_shapes(y):
        raise ValueError(
            f"mask has shape {get_shapes(converted)}, but the data have {get_shapes(y)}"
        )
    return jax.tree.map(lambda array: array.astype(bool), converted)


def as_finite_data(y: Data, mask: Data | None) -> Data:
    """Replace the masked elements of `y` by the first observed one, and require finite values.

    A NaN would propagate to gradients even where its log likelihood is masked out.

    Raises:
        ValueError: If `y` is empty, or has an observed element that is known not to be finite.
    """
    leaves = jax.tree.leaves(y)
    if not leaves or any(leaf.size == 0 for leaf in leaves):
        raise ValueError(f"the data are empty: y has shape {get_shapes(y)}")
    if mask is not None:
        y = jax.tree.map(_fill_masked, y, mask)
    for path, leaf in jax.tree.leaves_with_path(y):
        if is_traced(leaf):
            continue
        name = f"y{jax.tree_util.keystr(path)}"
        is_finite = np.isfinite(as_array(leaf, name))
        if not is_finite.all():
            raise ValueError(
                f"the data are not finite: {name} contains NaN or infinity at index "
                f"{np.argwhere(~is_finite)[0].tolist()}; mask missing observations or remove them"
            )
    return y


def _fill_masked(values: Array, is_observed: Array) -> Array:
    return jnp.where(is_observed, values, values.ravel()[is_observed.argmax()])


def copy_to_host(value: object) -> PyTree:
    """Copy an array, or a dict of arrays, to NumPy without changing its precision.

    JAX arrays are immutable, and are returned without a copy.
    """
    if isinstance(value, Mapping):
        return {name: copy_to_host(item) for name, item in value.items()}
    return value if isinstance(value, jax.Array) or is_traced(value) else np.array(value)


def loses_resolution(value: PyTree) -> bool:
    """Return whether float32 distorts a non-constant column of `value`.

    A column is distorted if its rounding error exceeds `MAX_ROUNDING_ERROR` standard deviations,
    or if it consists of integer-valued floats, such as identifiers, and rounding changes any.
    """
    if isinstance(value, Mapping):
        return any(map(loses_resolution, value.values()))
    if is_traced(value):
        return False
    array = np.atleast_1d(value)
    if array.dtype == np.float32 or not array.size:
        return False
    columns = np.ma.masked_invalid(array.astype(float).reshape(len(array), -1))
    with np.errstate(over="ignore"):
        rounding_errors = np.abs(columns - columns.astype(np.float32)).max(0)
    exceeds_tolerance = rounding_errors > MAX_ROUNDING_ERROR * columns.std(0)
    is_identifier = (columns == columns.round()).all(0) & (array.dtype.kind == "f")
    is_distorted = exceeds_tolerance | (is_identifier & (rounding_errors > 0))
    is_varying = np.ma.ptp(columns, 0) > 0
    return bool(np.ma.filled(is_distorted & is_varying, False).any())


def as_key(key: Array) -> Array:
    """Convert one key from `jax.random.key` or `jax.random.PRNGKey` to a typed key."""
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    if dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or key.shape:
        raise TypeError(f"key must be one random key, such as jax.random.key(0), not {key!r}")
    return key


def as_count(value: object, name: str, low: int, high: int) -> int:
    """Convert an integer-valued number in [`low`, `high`] to an `int`."""
    if (
        not isinstance(value, int | float | np.integer | np.floating)
        or not low <= value <= high
        or value != int(value)
    ):
        raise ValueError(f"{name} must be an integer from {low:,} to {high:,}, not {value!r}")
    return int(value)


def as_fraction(value: object, name: str) -> float:
    """Convert a floating-point number in the open interval (0, 1) to a `float`."""
    if not isinstance(value, float | np.floating) or not 0 < value < 1:
        raise ValueError(f"{name} must be a number strictly between 0 and 1, not {value!r}")
    return float(value)
