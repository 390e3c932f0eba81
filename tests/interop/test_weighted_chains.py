"""Weighted draws with two leading axes are either chains or a mesh grid."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from tests.cases import assert_tail

Y = np.random.default_rng(0).normal(size=40)
SD = Y.std(ddof=1)


def run_check(posterior):
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 100))
        log_sd = numpyro.sample("log_sd", dist.Normal(0, 100))
        numpyro.sample("y", dist.Normal(mu, jax.numpy.exp(log_sd)), obs=y)

    wrapped_model = jaxcheck.from_numpyro(model, (Y,))
    return jaxcheck.check(jax.random.key(0), wrapped_model, lambda y: y[0], posterior, "posterior")


def test_check_flags_weighted_chains_with_stuck_parameter():
    draws = {
        "mu": np.random.default_rng(1).normal(Y.mean(), SD / 40**0.5, (2, 500)),
        "log_sd": np.repeat(np.log(SD) + np.array([[-0.11], [0.11]]), 500, 1),
    }
    with pytest.warns(jaxcheck.UnreliableWarning):
        result = run_check(jaxcheck.Posterior(draws, weights=np.ones((2, 500))))
    assert result.status & jaxcheck.Status.NOT_MIXED


def test_check_accepts_mesh_grid():
    offsets = np.linspace(-0.6, 0.6, 80)
    mu, log_sd = np.meshgrid(Y.mean() + offsets, np.log(SD) + 0.75 * offsets)
    log_weights = stats.norm.logpdf(Y[:, None, None], mu, np.exp(log_sd)).sum(0)
    result = run_check(jaxcheck.Posterior({"mu": mu, "log_sd": log_sd}, log_weights=log_weights))
    assert_tail(result, stats.t.sf(Y[0], 39, Y.mean(), SD * (1 + 1 / 40) ** 0.5))
