"""The rewritten sort and `vmap` give the results of JAX's own."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcheck._src.rewrites.batch_last import vmap_batch_last
from jaxcheck._src.rewrites.sorting import call_with_fast_sorts


@settings(max_examples=30)
@given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=7, max_size=7))
def test_call_with_fast_sorts_matches_numpy_sort(values):
    x = np.array(values, np.float32)
    np.testing.assert_array_equal(call_with_fast_sorts(jnp.sort, x), np.sort(x))


def test_vmap_batch_last_matches_vmap(key):
    matrix = np.arange(12.0).reshape(3, 4) / 10

    def compute_objective(x):
        terms = jnp.concatenate([matrix @ x, x[:3] @ matrix, jnp.sort(x)[::2]])
        return jax.nn.softplus(terms).sum() + jnp.outer(x, x).max() + jnp.where(x[0] > 0, 1, x[1])

    points = jax.random.normal(key, (7, 4))
    fn = jax.value_and_grad(compute_objective)
    actual = jax.jit(lambda: vmap_batch_last(fn, points))()
    chex.assert_trees_all_close(actual, jax.vmap(fn)(points), rtol=1e-5, atol=1e-5)
