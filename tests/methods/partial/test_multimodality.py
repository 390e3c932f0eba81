"""The partial p-value is flagged if the partial posterior has a second mode."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxcheck
from jaxcheck import Status, UnreliableWarning

pytestmark = pytest.mark.slow


def squared_mean_model(y):
    """Only y[0] identifies the sign of `a`."""
    a = numpyro.sample("a", dist.Normal(0, 2))
    numpyro.sample("y", dist.Normal(jnp.full(11, a**2).at[0].set(a), 0.2), obs=y)


def build_bimodal_model(y):
    """Build a model in which y[0] has mean theta, and y[1] has mean theta²."""
    scales = np.array([1.0, 0.2])

    def compute_means(params):
        return jnp.stack([params["theta"], params["theta"] ** 2])

    return jaxcheck.Model(
        y,
        lambda key, params: compute_means(params) + scales * jax.random.normal(key, (2,)),
        sample_prior=lambda key: {"theta": 2 * jax.random.normal(key)},
        log_prior=lambda params: -(params["theta"] ** 2) / 8,
        log_likelihood=lambda y, params: -(((y - compute_means(params)) / scales) ** 2) / 2,
        supports={"theta": "real"},
    )


@pytest.mark.parametrize("observed", [0.4, 3.0], ids=["bimodal_posterior", "unimodal_posterior"])
def test_partial_flags_second_mode_with_known_density(key, observed):
    model = build_bimodal_model([observed, 4.0])
    grid = jnp.linspace(-3, 3, 60_001)
    probabilities = jax.nn.softmax(jax.vmap(model.log_joint)({"theta": grid}))
    draws = {"theta": jax.random.choice(key, grid, (2000,), p=probabilities)}
    statistic = jaxcheck.Statistic(
        lambda y: y[0], lambda t, params: -((t - params["theta"]) ** 2) / 2
    )

    def is_reliable(key):
        return jaxcheck.pure_check(key, model, statistic, draws).reliable

    assert not jax.lax.map(is_reliable, jax.random.split(key, 60)).any()


def test_partial_flags_suppressed_mode_with_learned_density(key):
    """Given y[1:], a = 1 is as probable as a = -1, so the exact upper tail is near 1/2."""
    model = jaxcheck.from_numpyro(squared_mean_model, (np.r_[-0.2, np.ones(10)],))
    draws = {"a": np.random.RandomState(0).normal(-0.98, 0.032, 4000)}
    with pytest.warns(UnreliableWarning, match="another mode"):
        result = jaxcheck.check(key, model, lambda y: y[0], draws)
    assert result.status & Status.OTHER_MODE


def test_calibrate_flags_suppressed_mode(key):
    def fit_model(key, y, num_draws):
        return {"a": -1 + 0.03 * jax.random.normal(key, (num_draws,))}

    model = jaxcheck.from_numpyro(squared_mean_model, (np.ones(11),))
    statistic = jaxcheck.Statistic(
        lambda y: y[0], lambda t, params: -((t - params["a"]) ** 2) / 0.08
    )
    with pytest.warns(UnreliableWarning, match="20 of 20 datasets"):
        run = jaxcheck.calibrate(
            key, model, statistic, "partial", 20, fit_model, data_from={"a": -1.0}
        )
    assert (run.status["partial"] & Status.OTHER_MODE).all()
