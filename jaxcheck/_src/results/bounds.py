"""Bounds on the summaries of a calibration run in which some p-values are unknown."""

from typing import NamedTuple

import numpy as np
from scipy import stats

# With a larger fraction of undetermined datasets, even a small run gets no point estimate.
_MAX_UNDETERMINED_FRACTION = 0.02


class Bounds(NamedTuple):
    """The endpoints `low` and `high` of an interval that contains a true value."""

    low: float
    high: float


def bound_average(mean: float, error: float, count: int, coverage: float) -> Bounds:
    """Compute a confidence interval for the `mean` of `count` dependent values in [0, 1].

    It is the Clopper-Pearson interval for the number of independent trials, at most `count`, whose
    standard error equals `error`.
    """
    trial_count = min(mean * (1 - mean) / error**2, count) if error > 0 else count
    successes = trial_count * mean
    failures = trial_count * (1 - mean)
    tail_probability = (1 - coverage) / 2
    low = stats.beta.ppf(tail_probability, successes, failures + 1) if successes else 0
    high = stats.beta.isf(tail_probability, successes + 1, failures) if failures else 1
    return Bounds(float(low), float(high))


def bound_uniform_distance(lower: np.ndarray, upper: np.ndarray) -> Bounds:
    """Bound the KS distance from uniform of any sample that lies between `lower` and `upper`."""
    lower = np.sort(lower)
    upper = np.sort(upper)
    ecdf = np.arange(len(lower) + 1) / len(lower)
    ecdf_left = ecdf[:-1]  # the limits of the ECDF at each sorted value
    ecdf_right = ecdf[1:]
    low = max((ecdf_right - upper).max(), (lower - ecdf_left).max(), 0)
    high = max((ecdf_right - lower).max(), (upper - ecdf_left).max())
    return Bounds(float(low), float(high))


def widen_bounds(bounds: Bounds, margin: float) -> Bounds:
    """Extend `bounds` by `margin` on each side, within [0, 1]."""
    return Bounds(max(bounds.low - margin, 0.0), min(bounds.high + margin, 1.0))


def needs_bounds(undetermined_fraction: float, error: float) -> bool:
    """Return whether `undetermined_fraction` dominates `error`, so a point estimate misleads."""
    return bool(undetermined_fraction > np.fmin(error / 2, _MAX_UNDETERMINED_FRACTION))
