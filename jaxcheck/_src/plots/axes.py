"""Lazy access to Matplotlib, which is an optional dependency."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def get_axes(ax: "Axes | None") -> "Axes":
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: install jaxcheck's `plots` extra") from error
    _, new_axes = pyplot.subplots(layout="constrained")
    return new_axes
