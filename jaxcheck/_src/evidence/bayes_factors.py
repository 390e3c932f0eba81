"""Bayes factors for the alternative, from the p-value of a test of a normal mean.

The statistic z is N(0, 1) under the null and N(effect, 1) under the alternative. A two-sided
p-value determines only |z|, so its Bayes factor averages over both signs.
"""

import math
from collections.abc import Callable

import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from jaxcheck._src.evidence.backends import FloatArray, convert_results, get_backend
from jaxcheck._src.evidence.validation import as_floats, clip_p_values, validate_range

# Convergence is slowest at z = 1, where each step multiplies the error of the effect by 2 / 3.
# The error of the Bayes factor is quartic in that error.
_NUM_NEWTON_STEPS = 20

_MIN_SLOPE_EPSILONS = 16  # Newton's divisor, in machine epsilons; it vanishes at the root for z = 1

_BATCH_ELEMENTS = 2**20  # pairs of a p-value and an effect that are in memory at once


@convert_results
def max_bayes_factor(p_value: ArrayLike, sides: int = 1) -> FloatArray:
    """Compute the largest Bayes factor that any alternative gives for a normal test.

    For a one-sided test it is exp(max(z, 0)² / 2).

    Args:
        p_value: P-values in [0, 1], of any shape.
        sides: 1 for a one-sided test, or 2 for a two-sided one such as `Result.p_value`.

    Returns:
        Bayes factors for the alternative, shaped like `p_value`. Each is at least 1.

    Raises:
        ValueError: If `p_value` is outside [0, 1], or `sides` is not 1 or 2.

    Examples:
        >>> from jaxcheck import evidence
        >>> print(f"{evidence.max_bayes_factor(0.05):.2f}")
        3.87
    """
    z = _compute_z_score(p_value, sides)
    xp = get_backend(z).xp
    effect = xp.maximum(z, 0) if sides == 1 else _solve_two_sided_effect(z)
    return xp.maximum(_compute_factor(lambda z: _compute_point_log_ratio(z, effect), z, sides), 1)


@convert_results
def sellke_bayes_factor(p_value: ArrayLike) -> FloatArray:
    """Compute the bound 1 / (-e p log p) of Sellke, Bayarri and Berger on the Bayes factor.

    It applies to any test whose p-value has a beta(ξ, 1) distribution under the alternative.

    Args:
        p_value: P-values in [0, 1], of any shape.

    Returns:
        Upper bounds on the Bayes factor, shaped like `p_value`. The bound is 1 for p ≥ 1 / e.

    Raises:
        ValueError: If `p_value` is outside [0, 1].

    Examples:
        >>> from jaxcheck import evidence
        >>> print(f"{evidence.sellke_bayes_factor(0.05):.2f}")
        2.46
    """
    p = clip_p_values(p_value)
    xp = get_backend(p).xp
    log_p = xp.log(p)
    return xp.where(log_p >= -1, 1, -1 / (math.e * p * log_p))


@convert_results
def johnson_bayes_factor(p_value: ArrayLike, level: ArrayLike = 0.05, sides: int = 1) -> FloatArray:
    """Compute the Bayes factor of Johnson's uniformly most powerful Bayesian test.

    The effect under the alternative is the critical value of z, so the factor exceeds
    `johnson_threshold(level)` if and only if `p_value < level`.

    Args:
        p_value: P-values in [0, 1], of any shape.
        level: Size of the test, in [0, `sides` / 2].
        sides: 1 for a one-sided test, or 2 for a two-sided one such as `Result.p_value`.

    Returns:
        Bayes factors for the alternative, in the broadcast shape of `p_value` and `level`.

    Raises:
        ValueError: If `p_value` or `level` is out of range, or `sides` is not 1 or 2.

    Examples:
        >>> from jaxcheck import evidence
        >>> print(f"{evidence.johnson_bayes_factor(0.01, level=0.05):.1f}")
        11.9
    """
    z = _compute_z_score(p_value, sides)
    effect = _compute_z_score(validate_range(level, "level", high=sides / 2), sides)
    return _compute_factor(lambda z: _compute_point_log_ratio(z, effect), z, sides)


@convert_results
def johnson_threshold(level: ArrayLike = 0.05, sides: int = 1) -> FloatArray:
    """Compute the Bayes factor above which Johnson's test rejects, for a test of size `level`.

    Args:
        level: Size of the classical test, in [0, `sides` / 2].
        sides: 1 for a one-sided test, or 2 for a two-sided one such as `Result.p_value`.

    Returns:
        Thresholds for `johnson_bayes_factor`, shaped like `level`.

    Raises:
        ValueError: If `level` is out of range, or `sides` is not 1 or 2.

    Examples:
        >>> from jaxcheck import evidence
        >>> print(f"{evidence.johnson_threshold(0.005):.1f}")
        27.6
    """
    level = validate_range(level, "level")
    return johnson_bayes_factor(level, level, sides)


