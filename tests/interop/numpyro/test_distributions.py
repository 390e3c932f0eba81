"""Distributions at zero exposure and at infinite logits, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxcheck
from tests.tiers import mark_slow_except

EXPOSURE = np.array([0.0, 1, 2, 0, 1])
COUNTS = np.array([0, 3, 1, 0, 0])


def compute_negative_binomial_mass(mean, size=3.0):
    return stats.nbinom.pmf(COUNTS, size, size / (size + mean))


ZERO_EXPOSURE = {
    "poisson": (dist.Poisson, lambda mean: stats.poisson.pmf(COUNTS, mean)),
    "mean": (lambda mean: dist.NegativeBinomial2(mean, 3.0), compute_negative_binomial_mass),
    "rate": (lambda mean: dist.GammaPoisson(3.0, 3 / mean), compute_negative_binomial_mass),
    "probs": (
        lambda x: dist.NegativeBinomialProbs(3.0, x / (x + 3)),
        compute_negative_binomial_mass,
    ),
    "logits": (
        lambda x: dist.NegativeBinomialLogits(3.0, jnp.log(x / 3)),
        compute_negative_binomial_mass,
    ),
    "concentration": (
        lambda mean: dist.GammaPoisson(mean, 1.0),
        lambda mean: compute_negative_binomial_mass(mean, mean + 1e-300),
    ),
    "zero-inflated": (
        lambda mean: dist.ZeroInflatedNegativeBinomial2(mean, 3.0, gate=0.2),
        lambda mean: 0.2 * (COUNTS == 0) + 0.8 * compute_negative_binomial_mass(mean),
    ),
    "zero-inflated poisson": (
        lambda mean: dist.ZeroInflatedPoisson(0.2, mean),
        lambda mean: 0.2 * (COUNTS == 0) + 0.8 * stats.poisson.pmf(COUNTS, mean),
    ),
}


def assert_likelihood_and_replicates(key, model, compute_mass, point_mass_rows):
    """Compare the log likelihood, its gradient and the point-mass rows at `theta` = 2."""

    def evaluate_model(theta):
        params = {"theta": theta}
        density = jax.value_and_grad(lambda x: model.total_log_likelihood({"theta": x}))(theta)
        replicate, _, is_simulation_valid = jaxcheck.kernels.simulate(key, model, params)
        return (
            density,
            replicate,
            is_simulation_valid,
            model.backend.compute_moments(model.y, params, *model.inputs),
        )

    (log_density, gradient), replicate, is_simulation_valid, (mean, sd) = jax.jit(evaluate_model)(
        2.0
    )
    expected = [np.log(compute_mass(theta)).sum() for theta in (2 - 1e-5, 2, 2 + 1e-5)]
    assert log_density == pytest.approx(expected[1], abs=1e-4)
    assert gradient == pytest.approx((expected[2] - expected[0]) / 2e-5, abs=1e-4)
    assert is_simulation_valid
    for values in (replicate, mean):
        assert np.array_equal(values[point_mass_rows], model.y[point_mass_rows])
    assert not sd[point_mass_rows].any()


@pytest.mark.parametrize("name", mark_slow_except(ZERO_EXPOSURE, "poisson", "zero-inflated"))
def test_zero_exposure_gives_point_mass_at_zero(key, name):
    create_distribution, compute_mass = ZERO_EXPOSURE[name]

    def model(exposure, y):
        numpyro.sample(
            "y", create_distribution(exposure * numpyro.sample("theta", dist.Exponential())), obs=y
        )

    wrapped_model = jaxcheck.from_numpyro(model, (EXPOSURE, COUNTS))
    assert_likelihood_and_replicates(
        key, wrapped_model, lambda x: compute_mass(x * EXPOSURE), EXPOSURE == 0
    )


OFFSETS = np.array([np.inf, -np.inf, 0.5, -1])
INFINITE_LOGITS = {
    "bernoulli": (lambda x: dist.Bernoulli(logits=x), [1, 0, 1, 0], stats.bernoulli.pmf),
    "binomial": (
        lambda x: dist.Binomial(4, logits=x),
        [4, 0, 1, 2],
        lambda y, p: stats.binom.pmf(y, 4, p),
    ),
    "categorical": (
        lambda x: dist.Categorical(logits=jnp.stack([jnp.zeros(4), x], -1)),
        [1, 0, 1, 0],
        stats.bernoulli.pmf,
    ),
    "gate": (
        lambda x: dist.ZeroInflatedDistribution(
            dist.Poisson(np.array([2.0, 0, 2, 2])), gate_logits=x
        ),
        [0, 0, 0, 3],
        lambda y, p: p * (y == 0) + (1 - p) * stats.poisson.pmf(y, [2, 0, 2, 2]),
    ),
}


@pytest.mark.parametrize("name", INFINITE_LOGITS)
def test_infinite_logits_give_point_mass(key, name):
    create_distribution, y, compute_mass = INFINITE_LOGITS[name]

    def model(offsets, y):
        numpyro.sample(
            "y", create_distribution(offsets + numpyro.sample("theta", dist.Normal())), obs=y
        )

    wrapped_model = jaxcheck.from_numpyro(model, (OFFSETS, np.array(y)))
    assert_likelihood_and_replicates(
        key,
        wrapped_model,
        lambda x: compute_mass(np.array(y), special.expit(OFFSETS + x)),
        np.isinf(OFFSETS),
    )


@pytest.mark.parametrize(
    "create_distribution",
    [
        lambda: dist.Categorical(jnp.array([0.3, 0.7])),
        lambda: dist.Categorical(logits=jnp.log(jnp.array([3.0, 7.0]))),
        lambda: dist.OrderedLogistic(special.logit(0.7), jnp.zeros(1)),
    ],
)
def test_two_class_categorical_has_bernoulli_moments(create_distribution):
    model = jaxcheck.from_numpyro(
        lambda y: numpyro.sample("y", create_distribution(), obs=y), ([0.0, 1, 1],)
    )
    mean, sd = model.backend.compute_moments(model.y, {}, *model.inputs)
    assert (float(mean), float(sd)) == pytest.approx((0.7, 0.21**0.5))
