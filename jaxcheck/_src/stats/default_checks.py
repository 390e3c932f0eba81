"""The default checks of `first_look`, each with a message for a departure in either direction."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxcheck._src.stats.dependence import autocorrelation, runs, spread_trend, trend
from jaxcheck._src.stats.factory import ScalarQuantity, StatisticOptions
from jaxcheck._src.stats.summary import kurtosis, maximum, mean, minimum, sd, skewness, zeros

MAX_COVARIATES = 12

MAX_CATEGORIES = 6

MAX_SLOPES = 6  # pairs of a grouping and a covariate

_LAGS = (1, 2, 3)

_LENGTH_PER_LAG = 3  # a lag is checked only if the series is more than this many times as long

_KINDS_WITH_DISPERSION = ("continuous", "count")


class DefaultCheck(NamedTuple):
    """A test quantity, and the messages that report a departure.

    Attributes:
        name: The name of the check in reports.
        quantity: The statistic or discrepancy.
        upper_message: The finding if the observed value is in the replicates' upper tail.
        lower_message: The finding if it is in their lower tail.
        variable: The covariate or grouping that the check uses, if any.
    """

    name: str
    quantity: ScalarQuantity
    upper_message: str
    lower_message: str
    variable: str | None = None


class ResponseSpec(NamedTuple):
    """A response, and the variables to check it against.

    Attributes:
        response: The name of the response.
        kind: "continuous", "count", "binary" or "categorical".
        y: The observed values.
        covariates: Covariates by name, with one value per row.
        groups: Group labels by name, with one label per row.
        model_variables: The names of the covariates and groupings that the model reads.
        time_axis: The axis along which the order matters, if any.
        has_redrawn_sites: Whether any latent site is redrawn in each replicate.
        excess_covariates: The covariates that the model reads, after the first `MAX_COVARIATES`.
    """

    response: str
    kind: str
    y: np.ndarray
    covariates: Mapping[str, np.ndarray]
    groups: Mapping[str, np.ndarray]
    model_variables: set[str]
    time_axis: int | None
    has_redrawn_sites: bool
    excess_covariates: tuple[str, ...]


class _Comparatives(NamedTuple):
    """The phrases that complete a message for the upper and for the lower tail."""

    upper: str
    lower: str


_LARGER = _Comparatives("larger", "smaller")
_HIGHER = _Comparatives("higher", "lower")
_MORE = _Comparatives("more", "less")
_MORE_OFTEN = _Comparatives("more often", "less often")
_MORE_ZEROS = _Comparatives("more zeros", "fewer zeros")
_HEAVIER_TAILS = _Comparatives("heavier tails", "lighter tails")
_RIGHT_SKEWED = _Comparatives("more to the right", "more to the left")
_CONVEX = _Comparatives("more upwards at the ends", "more downwards at the ends")


def select_default_checks(spec: ResponseSpec) -> Iterator[DefaultCheck]:
    """Yield the checks that apply to a response, in the order of the report."""
    if spec.kind == "categorical":
        yield from _generate_category_checks(spec)
    else:
        yield from _generate_marginal_checks(spec)
        yield from _generate_residual_checks(spec)
    if spec.time_axis is not None and spec.kind in ("binary", "categorical"):
        quantity = runs(signs=False, axis=spec.time_axis, response=spec.response)
        yield _make_check("runs", quantity, "the value changes from row to row", _MORE_OFTEN)


def find_grouping(spec: ResponseSpec, covariate: str) -> str | None:
    """Return a grouping that the model reads and within whose groups `covariate` is constant."""
    values = np.asarray(spec.covariates[covariate], float)
    for name, labels in spec.groups.items():
        if name in spec.model_variables and np.shape(labels) == values.shape:
            _, first_rows, indices = np.unique(labels, return_index=True, return_inverse=True)
            if np.array_equal(values, values.ravel()[first_rows][indices], equal_nan=True):
                return name
    return None


def _make_check(
    name: str,
    quantity: ScalarQuantity,
    prefix: str,
    comparatives: _Comparatives,
    variable: str | None = None,
) -> DefaultCheck:
    return DefaultCheck(
        name,
        quantity,
        upper_message=f"{prefix} {comparatives.upper} than the model predicts",
        lower_message=f"{prefix} {comparatives.lower} than the model predicts",
        variable=variable,
    )


def _generate_marginal_checks(spec: ResponseSpec) -> Iterator[DefaultCheck]:
    """Yield checks of the location, scale and shape of the response and of its residuals."""
    raw: StatisticOptions = {"response": spec.response}
    residual: StatisticOptions = {"response": spec.response, "residuals": True}
    yield _make_check("mean", mean(**raw), "the mean is", _LARGER)
    if spec.kind == "binary":
        return
    if spec.kind == "count":
        yield _make_check("zeros", zeros(response=spec.response), "there are", _MORE_ZEROS)
    else:
        yield _make_check("minimum", minimum(**raw), "the smallest value is", _LARGER)
        yield _make_check("kurtosis", kurtosis(**residual), "the residuals have", _HEAVIER_TAILS)
    yield _make_check("maximum", maximum(**raw), "the largest value is", _LARGER)
    yield _make_check("dispersion", sd(**residual), "the residuals vary", _MORE)
    yield _make_check("skewness", skewness(**residual), "the residuals lean", _RIGHT_SKEWED)
    prefix = "as the mean rises, the spread grows"
    yield _make_check("spread by mean", spread_trend(**residual), prefix, _MORE)
    if spec.has_redrawn_sites:
        yield _make_check("sd", sd(**raw), "the values vary", _MORE)


def _generate_residual_checks(spec: ResponseSpec) -> Iterator[DefaultCheck]:
    """Yield checks of the residuals against the mean, the covariates, the groups and time."""
    options: StatisticOptions = {"response": spec.response, "residuals": True}
    prefix = "against the mean, the curve of the residuals bends"
    yield _make_check("curve by mean", trend(degree=2, **options), prefix, _CONVEX)
    yield from _generate_covariate_checks(spec, "the residuals", options)
    yield from _generate_group_checks(spec, options)
    if spec.time_axis is None:
        return
    for lag in _LAGS:
        if _LENGTH_PER_LAG * lag < spec.y.shape[spec.time_axis]:
            quantity = autocorrelation(lag, axis=spec.time_axis, **options)
            prefix = f"the autocorrelation of the residuals at lag {lag} is"
            yield _make_check(f"autocorrelation {lag}", quantity, prefix, _HIGHER)


def _generate_category_checks(spec: ResponseSpec) -> Iterator[DefaultCheck]:
    """Yield checks of each category's indicator: its mean, and against covariates and groups."""
    for category in range(min(int(spec.y.max()) + 1, MAX_CATEGORIES)):
        options: StatisticOptions = {"response": spec.response, "category": category}
        description = f"the share of category {category}"
        yield _make_check(f"share of {category}", mean(**options), f"{description} is", _LARGER)
        for check in itertools.chain(
            _generate_covariate_checks(spec, description, options),
            _generate_group_checks(spec, options),
        ):
            yield check._replace(name=f"{check.name}, category {category}")


