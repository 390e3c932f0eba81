"""Detection of lags of a response that reach a model as a separate argument or in a closure.

Perturbing the data does not change such an array, so it is recognised by its values.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array
from scipy import stats

from jaxcheck._src.compat.jaxpr import find_dependencies
from jaxcheck._src.compat.numpyro import is_scanned
from jaxcheck._src.core.types import Params
from jaxcheck._src.interop.numpyro.arguments import to_numeric_array
from jaxcheck._src.interop.numpyro.autoregression import ArgumentLink
from jaxcheck._src.interop.numpyro.handlers import TraceFn, unwrap_distribution
from jaxcheck._src.interop.numpyro.transformed_lags import (
    MIN_MATCHES,
    has_transformed_lag,
    is_deterministic,
)

_MATCH_RTOL = 1e-6  # allows for rounding to float32
_MIN_COPY_FRACTION = 0.9  # of equal elements in a copy of the response

# A prefix of the response that recurs in an array.
_PREFIX_LENGTH = 24
_MAX_PREFIX_OFFSET = 64
_MIN_PREFIX_VALUES = 5  # a prefix is informative with this many distinct values,
_MIN_PREFIX_CHANGES = 10  # or with this many changes of value

# A column with the values of the response in other rows.
_MIN_PERMUTED_FRACTION = 0.5
_MAX_CONTROL_FRACTION = 0.1  # of matches after the column is shifted off the response's values

# A column that equals the previous value of the response.
_MIN_LAG_FRACTION = 0.75
_SIGNIFICANCE_LEVEL = 1e-6


def find_lagged_sites(
    trace_fn: TraceFn, inputs: tuple, data: Params, links: Sequence[ArgumentLink]
) -> set[str]:
    """Find the responses whose distribution reads a shifted copy of their own data.

    Args:
        trace_fn: `trace_fn(inputs, data=...)` traces the model at fixed parameters.
        inputs: The model's inputs.
        data: The observed values, by response site.
        links: The elements of `inputs` to ignore, because replicates replace them.

    Returns:
        The names of the sites.
    """
    scanned_sites: set[str] = set()

    def compute_outputs(inputs: tuple, data: Params) -> dict[tuple[str, str], Array]:
        trace = trace_fn(inputs, data=data)
        original_trace = trace_fn(inputs)
        scanned_sites.update(name for name in data if is_scanned(trace[name]))
        outputs = {}
        for name, y in data.items():
            outputs["distribution", name] = unwrap_distribution(trace[name]["fn"]).log_prob(y)
            outputs["data", name] = original_trace[name]["value"]
        return outputs

    arrays, dependencies = find_dependencies(compute_outputs, inputs, data)
    data_indices = set(range(len(inputs), len(inputs) + len(data)))
    for link in links:
        arrays[link.input_index] = np.array(arrays[link.input_index], float)
        arrays[link.input_index].flat[link.element_indices] = np.nan

    def is_lag(name: str, array_index: int) -> bool:
        array = to_numeric_array(arrays[array_index])
        y = np.asarray(data[name])
        # A scan can carry an observation from its own input, at an offset of 0.
        if name in scanned_sites and array is not None and _is_copy(array, y):
            return True
        return _contains_lag(array, y, is_source=array_index in dependencies["data", name])

    return {
        name
        for name in data
        for array_index in dependencies["distribution", name] - data_indices
        if is_lag(name, array_index)
    }


def _is_copy(array: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `array` is `y`, possibly after some initial rows."""
    num_initial_rows = len(array) - len(y)
    if num_initial_rows < 0 or array.shape[1:] != y.shape[1:]:
        return False
    is_equal = np.isclose(array[num_initial_rows:], y, rtol=_MATCH_RTOL, atol=0)
    return is_equal.mean() > _MIN_COPY_FRACTION


def _contains_lag(array: np.ndarray | None, y: np.ndarray, *, is_source: bool) -> bool:
    """Return whether `array` has a lag of `y`. `is_source` says that `y` is computed from it."""
    if array is None or y.ndim == 0:
        return False
    array = array.astype(np.float32)
    y = y.astype(np.float32)
    # The model may slice its lags from a longer series.
    if has_transformed_lag(array if is_source else array[: len(y)], y):
        return True
    columns = []
    if array.shape == y.shape:
        columns = [array]
    elif array.shape[:-1] == y.shape:
        columns = list(np.moveaxis(array, -1, 0))
    return (
        _contains_prefix(array, y, is_source=is_source)
        or _has_reordered_column(columns, y)
        or any(_is_first_lag(column, y, axis) for column in columns for axis in range(y.ndim))
    )


def _has_reordered_column(columns: list[np.ndarray], y: np.ndarray) -> bool:
    """Return whether a column is mostly values of `y` from other rows, as in an unsorted panel."""
    values = np.unique(y[np.isfinite(y)])
    if len(values) < max(2 * MIN_MATCHES, y.size / 2):
        return False
    spacing = np.diff(values).min()

    def compute_match_fraction(column: np.ndarray, tolerance: float) -> float:
        indices = np.searchsorted(values, column - tolerance).clip(max=len(values) - 1)
        return float(np.mean((np.abs(values[indices] - column) <= tolerance) & (column != y)))

    # Rounded data match by coincidence, but then a column shifted along their grid does too.
    return any(
        compute_match_fraction(column, 0) > _MIN_PERMUTED_FRACTION
        and compute_match_fraction(column + 2 * spacing, spacing / 4) < _MAX_CONTROL_FRACTION
        for column in columns
    )


def _is_first_lag(column: np.ndarray, y: np.ndarray, axis: int) -> bool:
    """Return whether `column` is mostly the previous `y` along `axis`, even where `y` changes."""
    column = np.moveaxis(column, axis, 0)[1:]
    y = np.moveaxis(y, axis, 0)
    is_match = column == y[:-1]
    is_match_at_change = is_match[y[1:] != y[:-1]]
    if is_match_at_change.sum() < MIN_MATCHES:
        return False
    if min(is_match_at_change.mean(), is_match.mean()) < _MIN_LAG_FRACTION:
        return False
    values, counts = np.unique(y[:-1], return_counts=True)
    match_probability = np.interp(column, values, counts / column.size).mean()
    is_trend = np.allclose(np.diff(y, 2, axis=0), 0)
    is_seasonal_dummy = not is_match.all() and is_deterministic(column)
    if is_trend or is_seasonal_dummy:
        return False
    p_value = stats.binom.sf(is_match.sum() - 1, column.size, match_probability)
    return p_value < _SIGNIFICANCE_LEVEL


def _contains_prefix(array: np.ndarray, y: np.ndarray, *, is_source: bool) -> bool:
    """Return whether the first values of `y` recur at an offset in an array of any length."""
    prefix = y.reshape(len(y), -1)[: min(_PREFIX_LENGTH, len(y) // 2), 0].astype(float)
    increments = np.diff(prefix)
    is_informative = (
        len(np.unique(prefix)) >= _MIN_PREFIX_VALUES
        or np.count_nonzero(increments) >= _MIN_PREFIX_CHANGES
    )
    if not is_informative or np.allclose(increments, increments[0]):
        return False
    table = array[: _MAX_PREFIX_OFFSET + len(prefix)]
    table = table.reshape(len(table), -1)
    # At offset 0, a table merely has the response as a column.
    min_offset = 0 if is_source and array.ndim == 1 else 1
    for offset in range(min_offset, len(table) - len(prefix) + 1):
        window = table[offset : offset + len(prefix)]
        if np.isclose(window, prefix[:, None], rtol=_MATCH_RTOL, atol=0).all(0).any():
            return True
    return False
