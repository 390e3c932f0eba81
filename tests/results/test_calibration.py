"""Summaries of calibration runs whose p-values are known."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.results.calibrations import UNIFORM_GRID, make_calibration, mark_unreliable


@given(st.floats(0.2, 5), st.floats(0.01, 0.5))
def test_summaries_match_distribution_of_uniform_power(power, level):
    run = make_calibration(UNIFORM_GRID**power)
    grid = np.linspace(0, 1, 5001)
    rate, error = run.rejection_rate("partial", level, "upper")
    assert rate == pytest.approx(level ** (1 / power), abs=1e-4)
    assert error == pytest.approx(np.sqrt(rate * (1 - rate) / 10_000) + 1 / 1000, abs=1.1e-4)
    assert run.mean("partial", "lower").value == pytest.approx(power / (1 + power), abs=1e-4)
    assert run.ks_distance("partial").value == pytest.approx(
        abs(grid**power - grid).max(), abs=2e-4
    )


def test_duplicates_within_block_do_not_reduce_error():
    original = make_calibration(UNIFORM_GRID)
    duplicated = make_calibration(np.repeat(UNIFORM_GRID, 16), block_size=16)
    assert duplicated.mean("partial") == pytest.approx(original.mean("partial"))
    assert duplicated.uniform_band("partial") == pytest.approx(original.uniform_band("partial"))


def test_rejection_rate_counts_bound_above_level_as_undecided():
    run = make_calibration(np.full(100, 0.03), is_bound=True)
    assert run.rejection_rate("partial", 0.01, "upper").error >= 1


def test_unknown_method_or_tail_raises():
    with pytest.raises(ValueError, match="has the methods"):
        make_calibration(UNIFORM_GRID).mean("posterior")
    with pytest.raises(ValueError, match="tail must be"):
        make_calibration(UNIFORM_GRID).mean("partial", "left")


@pytest.mark.parametrize(("start", "stop"), [(0, 0.42), (0.58, 1), (0.3, 0.72), (0, 1)])
def test_bounds_cover_true_value_for_any_unreliable_subset(start, stop):
    run = mark_unreliable(
        make_calibration(UNIFORM_GRID**5), (start < UNIFORM_GRID) & (stop > UNIFORM_GRID)
    )
    grid = np.linspace(0, 1, 5001)
    summaries = [
        (run.rejection_rate, run.bound_rejection_rate, 0.05**0.2),
        (run.mean, run.bound_mean, 1 / 6),
        (run.ks_distance, run.bound_ks_distance, (grid - grid**5).max()),
    ]
    for estimate, bound, expected in summaries:
        low, high = bound("partial", tail="upper")
        assert low <= expected <= high
        assert high - low < stop - start + 0.035
        if stop - start < 1:
            value, error = estimate("partial", tail="upper")
            assert abs(value - expected) <= error


def test_bound_rejection_rate_equals_binomial_interval_if_all_are_reliable():
    expected = stats.binomtest(500, 10_000).proportion_ci()
    bounds = make_calibration(UNIFORM_GRID).bound_rejection_rate("partial", 0.05, "upper")
    assert bounds == pytest.approx((expected.low - 0.001, expected.high + 0.001), abs=1e-5)


def test_repr_shows_range_only_if_many_datasets_are_unreliable():
    few_unreliable, many_unreliable = (
        mark_unreliable(make_calibration(UNIFORM_GRID**5), fraction > UNIFORM_GRID)
        for fraction in (0.0005, 0.42)
    )
    assert repr(few_unreliable).splitlines()[2].count("±") == 4
    low, high = many_unreliable.bound_rejection_rate("partial")
    row = repr(many_unreliable).splitlines()[2]
    assert f"{low:.4f} to {high:.4f}" in row
    assert "±" not in row


def test_false_discovery_rate_error_covers_unreliable_datasets_in_window():
    null = make_calibration(UNIFORM_GRID)
    alternative = make_calibration(UNIFORM_GRID**2)
    expected = null.false_discovery_rate(alternative, "partial", 0.05, tail="upper").value
    censored = mark_unreliable(alternative, (UNIFORM_GRID > 0.21) & (UNIFORM_GRID < 0.25))
    value, error = null.false_discovery_rate(censored, "partial", 0.05, tail="upper")
    assert 0.3 < abs(value - expected) <= error


@pytest.mark.parametrize("coverage", [0.0, 1.0, 95, -0.5, np.nan])
def test_uniform_band_and_rank_distances_reject_invalid_coverage(coverage):
    run = make_calibration(UNIFORM_GRID)
    run = replace(run, ranks={"mu": UNIFORM_GRID}, fit_outcome=np.zeros(10_000, np.uint8))
    with pytest.raises(ValueError, match="coverage must be"):
        run.uniform_band("partial", coverage=coverage)
    with pytest.raises(ValueError, match="coverage must be"):
        run.rank_distances(coverage)
