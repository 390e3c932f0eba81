"""Fits of multimodal posteriors, against quadrature on a grid."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxcheck
from jaxcheck import Status, UnreliableWarning
from jaxcheck._src.inference.registry import fit_posterior, resolve_engines
from tests.cases import assert_tail

pytestmark = pytest.mark.slow

TIME = np.arange(150.0)
SERIES = 1.4 * np.sin(1.9 * TIME) + np.sin(0.06 * TIME) + np.random.default_rng(0).normal(size=150)


@pytest.fixture(scope="module")
def sinusoid_model():
    def sample_series(y):
        period = numpyro.sample("period", dist.Uniform(2.0, 200.0))
        amplitude = numpyro.sample("amplitude", dist.Normal(0, 2))
        numpyro.sample("y", dist.Normal(amplitude * jnp.sin(2 * np.pi / period * TIME), 1.2), obs=y)

    return jaxcheck.from_numpyro(sample_series, (SERIES,))


def project_on_signal(y):
    return y @ np.sin(1.9 * TIME)


@functools.cache
def compute_grid_tails():
    """Compute each method's upper tail of `project_on_signal`, integrating out the amplitude."""
    frequency = np.linspace(2 * np.pi / 200, np.pi - 0.01, 20_000)
    basis = np.sin(frequency[:, None] * TIME)
    squared_norms = (basis**2).sum(1)
    data_products = basis @ SERIES
    signal_products = project_on_signal(basis)
    precision = squared_norms / 1.44 + 1 / 4
    mean = data_products / 1.44 / precision
    weights = special.softmax((mean**2 * precision - np.log(precision * frequency**4)) / 2)
    observed = project_on_signal(SERIES)
    variance = 1.44 * project_on_signal(np.sin(1.9 * TIME))
    predictive_sd = np.sqrt(variance + signal_products**2 / precision)
    posterior_tails = stats.norm.sf(observed, mean * signal_products, predictive_sd)
    plugin_means = data_products / squared_norms * signal_products
    plugin_tails = stats.norm.sf(observed, plugin_means, variance**0.5)
    mle_index = (data_products**2 / squared_norms).argmax()
    return {"posterior": weights @ posterior_tails, "plugin": plugin_tails[mle_index]}


@pytest.mark.parametrize("method", ["posterior", "plugin"])
def test_check_finds_narrow_dominant_mode(sinusoid_model, method):
    for key in jax.random.split(jax.random.key(0), 3):
        result = jaxcheck.check(
            key, sinusoid_model, project_on_signal, method=method, num_draws=4000
        )
        assert_tail(result, compute_grid_tails()[method])


def test_calibrate_finds_narrow_dominant_mode(key, sinusoid_model):
    run = jaxcheck.calibrate(
        key,
        sinusoid_model,
        project_on_signal,
        "posterior",
        8,
        data_from=lambda _: jnp.asarray(SERIES),
        engine="laplace",
        progress=False,
    )
    errors = run.p_upper["posterior"] - compute_grid_tails()["posterior"]
    assert run.reliable["posterior"].all()
    assert (np.abs(errors) < 4 * run.mcse["posterior"]).all()


def test_check_finds_largest_of_separated_cauchy_clusters():
    y = np.repeat([-20, 5, 60], [8, 9, 16]) + np.random.default_rng(0).normal(0, 0.3, 33)

    def cauchy_model(y):
        numpyro.sample("y", dist.Cauchy(numpyro.sample("mu", dist.Normal(0, 25)), 0.3), obs=y)

    grid = np.linspace(-100, 100, 20_001)
    log_likelihood = stats.cauchy.logpdf(y, grid[:, None], 0.3).sum(1)
    weights = special.softmax(log_likelihood + stats.norm.logpdf(grid, 0, 25))
    model = jaxcheck.from_numpyro(cauchy_model, (y,))
    for key in jax.random.split(jax.random.key(0), 6):
        result = jaxcheck.check(key, model, lambda y: y[-1], method="posterior", num_draws=4000)
        assert_tail(result, weights @ stats.cauchy.sf(y[-1], grid, 0.3))


@pytest.mark.parametrize("engine", ["laplace", "hmc"])
def test_check_flags_bimodal_posterior(key, engine):
    def bimodal_model(y):
        a = numpyro.sample("a", dist.Normal(0.3, 2))
        numpyro.sample("y", dist.Normal(jnp.full(10, a**2).at[0].set(a / 20), 0.3), obs=y)

    model = jaxcheck.from_numpyro(bimodal_model, (np.r_[0, np.full(9, 4.0)],))
    with pytest.warns(UnreliableWarning, match="separate mode"):
        result = jaxcheck.check(key, model, jnp.min, method="posterior", engine=engine)
    assert result.status & Status.MULTIMODAL


def test_fit_posterior_starts_from_known_modes(key):
    """No random start converges to the narrow mode, which has all but e^-20 of the mass."""

    def compute_log_prior(params):
        log_spike = jax.scipy.stats.norm.logpdf(params["x"], 4.321, 1e-4)
        return jnp.logaddexp(jax.scipy.stats.norm.logpdf(params["x"]) - 20, log_spike)

    model = jaxcheck.Model(
        np.zeros(1),
        lambda key, params: params["x"] + 10 * jax.random.normal(key, (1,)),
        log_prior=compute_log_prior,
        log_likelihood=lambda y, params: -((y - params["x"]) ** 2) / 200,
        supports={"x": "real"},
        shapes={"x": ()},
    )

    @jax.jit
    def fit_from_modes(known_modes):
        return fit_posterior(
            key, model, 400, resolve_engines("laplace"), starts=16, known_modes=known_modes
        )

    fit = fit_from_modes(jnp.array([[0.0], [4.321], [jnp.nan]]))
    assert fit.status == 0
    assert fit.mean()["x"] == pytest.approx(4.321, abs=1e-4)


def test_fit_posterior_records_both_of_two_equal_modes(key):
    def squared_mean_model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(0, 2)) ** 2, 0.1), obs=y)

    model = jaxcheck.from_numpyro(squared_mean_model, (np.full(4, 4.0),))
    fit = jax.jit(
        lambda key: fit_posterior(key, model, 400, resolve_engines("laplace"), starts=16)
    )(key)
    assert fit.status == Status.MULTIMODAL
    np.testing.assert_allclose(np.sort(fit.known_modes[:2, 0]), [-2, 2], atol=0.02)
