"""Vectorization with the batch axis last computes the same values as `jax.vmap`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._src.rewrites.batch_last import vmap_batch_last


def test_vmap_batch_last_matches_vmap_for_value_and_gradient(key):
    matrix = np.arange(12.0).reshape(3, 4) / 10

    def compute_log_density(x):
        terms = jnp.concatenate([matrix @ x, x[:3] @ matrix, jnp.sort(x)[::2]])
        return jax.nn.softplus(terms).sum() + jnp.outer(x, x).max() + jnp.where(x[0] > 0, 1, x[1])

    positions = jax.random.normal(key, (7, 4))
    evaluate = jax.value_and_grad(compute_log_density)
    actual = jax.jit(lambda: vmap_batch_last(evaluate, positions))()
    chex.assert_trees_all_close(actual, jax.vmap(evaluate)(positions), rtol=1e-5, atol=1e-5)
