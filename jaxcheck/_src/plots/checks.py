"""Plots of one check, and of a table of checks."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import stats

from jaxcheck._src.plots.axes import get_axes
from jaxcheck._src.results.formatting import format_p_relation
from jaxcheck._src.results.result import Result
from jaxcheck._src.results.table import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_COLOR_P_VALUE = 1e-4  # the lower limit of the logarithmic color scale

_MAX_DARK_P_VALUE = 0.04  # cells below it are dark enough to need white text

_MAX_FONT_SIZE = 10

_CELL_TEXT_HEIGHT = 240  # in points, for all rows together

_TICK_TEXT_HEIGHT = 280


class _DrawPair(NamedTuple):
    """The draws of one scalar parameter from the posterior and from the partial posterior."""

    posterior: np.ndarray
    partial: np.ndarray


def reference(
    result: Result, *, bins: int = 40, xlabel: str = "statistic", ax: "Axes | None" = None
) -> "Axes":
    """Plot the reference distribution of a check, with a line at the observed value.

    The observed value of a discrepancy varies with the parameters, so for a discrepancy the plot
    shows the replicated value minus the observed one.

    Args:
        result: The result of one check.
        bins: The number of bins. For integer values, the bin width is rounded up to an integer.
        xlabel: The name of the statistic. It is ignored for `method="calibrated"`.
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        TypeError: If `result` is not a `Result`.
        ValueError: If `result.reference` is None.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.maximum()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> jaxcheck.plots.reference(result, xlabel="maximum").get_xlabel()
        'maximum'
    """
    result, observed, replicated = _get_finite_reference(result)
    if result.method == "calibrated":
        xlabel = "posterior upper tail area"
    elif np.ptp(observed) > 0:
        replicated = replicated - observed
        observed = np.zeros_like(observed)
        xlabel = f"{xlabel}: replicate less data"
    low, high = np.quantile(replicated, [0.002, 0.998])
    edges = np.linspace(low, high, bins + 1)
    if (replicated == replicated.round()).all() or low == high:
        bin_width = max(np.ceil((high - low) / bins), 1)
        edges = np.arange(low - 0.5, high + bin_width, bin_width)
    counts, _ = np.histogram(replicated, edges)
    density = counts / len(replicated) / np.diff(edges)
    ax = get_axes(ax)
    ax.stairs(density, edges, fill=True, alpha=0.6, label="replicates")
    ax.axvline(observed[0], color="black", label="data")
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set(ylabel="density", title=_format_title(result))
    ax.legend(frameon=False)
    return ax


def discrepancy_scatter(
    result: Result, *, label: str = "discrepancy", ax: "Axes | None" = None
) -> "Axes":
    """Plot the replicated against the observed discrepancy, at the same parameters.

    The fraction of points above the diagonal is the upper tail probability. For
    `method="calibrated"`, the plot shows the accompanying posterior predictive result.

    Args:
        result: The result of one check.
        label: The name of the discrepancy in the axis labels.
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        TypeError: If `result` is not a `Result`.
        ValueError: If `result.reference` is None.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import jaxcheck
        >>> def normal_mean(y):
        ...     mu = numpyro.sample("mu", dist.Normal())
        ...     numpyro.sample("y", dist.Normal(mu), obs=y)
        >>> model = jaxcheck.from_numpyro(normal_mean, (np.linspace(-1.5, 1.5, 9),))
        >>> draws = {"mu": np.random.default_rng(0).normal(0, 10**-0.5, 4000)}  # exact posterior
        >>> discrepancy = jaxcheck.stats.chi_square()
        >>> result = jaxcheck.check(jax.random.key(0), model, discrepancy, draws, "posterior")
        >>> jaxcheck.plots.discrepancy_scatter(result, label="chi-square").get_xlabel()
        'chi-square of the data'
    """
    is_calibrated = isinstance(result, Result) and result.method == "calibrated"
    source = result.posterior if is_calibrated else result
    result, observed, replicated = _get_finite_reference(source)
    ax = get_axes(ax)
    ax.scatter(observed, replicated, s=5, alpha=0.35, linewidths=0)
    ax.axline((observed[0], observed[0]), slope=1, color="black", linewidth=0.8)
    quantiles = np.quantile([observed, replicated], [0.001, 0.999], axis=1)
    margin = np.ptp(quantiles) / 20 or 1
    limits = (quantiles.min() - margin, quantiles.max() + margin)
    ax.set(xlim=limits, ylim=limits, aspect="equal", title=_format_title(result))
    ax.set_xlabel(f"{label} of the data", parse_math=False)
    ax.set_ylabel(f"{label} of a replicate", parse_math=False)
    return ax


def partial_posterior(
    result: Result,
    site: str | None = None,
    index: int | tuple[int, ...] = (),
    *,
    bins: int = 40,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot one scalar parameter under the posterior and under the partial posterior.

    Of the parameters that match `site` and `index`, the plot shows the one with the largest
    Kolmogorov-Smirnov distance between the two distributions.

    Args:
        result: The result of a check with `method="partial"`.
        site: The name of the parameter. By default any parameter matches.
        index: The index of an element of the parameter. By default any element matches.
        bins: The number of bins.
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        ValueError: If `result` has no partial posterior draws, or no parameter matches.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import jaxcheck
        >>> def normal_mean(y):
        ...     mu = numpyro.sample("mu", dist.Normal())
        ...     numpyro.sample("y", dist.Normal(mu), obs=y)
        >>> model = jaxcheck.from_numpyro(normal_mean, (np.linspace(-1.5, 1.5, 9),))
        >>> draws = {"mu": np.random.default_rng(0).normal(0, 10**-0.5, 4000)}  # exact posterior
        >>> first_observation = jaxcheck.Statistic(
        ...     lambda y: y[0], lambda t, params: dist.Normal(params["mu"]).log_prob(t)
        ... )
        >>> result = jaxcheck.check(jax.random.key(0), model, first_observation, draws, "partial")
        >>> jaxcheck.plots.partial_posterior(result).get_xlabel()
        'mu'
    """
    pairs = _select_draw_pairs(result, site, index)
    name, element = max(
        pairs, key=lambda key: stats.ks_2samp(*pairs[key], method="asymp").statistic
    )
    ax = get_axes(ax)
    for draws, label in zip(pairs[name, element], ("posterior", "partial posterior"), strict=True):
        low, high = np.quantile(draws, [0.001, 0.999])
        density, edges = np.histogram(draws, bins, (low, high), density=True)
        ax.stairs(density, edges, fill=True, alpha=0.5, label=label)
    ax.set_xlabel(f"{name}{list(element)}" if element else name, parse_math=False)
    ax.set_ylabel("density")
    ax.legend(frameon=False)
    return ax


