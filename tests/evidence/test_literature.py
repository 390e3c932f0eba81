"""The false discovery rate of a literature with rounded and censored p-values."""

import numpy as np
import pytest
from scipy import stats

from jaxcheck import evidence


def test_literature_rate_handles_rounding_censoring_and_duplicates():
    rng = np.random.default_rng(0)
    alternative = stats.beta(0.2, 40)
    p = np.where(
        rng.uniform(size=8000) < 0.3,
        rng.uniform(0, 0.05, 8000),
        alternative.ppf(rng.uniform(0, alternative.cdf(0.05), 8000)),
    )
    truncated = (p < 0.001) & (rng.uniform(size=8000) < 0.7)
    is_rounded = (np.arange(8000) % 2 == 0) & (p < 0.045)
    reported = np.where(truncated, 0.001, np.where(is_rounded & (p > 0.005), p.round(2), p))
    duplicated = [np.tile(x[:4000], 2) for x in (reported, truncated)]
    estimate = evidence.literature_false_discovery_rate(reported, truncated)
    assert estimate.low < 0.3 < estimate.high
    assert estimate.high - estimate.low < 0.4
    deduplicated = evidence.literature_false_discovery_rate(
        np.append(reported[:4000], [np.nan] * 4000), truncated
    )
    clustered = evidence.literature_false_discovery_rate(
        *duplicated, papers=[f"#{i % 4000}" for i in range(8000)]
    )
    assert np.array(clustered) == pytest.approx(np.array(deduplicated), abs=0.02)


@pytest.mark.parametrize(
    "report_p_values",
    [
        lambda p: p.round(2),
        lambda p: p.round(3),
        lambda p: np.where(p < 0.01, p.round(3), p.round(2)),
        lambda p: np.where(p < 1e-12, 1e-300, p),
        lambda p: np.where(p.round(2) < 0.05, p.round(2), np.nan),
    ],
)
def test_literature_rate_is_unbiased_by_reporting_convention(report_p_values):
    rng = np.random.default_rng(1)
    alternative = stats.beta(0.2, 40)
    p = np.append(
        rng.uniform(0, 0.05, 2400), alternative.ppf(rng.uniform(0, alternative.cdf(0.05), 5600))
    )
    estimate = evidence.literature_false_discovery_rate(report_p_values(p))
    assert estimate.low < 0.3 < estimate.high
    assert estimate.high - estimate.low < 0.5
