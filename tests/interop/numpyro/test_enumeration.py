"""Discrete latent variables are marginalized in densities, and resampled in each replicate."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import jaxcheck
from tests.cases import NORMALS, assert_tail, skip_validation

MU_DRAWS = np.random.default_rng(0).normal(0, 0.1, 2000)
Y = NORMALS[:6]
ASSIGNMENTS = np.array(list(itertools.product([0, 1], repeat=6)))


def sample_mu():
    return numpyro.sample("mu", dist.Normal())


def mixture(y):
    base_mean = sample_mu()
    with numpyro.plate("i", len(y)):
        z = numpyro.sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", base_mean + 3 * z)), obs=y)


def hidden_markov(y):
    base_mean = sample_mu()

    def step(z, y):
        z = numpyro.sample("z", dist.Bernoulli(0.2 + 0.6 * z))
        numpyro.sample("y", dist.Normal(base_mean + 3 * z), obs=y)
        return z, None

    scan(step, 0, y)


def grouped_mixture(y):
    base_mean = sample_mu()
    with numpyro.plate("group", 2, dim=-2):
        z = numpyro.sample("z", dist.Bernoulli(0.3))
        with numpyro.plate("i", 3):
            numpyro.sample("y", dist.Normal(base_mean + 3 * z), obs=y.reshape(2, 3))


def compute_assignment_probabilities(model_fn):
    """Return the prior probability of each assignment of the six observations to components."""
    if model_fn is hidden_markov:
        return stats.bernoulli.pmf(
            ASSIGNMENTS, 0.2 + 0.6 * np.pad(ASSIGNMENTS, [(0, 0), (1, 0)])[:, :-1]
        ).prod(1)
    if model_fn is grouped_mixture:
        is_constant_in_groups = (ASSIGNMENTS.reshape(-1, 2, 3).std(2) == 0).all(1)
        return is_constant_in_groups * stats.bernoulli.pmf(ASSIGNMENTS[:, ::3], 0.3).prod(1)
    return stats.bernoulli.pmf(ASSIGNMENTS, 0.3).prod(1)


@pytest.mark.parametrize(
    "model_fn",
    [
        mixture,
        pytest.param(hidden_markov, marks=pytest.mark.slow),
        pytest.param(grouped_mixture, marks=pytest.mark.slow),
    ],
)
def test_discrete_latents_are_marginalized_and_redrawn(key, model_fn):
    model = jaxcheck.from_numpyro(model_fn, (Y,))
    result = jaxcheck.check(key, model, jnp.sum, skip_validation({"mu": MU_DRAWS}), "posterior")
    means = 6 * MU_DRAWS[:, None] + 3 * ASSIGNMENTS.sum(1)
    assert_tail(
        result,
        (stats.norm.sf(Y.sum(), means, 6**0.5) @ compute_assignment_probabilities(model_fn)).mean(),
    )
    assert "Summed out, and drawn in each replicate: z." in result.notes
    other_model = model.with_data(NORMALS[6:].reshape(model.y.shape))
    terms = stats.norm.logpdf(NORMALS[6:], 0.4 + 3 * ASSIGNMENTS).sum(1)
    expected = special.logsumexp(
        terms, b=compute_assignment_probabilities(model_fn)
    ) + stats.norm.logpdf(0.4)
    assert jax.jit(other_model.log_joint)({"mu": 0.4}) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_check_conditions_on_discrete_draws_unless_redrawn(key):
    draws = skip_validation({"mu": MU_DRAWS, "z": np.ones((2000, 6), int)})
    residual = jaxcheck.Discrepancy(lambda y, p: y[0] - p["mean"][0])
    for redraw, probability in [((), 1), (["z"], 0.3)]:
        model = jaxcheck.from_numpyro(mixture, (Y,), redraw=redraw)
        results = jaxcheck.check(key, model, {1: lambda y: y[0], 2: residual}, draws, "posterior")
        tails = stats.norm.sf(Y[0], MU_DRAWS[:, None] + [0, 3]).mean(0)
        assert_tail(results[1], tails @ [1 - probability, probability])
        assert_tail(results[2], lower=1 - tails[1])


@pytest.mark.slow
def test_calibrate_uses_discrete_latents_in_data_from(key):
    model = jaxcheck.from_numpyro(mixture, (NORMALS,), redraw=["z"])
    for source, mean in [({"mu": 0.0, "z": np.ones(12)}, 3), ({"mu": 0.0}, 0.9)]:
        run = jaxcheck.calibrate(
            key, model, jnp.max, "classic", 200, data_from=source, keep_data=True, progress=False
        )
        assert run.data.mean() == pytest.approx(mean, abs=0.15)


def test_log_prior_marginalizes_discrete_latent():
    def spike_and_slab(y):
        z = numpyro.sample("z", dist.Bernoulli(0.3))
        location = numpyro.sample("mu", dist.Normal(0, 0.1 + z))
        with numpyro.plate("i", 6):
            numpyro.sample("y", dist.Normal(location), obs=y)

    expected = np.log(stats.norm.pdf(0.2, 0, [0.1, 1.1]) @ [0.7, 0.3])
    log_prior = jaxcheck.from_numpyro(spike_and_slab, (Y,)).total_log_prior({"mu": 0.2})
    assert log_prior == pytest.approx(expected, abs=1e-5)


def test_check_names_discrete_site_that_cannot_be_enumerated(key):
    def model(y):
        with numpyro.plate("i", 6):
            z = numpyro.sample("z", dist.Bernoulli(0.6))
        with numpyro.plate("j", 6):
            numpyro.sample("y", dist.Normal(0.5 + z.sum()), obs=y)

    wrapped_model = jaxcheck.from_numpyro(lambda y: (sample_mu(), model(y)), (Y,))
    with pytest.raises(ValueError, match=r"cannot sum out the discrete sites \['z'\]"):
        jaxcheck.check(key, wrapped_model, jnp.max, method="posterior")


def two_means(y):
    means = numpyro.sample("means", dist.Normal(0, 5).expand([2]).to_event(1))
    with numpyro.plate("i", len(y)):
        numpyro.sample("y", dist.Normal(means[numpyro.sample("z", dist.Bernoulli(0.5))]), obs=y)


@pytest.mark.slow
def test_check_accepts_label_switching(key):
    y = NORMALS - 1 + np.repeat([-4, 4], 6)
    grid = np.stack(np.meshgrid(np.linspace(-7, -1, 120), np.linspace(1, 7, 120)), -1).reshape(
        -1, 2
    )
    mass = stats.norm.pdf(y[:, None, None], grid).sum(2).prod(0) * stats.norm.pdf(grid, 0, 5).prod(
        1
    )
    mass /= mass.sum()
    expected = 1 - stats.norm.cdf(y.max(), grid).mean(1) ** 12 @ mass
    model = jaxcheck.from_numpyro(two_means, (y,))
    assert_tail(jaxcheck.check(key, model, jnp.max, method="posterior"), expected)
    chains = np.random.default_rng(0).choice(grid, (4, 1000), p=mass)
    chains[1::2] = chains[1::2, :, ::-1]
    assert_tail(jaxcheck.check(key, model, jnp.max, {"means": chains}, "posterior"), expected)
    chains[1] += 1
    with pytest.warns(jaxcheck.UnreliableWarning):
        result = jaxcheck.check(key, model, jnp.max, {"means": chains}, "posterior")
    assert result.status & jaxcheck.Status.NOT_MIXED


@pytest.mark.slow
def test_pure_calibrate_refits_mixture(key):
    model = jaxcheck.from_numpyro(mixture, (np.zeros(60),))
    run = jaxcheck.pure_calibrate(
        key, model, jnp.max, "sampled", 300, engine="laplace", num_draws=200
    )
    assert run.fits["failed"] < 30
    assert run.ranks_are_uniform
    assert run.ks_distance("sampled").value < run.uniform_band("sampled", coverage=0.999)


def test_log_likelihood_marginalizes_zero_probabilities_and_rejects_offset_support():
    def occupancy(y, low=0):
        with numpyro.plate("site", 3):
            z = numpyro.sample("z", dist.DiscreteUniform(low, low + 1)) - low
            with numpyro.plate("visit", 2):
                numpyro.sample("y", dist.Bernoulli(0.3 * z), obs=y)

    y = np.array([[1, 1, 0], [0, 1, 0]])
    expected = np.log(0.21 / 2 * 0.09 / 2 * 1.49 / 2)
    assert jaxcheck.from_numpyro(occupancy, (y,)).total_log_likelihood({}) == pytest.approx(
        expected, abs=1e-4
    )
    with pytest.raises(ValueError, match=r"\['z'\]: NumPyro enumerates from 0"):
        jaxcheck.from_numpyro(occupancy, (y, 5)).total_log_likelihood({})
