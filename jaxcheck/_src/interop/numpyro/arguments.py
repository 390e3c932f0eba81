"""A NumPyro model's arguments, some of whose arrays become the inputs of a `Model`."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import jax
import numpy as np

# The errors that a model raises if an argument that determines shapes or indices is perturbed.
PERTURBATION_ERRORS = (ValueError, TypeError, IndexError, AssertionError)


class Call(NamedTuple):
    """The arguments of one call of a model function."""

    args: tuple
    kwargs: dict[str, Any]


class Column(NamedTuple):
    """A numeric part of an argument: the whole array, or one column of a table.

    Attributes:
        label: The column's name or index, or None for the whole array.
        values: The values of the part.
        replace_values: Maps other values to a copy of the argument that contains them.
    """

    label: Hashable
    values: np.ndarray
    replace_values: Callable[[np.ndarray], object]


@dataclass(frozen=True, eq=False)
class Arguments:
    """The arguments that the user passed for a model function.

    Attributes:
        args: The positional arguments.
        kwargs: The keyword arguments.
        input_indices: The indices of the `leaves` that are traced as `Model.inputs`. The other
            leaves are static.
    """

    args: tuple
    kwargs: dict[str, Any]
    input_indices: tuple[int, ...] = ()

    @classmethod
    def copy_from(cls, args: tuple, kwargs: dict[str, Any]) -> "Arguments":
        """Copy the arguments, so that later changes to the user's arrays have no effect."""

        def copy_leaf(leaf: Any) -> object:
            is_mutable = isinstance(leaf, list | np.ndarray) or _is_pandas(leaf)
            return leaf.copy() if is_mutable else leaf

        return cls(*_map_leaves(copy_leaf, (args, kwargs)))

    @property
    def leaves(self) -> list[Any]:
        """The leaves of the positional arguments, then those of the keyword arguments."""
        leaves: list[Any] = []
        _map_leaves(leaves.append, (self.args, self.kwargs))
        return leaves

    @property
    def signature(self) -> Hashable:
        """A key that is equal only for arguments with the same structure and static leaves."""
        structure = repr(_map_leaves(lambda _: 0, (self.args, self.kwargs)))
        static_keys = [
            make_value_key(leaf)
            for index, leaf in enumerate(self.leaves)
            if index not in self.input_indices
        ]
        return structure, self.input_indices, *static_keys

    def make_call(self, replacements: Mapping[int, object] | None = None) -> Call:
        """Build a call in new containers, with `replacements` for some leaves, by leaf index."""
        replacements = replacements or {}
        leaves = iter([replacements.get(index, leaf) for index, leaf in enumerate(self.leaves)])
        return Call(*_map_leaves(lambda _: next(leaves), (self.args, self.kwargs)))

    def bind_inputs(self, inputs: tuple) -> Call:
        """Build a call with `inputs` at `input_indices`."""
        return self.make_call(dict(zip(self.input_indices, inputs, strict=True)))


def to_numeric_array(value: object) -> np.ndarray | None:
    """Convert a non-empty list, array or series of numbers to NumPy; return None for the rest."""
    if not isinstance(value, list) and not hasattr(value, "__array__"):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "biuf" and array.ndim and array.size else None


def make_value_key(value: object) -> Hashable:
    """Make a key that only equal values share. Objects of other types compare by identity."""
    if value is None or isinstance(value, str | int | float | np.generic):
        return repr(value)
    if isinstance(value, MethodType):
        return id(value.__self__), id(value.__func__)
    if isinstance(value, list | np.ndarray | jax.Array):
        array = to_numeric_array(value)
        if array is not None:
            return type(value).__name__, array.dtype, array.shape, array.tobytes()
    return id(value)


def iterate_columns(leaf: Any) -> Iterator[Column]:
    """Yield the parts of a leaf that could be data: the whole array, then each of its columns.

    A data frame yields only its numeric columns.
    """
    if _is_pandas(leaf) and hasattr(leaf, "columns"):
        for name in list(leaf.columns):
            if (values := to_numeric_array(leaf[name])) is not None:
                yield Column(name, values, partial(_copy_with_values, leaf, name))
    elif (array := to_numeric_array(leaf)) is not None:
        yield Column(None, array, partial(_copy_with_values, leaf, np.s_[:]))
        if array.ndim == 2:
            for index, values in enumerate(array.T):
                yield Column(index, values, partial(_copy_with_values, array, np.s_[:, index]))


def _is_pandas(leaf: object) -> bool:
    return hasattr(leaf, "iloc")


def _copy_with_values(leaf: Any, index: object, values: np.ndarray) -> object:
    copy: Any = leaf.copy() if _is_pandas(leaf) else np.array(leaf)
    copy[index] = values
    return copy


def _map_leaves(fn: Callable[[Any], object], tree: Any) -> Any:
    """Map like `jax.tree.map`, but keep a dict's order and treat a list of numbers as a leaf."""
    if type(tree) is dict:
        return {name: _map_leaves(fn, item) for name, item in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(_map_leaves(fn, item) for item in tree)
    if type(tree) in (tuple, list) and to_numeric_array(tree) is None:
        return type(tree)(_map_leaves(fn, item) for item in tree)
    return fn(tree)
