"""Detection of constant observed sites: the ones trick and the zeros trick."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxcheck
from tests.interop.numpyro.regression import LIMITS, TIMES

IS_CENSORED = np.array([True, False, True, False])


def build_survival_model(observe, ones=None, **options):
    def model(times, limits, ones):
        rate = numpyro.sample("rate", dist.Exponential())
        numpyro.sample("time", dist.Exponential(rate), obs=times)
        distribution, value = observe(rate * limits, ones)
        numpyro.sample("censored", distribution, obs=value)

    return jaxcheck.from_numpyro(model, (TIMES, LIMITS, ones), **options)


def observe_ones(hazard, ones):
    return dist.Bernoulli(jnp.exp(-hazard)), jnp.ones(4) if ones is None else ones


@pytest.mark.parametrize(
    ("observe", "options"),
    [
        (observe_ones, {}),
        (observe_ones, {"ones": np.ones(4)}),
        (observe_ones, {"observed": "time"}),
        (lambda x, _: (dist.Bernoulli(jnp.exp(-x)), 1), {}),
        (lambda x, _: (dist.Bernoulli(1 - jnp.exp(-x)), np.zeros(4)), {}),
        (lambda x, zeros: (dist.Poisson(x), zeros), {"ones": np.zeros(4, int)}),
        (lambda x, y: (dist.Bernoulli(jnp.exp(-x)).mask(y), y), {"ones": IS_CENSORED}),
    ],
)
def test_from_numpyro_rejects_censored_rows_as_constant_site(observe, options):
    with pytest.raises(ValueError, match=r"'censored' observes a constant.*own simulator"):
        build_survival_model(observe, **options)


def test_from_numpyro_accepts_declared_constant_site():
    assert list(build_survival_model(observe_ones, observed=["time", "censored"]).y) == [
        "time",
        "censored",
    ]
    model = build_survival_model(observe_ones, prior_factors="censored")
    assert model.total_log_prior({"rate": 2.0}) == pytest.approx(-2 - 2 * LIMITS.sum())


def test_from_numpyro_rejects_zeros_trick_as_likelihood():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("zeros", dist.Poisson((y - mu) ** 2 + 10), obs=jnp.zeros(4))

    with pytest.raises(ValueError, match="'zeros' observes a constant"):
        jaxcheck.from_numpyro(model, (TIMES,))


@pytest.mark.parametrize(
    ("create_distribution", "other"),
    [
        (lambda mu: dist.Bernoulli(logits=mu), np.array([0, 1, 1, 0])),
        (lambda mu: dist.Normal(mu), TIMES),
        (lambda mu: dist.Exponential(jnp.exp(mu)), TIMES),
        (lambda mu: dist.Exponential(jnp.exp(mu)), np.ones(4)),
    ],
)
def test_from_numpyro_accepts_data_without_events(create_distribution, other):
    def model(data):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("other", create_distribution(mu), obs=data[:4])
        numpyro.sample("events", dist.Bernoulli(jax.nn.sigmoid(mu)), obs=data[4:])

    wrapped_model = jaxcheck.from_numpyro(model, (np.r_[other, np.zeros(4, other.dtype)],))
    assert list(wrapped_model.y) == ["other", "events"]
