"""The stationarity test accepts exact posterior draws."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from jaxcheck._src.validation.stationarity import Tolerance, find_candidates


@given(st.integers(0, 10**6), st.integers(1, 60), st.floats(0, 0.95))
def test_find_candidates_accepts_exact_autocorrelated_draws(seed, dimension, autocorrelation):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(2048, dimension)) * (1 - autocorrelation**2) ** 0.5
    standard = signal.lfilter([1], [1, -autocorrelation], noise, axis=0)[1024:]
    mixing_matrix = np.eye(dimension) + rng.normal(size=(dimension, dimension)) / 3
    candidates = find_candidates(
        standard @ mixing_matrix, -standard @ np.linalg.inv(mixing_matrix).T, np.ones(1024, bool),
        Tolerance(0.3, 1.8),
    )  # fmt: skip
    assert candidates.excess.max() < 1
