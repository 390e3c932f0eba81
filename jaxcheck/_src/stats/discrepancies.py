"""Goodness-of-fit discrepancies between a whole dataset and the model."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array

from jaxcheck._src.stats.factory import (
    GroupingOptions,
    ScalarQuantity,
    get_flat_moments,
    make_statistic,
    validate_grouping_options,
)
from jaxcheck._src.stats.grouped import GroupedObservations


def chi_square(**options: Unpack[GroupingOptions]) -> ScalarQuantity:
    """Create a discrepancy that computes Pearson's Σ (y - mean)² / variance.

    Args:
        **options: `by`, `combine` and `response`; see `jaxcheck.stats`.

    Returns:
        A `Discrepancy`.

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
        >>> statistic = jaxcheck.stats.chi_square()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"rate": 2.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        9.00
    """
    validate_grouping_options("chi_square", options)

    def compute_chi_square(observations: GroupedObservations, values: Array) -> Array:
        mean, sd = get_flat_moments(observations)
        residuals = jnp.where(values == mean, 0, (values - mean) / sd)  # avoids 0 / 0
        nan_if_undefined = 0 * sd  # an infinite or NaN variance must not give a finite sum
        return observations.sum(residuals**2 + nan_if_undefined)

    return make_statistic(compute_chi_square, needs_parameters=True, **options)


def freeman_tukey(**options: Unpack[GroupingOptions]) -> ScalarQuantity:
    """Create a discrepancy that computes Σ (√y - √mean)².

    Unlike `chi_square`, it is not dominated by small expected counts.

    Args:
        **options: `by`, `combine` and `response`; see `jaxcheck.stats`.

    Returns:
        A `Discrepancy`.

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
        >>> statistic = jaxcheck.stats.freeman_tukey()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"rate": 2.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        4.78
    """
    validate_grouping_options("freeman_tukey", options)

    def compute_freeman_tukey(observations: GroupedObservations, values: Array) -> Array:
        mean, _ = get_flat_moments(observations)
        return observations.sum((jnp.sqrt(values) - jnp.sqrt(mean)) ** 2)

    return make_statistic(compute_freeman_tukey, needs_parameters=True, **options)


def deviance(**options: Unpack[GroupingOptions]) -> ScalarQuantity:
    """Create a discrepancy that computes -2 times the log likelihood.

    The log likelihood of the saturated model is not subtracted.

    Args:
        **options: `by`, `combine` and `response`; see `jaxcheck.stats`.

    Returns:
        A `Discrepancy`.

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
        >>> statistic = jaxcheck.stats.deviance()
        >>> result = jaxcheck.check(
        ...     jax.random.key(0), model, statistic, method="classic", params={"rate": 2.0}
        ... )
        >>> print(f"{result.reference.observed[0]:.2f}")
        20.68
    """
    validate_grouping_options("deviance", options)

    def compute_deviance(observations: GroupedObservations, values: Array) -> Array:
        log_likelihood = observations.select_response(observations.context.log_likelihood)
        shape = observations.shape
        is_grouped_total = observations.group_indices is not None and log_likelihood.ndim == 0
        if log_likelihood.shape != shape[: log_likelihood.ndim] or is_grouped_total:
            raise ValueError(
                f"the log likelihood has shape {log_likelihood.shape}, but the response has "
                f"{shape}; return pointwise terms from log_likelihood"
            )
        # The term of a multivariate event is divided equally among its unmasked elements.
        event_axes = tuple(range(log_likelihood.ndim, len(shape)))
        event_sizes = observations.mask.reshape(shape).sum(event_axes, keepdims=True)
        terms = jnp.expand_dims(log_likelihood, event_axes) / event_sizes
        return -2 * observations.sum(observations.broadcast_and_flatten(terms))

    return make_statistic(compute_deviance, needs_parameters=True, **options)
