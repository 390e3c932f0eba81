"""JAX's caches for earlier shapes are released, and those of the user's functions are not."""

import gc

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._src.runtime import eviction
from jaxcheck._src.runtime.compilation import run_compiled
from jaxcheck._src.runtime.eviction import clear_library_caches


def count_executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


def test_new_shapes_release_library_executables_only(monkeypatch):
    monkeypatch.setattr(eviction, "_MAX_SIGNATURES", 2)
    monkeypatch.setattr(eviction, "_signatures", set())
    traced_shapes = []

    @jax.jit
    def user_function(x):
        traced_shapes.append(x.shape)
        return jnp.sin(x)

    user_function(0.0)
    clear_library_caches()
    initial_count = count_executables()
    for size in range(1001, 1007):
        x = np.ones(size, np.float32)
        for operation in (jnp.exp, jnp.log, jnp.negative, jax.lax.sqrt):
            operation(x)
        assert float(run_compiled(jnp.sum, x)) == size
    assert count_executables() <= initial_count + 6  # the programs, and none of the 24 operations
    assert user_function(0.0) == 0
    assert len(traced_shapes) == 1
