"""The errors that `Model` raises for invalid data."""

import numpy as np
import pytest

from tests import cases


@pytest.mark.parametrize(
    ("y", "error", "message"),
    [
        ([1.0, np.nan], ValueError, r"index \[1\]"),
        ([1.0, None], ValueError, "NaN"),
        ([], ValueError, "empty"),
        (["a", "b"], TypeError, "real numbers"),
        ([[1, 2], [3]], TypeError, "rectangular"),
        ([2**40, 1], ValueError, "too large"),
    ],
)
def test_model_rejects_invalid_data(y, error, message):
    with pytest.raises(error, match=message):
        cases.exponential(y)
