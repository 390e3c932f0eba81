"""P-values beyond the range and resolution of float32, and an assertion for float64."""

import numpy as np

EXTREME_P_VALUES = np.array([1e-300, 1e-120, 1e-50, 1e-40, 0.01, 0.01 + 1e-12, 0.4, 1 - 1e-12])


def assert_close_in_float64(actual, expected, rtol=1e-10):
    assert actual.dtype == np.float64
    np.testing.assert_allclose(actual, expected, rtol=rtol)
