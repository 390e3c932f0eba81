"""Substitution of the inverse-CDF samplers for JAX's and NumPyro's."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import random
from numpyro.distributions import util
from scipy import special, stats

from jaxcheck._src.compat.jaxpr import collect_primitives
from jaxcheck._src.rewrites.samplers import substitute_samplers
from tests.rewrites.goodness_of_fit import SHAPE, assert_distributed_as
from tests.tiers import mark_slow_except

LOGITS = np.array([0.3, -np.inf, -6.0, 1.0, -np.inf], np.float32)
CATEGORIES = stats.rv_discrete(values=(range(5), special.softmax(LOGITS.astype(float))))()
SAMPLERS = {
    "normal": (lambda key: random.normal(key, SHAPE, "float32"), stats.norm()),
    "exponential": (lambda key: random.exponential(key, SHAPE, "float32"), stats.expon()),
    "laplace": (lambda key: random.laplace(key, SHAPE, "float32"), stats.laplace()),
    "gumbel": (lambda key: random.gumbel(key, SHAPE, "float32"), stats.gumbel_r()),
    "Weibull": (dist.Weibull(2.0, 3.0).expand(SHAPE).sample, stats.weibull_min(3, 0, 2)),
    "bernoulli": (lambda key: random.bernoulli(key, 0.01, SHAPE), stats.bernoulli(0.01)),
    "poisson": (lambda key: random.poisson(key, 1e7, SHAPE), stats.poisson(1e7)),
    "t": (lambda key: random.t(key, 1.5, SHAPE), stats.t(1.5)),
    "beta": (lambda key: random.beta(key, 0.3, 40.0, SHAPE), stats.beta(0.3, 40)),
    "logits": (lambda key: random.categorical(key, LOGITS, shape=SHAPE), CATEGORIES),
    "probs": (dist.Categorical(special.softmax(LOGITS)).expand(SHAPE).sample, CATEGORIES),
    "Beta": (dist.Beta(2.0, 0.7).expand(SHAPE).sample, stats.beta(2, 0.7)),
    "Dirichlet": (
        lambda key: dist.Dirichlet(jnp.array([0.5, 3, 9])).sample(key, SHAPE)[:, 1],
        stats.beta(3, 9.5),
    ),
    "Binomial": (dist.Binomial(90, 0.7).expand(SHAPE).sample, stats.binom(90, 0.7)),
    "BetaBinomial": (
        dist.BetaBinomial(2.0, 5.0, 60).expand(SHAPE).sample,
        stats.betabinom(60, 2, 5),
    ),
    "NegativeBinomial": (
        dist.NegativeBinomial2(30.0, 0.7).expand(SHAPE).sample,
        stats.nbinom(0.7, 0.7 / 30.7),
    ),
    "scan": (
        lambda key: jax.lax.map(
            lambda key: random.poisson(key, 2.5, (100,)), random.split(key, 2000)
        ),
        stats.poisson(2.5),
    ),
}


@pytest.mark.parametrize(
    "precision", mark_slow_except(["float32", "float64"], "float32"), indirect=True
)
@pytest.mark.parametrize("name", SAMPLERS)
def test_substitute_samplers_preserves_distribution(key, precision, name):
    sampler, distribution = SAMPLERS[name]
    traced = jax.jit(lambda key: substitute_samplers(sampler, key)).trace(key)
    replaced_primitives = {"while", "random_gamma", "argmax"}
    if precision == "float32":
        replaced_primitives.add("random_bits")
    assert not collect_primitives(traced.jaxpr.jaxpr) & replaced_primitives
    draws = traced.lower().compile()(key)
    assert draws.dtype == jax.eval_shape(sampler, key).dtype
    assert_distributed_as(draws.ravel(), distribution)


def test_substitute_samplers_ignores_lookalike_functions(key):
    @jax.jit
    def _normal(key):
        return random.uniform(key, (9,))

    def simulate(key):
        noise = random.gumbel(key, (9, 3))
        shared_key_counts = jax.vmap(lambda rate: random.poisson(key, rate, (9,)))(jnp.full(9, 3.0))
        return _normal(key), shared_key_counts, (noise + LOGITS[:3]).argmax(1), noise

    *unchanged, choices, noise = substitute_samplers(simulate, key)
    jax.tree.map(np.testing.assert_allclose, unchanged, list(simulate(key)[:2]))
    assert (choices == (noise + LOGITS[:3]).argmax(1)).all()


@pytest.mark.parametrize(
    "sampler",
    [
        lambda key: random.categorical(key, jnp.array([0, jnp.inf, 0]), shape=(50,)),
        lambda key: util.categorical(key, jnp.array([0, 1, -3e-8]), (50,)),
        lambda key: util.binomial(key, 1.0000001, 20, (50,)),
        lambda key: util.binomial(key, 1.0, 2.5, (50,)),
        lambda key: util.binomial(key, 1.0, jnp.array(True), (50,)),
    ],
)
def test_substitute_samplers_preserves_boundary_parameters(key, sampler):
    assert (substitute_samplers(sampler, key) == sampler(key)).all()


def test_substitute_samplers_supports_rbg_keys():
    draws = substitute_samplers(
        lambda key: random.gamma(key, 2.0, SHAPE), random.key(0, impl="rbg")
    )
    assert_distributed_as(draws, stats.gamma(2))
