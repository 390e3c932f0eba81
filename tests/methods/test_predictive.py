"""The classic, prior and sampled p-values, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import jaxcheck
from tests import cases
from tests.cases import NORMALS, WAITS, assert_tail


def test_classic_matches_closed_form(key):
    result = jaxcheck.check(key, cases.exponential(), jnp.min, method="classic", params={"rate": 2})
    assert_tail(result, np.exp(-2 * len(WAITS) * WAITS.min()))


def test_classic_accepts_model_without_parameters(key):
    model = jaxcheck.from_numpyro(lambda y: numpyro.sample("y", dist.Normal(), obs=y), (NORMALS,))
    result = jaxcheck.check(key, model, lambda y: y[0], method="classic")
    assert_tail(result, stats.norm.sf(NORMALS[0]))


def test_prior_matches_closed_form(key):
    model = jaxcheck.from_numpyro(cases.normal_mean, (NORMALS,))
    expected = stats.norm.sf(NORMALS.mean(), scale=np.sqrt(4 + 1 / len(NORMALS)))
    assert_tail(jaxcheck.check(key, model, jnp.mean, method="prior"), expected)


def test_sampled_conditions_on_one_random_draw(key):
    draws = {"rate": np.random.default_rng(0).choice([0.5, 1.5], 1000)}
    tails_by_rate = np.exp(-len(WAITS) * WAITS.min() * np.array([0.5, 1.5]))

    def compute_upper_tail(key):
        return jaxcheck.pure_check(key, cases.exponential(), jnp.min, draws, "sampled").p_upper

    tails = jax.jit(jax.vmap(compute_upper_tail))(jax.random.split(key, 16))
    distances = np.abs(tails[:, None] - tails_by_rate)
    assert distances.min(1).max() < 0.01
    assert set(distances.argmin(1).tolist()) == {0, 1}
