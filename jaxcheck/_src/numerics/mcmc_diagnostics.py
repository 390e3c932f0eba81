"""Diagnostics for Markov chains. NumPyro's and ArviZ's run on NumPy and cannot be traced."""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Params, as_float

MAX_RHAT = 1.1

MAX_DIVERGENT_FRACTION = 0.01


class _SplitChains(NamedTuple):
    draws: Array  # shaped (2 * chains, draws // 2, ...)
    within_variance: Array
    pooled_variance: Array


def _split_chains(draws: Array | np.ndarray, xp: ModuleType) -> _SplitChains:
    """Split each chain in half, and estimate the within-chain and pooled variances."""
    length = draws.shape[1] // 2
    # Subtracting one draw makes the variance of a constant exactly 0.
    halves = xp.concatenate([draws[:, :length], draws[:, -length:]]) - draws[0, 0]
    within_variance = halves.var(1, ddof=1).mean(0)
    variance_of_means = halves.mean(1).var(0, ddof=1)
    pooled_variance = within_variance * (length - 1) / length + variance_of_means
    return _SplitChains(halves, within_variance, pooled_variance)


def split_rhat(x: Array) -> Array:
    """Compute the split R-hat convergence diagnostic, without rank normalisation.

    Args:
        x: Draws shaped (chains, draws, ...).

    Returns:
        R-hat for each element of a draw; NaN for an element that is constant.

    Examples:
        Two chains with different means have not converged.

        >>> import jax.numpy as jnp
        >>> from jaxcheck import kernels
        >>> chains = jnp.array([[0.0, 1.0, 0.0, 1.0], [5.0, 6.0, 5.0, 6.0]])
        >>> round(float(kernels.split_rhat(chains)), 2)
        4.14

    References:
        Gelman et al. (2013), Bayesian Data Analysis, section 11.4.
    """
    return compute_split_rhat(as_float(x), jnp)


def compute_split_rhat(draws: Array | np.ndarray, xp: ModuleType) -> Array:
    """Compute `split_rhat` of floating-point draws with the array library `xp`."""
    chains = _split_chains(draws, xp)
    return xp.sqrt(chains.pooled_variance / chains.within_variance)


@jax.jit
def effective_sample_size(x: Array) -> Array:
    """Estimate the effective sample size for the mean of Markov chains.

    Args:
        x: Draws shaped (chains, draws).

    Returns:
        A scalar that is at most `x.size`, and equals it if `x` is constant.

    Examples:
        Chains that repeat each value ten times have far fewer effective draws than their 400.

        >>> import jax
        >>> from jaxcheck import kernels
        >>> chains = jax.random.normal(jax.random.key(0), (2, 20)).repeat(10, axis=1)
        >>> bool(kernels.effective_sample_size(chains) < 100)
        True

    References:
        The initial monotone sequence estimator of Geyer (1992), applied to split chains.
    """
    halves, within_variance, pooled_variance = _split_chains(as_float(x), jnp)
    length = halves.shape[1]
    spectrum = jnp.fft.rfft(halves - halves.mean(1, keepdims=True), 2 * length)
    autocovariance = jnp.fft.irfft(jnp.abs(spectrum) ** 2)[:, :length].mean(0) / length
    autocorrelation = (1 - (within_variance - autocovariance) / pooled_variance).at[0].set(1)
    pair_sums = autocorrelation[: length // 2 * 2].reshape(-1, 2).sum(1)
    autocorrelation_time = 2 * jnp.maximum(jax.lax.cummin(pair_sums), 0).sum() - 1
    return x.size / jnp.where(pooled_variance > 0, jnp.maximum(autocorrelation_time, 1), 1)


@jax.jit
def compute_chain_status(draws: Params, divergent_fraction: Array | float) -> Array:
    """Compute the `DIVERGENT` and `NOT_MIXED` bits for draws shaped (chains, draws, ...)."""
    status = flag_status(divergent_fraction > MAX_DIVERGENT_FRACTION, Status.DIVERGENT)
    if not draws:
        return status
    has_large_rhat = jnp.stack([(split_rhat(x) > MAX_RHAT).any() for x in draws.values()]).any()
    # Shaped (parameters, chains).
    is_varying = jnp.stack([(x != x[:, :1]).reshape(len(x), -1).any(1) for x in draws.values()])
    has_constant_chain = ~is_varying.any(0).all()
    return status | flag_status(has_large_rhat | has_constant_chain, Status.NOT_MIXED)
