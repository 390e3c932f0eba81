"""Plots of randomized quantile residuals."""

import numbers
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from jaxcheck._src.plots.axes import get_axes
from jaxcheck._src.results.residuals import Residuals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAND_COVERAGE = 0.95

_QUARTILES = (0.25, 0.5, 0.75)

_POINTS_PER_BIN = 40

_MIN_BINS = 2

_MAX_BINS = 8


def residual_qq(residuals: Residuals, *, ax: "Axes | None" = None) -> "Axes":
    """Plot quantile residuals against uniform quantiles.

    The band contains 95% of independent uniform samples. The residuals of a fitted model stay
    closer to the diagonal than such samples, so the band is not a test.

    Args:
        residuals: The result of `jaxcheck.residuals` for one response.
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        TypeError: If `residuals` is not a `Residuals`.

    Examples:
        >>> import numpy as np
        >>> from jaxcheck import Residuals, plots
        >>> residuals = Residuals(values=np.array([0.2, 0.9, 0.5]), predicted=np.arange(3.0))
        >>> plots.residual_qq(residuals).lines[0].get_ydata().tolist()
        [0.2, 0.5, 0.9]
    """
    values = _get_residual_values(residuals)
    values = np.sort(values[np.isfinite(values)])
    expected = (np.arange(len(values)) + 0.5) / len(values)
    band = stats.kstwo.ppf(_BAND_COVERAGE, len(values))
    ax = get_axes(ax)
    ax.plot(expected, values, ".", markersize=4)
    ax.plot([0, 1], [0, 1], color="black", linewidth=0.8)
    ax.fill_between([0, 1], [-band, 1 - band], [band, 1 + band], color="0.9", zorder=0)
    ax.set(
        xlabel="uniform quantile",
        ylabel="quantile residual",
        xlim=(0, 1),
        ylim=(0, 1),
        aspect="equal",
    )
    return ax


def residual_against(
    residuals: Residuals,
    predictor: ArrayLike | None = None,
    *,
    xlabel: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot quantile residuals against a predictor, with lines through their binned quartiles.

    Under a true model, the three lines stay near 0.25, 0.5 and 0.75.

    Args:
        residuals: The result of `jaxcheck.residuals` for one response.
        predictor: Numbers, dates or category labels that match the leading axes of the response.
            By default it is `residuals.predicted`.
        xlabel: The label of the horizontal axis. By default "predicted mean" or "predictor".
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        TypeError: If `residuals` is not a `Residuals`.
        ValueError: If the shape of `predictor` does not match the response.

    Examples:
        >>> import numpy as np
        >>> from jaxcheck import Residuals, plots
        >>> residuals = Residuals(values=np.array([0.2, 0.9, 0.5]), predicted=np.arange(3.0))
        >>> plots.residual_against(residuals).get_xlabel()
        'predicted mean'
    """
    y = _get_residual_values(residuals)
    x = np.asarray(residuals.predicted if predictor is None else predictor)
    if x.shape != y.shape[: x.ndim] or not x.ndim:
        raise ValueError(f"the predictor has shape {x.shape}, but the residuals have {y.shape}")
    ax = get_axes(ax)
    if x.dtype == object and all(isinstance(value, numbers.Real) for value in x.flat):
        x = x.astype(float)
    elif x.dtype.kind == "M":
        ax.xaxis.update_units(x)
        x = np.asarray(ax.xaxis.convert_units(x))
    elif x.dtype.kind not in "biuf":
        categories, category_indices = np.unique(x.astype(str), return_inverse=True)
        x = category_indices.reshape(x.shape)
        ax.set_xticks(range(len(categories)), categories, parse_math=False)
    x = np.broadcast_to(x.reshape(x.shape + (1,) * (y.ndim - x.ndim)), y.shape).astype(float)
    is_finite = np.isfinite(x + y)
    x = x[is_finite]
    y = y[is_finite]
    ax.scatter(x, y, s=8, alpha=0.4, linewidths=0)
    bin_masks = _compute_bin_masks(x)
    for probability in _QUARTILES:
        ax.axhline(probability, color="0.5", linewidth=0.8, linestyle="--")
        points = [(np.median(x[mask]), np.quantile(y[mask], probability)) for mask in bin_masks]
        ax.plot(*zip(*points, strict=True), color="C3", marker="o", markersize=3)
    default_label = "predicted mean" if predictor is None else "predictor"
    ax.set_xlabel(xlabel or default_label, parse_math=False)
    ax.set(ylabel="quantile residual", ylim=(-0.02, 1.02))
    return ax


def _get_residual_values(residuals: object) -> np.ndarray:
    if not isinstance(residuals, Residuals):
        raise TypeError(
            "residuals must be the Residuals of one response, from jaxcheck.residuals, not "
            f"{type(residuals).__name__}"
        )
    return residuals.values


def _compute_bin_masks(x: np.ndarray) -> list[np.ndarray]:
    """Return a mask per non-empty bin: one per distinct value if there are few, or by quantile."""
    edges = np.unique(x)
    if len(edges) > _MAX_BINS:
        bin_count = min(max(len(x) // _POINTS_PER_BIN, _MIN_BINS), _MAX_BINS)
        edges = np.quantile(x, np.arange(bin_count) / bin_count)
    bin_indices = np.digitize(x, edges)
    return [bin_indices == index for index in np.unique(bin_indices)]
