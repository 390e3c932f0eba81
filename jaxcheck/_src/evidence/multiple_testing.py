"""Error rates among many p-values. A NaN p-value gives NaN, and is not counted as a test."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import interpolate, optimize, special

from jaxcheck._src.evidence.backends import FloatArray, convert_results, get_backend
from jaxcheck._src.evidence.validation import validate_range

ADJUSTMENTS = ("bh", "by", "holm", "storey")

_MISSING_SENTINEL = 2  # replaces NaN: it sorts last, and never lowers a cumulative minimum

_STOREY_CUTOFFS = np.arange(1, 20) / 20

_MIN_UPPER_COUNT = 10  # with fewer p-values above the last cutoff, the null proportion is 1

_SPLINE_DEGREES_OF_FREEDOM = 3

_LOG_PENALTY_BRACKET = (-6, -2)  # contains the penalty with those degrees of freedom

_MIN_TAIL_PROBABILITY = 1e-8  # normal scores are clipped to this quantile in each tail

_NUM_DENSITY_BINS = 1024

_BANDWIDTH_FACTOR = 1.5 * 0.9  # 1.5 times Silverman's rule of thumb

_NORMAL_IQR = 1.34  # in standard deviations


@convert_results
def adjust(p_values: ArrayLike, method: str = "bh") -> FloatArray:
    """Adjust p-values for multiple testing.

    Rejecting the hypotheses whose adjusted p-value is at most α controls an error rate at α.

    Args:
        p_values: P-values in [0, 1], of any shape. NaN is not counted as a test.
        method: One of

            - `"bh"`: the false discovery rate, for independent or positively dependent tests
              (Benjamini and Hochberg 1995).
            - `"by"`: the false discovery rate, under any dependence (Benjamini and Yekutieli 2001).
            - `"holm"`: the family-wise error rate (Holm 1979).
            - `"storey"`: the same as `q_values`.

    Returns:
        Adjusted p-values, shaped like `p_values`.

    Raises:
        ValueError: If `method` is unknown, or a p-value is outside [0, 1].

    Examples:
        >>> from jaxcheck import evidence
        >>> evidence.adjust([0.01, 0.04, 0.3], "holm").round(2).tolist()
        [0.03, 0.08, 0.3]
    """
    validate_adjustment(method)
    return _adjust_p_values(validate_range(p_values, "p-values"), method)


def validate_adjustment(method: str) -> None:
    """Raise `ValueError` unless `method` is in `ADJUSTMENTS`."""
    if method not in ADJUSTMENTS:
        raise ValueError(f"unknown adjustment {method!r}; choose from {', '.join(ADJUSTMENTS)}")


@convert_results
def null_share(p_values: ArrayLike) -> FloatArray:
    """Estimate the proportion of true nulls by Storey's method.

    The estimate is the density of the p-values near 1, smoothed by a spline.

    Args:
        p_values: P-values in [0, 1], of any shape. NaN is not counted as a test.

    Returns:
        A scalar in [0, 1]. It is 1 if fewer than ten p-values exceed 0.95, because then either the
        estimate is too noisy or the p-values have been truncated.

    Raises:
        ValueError: If a p-value is outside [0, 1].

    Examples:
        >>> import numpy as np
        >>> from jaxcheck import evidence
        >>> p_values = np.append(np.linspace(0, 1, 800), np.full(200, 1e-4))
        >>> print(f"{evidence.null_share(p_values):.2f}")
        0.80
    """
    return _estimate_null_proportion(validate_range(p_values, "p-values"))


@convert_results
def q_values(p_values: ArrayLike) -> FloatArray:
    """Estimate the false discovery rate of rejecting at each p-value.

    A q-value is the Benjamini-Hochberg adjusted p-value times `null_share(p_values)`.

    Args:
        p_values: P-values in [0, 1], of any shape. NaN is not counted as a test.

    Returns:
        Q-values, shaped like `p_values`.

    Raises:
        ValueError: If a p-value is outside [0, 1].

    Examples:
        >>> from jaxcheck import evidence
        >>> evidence.q_values([0.01, 0.04, 0.3]).round(2).tolist()
        [0.03, 0.06, 0.3]
    """
    return adjust(p_values, "storey")


@convert_results
def local_false_discovery_rates(p_values: ArrayLike) -> FloatArray:
    """Estimate the posterior probability of each null from the distribution of the p-values.

    The rate is `null_share(p_values)` divided by the density of the p-values, which comes from a
    kernel density estimate of their normal scores.

    Args:
        p_values: P-values in [0, 1], of any shape. NaN is not counted as a test.

    Returns:
        Rates shaped like `p_values`. They are non-decreasing in p, and at least the q-values.

    Raises:
        ValueError: If a p-value is outside [0, 1].

    Examples:
        >>> import numpy as np
        >>> from jaxcheck import evidence
        >>> p_values = np.append(np.linspace(0, 1, 800), np.full(200, 1e-4))
        >>> rates = evidence.local_false_discovery_rates(p_values)
        >>> print(rates[-1] < 0.01, rates[400] > 0.9)
        True True
    """
    return _estimate_local_rates(validate_range(p_values, "p-values"))


def _adjust_p_values(p_values: FloatArray, method: str) -> FloatArray:
    backend = get_backend(p_values)
    xp = backend.xp
    if not p_values.size:
        return p_values.copy()
    is_missing = xp.isnan(p_values)
    test_count = p_values.size - is_missing.sum()
    filled = xp.where(is_missing, _MISSING_SENTINEL, p_values).ravel()
    order = xp.argsort(filled)
    ranks = xp.arange(1, p_values.size + 1, dtype=p_values.dtype)
    if method == "holm":
        scaled = backend.cumulative_max(filled[order] * (test_count + 1 - ranks))
    else:
        dependence_factor = (1 / ranks).sum(where=ranks <= test_count) if method == "by" else 1
        scaled = filled[order] * xp.maximum(dependence_factor * test_count / ranks, 1)
        scaled = backend.cumulative_min(scaled[::-1])[::-1]
    adjusted = backend.scatter(order, xp.minimum(scaled, 1)).reshape(p_values.shape)
    if method == "storey":
        adjusted = adjusted * _estimate_null_proportion(p_values)
    return xp.where(is_missing, math.nan, adjusted)


def _estimate_null_proportion(p_values: FloatArray) -> FloatArray:
    xp = get_backend(p_values).xp
    cutoffs = xp.asarray(_STOREY_CUTOFFS, p_values.dtype)
    weights = xp.asarray(_compute_spline_weights(), p_values.dtype)
    p_row = p_values.ravel()
    cutoff_column = cutoffs[:, None]
    # A p-value that was stored in float32 equals a cutoff only in that precision.
    is_above = (p_row >= cutoff_column) | (p_row == cutoff_column.astype(np.float32))
    upper_counts = is_above.sum(1)
    test_count = xp.maximum((~xp.isnan(p_values)).sum(), 1)
    proportions = upper_counts / ((1 - cutoffs) * test_count)
    smoothed = (weights * proportions).sum().clip(proportions.min() / 2, 1)
    return xp.where(upper_counts[-1] < _MIN_UPPER_COUNT, 1, smoothed)


@functools.cache
def _compute_spline_weights() -> np.ndarray:
    """Compute the linear weights that evaluate the smoothing spline at the last cutoff."""

    def build_smoother_matrix(log_penalty: float) -> np.ndarray:
        fit_spline = functools.partial(
            interpolate.make_smoothing_spline, _STOREY_CUTOFFS, lam=np.exp(log_penalty)
        )
        basis = np.eye(len(_STOREY_CUTOFFS))
        return np.stack([fit_spline(vector)(_STOREY_CUTOFFS) for vector in basis], 1)

    def compute_trace_error(log_penalty: float) -> float:
        return np.trace(build_smoother_matrix(log_penalty)) - _SPLINE_DEGREES_OF_FREEDOM

    log_penalty = optimize.brentq(compute_trace_error, *_LOG_PENALTY_BRACKET, xtol=1e-4)
    return build_smoother_matrix(log_penalty)[-1]


def _estimate_local_rates(p_values: FloatArray) -> FloatArray:
    backend = get_backend(p_values)
    xp = backend.xp
    if not p_values.size:
        return p_values.copy()
    is_test = ~xp.isnan(p_values)
    test_count = xp.maximum(is_test.sum(), 1)

    max_z = -float(special.ndtri(_MIN_TAIL_PROBABILITY))
    grid = xp.linspace(-max_z, max_z, _NUM_DENSITY_BINS, dtype=p_values.dtype)
    bin_width = 2 * max_z / (_NUM_DENSITY_BINS - 1)
    z = backend.special.ndtri(xp.where(is_test, p_values, 0.5)).clip(-max_z, max_z)
    bin_indices = xp.round((z + max_z) / bin_width).astype(int)
    counts = backend.count_bins(bin_indices.ravel(), is_test.ravel().astype(int), _NUM_DENSITY_BINS)
    proportions = counts / test_count

    bandwidth = _select_bandwidth(grid, proportions, test_count)
    offsets = bin_width * xp.arange(1 - _NUM_DENSITY_BINS, _NUM_DENSITY_BINS, dtype=p_values.dtype)
    kernel = xp.exp(-((offsets / bandwidth) ** 2) / 2) / bandwidth
    density = xp.convolve(kernel, proportions, "valid")
    # The density of an empty bin can be near 0, and must not enter the cumulative maximum.
    density = xp.where(proportions > 0, density, math.inf)
    rates = _estimate_null_proportion(p_values) * xp.exp(-(grid**2) / 2) / density
    rates = backend.cumulative_max(xp.minimum(rates, 1))
    local_rates = rates[bin_indices].astype(p_values.dtype)
    return xp.maximum(local_rates, _adjust_p_values(p_values, "storey"))


def _select_bandwidth(
    grid: FloatArray, proportions: FloatArray, test_count: FloatArray
) -> FloatArray:
    """Apply Silverman's rule to binned normal scores, with a scale of at least the null's 1."""
    xp = get_backend(grid, proportions).xp
    sd = xp.sqrt((proportions * (grid - (proportions * grid).sum()) ** 2).sum())
    lower_quartile = grid[(proportions.cumsum() >= 0.25).argmax()]
    upper_quartile = grid[(proportions.cumsum() >= 0.75).argmax()]
    scale = xp.minimum(sd, (upper_quartile - lower_quartile) / _NORMAL_IQR)
    return _BANDWIDTH_FACTOR * xp.maximum(scale, 1) * test_count**-0.2
