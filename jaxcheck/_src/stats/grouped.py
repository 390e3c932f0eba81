"""Masked and grouped reductions over the flattened observations of one response."""

import contextlib
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcheck._src.core.conversion import as_array
from jaxcheck._src.core.types import as_float, is_traced
from jaxcheck._src.simulation.context import Context

# The name or index of a model argument, a column name, a function of the context, or an array.
type VariableSource = str | int | Callable[[Context], ArrayLike] | ArrayLike


class GroupedObservations:
    """The mask and the grouping of one response.

    The methods take flat arrays with one value per observation. Each reduction ignores masked
    observations and returns one value per group. Without `by`, there is a single group.

    Attributes:
        context: The context of the statistic.
        shape: The shape of the response.
        mask: A flat boolean array, False for the observations that are excluded.
        group_indices: The group of each observation, or None without `by`.
    """

    def __init__(self, context: Context, response: str | None, by: VariableSource | None) -> None:
        self.context = context
        self._response = response
        if response is not None and context.kinds and response not in context.kinds:
            raise ValueError(f"response must be one of {list(context.kinds)}, not {response!r}")
        assert context.mask is not None
        mask = self.select_response(context.mask)
        self.shape: tuple[int, ...] = mask.shape
        self.mask: Array = mask.ravel()
        self.group_indices: Array | None = None
        self._num_groups = 1
        if by is not None:
            self.group_indices, self._num_groups = self._encode_groups(by)

    @property
    def kind(self) -> str | None:
        """The kind of the response, such as "count", or None if it is unknown."""
        kinds = list(self.context.kinds.values())
        return kinds[0] if len(kinds) == 1 else self.context.kinds.get(self._response or "")

    @property
    def group_sizes(self) -> Array:
        """The number of unmasked observations in each group."""
        return self.sum(self.mask.astype(int))

    def select_response(self, values: Array | dict[str, Array]) -> Array:
        """Return this response's array from a dict by response, or `values` if it is no dict."""
        if not isinstance(values, dict):
            return values
        if self._response is None and len(values) == 1:
            return next(iter(values.values()))
        if self._response not in values:
            raise ValueError(f"response must be one of {list(values)}, not {self._response!r}")
        return values[self._response]

    def broadcast_and_flatten(self, values: Array) -> Array:
        """Broadcast `values` to the shape of the response, and flatten the result."""
        return jnp.broadcast_to(values, self.shape).ravel()

    def resolve_variable(self, source: VariableSource) -> ArrayLike:
        """Return the array that `source` refers to."""
        if isinstance(source, str | int):
            return self.context.argument(source)
        if callable(source):
            return source(self.context)
        return self.context.substitute_response(source, source)

    def load_covariate(self, source: VariableSource) -> Array:
        """Return a flat covariate, up to a shift, and update `mask` to exclude non-finite ones."""
        values = as_centered(self.resolve_variable(source), "the covariate", axis=None)
        covariate = self._align_variable(values, "covariate")
        self.mask &= jnp.isfinite(covariate)
        return covariate

    def sum(self, values: Array) -> Array:
        """Compute the sum of each group."""
        return self._reduce_groups(values, 0, jnp.sum, jax.ops.segment_sum)

    def max(self, values: Array) -> Array:
        """Compute the maximum of each group."""
        return self._reduce_groups(values, -jnp.inf, jnp.max, jax.ops.segment_max)

    def mean(self, values: Array) -> Array:
        """Compute the mean of each group, or 0 for an empty group."""
        return self.sum(values) / jnp.maximum(self.group_sizes, 1)

    def quantile(self, values: Array, probability: float) -> Array:
        """Compute a quantile of each group, with linear interpolation as in NumPy."""
        values = jnp.where(self.mask, values, jnp.inf)
        sizes = self.group_sizes
        offsets: Array | int = 0
        if self.group_indices is None:
            sorted_values = jnp.sort(values)
        else:
            group_keys = jnp.where(self.mask, self.group_indices, self._num_groups)
            _, sorted_values = jax.lax.sort((group_keys, values), num_keys=2)
            offsets = sizes.cumsum() - sizes
        position = probability * jnp.maximum(sizes - 1, 0)
        lower = sorted_values[offsets + jnp.floor(position).astype(int)]
        upper = sorted_values[offsets + jnp.ceil(position).astype(int)]
        return lower + (position - jnp.floor(position)) * (upper - lower)

    def expand_groups(self, group_values: Array) -> Array:
        """Map one value per group to an array that broadcasts against the observations."""
        return group_values if self.group_indices is None else group_values[self.group_indices]

    def center(self, values: Array) -> Array:
        """Subtract the group means. Constant groups and masked observations give exactly 0."""
        shifted = values - self.expand_groups(self.max(values))
        return jnp.where(self.mask, shifted - self.expand_groups(self.mean(shifted)), 0)

    def standardize(self, values: Array) -> Array:
        """Scale each group to mean 0 and variance 1. A constant group gives 0."""
        centered = self.center(values)
        return centered * self.expand_groups(divide_or_zero(1.0, jnp.sqrt(self.mean(centered**2))))

    def get_lagged(self, values: Array, lag: int, axis: int) -> tuple[Array, Array]:
        """Return each observation's predecessor at `lag` within its group, along `axis`.

        Returns:
            The lagged values, and a mask that is True where both observations exist.
        """
        if not -len(self.shape) <= axis < len(self.shape) or lag >= self.shape[axis]:
            raise ValueError(f"a response of shape {self.shape} has no lag {lag} on axis {axis}")

        def roll_by_lag(array: Array) -> Array:
            return jnp.roll(array.reshape(self.shape), lag, axis)

        has_predecessor = np.indices(self.shape)[axis] >= lag
        groups = self.group_indices
        if groups is None:
            is_pair = self.mask & (has_predecessor & roll_by_lag(self.mask)).ravel()
            return roll_by_lag(values).ravel(), is_pair
        order = jnp.argsort(groups.reshape(self.shape), axis)
        flat_indices = jnp.arange(math.prod(self.shape)).reshape(self.shape)
        sorted_indices = jnp.take_along_axis(flat_indices, order, axis)
        sorted_predecessors = jnp.where(has_predecessor, roll_by_lag(sorted_indices), -1)
        predecessors = jnp.zeros_like(groups).at[sorted_indices].set(sorted_predecessors)
        is_pair = self.mask & (predecessors >= 0) & self.mask[predecessors]
        return values[predecessors], is_pair & (groups[predecessors] == groups)

    def _align_variable(self, values: Array, name: str) -> Array:
        """Flatten an array that matches the response's leading axes, or else its trailing axes."""
        if values.shape == self.shape[: values.ndim]:
            values = values.reshape(values.shape + (1,) * (len(self.shape) - values.ndim))
        size_pairs = zip(values.shape[::-1], self.shape[::-1], strict=False)
        is_broadcastable = all(size in (1, expected) for size, expected in size_pairs)
        if not 0 < values.ndim <= len(self.shape) or values.size == 1 or not is_broadcastable:
            raise ValueError(
                f"the {name} has shape {values.shape}, but the response has {self.shape}"
            )
        return self.broadcast_and_flatten(values)

    def _encode_groups(self, source: VariableSource) -> tuple[Array, int]:
        """Return each observation's group index and the number of groups, and mask NaN labels."""
        variable = self.resolve_variable(source)
        if is_traced(variable):
            # The number of groups is unknown while tracing, so one is allocated per label.
            traced_labels = cast(Array, variable)
            indices = jnp.searchsorted(jnp.sort(traced_labels.ravel()), traced_labels)
            self.mask &= self._align_variable(traced_labels == traced_labels, "group label")
            return self._align_variable(indices, "group label"), traced_labels.size
        labels = np.asarray(variable)
        try:
            unique_labels, inverse = np.unique(labels, return_inverse=True)
        except TypeError:
            raise ValueError(
                "the group labels in `by` contain missing values or mixed types; use one type"
            ) from None
        self.mask &= self._align_variable(jnp.asarray(labels == labels), "group label")
        indices = jnp.asarray(inverse.reshape(labels.shape))
        return self._align_variable(indices, "group label"), len(unique_labels)

    def _reduce_groups(
        self,
        values: Array,
        identity: float,
        reduce_all: Callable[[Array], Array],
        reduce_segments: Callable[[Array, Array, int], Array],
    ) -> Array:
        values = jnp.where(self.mask, values, identity)
        if self.group_indices is None:
            return reduce_all(values)[None]
        return reduce_segments(values, self.group_indices, self._num_groups)


def as_centered(values: ArrayLike, name: str, *, axis: int | None) -> Array:
    """Convert to floats, subtracting a host array's median before it is rounded to float32."""
    if not is_traced(values) and (array := np.asarray(values)).dtype.kind in "iufO" and array.size:
        with contextlib.suppress(TypeError, ValueError):  # `as_array` reports non-numeric input
            exact = np.ma.masked_invalid(np.asanyarray(values).astype(float))
            values = exact.filled(np.nan) - np.ma.filled(np.ma.median(exact, axis), 0)
    return as_float(as_array(values, name))


def divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    """Divide, returning 0 where `denominator` is 0, as for the skewness of a constant."""
    is_zero = denominator == 0
    return jnp.where(is_zero, 0, numerator / jnp.where(is_zero, 1, denominator))
