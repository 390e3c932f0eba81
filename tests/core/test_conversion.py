"""Conversion of user input to arrays."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxcheck._src.core.conversion import loses_resolution


@given(st.integers(0, 10**6), st.floats(-20, 20))
def test_loses_resolution_depends_on_offset_and_not_on_scale(seed, exponent):
    values = np.random.default_rng(seed).normal(size=(20, 2)) * 10**exponent
    assert not loses_resolution(values)
    assert loses_resolution(values + [0, 1e6 * 10**exponent])
