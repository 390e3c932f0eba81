"""The independent blocks of a model, and the partial p-value with redrawn group effects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxcheck
from jaxcheck._src.methods.partial.density.blocks import find_independent_blocks
from jaxcheck._src.methods.partial.density.likelihood import SamplingModel
from tests.cases import assert_tail

GROUP_INDICES = np.arange(24) % 6
Y = np.tile([2.9, 0.3, -0.5, 0.1, -0.9, 0.6], 4) + np.random.RandomState(4).normal(size=24)


@pytest.fixture(scope="module")
def grouped_model():
    def hierarchical_model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 3))
        effect = numpyro.sample("effect", dist.Normal(mu, 1).expand([6]))
        numpyro.sample("y", dist.Normal(effect[GROUP_INDICES], 1), obs=y)

    return jaxcheck.from_numpyro(hierarchical_model, (Y,), redraw=["effect"])


def find_block_indices(key, model, example_params):
    sampling_model = SamplingModel(model, jaxcheck.Statistic(jnp.max), example_params)
    theta = jnp.array([0.5])
    datasets, _ = jax.vmap(sampling_model.draw, (0, None))(jax.random.split(key, 32), theta)
    blocks = jax.jit(functools.partial(find_independent_blocks, sampling_model))(theta, datasets)
    return blocks.elements.y


def test_find_independent_blocks_recovers_groups(key, grouped_model):
    block_indices = find_block_indices(key, grouped_model, grouped_model.draw_prior(key))
    np.testing.assert_array_equal(block_indices, GROUP_INDICES)


def test_find_independent_blocks_returns_one_block_for_series(key):
    random_walk = jaxcheck.Model(
        np.zeros(9),
        lambda key, params: (params["drift"] + jax.random.normal(key, (9,))).cumsum(),
        log_likelihood=lambda y, params: -((jnp.diff(y, prepend=0) - params["drift"]) ** 2) / 2,
        supports={"drift": "real"},
    )
    assert (find_block_indices(key, random_walk, {"drift": jnp.zeros(())}) == 0).all()


@pytest.mark.slow
def test_partial_matches_quadrature_with_redrawn_groups(key, grouped_model):
    means = Y.reshape(4, 6).mean(0)
    sd = 1.25**0.5
    mu = np.linspace(-6, 6, 2000)
    log_posterior = stats.norm.logpdf(mu, 0, 3) + stats.norm.logpdf(means[:, None], mu, sd).sum(0)
    log_cdf = stats.norm.logcdf(means.max(), mu, sd)
    weights = special.softmax(log_posterior - 5 * log_cdf - stats.norm.logpdf(means.max(), mu, sd))
    draws = {"mu": np.random.RandomState(0).choice(mu, 4000, p=special.softmax(log_posterior))}
    result = jaxcheck.check(key, grouped_model, lambda y: y.reshape(4, 6).mean(0).max(), draws)
    assert_tail(result, weights @ -np.expm1(6 * log_cdf))
