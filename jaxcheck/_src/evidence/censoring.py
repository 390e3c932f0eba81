"""Conversion of published p-values, which are rounded or censored, to intervals."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.types import is_traced

# Values below threshold * exp(-LOG_RANGE) are censored there; otherwise a few extreme values
# would determine the shape of the beta distribution.
LOG_RANGE = 14

_ROUNDING_STEPS = 10.0 ** -np.arange(2, 7)  # the last one represents unrounded values

_COMMON_PROPORTION = 0.02  # of all reports; above it, small values are pooled with a reported bound

_STRICT_INEQUALITY_FACTOR = 1 - 1e-6  # excludes a value that equals a limit up to rounding error

_STEP_TOLERANCE = 1e-3  # for comparisons in units of a rounding step

_MULTIPLE_TOLERANCE = 4 * np.finfo("float32").eps  # relative; the input may have been float32

_TIE_JITTER = 1e-3  # relative; splits the values on an interval's boundary between both sides

# One in ten of the values rounded to a finer step ends in 0. A step counts as used if its count
# times this ratio exceeds the count of the next finer step.
_STEP_COUNT_RATIO = 4


class CensoredSample(NamedTuple):
    """An interval for each p-value, on the scale log(p / threshold).

    Attributes:
        log_lower: Lower endpoints. They equal `log_upper` for exact values.
        log_upper: Upper endpoints.
        is_included: Whether each value enters the likelihood.
        log_limit: The point at which the distribution of the included values is truncated.
    """

    log_lower: Array
    log_upper: Array
    is_included: Array
    log_limit: Array


def build_censored_sample(
    p_values: Array, truncated: Array, rounding: Array | None, threshold: float
) -> CensoredSample:
    """Compute the interval of each p-value, inferring the rounding step if `rounding` is None."""
    is_invalid = (truncated != 0) & (truncated != 1) & ~jnp.isnan(p_values)
    if not is_traced(is_invalid) and is_invalid.any():
        raise ValueError("truncated must be True or False for each p-value that is not NaN")
    p_values = jnp.where(is_invalid, jnp.nan, p_values)
    is_censored = jnp.broadcast_to(truncated == 1, p_values.shape)
    if rounding is None:
        lower, upper, half_step = _infer_intervals(p_values, is_censored)
    else:
        half_step = rounding / 2
        is_censored = is_censored & (p_values > 0)
        lower = jnp.where(is_censored, 0, p_values - half_step)
        upper = jnp.where(is_censored, p_values, p_values + half_step)

    # A value rounded to the threshold may lie on either side, and authors may have omitted it.
    is_rounded = (p_values < _STRICT_INEQUALITY_FACTOR * threshold) & (half_step > 0) & ~is_censored
    last_boundary = (jnp.ceil(threshold / half_step / 2 - _STEP_TOLERANCE) * 2 - 1) * half_step
    limit = jnp.where(is_rounded, last_boundary, threshold).min().clip(max=threshold)
    is_included = (p_values < _STRICT_INEQUALITY_FACTOR * limit) & ~jnp.isnan(upper)
    if not is_traced(is_included) and not is_included.any():
        raise ValueError(f"no p-value is below {threshold:g}, the value of threshold")

    min_p_value = threshold * np.exp(-LOG_RANGE)
    lower = jnp.where(lower < min_p_value, 0, lower)
    upper = upper.clip(min_p_value, limit)
    return CensoredSample(
        log_lower=jnp.where(is_included, jnp.log(lower / threshold), 0),
        log_upper=jnp.where(is_included, jnp.log(upper / threshold), 0),
        is_included=is_included,
        log_limit=jnp.log(limit / threshold),
    )


def _infer_intervals(p_values: Array, is_censored: Array) -> tuple[Array, Array, Array]:
    """Return each value's lower endpoint, upper endpoint, and half of its apparent rounding step.

    Authors choose the number of digits according to the value, so overlapping intervals would
    severely bias the null proportion. Small values are therefore pooled into intervals that are
    valid for every rounding step in use.
    """
    steps = jnp.asarray(_ROUNDING_STEPS, p_values.dtype)
    is_point = (p_values > 0) & ~is_censored
    quotients = p_values[:, None] / steps
    is_multiple = jnp.abs(quotients - jnp.round(quotients)) <= _MULTIPLE_TOLERANCE * quotients
    is_multiple = is_multiple.at[:, -1].set(True)
    step_counts = jnp.bincount(is_multiple.argmax(1), is_point.astype(int), length=len(steps))
    finer_counts = jnp.append(step_counts[1:-1], jnp.array([0, -1]))
    is_step_used = _STEP_COUNT_RATIO * step_counts > finer_counts
    half_step = steps.at[-1].set(0)[(is_multiple & is_step_used).argmax(1)] / 2
    lower = jnp.where(is_point, p_values - half_step, 0)
    upper = jnp.where(is_point, p_values + half_step, p_values)

    # The interval of a reported 0.01 starts at 0.005 or at 0.0095, depending on the author. All
    # values in that range are pooled with it, as are half of those reported as exactly 0.005.
    jittered = p_values * (1 + _TIE_JITTER * (jnp.arange(len(p_values)) % 2 - 0.5))
    for index, step in reversed(list(enumerate(_ROUNDING_STEPS[:-1]))):
        is_affected = is_step_used[index] & is_point
        is_first_multiple = is_affected & (jittered > step / 2) & (jittered < 1.5 * step)
        upper = jnp.where(is_affected & (jittered < step / 2), upper.clip(max=step / 2), upper)
        lower = jnp.where(is_first_multiple, step / 2, lower)
        upper = jnp.where(is_first_multiple, 1.5 * step, upper)

    # Likewise, small values are pooled with the zeros or with "< 0.001", if those are common.
    max_half_step = steps[is_step_used.argmax()] / 2
    common_count = _COMMON_PROPORTION * (jittered >= 0).sum()
    censored_counts = (is_censored[:, None] & (jnp.abs(quotients - 1) < _STEP_TOLERANCE)).sum(0)
    zero_limit = max_half_step * ((jittered == 0).sum() > common_count)
    censored_limit = 1.5 * steps[censored_counts.argmax()] * (censored_counts.max() > common_count)
    pooling_limit = jnp.maximum(zero_limit, censored_limit)
    is_pooled = jittered < pooling_limit
    upper = jnp.where(is_pooled, pooling_limit, upper)
    upper = jnp.where(jittered == 0, jnp.maximum(max_half_step, pooling_limit), upper)
    return jnp.where(is_pooled, 0, lower), upper, half_step
