"""Statistics of location, scale and shape."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.conversion import as_fraction
from jaxcheck._src.stats.factory import (
    GroupingOptions,
    ScalarQuantity,
    StatisticOptions,
    make_statistic,
    validate_grouping_options,
)
from jaxcheck._src.stats.grouped import GroupedObservations, divide_or_zero


def minimum(**options: Unpack[StatisticOptions]) -> ScalarQuantity:
    """Create a statistic that computes the minimum of the response.

    Args:
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.minimum()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        -2.00
    """
    return make_statistic(lambda observations, values: -observations.max(-values), **options)


def maximum(**options: Unpack[StatisticOptions]) -> ScalarQuantity:
    """Create a statistic that computes the maximum of the response.

    Args:
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If an option is invalid.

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
        >>> print(f"{result.reference.observed[0]:.2f}")
        1.50
    """
    return make_statistic(GroupedObservations.max, **options)


def mean(**options: Unpack[StatisticOptions]) -> ScalarQuantity:
    """Create a statistic that computes the mean or, with `category`, that category's proportion.

    Args:
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.mean(by=["a", "a", "b", "b", "b"], combine="max")
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        -0.25
    """
    return make_statistic(GroupedObservations.mean, **options)


def quantile(share: float, **options: Unpack[StatisticOptions]) -> ScalarQuantity:
    """Create a statistic that computes a sample quantile of the response.

    Args:
        share: Quantile level in (0, 1). Interpolation is linear, as in `numpy.quantile`.
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If `share` is not in (0, 1), or an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.quantile(0.9)
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        1.10
    """
    share = as_fraction(share, "share")
    return make_statistic(
        lambda observations, values: observations.quantile(values, share), **options
    )


def median(**options: Unpack[StatisticOptions]) -> ScalarQuantity:
    """Create a statistic that computes the median of the response.

    Args:
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.median()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        -0.50
    """
    return quantile(0.5, **options)


def sd(**options: Unpack[StatisticOptions]) -> ScalarQuantity:
    """Create a statistic that computes the standard deviation, with the divisor n - 1.

    Args:
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.sd()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        1.35
    """

    def compute_sd(observations: GroupedObservations, values: Array) -> Array:
        return jnp.sqrt(_compute_variance(observations, values))

    return make_statistic(compute_sd, **options)


def iqr(**options: Unpack[StatisticOptions]) -> ScalarQuantity:
    """Create a statistic that computes the interquartile range of the response.

    Args:
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.iqr()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        1.50
    """

    def compute_iqr(observations: GroupedObservations, values: Array) -> Array:
        return observations.quantile(values, 0.75) - observations.quantile(values, 0.25)

    return make_statistic(compute_iqr, **options)


def skewness(**options: Unpack[StatisticOptions]) -> ScalarQuantity:
    """Create a statistic that computes the third standardized moment, without bias correction.

    Args:
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.skewness()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        0.12
    """

    def compute_skewness(observations: GroupedObservations, values: Array) -> Array:
        return observations.mean(observations.standardize(values) ** 3)

    return make_statistic(compute_skewness, **options)


def kurtosis(**options: Unpack[StatisticOptions]) -> ScalarQuantity:
    """Create a statistic that computes the excess kurtosis, which is near 0 for normal data.

    It is the fourth standardized moment minus 3, without bias correction.

    Args:
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.kurtosis()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        -1.17
    """

    def compute_kurtosis(observations: GroupedObservations, values: Array) -> Array:
        return observations.mean(observations.standardize(values) ** 4) - 3

    return make_statistic(compute_kurtosis, **options)


def zeros(**options: Unpack[GroupingOptions]) -> ScalarQuantity:
    """Create a statistic that counts the zeros in the response.

    Args:
        **options: `by`, `combine` and `response`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`.

    Raises:
        TypeError: If another option, such as `residuals` or `category`, is passed.
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import jaxcheck
        >>> def poisson_counts(y):
        ...     rate = numpyro.sample("rate", dist.Exponential())
        ...     numpyro.sample("y", dist.Poisson(rate), obs=y)
        >>> model = jaxcheck.from_numpyro(poisson_counts, (np.array([0, 2, 0, 5, 3]),))
        >>> statistic = jaxcheck.stats.zeros()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"rate": 2.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        2.00
    """
    validate_grouping_options("zeros", options)

    def count_zeros(observations: GroupedObservations, values: Array) -> Array:
        return observations.sum((values == 0).astype(int))

    return make_statistic(count_zeros, **options)


def dispersion(**options: Unpack[GroupingOptions]) -> ScalarQuantity:
    """Create a statistic that computes the sample variance divided by the mean.

    It is near 1 for Poisson counts with a common rate, and 0 if the mean is 0.

    Args:
        **options: `by`, `combine` and `response`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`.

    Raises:
        TypeError: If another option, such as `residuals` or `category`, is passed.
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import jaxcheck
        >>> def poisson_counts(y):
        ...     rate = numpyro.sample("rate", dist.Exponential())
        ...     numpyro.sample("y", dist.Poisson(rate), obs=y)
        >>> model = jaxcheck.from_numpyro(poisson_counts, (np.array([0, 2, 0, 5, 3]),))
        >>> statistic = jaxcheck.stats.dispersion()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"rate": 2.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        2.25
    """
    validate_grouping_options("dispersion", options)

    def compute_dispersion(observations: GroupedObservations, values: Array) -> Array:
        return divide_or_zero(_compute_variance(observations, values), observations.mean(values))

    return make_statistic(compute_dispersion, **options)


def _compute_variance(observations: GroupedObservations, values: Array) -> Array:
    sum_of_squares = observations.sum(observations.center(values) ** 2)
    return sum_of_squares / jnp.maximum(observations.group_sizes - 1, 1)
