"""Effective sample size and split R-hat against theory."""

import numpy as np
import pytest

from jaxcheck.kernels import effective_sample_size, split_rhat
from tests.numerics.chains import simulate_autoregression


def test_effective_sample_size_matches_autoregression_formula():
    x = simulate_autoregression(0.8, (4, 20_000))
    assert effective_sample_size(x) == pytest.approx(x.size * 0.2 / 1.8, rel=0.1)


def test_split_rhat_matches_variance_ratio():
    x = simulate_autoregression(0.8, (4, 20_000))
    assert split_rhat(x) == pytest.approx(1, abs=0.01)
    assert split_rhat(x + np.arange(4)[:, None]) == pytest.approx(np.sqrt(1 + 10 / 7), rel=0.03)
