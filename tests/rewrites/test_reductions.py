"""A program with fused reductions computes the same values as the original."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcheck._src.rewrites.reductions import fuse_reductions

REDUCTIONS = [jnp.sum, jnp.max, jnp.min, jnp.var, jnp.median, lambda x, axis: (x > 0).all(axis)]
EXPRESSIONS = [
    lambda y, mu, noise: (y[:, None] - mu[..., None]) ** 2,
    lambda y, mu, noise: jnp.where(noise > 0, mu[..., None], jnp.exp(noise)) + y[0],
    lambda y, mu, noise: (mu[..., None] + noise).transpose(2, 0, 1),
    lambda y, mu, noise: jnp.cumsum(mu[..., None] * noise, 2),
    lambda y, mu, noise: jax.lax.map(lambda m: jax.nn.softplus(m[:, None] + noise), mu),
]


@pytest.mark.slow
@given(
    st.sampled_from(EXPRESSIONS),
    st.sampled_from(REDUCTIONS),
    st.tuples(st.sampled_from([1, 9, 40]), st.integers(1, 900), st.integers(1, 70)),
    st.integers(0, 2),
)
def test_fuse_reductions_preserves_reductions_of_broadcasts(expression, reduction, shape, axis):
    num_datasets, num_draws, num_rows = shape
    rng = np.random.default_rng(0)
    args = [
        rng.normal(size=size)
        for size in [(num_datasets, num_rows), (num_datasets, num_draws), (num_draws, num_rows)]
    ]

    def reduce_expression(*args):
        return [reduction(expression(*args), axis=axis)]

    with jax.enable_x64():
        actual = jax.jit(lambda *args: fuse_reductions(reduce_expression, *args))(*args)
        chex.assert_trees_all_close(actual, jax.jit(reduce_expression)(*args), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("length", [5, 17, 100, 801])
def test_fuse_reductions_propagates_nan(length):
    x = jnp.ones((64, length)).at[3, length - 1].set(jnp.nan).at[5, 0].set(jnp.nan)
    for actual in jax.jit(lambda x: fuse_reductions(lambda x: [x.sum(1), x.max(1), x.min(1)], x))(
        x
    ):
        assert np.flatnonzero(np.isnan(actual)).tolist() == [3, 5]


def test_fuse_reductions_merges_only_identical_equations(key):
    def draw_and_transform(key):
        draws = [jax.random.normal(jax.random.fold_in(key, i), (4,)) for i in (0, 0, 1)]
        return [*draws, 1 / (draws[0] * 0.0), 1 / (draws[0] * -0.0), draws[0] ** 2, draws[0] ** 3]

    chex.assert_trees_all_close(
        jax.jit(lambda key: fuse_reductions(draw_and_transform, key))(key),
        draw_and_transform(key),
        rtol=1e-5,
    )
