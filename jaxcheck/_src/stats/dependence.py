"""Statistics of serial dependence, spatial dependence, and dependence on a covariate."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.conversion import as_array, as_count
from jaxcheck._src.core.types import as_float
from jaxcheck._src.numerics.linalg import matmul
from jaxcheck._src.stats.factory import (
    ScalarQuantity,
    StatisticOptions,
    get_flat_moments,
    make_statistic,
)
from jaxcheck._src.stats.grouped import (
    GroupedObservations,
    VariableSource,
    as_centered,
    divide_or_zero,
)

_MAX_LAG = 10**6

_MAX_LOCATIONS = 5000  # the weight matrix is dense

# A standardized regressor with less residual variance than this is treated as collinear.
_COLLINEARITY_TOLERANCE = 1e-6


def autocorrelation(
    lag: int = 1, *, axis: int = 0, **options: Unpack[StatisticOptions]
) -> ScalarQuantity:
    """Create a statistic that computes the sample autocorrelation at one lag.

    Pairs that include a masked observation contribute 0.

    Args:
        lag: The distance between paired observations, from 1 to 1,000,000. It must be less than
            the length of `axis`.
        axis: The time axis of the response.
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If `lag` is out of range, or an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.autocorrelation(lag=1)
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        -0.73
    """
    lag = as_count(lag, "lag", 1, _MAX_LAG)

    def compute_autocorrelation(observations: GroupedObservations, values: Array) -> Array:
        standardized = observations.standardize(values)
        lagged, is_pair = observations.get_lagged(standardized, lag, axis)
        return observations.mean(jnp.where(is_pair, standardized * lagged, 0))

    return make_statistic(compute_autocorrelation, **options)


def runs(
    *, signs: bool = True, axis: int = 0, **options: Unpack[StatisticOptions]
) -> ScalarQuantity:
    """Create a statistic that counts runs of consecutive observations.

    A masked observation ends a run.

    Args:
        signs: If True, a run consists of values on the same side of the mean. If False, it
            consists of equal values.
        axis: The time axis of the response.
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
        >>> statistic = jaxcheck.stats.runs()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        5.00
    """

    def count_runs(observations: GroupedObservations, values: Array) -> Array:
        states = observations.center(values) > 0 if signs else values
        previous_states, is_pair = observations.get_lagged(states, 1, axis)
        starts_run = ~is_pair | (states != previous_states)
        return observations.sum(starts_run.astype(int))

    return make_statistic(count_runs, **options)


def spatial_correlation(
    coordinates: VariableSource | None = None,
    *,
    weights: VariableSource | None = None,
    **options: Unpack[StatisticOptions],
) -> ScalarQuantity:
    """Create a statistic that computes Moran's I, for up to 5,000 observations.

    Args:
        coordinates: A variable with one row per observation. The weights are then inverse
            Euclidean distances, and 0 between observations with equal coordinates.
        weights: Instead of `coordinates`, a variable of shape `(n, n)`. Its diagonal is ignored.
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `residuals` is set.

    Raises:
        ValueError: If both or neither of `coordinates` and `weights` are given, or an option is
            invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.spatial_correlation([0.0, 1.0, 2.0, 3.0, 4.0])
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        -0.46
    """
    if (coordinates is None) == (weights is None):
        raise ValueError("pass exactly one of coordinates (one row per observation) and weights")

    def compute_morans_i(observations: GroupedObservations, values: Array) -> Array:
        size = as_count(len(values), "the number of observations for Moran's I", 2, _MAX_LOCATIONS)
        if coordinates is not None:
            matrix = _compute_inverse_distances(observations, coordinates, size)
        else:
            assert weights is not None
            matrix = _load_weights(observations, weights, size)
        is_pair = observations.mask[:, None] & observations.mask & ~jnp.eye(size, dtype=bool)
        if observations.group_indices is not None:
            is_pair &= observations.group_indices[:, None] == observations.group_indices
        matrix = jnp.where(is_pair, matrix, 0)
        standardized = observations.standardize(values)
        cross_products = observations.sum(standardized * matmul(matrix, standardized))
        return divide_or_zero(cross_products, observations.sum(matrix.sum(1)))

    return make_statistic(compute_morans_i, **options)


def trend(
    against: VariableSource | None = None, *, degree: int = 1, **options: Unpack[StatisticOptions]
) -> ScalarQuantity:
    """Create a statistic that computes the leading coefficient of a polynomial regression.

    Args:
        against: The covariate. By default it is the model's mean.
        degree: 1 for the slope of a line, or 2 for the quadratic coefficient of a parabola.
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `against` is None or `residuals` is set.

    Raises:
        ValueError: If `degree` is not 1 or 2, or an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.trend([0.0, 1.0, 2.0, 3.0, 4.0])
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        0.20
    """
    degree = as_count(degree, "degree", 1, 2)

    def compute_trend(observations: GroupedObservations, values: Array) -> Array:
        predictor = _load_predictor(observations, against)
        return _fit_leading_coefficient(observations, predictor, values, degree)

    return make_statistic(compute_trend, needs_parameters=against is None, **options)


def spread_trend(
    against: VariableSource | None = None, **options: Unpack[StatisticOptions]
) -> ScalarQuantity:
    """Create a statistic of heteroscedasticity: the slope of |y - mean(y)| on a covariate.

    Args:
        against: The covariate. By default it is the model's mean.
        **options: `by`, `combine`, `response`, `residuals` and `category`; see `jaxcheck.stats`.

    Returns:
        A `Statistic`, or a `Discrepancy` if `against` is None or `residuals` is set.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (5,))
        >>> model = jaxcheck.Model([-1.0, 0.5, -2.0, 1.5, -0.5], simulate)
        >>> statistic = jaxcheck.stats.spread_trend([0.0, 1.0, 4.0, 3.0, 2.0])
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"mu": 0.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        0.30
    """

    def compute_spread_trend(observations: GroupedObservations, values: Array) -> Array:
        predictor = _load_predictor(observations, against)  # updates the mask, so it runs first
        deviations = jnp.abs(observations.center(values))
        return _fit_leading_coefficient(observations, predictor, deviations, degree=1)

    return make_statistic(compute_spread_trend, needs_parameters=against is None, **options)


def _compute_inverse_distances(
    observations: GroupedObservations, coordinates: VariableSource, size: int
) -> Array:
    points = as_centered(observations.resolve_variable(coordinates), "the coordinates", axis=0)
    if points.shape[:1] != (size,):
        raise ValueError(f"coordinates has shape {points.shape}, but must have {size} rows")
    points = points.reshape(size, -1)
    return divide_or_zero(1.0, jnp.sqrt(((points[:, None] - points) ** 2).sum(-1)))


def _load_weights(observations: GroupedObservations, weights: VariableSource, size: int) -> Array:
    matrix = as_float(as_array(observations.resolve_variable(weights), "the weights"))
    if matrix.shape != (size, size):
        raise ValueError(f"weights has shape {matrix.shape}, but must have shape {(size, size)}")
    return matrix


def _load_predictor(observations: GroupedObservations, against: VariableSource | None) -> Array:
    if against is not None:
        return observations.load_covariate(against)
    mean, _ = get_flat_moments(observations)
    return jnp.nan_to_num(mean, posinf=0)


def _fit_leading_coefficient(
    observations: GroupedObservations, predictor: Array, values: Array, degree: int
) -> Array:
    """Compute each group's least-squares coefficient of `predictor**degree`; 0 if collinear."""
    scale = jnp.sqrt(observations.mean(observations.center(predictor) ** 2))
    regressor = observations.standardize(predictor)
    if degree == 2:
        # Orthogonalize the square against the intercept and the linear term.
        projection = regressor * observations.expand_groups(observations.mean(regressor**3))
        regressor = observations.center(regressor**2) - projection
    variance = observations.mean(regressor**2)
    variance = jnp.where(variance > _COLLINEARITY_TOLERANCE, variance, 0)
    covariance = observations.mean(regressor * observations.center(values))
    return divide_or_zero(covariance, variance * scale**degree)