@convert_results
def bayes_factor(
    p_value: ArrayLike, effects: ArrayLike | dist.Normal | dist.HalfNormal, sides: int = 1
) -> FloatArray:
    """Compute the Bayes factor of a normal test for a given distribution of the effect.

    Args:
        p_value: P-values in [0, 1], of any shape.
        effects: The effect under the alternative, in standard errors: a scalar, a vector of
            samples, or a NumPyro `Normal` or `HalfNormal`.
        sides: 1 for a one-sided test, or 2 for a two-sided one such as `Result.p_value`.

    Returns:
        Bayes factors for the alternative, shaped like `p_value`.

    Raises:
        TypeError: If `effects` is a distribution of another class.
        ValueError: If `effects` is empty or has several axes, `p_value` is outside [0, 1], or
            `sides` is not 1 or 2.

    Examples:
        >>> import numpyro.distributions as dist
        >>> from jaxcheck import evidence
        >>> print(f"{evidence.bayes_factor(0.05, dist.HalfNormal(3.0)):.2f}")
        2.01
    """
    z = _compute_z_score(p_value, sides)
    if isinstance(effects, dist.Normal):
        mean = as_floats(effects.loc, "effects.loc")
        sd = as_floats(effects.scale, "effects.scale")
        return _compute_factor(lambda z: _compute_normal_log_ratio(z, mean, sd), z, sides)
    if isinstance(effects, dist.HalfNormal):
        sd = as_floats(effects.scale, "effects.scale")
        return _compute_factor(lambda z: _compute_half_normal_log_ratio(z, sd), z, sides)
    if isinstance(effects, dist.Distribution):
        raise TypeError(
            f"effects must be a Normal or a HalfNormal, not {type(effects).__name__}; "
            "for any other distribution, pass a sample"
        )
    sample = as_floats(effects, "effects")
    if sample.ndim > 1 or not sample.size:
        raise ValueError(
            f"effects must be a scalar or a non-empty vector, but has shape {sample.shape}"
        )
    return _compute_factor(lambda z: _compute_sample_log_ratio(z, sample), z, sides)


def _compute_z_score(p_value: ArrayLike, sides: int) -> FloatArray:
    if sides not in (1, 2):
        raise ValueError(f"sides must be 1 or 2, not {sides!r}")
    p = clip_p_values(p_value)
    return -get_backend(p).special.ndtri(p / sides)


def _compute_factor(
    log_ratio_fn: Callable[[FloatArray], FloatArray], z: FloatArray, sides: int
) -> FloatArray:
    """Evaluate a likelihood ratio at `z`, or average it over `z` and `-z` if `sides` is 2."""
    log_ratio = log_ratio_fn(z)
    xp = get_backend(log_ratio).xp
    if sides == 2:
        log_ratio = xp.logaddexp(log_ratio, log_ratio_fn(-z)) - math.log(2)
    return xp.exp(log_ratio)


def _solve_two_sided_effect(z: FloatArray) -> FloatArray:
    """Maximize the likelihood of |z|: find the largest root of effect = z tanh(effect z)."""
    xp = get_backend(z).xp
    min_slope = _MIN_SLOPE_EPSILONS * np.finfo(z.dtype).eps
    effect = z
    for _ in range(_NUM_NEWTON_STEPS):
        tanh = xp.tanh(effect * z)
        slope = xp.maximum(1 - z**2 * (1 - tanh**2), min_slope)
        effect = effect - (effect - z * tanh) / slope
    return effect


def _compute_point_log_ratio(z: FloatArray, effect: FloatArray) -> FloatArray:
    """Compute log N(z | effect, 1) - log N(z | 0, 1)."""
    return effect * (z - effect / 2)


def _compute_normal_log_ratio(
    z: FloatArray, mean: FloatArray | float, sd: FloatArray
) -> FloatArray:
    """Compute the log marginal likelihood ratio for an effect distributed as N(mean, sd²)."""
    xp = get_backend(z, mean, sd).xp
    variance = xp.where(sd >= 0, 1 + sd**2, math.nan)
    return (z**2 - (z - mean) ** 2 / variance - xp.log(variance)) / 2


def _compute_half_normal_log_ratio(z: FloatArray, sd: FloatArray) -> FloatArray:
    """Compute the log marginal likelihood ratio for a half-normal effect of scale `sd`."""
    log_positive_mass = get_backend(z, sd).special.log_ndtr(z * sd / (1 + sd**2) ** 0.5)
    return _compute_normal_log_ratio(z, 0, sd) + math.log(2) + log_positive_mass


def _compute_sample_log_ratio(z: FloatArray, sample: FloatArray) -> FloatArray:
    """Compute the log of the mean likelihood ratio over a sample of effects."""
    backend = get_backend(z, sample)

    def sum_over_sample(z_batch: FloatArray) -> FloatArray:
        log_ratios = _compute_point_log_ratio(z_batch[..., None], sample)
        return backend.special.logsumexp(log_ratios, axis=-1)

    batch_size = max(_BATCH_ELEMENTS // sample.size, 1)
    log_sums = backend.map_batches(sum_over_sample, z.ravel(), batch_size)
    return log_sums.reshape(z.shape) - math.log(sample.size)
