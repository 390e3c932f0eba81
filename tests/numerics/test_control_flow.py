"""Conditional and chunked evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcheck._src.numerics.control_flow import compute_if
from jaxcheck.kernels import map_draws


def test_compute_if_changes_only_selected_batch_elements():
    actual = jax.vmap(lambda x: compute_if(x > 1, lambda: 10 * x, x))(jnp.arange(4.0))
    assert actual.tolist() == [0, 1, 20, 30]


@pytest.mark.parametrize("chunk_size", [1, 5, 100])
def test_map_draws_result_is_independent_of_chunk_size(key, chunk_size):
    def draw_outputs(key, params):
        return {"bits": jax.random.bits(key), "total": params["x"].sum()}

    keys = jax.random.split(key, 13)
    params = {"x": np.arange(26).reshape(13, 2)}
    outputs = map_draws(draw_outputs, keys, params, chunk_size=chunk_size)
    assert outputs["total"].tolist() == list(range(1, 52, 4))
    assert outputs["bits"].tolist() == jax.vmap(jax.random.bits)(keys).tolist()


@pytest.mark.parametrize(("num_draws", "expected_size"), [(4, 4), (12, 4), (13, 5)])
def test_map_draws_limits_batch_to_chunk_size(num_draws, expected_size):
    """The batch size is a divisor of `num_draws` if one is near `chunk_size`."""

    @jax.custom_batching.custom_vmap
    def get_batch_size(x):
        return jnp.ones_like(x)

    @get_batch_size.def_vmap
    def broadcast_batch_size(axis_size, in_batched, x):
        return jnp.full_like(x, axis_size), True

    assert map_draws(get_batch_size, jnp.arange(num_draws), chunk_size=5).max() == expected_size
