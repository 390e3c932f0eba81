"""The rows that `retry_failed_rows` recomputes."""

import jax.numpy as jnp
import pytest

from jaxcheck._src.numerics.control_flow import retry_failed_rows


@pytest.mark.parametrize(
    ("max_failures", "expected"), [(9, [0, 4, -1, 2, -1, 5]), (0, [0, 4, -1, 2, -1, -1])]
)
def test_retry_failed_rows_recomputes_only_failed_rows(max_failures, expected):
    inputs = jnp.array([9, 4, -1, 9, -1, 5])
    results = jnp.array([0, -1, -1, 2, -1, -1])
    actual = retry_failed_rows(
        lambda x: x < 0, lambda x: x, (inputs,), results, batch_size=2, max_failures=max_failures
    )
    assert actual.tolist() == expected