def _generate_covariate_checks(
    spec: ResponseSpec, description: str, options: StatisticOptions
) -> Iterator[DefaultCheck]:
    """Yield checks against each covariate. `description` names the values in the messages."""
    for name, covariate in spec.covariates.items():
        trend_options = options.copy()
        # Residuals are relative to the fitted group effects, which absorb a group-level covariate.
        if spec.has_redrawn_sites and find_grouping(spec, name) is not None:
            trend_options["residuals"] = False
        if name not in spec.model_variables:
            quantity = trend(covariate, **trend_options)
            prefix = f"the slope of {description} on {name} is"
            yield _make_check(f"trend by {name}", quantity, prefix, _HIGHER, name)
        if len(np.unique(np.asarray(covariate, float))) > 2:
            quantity = trend(covariate, degree=2, **trend_options)
            prefix = f"against {name}, the curve of {description} bends"
            yield _make_check(f"curve by {name}", quantity, prefix, _CONVEX, name)
        if spec.kind in _KINDS_WITH_DISPERSION:
            quantity = spread_trend(covariate, **options)
            prefix = f"as {name} rises, the spread grows"
            yield _make_check(f"spread by {name}", quantity, prefix, _MORE, name)


def _generate_group_checks(spec: ResponseSpec, options: StatisticOptions) -> Iterator[DefaultCheck]:
    """Yield checks of how means, standard deviations and slopes vary between groups."""
    for name, labels in spec.groups.items():
        group_options: StatisticOptions = {**options, "by": labels}
        mean_options = group_options.copy()
        # Residuals are relative to the fitted group effects, so a hierarchy needs the raw values.
        if spec.has_redrawn_sites and name in spec.model_variables:
            mean_options["residuals"] = False
        prefix = f"between the groups of {name}, the means differ"
        yield _make_check(f"means by {name}", mean(**mean_options), prefix, _MORE, name)
        if spec.kind in _KINDS_WITH_DISPERSION:
            prefix = f"between the groups of {name}, the spreads differ"
            yield _make_check(f"spreads by {name}", sd(**group_options), prefix, _MORE, name)
    pairs = itertools.product(spec.groups.items(), spec.covariates.items())
    for (grouping, labels), (name, covariate) in itertools.islice(pairs, MAX_SLOPES):
        group_options = {**options, "by": labels}
        quantity = trend(covariate, **group_options)
        prefix = f"between the groups of {grouping}, the slopes on {name} differ"
        yield _make_check(f"slopes on {name} by {grouping}", quantity, prefix, _MORE)
