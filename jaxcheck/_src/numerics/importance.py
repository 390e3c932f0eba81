"""Importance weights for the partial posterior, in log space, with Pareto smoothing."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.device_config import materialize

# The tail is at most a fifth of the weights, so this leaves five for the fit.
_MIN_WEIGHT_COUNT = 25

# Above this shape, the error decreases too slowly for any practical number of draws.
_MAX_PARETO_K = 0.7

# If the fit fails and the tail's cutoff exceeds this fraction of the largest weight, the cause is
# nearly equal weights. Otherwise the weights are degenerate.
_MIN_FLAT_TAIL_CUTOFF = 0.1

# The weakly informative prior on the shape, from Vehtari et al. (2024).
_PRIOR_PARETO_K = 0.5
_PRIOR_SAMPLE_SIZE = 10

_MIN_GRID_SIZE = 30


class Weights(NamedTuple):
    """Smoothed importance weights, as `pareto_smooth` returns them.

    Attributes:
        log_weights: Normalised log weights, shaped (draws,).
        pareto_k: The estimated shape of their tail. Above 0.7, estimates are unreliable.
        ess: Their effective sample size, 1 / Σ w².

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxcheck import kernels
        >>> weights = kernels.pareto_smooth(jnp.zeros(100))
        >>> round(float(weights.ess))
        100
    """

    log_weights: Array
    pareto_k: Array
    ess: Array


def partial_log_weights(log_joint: Array, log_density: Array, log_proposal: Array | float) -> Array:
    """Compute the log importance weights of the partial posterior.

    The weight of a draw θ from the proposal q is p(y, θ) / (p(t_obs | θ) q(θ)). Where the posterior
    density is 0 the weight is 0, even if the statistic's density is also 0.

    Args:
        log_joint: log p(y, θ) for each draw.
        log_density: log p(t_obs | θ), the log density of the observed statistic, for each draw.
        log_proposal: log q(θ) for each draw.

    Returns:
        Unnormalised log weights, in the broadcast shape of the arguments.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxcheck import kernels
        >>> log_joint = jnp.array([-1.0, -jnp.inf])
        >>> log_density = jnp.array([-3.0, -jnp.inf])
        >>> kernels.partial_log_weights(log_joint, log_density, 0.0).tolist()
        [2.0, -inf]

    References:
        Bayarri and Berger (2000), "P values for composite null models".
    """
    return jnp.where(log_joint == -jnp.inf, -jnp.inf, log_joint - log_density - log_proposal)


def compute_relative_weights(log_weights: Array) -> Array:
    """Exponentiate `log_weights`, scaled so that the largest weight is 1."""
    weights = jnp.exp(log_weights - log_weights.max())
    return materialize(weights)  # prevents recomputation in each consumer


def get_pareto_k_limit(num_draws: int) -> float:
    """Return the largest Pareto k at which `num_draws` draws give a reliable estimate."""
    return min(1 - 1 / math.log10(num_draws), _MAX_PARETO_K)


def pareto_smooth(log_weights: Array) -> Weights:
    """Replace the largest importance weights by quantiles of a fitted generalised Pareto tail.

    Of n weights, the tail consists of the largest min(n / 5, 3 √n).

    Args:
        log_weights: Unnormalised log weights, shaped (draws,).

    Returns:
        The normalised, smoothed weights and their diagnostics. If the largest weights are too
        nearly equal to fit, they are not smoothed and `pareto_k` is -inf. If only a few weights are
        positive, `pareto_k` is +inf. NaN in the input gives NaN.

    Raises:
        ValueError: If `log_weights` is not a vector of at least 25 elements.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxcheck import kernels
        >>> weights = kernels.pareto_smooth(jnp.linspace(-1.0, 0.0, 100))
        >>> round(float(jnp.exp(weights.log_weights).sum()), 3)
        1.0
        >>> bool(weights.pareto_k < 0.7)
        True

    References:
        Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance sampling".
    """
    if log_weights.ndim != 1 or len(log_weights) < _MIN_WEIGHT_COUNT:
        raise ValueError(
            f"log_weights must have one axis of at least {_MIN_WEIGHT_COUNT} weights, "
            f"but has shape {log_weights.shape}"
        )
    num_draws = len(log_weights)
    tail_size = math.ceil(min(num_draws / 5, 3 * math.sqrt(num_draws)))
    log_weights = log_weights - log_weights.max()
    # In descending order: the tail, and then the cutoff.
    largest, indices = jax.lax.top_k(log_weights, tail_size + 1)
    cutoff = jnp.exp(largest[-1])
    pareto_k, scale = _fit_generalized_pareto(jnp.exp(largest[-2::-1]) - cutoff)

    survival = (jnp.arange(tail_size, dtype=log_weights.dtype) + 0.5) / tail_size
    quantiles = cutoff + scale * jnp.expm1(-pareto_k * jnp.log(survival)) / pareto_k
    is_fitted = jnp.isfinite(quantiles).all()
    log_tail = jnp.where(is_fitted, jnp.minimum(jnp.log(quantiles), 0), largest[:-1])
    log_weights = jax.nn.log_softmax(log_weights.at[indices[:-1]].set(log_tail))

    ess = 1 / jnp.exp(2 * log_weights).sum()
    fallback_k = jnp.where(cutoff > _MIN_FLAT_TAIL_CUTOFF, -jnp.inf, jnp.inf)
    pareto_k = jnp.where(is_fitted, pareto_k, fallback_k)
    return Weights(log_weights, jnp.where(jnp.isnan(ess), jnp.nan, pareto_k), ess)


def _fit_generalized_pareto(exceedances: Array) -> tuple[Array, Array]:
    """Estimate the shape k and the scale from exceedances in ascending order.

    This is the estimator of Zhang and Stephens (2009): the posterior mean of theta = -k / scale
    over a grid. The estimate of k is then shrunk towards `_PRIOR_PARETO_K`.
    """
    sample_size = len(exceedances)
    grid_size = _MIN_GRID_SIZE + math.isqrt(sample_size)
    offsets = 1 - jnp.sqrt(grid_size / (jnp.arange(grid_size, dtype=exceedances.dtype) + 0.5))
    first_quartile = exceedances[int(sample_size / 4 + 0.5) - 1]
    theta_grid = 1 / exceedances[-1] + offsets / (3 * first_quartile)
    k_grid = jnp.log1p(-jnp.outer(theta_grid, exceedances)).mean(1)
    log_likelihoods = sample_size * (jnp.log(-theta_grid / k_grid) - k_grid - 1)
    # A grid point at exactly theta = 0 gives 0 / 0, and is excluded.
    grid_weights = jax.nn.softmax(jnp.where(theta_grid == 0, -jnp.inf, log_likelihoods))
    theta = (theta_grid * grid_weights).sum()
    k = jnp.log1p(-theta * exceedances).mean()
    total_size = sample_size + _PRIOR_SAMPLE_SIZE
    regularized_k = (sample_size * k + _PRIOR_SAMPLE_SIZE * _PRIOR_PARETO_K) / total_size
    return regularized_k, -k / theta