def heat_map(
    table: Table, *, adjusted: bool = True, most: int = 40, ax: "Axes | None" = None
) -> "Axes":
    """Plot two-sided p-values by model and statistic. A cross marks an unreliable check.

    A cell is empty if the table has no row for its model and statistic.

    Args:
        table: The result of `check_many`, or the `table` of a first look.
        adjusted: Whether to show `p_adjusted` instead of `p_value`.
        most: The maximum number of models. Those with the smallest p-values are shown.
        ax: The Matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> table = jaxcheck.check_many(
        ...     jax.random.key(0), {"normal": model}, {"max": jaxcheck.stats.maximum()},
        ...     "classic", params={"mu": 0.0}, progress=False,
        ... )
        >>> [label.get_text() for label in jaxcheck.plots.heat_map(table).get_yticklabels()]
        ['normal']
    """
    models = list(dict.fromkeys(table["model"]))
    statistics = list(dict.fromkeys(table["statistic"]))
    checks = {(row.model, row.statistic): row for row in table}
    p_values = np.full((len(models), len(statistics)), np.nan)
    for row, column in np.ndindex(p_values.shape):
        check = checks.get((models[row], statistics[column]))
        if check is not None and check.reliable:
            p_values[row, column] = check.p_adjusted if adjusted else check.p_value
    model_indices = np.sort(np.argsort(np.fmin.reduce(p_values, axis=1), kind="stable")[:most])
    p_values = p_values[model_indices]
    shown_models = [models[index] for index in model_indices]

    ax = get_axes(ax)
    image = ax.imshow(
        p_values.clip(_MIN_COLOR_P_VALUE),
        cmap="magma",
        norm="log",
        vmin=_MIN_COLOR_P_VALUE,
        vmax=1,
        aspect="auto",
    )
    for (row, column), p_value in np.ndenumerate(p_values):
        check = checks.get((shown_models[row], statistics[column]))
        if check is None:
            continue
        prefix = "< " if check.is_bound else ""
        text = "×" if np.isnan(p_value) else f"{prefix}{p_value:.2g}"
        color = "white" if p_value < _MAX_DARK_P_VALUE else "black"
        font_size = min(_MAX_FONT_SIZE, _CELL_TEXT_HEIGHT / len(shown_models))
        ax.text(column, row, text, color=color, ha="center", va="center", size=font_size)
    ax.set_xticks(range(len(statistics)), map(str, statistics), parse_math=False)
    font_size = min(_MAX_FONT_SIZE, _TICK_TEXT_HEIGHT / len(shown_models))
    model_labels = [str(model) for model in shown_models]
    ax.set_yticks(range(len(shown_models)), model_labels, parse_math=False, size=font_size)
    if len(shown_models) < len(models):
        ax.set_ylabel(
            f"the {len(shown_models)} of {len(models):,} models with the smallest p-values"
        )
    label = f"p-value, adjusted ({table.adjustment})" if adjusted else "p-value"
    ax.figure.colorbar(image, ax=ax, label=label, extend="min")
    return ax


