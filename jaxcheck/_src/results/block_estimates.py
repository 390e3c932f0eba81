"""Means and Kolmogorov-Smirnov bands for values that are dependent within blocks.

Each `block_size` consecutive datasets of a calibration run use common random numbers. Blocks are
independent, so standard errors come from the variance between blocks.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from jaxcheck._src.core.conversion import as_fraction
from jaxcheck._src.results.bounds import Bounds, bound_average

_ECDF_GRID = np.linspace(0.05, 0.95, 7)  # points at which the design effect is measured

_NUM_RANK_BINS = 256


class Estimate(NamedTuple):
    """A point estimate `value` and its standard `error`."""

    value: float
    error: float


def estimate_mean(values: np.ndarray, mask: np.ndarray, block_size: int) -> Estimate:
    """Compute the mean of `values[mask]`, with a cluster-robust standard error.

    The error is NaN if fewer than two blocks contain a value, and so is the mean if none does.
    """
    block_starts = np.arange(0, len(values), block_size)
    sums = np.add.reduceat(np.where(mask, values, 0).astype(float), block_starts)
    counts = np.add.reduceat(mask, block_starts, dtype=int)
    block_count = np.count_nonzero(counts)
    if block_count == 0:
        return Estimate(np.nan, np.nan)
    mean = sums.sum() / counts.sum()
    if block_count == 1:
        return Estimate(float(mean), np.nan)
    variance = ((sums - mean * counts) ** 2).sum() * block_count / (block_count - 1)
    return Estimate(float(mean), float(variance**0.5 / counts.sum()))


def bound_block_mean(
    lower: np.ndarray, upper: np.ndarray, block_size: int, coverage: float
) -> Bounds:
    """Compute a confidence interval for the mean of values between `lower` and `upper`."""
    coverage = as_fraction(coverage, "coverage")

    def compute_interval(values: np.ndarray) -> Bounds:
        mean = estimate_mean(values, np.ones(len(values), bool), block_size)
        return bound_average(mean.value, mean.error, len(values), coverage)

    return Bounds(compute_interval(lower).low, compute_interval(upper).high)


def compute_error_allowance(is_undetermined: np.ndarray, block_size: int) -> float:
    """Compute the fraction of undetermined datasets plus the standard error of that fraction."""
    fraction = estimate_mean(is_undetermined, np.ones_like(is_undetermined), block_size)
    return float(np.nansum(fraction))


def compute_uniform_band(
    values: np.ndarray, mask: np.ndarray, block_size: int, coverage: float
) -> float:
    """Compute the `coverage` quantile of the KS distance of uniform values.

    Kolmogorov's limit is scaled by the effective sample size, and widened by the fraction of
    values that `mask` excludes.
    """
    ecdf = [estimate_mean(values <= point, mask, block_size) for point in _ECDF_GRID]
    bernoulli_variance = sum(estimate.value * (1 - estimate.value) for estimate in ecdf)
    sampling_variance = sum(estimate.error**2 for estimate in ecdf)
    inverse_ess = sampling_variance / bernoulli_variance if bernoulli_variance > 0 else 0.0
    inverse_ess = np.fmax(inverse_ess, 1 / max(int(mask.sum()), 1))
    return float(stats.kstwobign.ppf(coverage) * inverse_ess**0.5 + 1 - mask.mean())


def compute_binned_ks_distance(ranks: np.ndarray) -> float:
    """Compute the KS distance of `ranks` from uniform, at the edges of equal-width bins."""
    counts = np.bincount((ranks * _NUM_RANK_BINS).astype(int), minlength=_NUM_RANK_BINS)
    ecdf = counts[: _NUM_RANK_BINS - 1].cumsum() / max(len(ranks), 1)
    return float(np.abs(ecdf - np.arange(1, _NUM_RANK_BINS) / _NUM_RANK_BINS).max())
