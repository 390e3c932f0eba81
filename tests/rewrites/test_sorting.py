"""Selection of order statistics instead of a full sort."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcheck._src.compat.jaxpr import collect_primitives
from jaxcheck._src.rewrites.sorting import call_with_fast_sorts


@jax.jit
def select_order_statistics(x):
    def read_order_statistics(x):
        ordered = jnp.sort(x)
        return jnp.stack([ordered[0], ordered[77], ordered[-1], jnp.nanquantile(x, 0.9)])

    return call_with_fast_sorts(read_order_statistics, x), read_order_statistics(x)


@given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=1, max_size=150))
def test_fast_sorts_return_same_order_statistics(values):
    np.testing.assert_allclose(
        *select_order_statistics(np.resize(np.float32(values), 150)), rtol=1e-6
    )


def test_median_uses_no_sort_primitive(precision):
    x = np.random.default_rng(0).normal(size=1000)
    assert call_with_fast_sorts(jnp.median, x) == pytest.approx(np.median(x))
    assert "sort" not in collect_primitives(
        jax.make_jaxpr(lambda x: call_with_fast_sorts(jnp.median, x))(x).jaxpr
    )
