"""Plots of calibration runs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcheck._src.plots.axes import get_axes
from jaxcheck._src.results.bounds import needs_bounds
from jaxcheck._src.results.calibration import Calibration

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TAIL_LABELS = {
    "upper": "upper tail area",
    "lower": "lower tail area",
    "two-sided": "two-sided p-value",
}

_RANGE_STYLE: dict[str, Any] = {
    "facecolor": "none",
    "hatch": "//",
    "alpha": 0.4,
    "label": "range for all datasets",
}

_NUM_ECDF_STEPS = 500


def histogram(
    run: Calibration, *, tail: str = "upper", bins: int = 20, ax: "Axes | None" = None
) -> "Axes":
    """Plot the density of each method's p-values, which is 1 everywhere for a calibrated method.

    If many datasets are unreliable, a hatched region shows the range over all datasets.

    Args:
        run: The result of `calibrate`.
        tail: `"upper"`, `"lower"` or `"two-sided"`.
        bins: The number of bins.
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `tail` is unknown.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> run = jaxcheck.calibrate(
        ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
        ...     data_from={"mu": 0.0}, progress=False,
        ... )
        >>> jaxcheck.plots.histogram(run).get_ylabel()
        'density'
    """
    ax = get_axes(ax)
    edges = _make_p_value_grid(run, bins)
    ranges = []
    for method in run.methods:
        p_values = run.reliable_values(method, tail)
        counts, _ = np.histogram(p_values, edges)
        counts_per_width = counts / np.diff(edges)
        density = counts_per_width / max(len(p_values), 1)
        label = _format_label([run], method)
        line = ax.stairs(density, edges, baseline=None, linewidth=1.8, label=label)
        if _has_many_unreliable(run, method, tail):
            low = counts_per_width / run.num_datasets
            high = low + (1 - len(p_values) / run.num_datasets) / np.diff(edges)
            ranges.append((low, high, line.get_edgecolor()))
    ax.axhline(1, color="0.5", linewidth=0.8, linestyle="--")
    _, y_max = ax.get_ylim()
    ax.set(xlabel=_TAIL_LABELS[tail], ylabel="density", xlim=(0, 1), ylim=(0, y_max * 1.1))
    for low, high, color in ranges:  # after the limits are set, as `high` can be far above them
        ax.stairs(high, edges, baseline=low, fill=True, edgecolor=color, **_RANGE_STYLE)
    ax.legend(frameon=False)
    return ax


def ecdf_difference(
    run: Calibration, *, tail: str = "upper", coverage: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """Plot each method's ECDF minus the uniform CDF, with a band for uniform p-values.

    If many datasets are unreliable, a hatched region shows the range over all datasets.

    Args:
        run: The result of `calibrate`.
        tail: `"upper"`, `"lower"` or `"two-sided"`.
        coverage: The probability that uniform p-values stay within the band.
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `tail` is unknown, or `coverage` is not in (0, 1).

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> run = jaxcheck.calibrate(
        ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
        ...     data_from={"mu": 0.0}, progress=False,
        ... )
        >>> jaxcheck.plots.ecdf_difference(run, tail="two-sided").get_xlabel()
        'two-sided p-value'
    """
    ax = get_axes(ax)
    grid = _make_p_value_grid(run, _NUM_ECDF_STEPS).clip(0, 1)
    for method in run.methods:
        difference = _compute_ecdf(run.reliable_values(method, tail), grid) - grid
        (line,) = ax.plot(grid, difference, label=_format_label([run], method))
        if _has_many_unreliable(run, method, tail):
            lower_p_values, upper_p_values = run.bound_p_values(method, tail)
            low = _compute_ecdf(upper_p_values, grid) - grid
            high = _compute_ecdf(lower_p_values, grid) - grid
            ax.fill_between(grid, low, high, edgecolor=line.get_color(), **_RANGE_STYLE)
        band = run.uniform_band(method, tail, coverage)
        ax.axhspan(-band, band, color=line.get_color(), alpha=0.12, linewidth=0)
    ax.axhline(0, color="0.5", linewidth=0.8)
    ax.set(xlabel=_TAIL_LABELS[tail], ylabel="ECDF − uniform", xlim=(0, 1))
    ax.legend(frameon=False, title=f"shaded: {coverage:.0%} band if uniform")
    return ax


def power_curve(
    runs: Mapping[float, Calibration],
    *,
    level: float = 0.05,
    tail: str = "two-sided",
    xlabel: str = "departure from the model",
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot each method's rejection rate against the effect size, with 95% intervals.

    A run with many undecided datasets is drawn as a bar over its interval instead of a point.

    Args:
        runs: Results of `calibrate`, keyed by the size of the departure from the model.
        level: The significance level, in (0, 1).
        tail: `"upper"`, `"lower"` or `"two-sided"`.
        xlabel: The label of the horizontal axis.
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `runs` is empty, `level` is not in (0, 1), or `tail` is unknown.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> run = jaxcheck.calibrate(
        ...     jax.random.key(0), model, jaxcheck.stats.maximum(), "classic", 1000,
        ...     data_from={"mu": 0.0}, progress=False,
        ... )
        >>> jaxcheck.plots.power_curve({0.0: run}).get_ylabel()
        'rejection rate at level 0.05'
    """
    if not runs:
        raise ValueError("runs is empty; pass a dict of Calibration results by effect size")
    ax = get_axes(ax)
    effect_sizes = sorted(runs)
    sorted_runs = [runs[size] for size in effect_sizes]
    for method in sorted_runs[0].methods:
        estimates = [run.rejection_rate(method, level, tail) for run in sorted_runs]
        intervals = [run.bound_rejection_rate(method, level, tail) for run in sorted_runs]
        undecided = [run.find_undecided(method, level, tail).mean() for run in sorted_runs]
        rates, errors = np.transpose(estimates)
        low, high = np.transpose(intervals)
        is_range = np.array(list(map(needs_bounds, undecided, errors)))
        points = np.where(is_range, np.nan, rates)
        label = _format_label(sorted_runs, method)
        (line,) = ax.plot(effect_sizes, points, marker="o", markersize=3, label=label)
        color = line.get_color()
        ax.fill_between(effect_sizes, low, high, color=color, alpha=0.2, linewidth=0)
        if is_range.any():
            positions = np.array(effect_sizes)[is_range]
            ax.vlines(positions, low[is_range], high[is_range], color=color, linewidth=3, alpha=0.6)
    ax.axhline(level, color="0.5", linewidth=0.8, linestyle="--")
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set(ylabel=f"rejection rate at level {level:g}", ylim=(0, 1.02))
    ax.legend(frameon=False)
    return ax


def _has_many_unreliable(run: Calibration, method: str, tail: str) -> bool:
    return needs_bounds(1 - np.mean(run.reliable[method]), run.ks_distance(method, tail).error)


def _compute_ecdf(values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Evaluate the ECDF of `values` on `grid`; NaN if `values` is empty."""
    return np.searchsorted(np.sort(values), grid, side="right") / (len(values) or np.nan)


def _make_p_value_grid(run: Calibration, num_steps: int) -> np.ndarray:
    """Return points halfway between multiples of 1 / num_draws.

    Unweighted p-values are such multiples, so other points would cause aliasing.
    """
    multiples = np.unique(np.round(np.linspace(0, run.num_draws + 1, num_steps + 1)))
    return (multiples - 0.5) / run.num_draws


def _format_label(runs: Sequence[Calibration], method: str) -> str:
    unreliable_count = sum(np.count_nonzero(run.status[method]) for run in runs)
    return f"{method} ({unreliable_count:,} unreliable left out)" if unreliable_count else method