def _get_finite_reference(result: object) -> tuple[Result, np.ndarray, np.ndarray]:
    """Return a result, and the finite pairs of its observed and replicated values.

    A partial p-value that is a bound has no finite pair, so `result.posterior` replaces it.
    """
    if not isinstance(result, Result):
        raise TypeError(f"result must be one Result, not {type(result).__name__}")
    if result.reference is None:
        raise ValueError(f"this result of method={result.method!r} has no reference distribution")
    observed, replicated = map(np.asarray, result.reference)
    is_finite = np.isfinite(observed + replicated)
    if not is_finite.any():
        return _get_finite_reference(result.posterior)
    return result, observed[is_finite], replicated[is_finite]


def _format_title(result: Result) -> str:
    relation = format_p_relation(float(result.p_value), bool(result.is_bound))
    caveat = "" if result.reliable else " (unreliable)"
    return f"{result.method} p {relation}{caveat}"


def _select_draw_pairs(
    result: Result, site: str | None, index: int | tuple[int, ...]
) -> dict[tuple[str, tuple[int, ...]], _DrawPair]:
    """Return the draws of the scalars that match `site` and `index`, by name and element index."""
    if result.draws is None or result.posterior is None:
        raise ValueError(
            f"partial_posterior requires a result of method='partial', not {result.method!r}"
        )
    if site is not None and site not in result.draws:
        raise ValueError(f"site must be one of {list(result.draws)}, not {site!r}")
    pairs = {}
    for name, posterior_draws in result.posterior.draws.items():
        for element in np.ndindex(np.shape(result.draws[name])[1:]):
            matches_index = index in ((), element) or (index,) == element
            if site in (None, name) and matches_index:
                pairs[name, element] = _DrawPair(
                    posterior=np.asarray(posterior_draws)[:, *element],
                    partial=np.asarray(result.draws[name])[:, *element],
                )
    if not pairs:
        raise ValueError(f"the posterior draws have no entry {index!r} at site {site!r}")
    if not all(np.isfinite(pair.partial).all() for pair in pairs.values()):
        raise ValueError("this result has no partial posterior draws: no density was needed")
    return pairs
