"""Construction of a built-in statistic from its per-group formula and the shared options."""

from collections.abc import Callable
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from jaxcheck._src.core.quantities import Discrepancy, ResidualDiscrepancy, Statistic
from jaxcheck._src.core.types import Data, as_float
from jaxcheck._src.numerics.residuals import compute_quantile_residuals
from jaxcheck._src.simulation.context import Context
from jaxcheck._src.stats.grouped import GroupedObservations, VariableSource, divide_or_zero

type GroupFormula = Callable[[GroupedObservations, Array], Array]

ScalarQuantity = Statistic | Discrepancy

_COMBINE_CHOICES = ("sd", "mean", "min", "max")

_RESIDUAL_CHOICES = (False, True, "quantile")

_NUM_RESIDUAL_SIMULATIONS = 250

_RESIDUAL_SEED = 0xD4A83A  # fixed, so the data and the replicates use common random numbers


class GroupingOptions(TypedDict, total=False):
    """The options that every built-in statistic accepts; see `jaxcheck.stats`."""

    by: VariableSource | None
    combine: str
    response: str | None


class StatisticOptions(GroupingOptions, total=False):
    """`GroupingOptions`, and the options that transform the response; see `jaxcheck.stats`."""

    residuals: bool | str
    category: float | None


def validate_grouping_options(name: str, options: GroupingOptions) -> None:
    """Raise `TypeError` if the statistic `name` got an option that is not in `GroupingOptions`."""
    for option, value in options.items():
        if option not in GroupingOptions.__optional_keys__:
            raise TypeError(
                f"stats.{name} does not accept {option}={value!r}; "
                "its options are by, combine and response"
            )


def make_statistic(
    formula: GroupFormula,
    *,
    needs_parameters: bool = False,
    by: VariableSource | None = None,
    combine: str = "sd",
    response: str | None = None,
    residuals: bool | str = False,
    category: float | None = None,
) -> ScalarQuantity:
    """Create a test quantity from `formula`, which maps flat values to one value per group.

    The result is a discrepancy if `needs_parameters` or `residuals` is set, and otherwise a
    statistic. `jaxcheck.stats` documents the other options.
    """
    if combine not in _COMBINE_CHOICES:
        raise ValueError(f"combine must be one of {_COMBINE_CHOICES}, not {combine!r}")
    if residuals not in _RESIDUAL_CHOICES:
        raise ValueError(f"residuals must be one of {_RESIDUAL_CHOICES}, not {residuals!r}")
    if residuals and category is not None:
        raise ValueError(f"pass residuals={residuals!r} or category={category!r}, not both")

    def evaluate_statistic(y: Data, context: Context) -> Array:
        observations = GroupedObservations(context, response, by)
        values = observations.select_response(y).ravel()
        if category is not None:
            values = (values == category).astype(values.dtype)
        elif residuals == "quantile":
            values = _compute_normal_scores(observations, values)
        elif residuals:
            values = _compute_pearson_residuals(observations, values)
        group_values = formula(observations, values)
        if by is None:
            return group_values[0]
        return _combine_groups(as_float(group_values), observations.group_sizes > 0, combine)

    if residuals or needs_parameters:
        return ResidualDiscrepancy(lambda y, params, context: evaluate_statistic(y, context))
    return Statistic(evaluate_statistic)


def get_flat_moments(observations: GroupedObservations) -> tuple[Array, Array]:
    """Return the model's mean and standard deviation for each observation."""
    if observations.kind == "categorical":
        raise ValueError(
            "a categorical response has no mean or residuals; use category=, or stats.deviance()"
        )
    mean, sd = (
        observations.broadcast_and_flatten(observations.select_response(moment))
        for moment in observations.context.moments
    )
    return mean, sd


def _compute_pearson_residuals(observations: GroupedObservations, values: Array) -> Array:
    """Compute (y - mean) / sd, omitting the shift or the scaling where a moment is undefined."""
    mean, sd = get_flat_moments(observations)
    deviations = values - jnp.where(jnp.isfinite(mean), mean, 0)
    return deviations / jnp.where(jnp.isfinite(sd) & (sd > 0), sd, 1)


def _compute_normal_scores(observations: GroupedObservations, values: Array) -> Array:
    """Compute the normal scores of randomized quantile residuals."""
    datasets = observations.context.simulated(_NUM_RESIDUAL_SIMULATIONS)
    simulated = observations.select_response(datasets).reshape(_NUM_RESIDUAL_SIMULATIONS, -1)
    key = jax.random.key(np.uint32(_RESIDUAL_SEED))
    return ndtri(compute_quantile_residuals(key, values, simulated))


def _combine_groups(group_values: Array, is_nonempty: Array, combine: str) -> Array:
    if combine == "min":
        return jnp.min(group_values, where=is_nonempty, initial=jnp.inf)
    if combine == "max":
        return jnp.max(group_values, where=is_nonempty, initial=-jnp.inf)
    mean = jnp.mean(group_values, where=is_nonempty)
    if combine == "mean":
        return mean
    sum_of_squares = jnp.sum((group_values - mean) ** 2, where=is_nonempty)
    return jnp.sqrt(divide_or_zero(sum_of_squares, is_nonempty.sum() - 1))
