"""The plot of the posterior against the prior probability of the null."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.evidence.backends import FloatArray
from jaxcheck._src.evidence.bayes_factors import max_bayes_factor
from jaxcheck._src.evidence.false_discovery import false_discovery_rate
from jaxcheck._src.plots.axes import get_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NUM_GRID_POINTS = 401


@with_jax_options
def false_discovery_rates(
    p_values: ArrayLike = (0.05, 0.01, 0.001),
    factor: Callable[[float], FloatArray | float] = max_bayes_factor,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the posterior against the prior probability of the null, for several p-values.

    Args:
        p_values: The p-values, each of which gets one line.
        factor: A function from a p-value to its Bayes factor. The default, the one-sided maximum,
            gives the lowest possible lines.
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If a p-value is outside [0, 1], or `factor` returns a negative value.

    Examples:
        >>> from jaxcheck import plots
        >>> plots.false_discovery_rates([0.05]).lines[0].get_label()
        'p = 0.05, Bayes factor 3.87'
    """
    ax = get_axes(ax)
    prior_null = np.linspace(0, 1, _NUM_GRID_POINTS)
    for p_value in np.ravel(p_values):
        bayes_factor = factor(p_value)
        rates = false_discovery_rate(bayes_factor, 1 - prior_null)
        ax.plot(prior_null, rates, label=f"p = {p_value:g}, Bayes factor {float(bayes_factor):.3g}")
    ax.plot([0, 1], [0, 1], color="0.5", linewidth=0.8, linestyle="--")
    ax.set(
        xlabel="prior probability of the null",
        ylabel="its posterior probability",
        xlim=(0, 1),
        ylim=(0, 1),
    )
    ax.legend(frameon=False)
    return ax
