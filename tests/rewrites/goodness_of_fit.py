"""A goodness-of-fit assertion for random samplers."""

import numpy as np
from scipy import stats

NUM_DRAWS = 200_000
SHAPE = (NUM_DRAWS,)
TEST_LEVEL = 1e-6  # of each comparison, of which there are about 1,000


def assert_distributed_as(draws, distribution):
    """Apply Kolmogorov's test, and binomial tests of the tails down to 1 in 10,000."""
    draws = np.asarray(draws, float)
    values, counts = np.unique(draws, return_counts=True)
    distance = np.abs(counts.cumsum() / len(draws) - distribution.cdf(values)).max()
    assert distance < stats.kstwobign.isf(TEST_LEVEL) / len(draws) ** 0.5, distribution.args
    for threshold in distribution.ppf([1e-4, 1e-2, 1 - 1e-2, 1 - 1e-4]):
        is_representable = (
            threshold == 0 or abs(threshold) > 1e-30
        ) and not 0 < 1 - threshold < 1e-5
        if is_representable and 1e-30 < distribution.cdf(threshold) < 1:
            low, high = stats.binom.interval(
                1 - TEST_LEVEL, len(draws), distribution.cdf(threshold)
            )
            assert low <= (draws <= threshold).sum() <= high, (distribution.args, threshold)
