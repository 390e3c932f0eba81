"""Division of a dataset's rows into a fitted set and a held-out set."""

import functools
import operator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcheck._src.core.conversion import as_count, as_fraction
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import is_traced

_MAX_FOLDS = 1000

_MAX_SEED = 2**63

# The number of folds must grow more slowly than their size (Li and Huggins 2022), so its
# exponent is just below 1/2.
_FOLD_COUNT_EXPONENT = 0.49


class Folds(NamedTuple):
    """The rows of each fold.

    Attributes:
        fitted: Booleans shaped (folds, rows), true for the rows that the model is fitted to.
        held: Booleans shaped (folds, rows), true for the held-out rows.
        note: A description of the split, for the report.
    """

    fitted: np.ndarray
    held: np.ndarray
    note: str


def find_observed_rows(model: Model) -> Array | np.ndarray:
    """Return a boolean for each row: whether it has an unmasked observation."""
    if model.mask is None:
        return np.ones(len(jax.tree.leaves(model.y)[0]), bool)
    masks = jax.tree.leaves(model.mask)
    if not is_traced(masks):
        masks = [np.asarray(mask) for mask in masks]
    return functools.reduce(operator.or_, (mask.reshape(len(mask), -1).any(1) for mask in masks))


@dataclass(frozen=True, eq=False)
class Split:
    """How `method="holdout"` divides the rows, which lie along the data's first axis.

    The arguments are validated when a check uses the split.

    Args:
        groups: A label for each row. Whole groups are held out, chosen at random.
        time: A time for each row, or True for the order of the rows. The latest times are held
            out. It cannot be combined with `groups`.
        share: The fraction of the rows, groups or times to hold out, in (0, 1).
        folds: The number of disjoint parts that are each split and checked; above 1, the check is
            a divided check. `"auto"` takes about the square root of the number of rows, groups or
            times.
        seed: The seed of the random selection. The key of a check does not change the split.

    Examples:
        Hold out the last quarter of a series, with `check(..., method="holdout", split=split)`.

        >>> import jaxcheck
        >>> split = jaxcheck.Split(time=True, share=0.25)
        >>> split
        Split(groups=None, time=True, share=0.25, folds=1, seed=0)
    """

    groups: ArrayLike | None = None
    time: ArrayLike | None = None
    share: float = 0.5
    folds: int | str = 1
    seed: int = 0

    def make_folds(self, model: Model) -> Folds:
        """Assign the rows of the model's data to the fitted and held-out sets of each fold.

        Blocks (rows, groups or times) whose observations are all masked are not counted.
        """
        row_blocks, block_kind = self._assign_blocks(_count_splittable_rows(model))
        if block_kind == "rows" and model.backend.time_axis == 0:
            raise ValueError(
                "the rows are a series; pass split=Split(time=True) or split=Split(groups=...)"
            )
        is_observed = find_observed_rows(model)
        blocks = np.unique(
            row_blocks if is_traced(is_observed) else row_blocks[np.asarray(is_observed)]
        )
        if block_kind != "times":
            seed = as_count(self.seed, "seed", 0, _MAX_SEED)
            blocks = np.random.default_rng(seed).permutation(blocks)
        num_folds = self._get_num_folds(len(blocks))
        held_out_fraction = as_fraction(self.share, "share")

        fitted_masks = []
        held_out_masks = []
        total_held_out = 0
        for fold in np.array_split(blocks, num_folds):
            num_held_out = round(held_out_fraction * len(fold))
            if not 0 < num_held_out < len(fold):
                raise ValueError(
                    f"{len(blocks)} {block_kind} are too few to hold out share={self.share:g} of "
                    f"each of {num_folds} folds; reduce folds, or move share towards 0.5"
                )
            fitted_masks.append(np.isin(row_blocks, fold[:-num_held_out]))
            held_out_masks.append(np.isin(row_blocks, fold[-num_held_out:]))
            total_held_out += num_held_out

        selection = "the latest" if block_kind == "times" else f"at random with seed {self.seed}"
        note = f"Held out: {total_held_out} of {len(blocks)} {block_kind}, {selection}"
        if num_folds > 1:
            note += f", in {num_folds} folds whose p-values are tested for uniformity"
        return Folds(np.array(fitted_masks), np.array(held_out_masks), f"{note}.")

    def _get_num_folds(self, num_blocks: int) -> int:
        num_folds = self.folds
        if num_folds == "auto":
            num_folds = min(int(num_blocks**_FOLD_COUNT_EXPONENT), _MAX_FOLDS)
        return as_count(num_folds, "folds", 1, _MAX_FOLDS)

    def _assign_blocks(self, num_rows: int) -> tuple[np.ndarray, str]:
        """Return each row's block index, and the kind of block: "rows", "groups" or "times"."""
        time = None if self.time is False else self.time
        if self.groups is not None and time is not None:
            raise ValueError("Split takes groups or time, not both")
        if self.groups is not None:
            return _encode_labels(self.groups, "groups", num_rows), "groups"
        if time is None:
            return np.arange(num_rows), "rows"
        if time is True:
            return np.arange(num_rows), "times"
        return _encode_labels(time, "times", num_rows), "times"


def _count_splittable_rows(model: Model) -> int:
    """Return the number of rows, or raise a `ValueError` if the model cannot be split."""
    model.require_available("new_data")
    model.require_available("split")
    if model.backend.redrawn:
        raise ValueError(
            f"method='holdout' does not take a model with redraw={list(model.backend.redrawn)}, "
            "because it draws the effects of held-out groups from their prior itself; "
            "leave out redraw=, and pass split=Split(groups=...)"
        )
    shapes = [leaf.shape for leaf in jax.tree.leaves(model.y)]
    leading_shapes = {shape[:1] for shape in shapes}
    if len(leading_shapes) > 1 or leading_shapes == {()}:
        raise ValueError(
            "to be split, the data need a first axis of the same length at every site, "
            f"but have shapes {shapes}"
        )
    (num_rows,) = leading_shapes.pop()
    return num_rows


def _encode_labels(labels: ArrayLike, name: str, num_rows: int) -> np.ndarray:
    """Return the index of each row's label among the sorted distinct labels."""
    labels = np.asarray(labels)
    if labels.shape != (num_rows,):
        raise ValueError(f"the split's {name} have shape {labels.shape}, not ({num_rows},)")
    if name == "times" and any(isinstance(label, str | bytes) for label in labels[:1]):
        raise TypeError(
            "the split's times must be numbers or dates; strings do not sort chronologically"
        )
    try:
        if (labels == labels).all():  # false for NaN and NaT
            _, indices = np.unique(labels, return_inverse=True)
            return indices
    except TypeError:  # the labels cannot be compared
        pass
    raise ValueError(f"the split's {name} contain missing values, or values of different types")
