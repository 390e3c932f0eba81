"""Multiple-testing adjustments against SciPy, statsmodels and simulation."""

from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from jaxcheck import evidence
from tests.evidence.float64 import EXTREME_P_VALUES, assert_close_in_float64


@mock.patch("gc.collect", int)  # statsmodels calls it, and here it takes over a second
@given(
    st.lists(
        st.sampled_from([0, 1, 0.05]) | st.floats(2**-20, 1, width=32), min_size=1, max_size=12
    )
)
def test_adjust_matches_scipy_and_statsmodels_with_missing_values(values):
    p = np.full(16, np.nan)
    indices = np.random.default_rng(len(values)).permutation(16)[: len(values)]
    p[indices] = values
    for method, name in [
        ("bh", "fdr_bh"),
        ("by", "fdr_by"),
        ("holm", "holm"),
        ("storey", "fdr_bh"),
    ]:
        adjusted = np.asarray(evidence.adjust(p, method))
        assert np.isnan(adjusted).sum() == 16 - len(values)
        assert adjusted[indices] == pytest.approx(multipletests(values, method=name)[1], rel=1e-5)
        if method in ("bh", "by"):
            assert adjusted[indices] == pytest.approx(
                stats.false_discovery_control(np.array(values, float), method=method), rel=1e-5
            )
    local_rates = np.asarray(evidence.local_false_discovery_rates(p))
    assert np.isnan(local_rates).sum() == 16 - len(values)
    assert (adjusted[indices] - 1e-6 <= local_rates[indices]).all()
    assert (local_rates[indices] <= 1).all()


def test_estimated_false_discovery_rates_match_true_rates():
    rng = np.random.default_rng(0)
    z = rng.normal(3 * (np.arange(50_000) < 10_000))
    p = np.append(stats.norm.sf(z), [np.nan] * 1000)
    assert evidence.null_share(p) == pytest.approx(0.8, abs=0.04)
    local_rates = 0.8 / (0.8 + 0.2 * np.exp(3 * z - 4.5))
    assert np.abs(evidence.local_false_discovery_rates(p)[:-1000] - local_rates).mean() < 0.03
    is_discovery = np.asarray(evidence.q_values(p))[:-1000] <= 0.1
    assert is_discovery[10_000:].sum() / is_discovery.sum() == pytest.approx(0.1, abs=0.015)
    assert evidence.null_share(np.where(p < 0.5, p, np.nan)) == 1


@pytest.mark.parametrize("container", [np.array, list, pd.Series])
def test_adjust_preserves_tiny_and_nearly_tied_p_values(container):
    p = EXTREME_P_VALUES[::-1]
    for method in ("bh", "by"):
        expected = stats.false_discovery_control(p, method=method)
        assert_close_in_float64(evidence.adjust(container(p), method), expected, 1e-14)
    holm = np.maximum.accumulate(EXTREME_P_VALUES * np.arange(8, 0, -1)).clip(max=1)
    assert_close_in_float64(evidence.adjust(container(p), "holm"), holm[::-1], 1e-14)
    assert_close_in_float64(
        evidence.q_values(container(p)), stats.false_discovery_control(p), 1e-14
    )


def test_null_share_of_rounded_p_values_is_independent_of_dtype():
    p = (np.random.default_rng(0).uniform(size=5000) ** 2).round(2)
    assert evidence.null_share(p.astype(np.float32)) == pytest.approx(
        float(jax.jit(evidence.null_share)(p)), abs=1e-5
    )
