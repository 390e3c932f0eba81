"""Properties that the plug-in, prior, posterior and partial methods have in common."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from tests import cases
from tests.cases import WAITS, assert_tail
from tests.methods.closed_forms import EXPONENTIAL_MINIMUM_TAILS


@pytest.mark.parametrize(
    "precision", ["float32", pytest.param("float64", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize(
    "method", ["plugin", "posterior", pytest.param("partial", marks=pytest.mark.slow)]
)
def test_method_matches_closed_form_for_exponential_minimum(key, method, precision):
    result = jaxcheck.check(
        key, cases.exponential(), cases.minimum(), method=method, fit=cases.exponential_fit
    )
    assert_tail(result, EXPONENTIAL_MINIMUM_TAILS[method])
    assert result.method == method
    assert result.p_value == pytest.approx(2 * result.p_upper)
    assert_tail(result.posterior or result, EXPONENTIAL_MINIMUM_TAILS["posterior"])


@pytest.mark.slow
def test_methods_match_closed_form_with_numpyro_model_and_mcmc(key):
    def exponential_model(y):
        log_rate = numpyro.sample("log_rate", dist.ImproperUniform(dist.constraints.real, (), ()))
        rate = numpyro.deterministic("rate", jnp.exp(log_rate))
        numpyro.sample("y", dist.Exponential(rate), obs=y)

    mcmc = cases.run_nuts(exponential_model, WAITS)
    model = jaxcheck.from_numpyro(exponential_model, (WAITS,))
    result = jaxcheck.check(key, model, cases.minimum(), mcmc)
    assert result.method == "partial"
    assert_tail(result, EXPONENTIAL_MINIMUM_TAILS["partial"])
    assert_tail(result.posterior, EXPONENTIAL_MINIMUM_TAILS["posterior"])
    plugin_result = jaxcheck.check(key, model, jnp.min, method="plugin")
    assert_tail(plugin_result, EXPONENTIAL_MINIMUM_TAILS["plugin"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "mean", "variance"),
    [("prior", 0, 1), ("posterior", 0.5, 1 / 3), ("partial", 0, 1 / 2)],
)
@pytest.mark.parametrize("subkey_index", [0, 1])
def test_method_uses_independent_streams_when_simulator_splits_key(
    key, method, mean, variance, subkey_index
):
    """The statistic is y[0], and mu ~ N(0, 1/2) given y[1]."""

    def simulate_data(key, params):
        return params["mu"] + jax.random.normal(jax.random.split(key, 3)[subkey_index], (2,))

    def fit_model(key, y, num_draws):
        return {"mu": y.sum() / 3 + jax.random.normal(key, (num_draws,)) / 3**0.5}

    model = jaxcheck.Model(
        [1.5, 0.0],
        simulate_data,
        sample_prior=lambda key: {"mu": jax.random.normal(key)},
        log_prior=lambda params: -(params["mu"] ** 2) / 2,
        log_likelihood=lambda y, params: -((y - params["mu"]) ** 2) / 2,
        supports={"mu": "real"},
    )
    statistic = jaxcheck.Statistic(lambda y: y[0], lambda t, params: -((t - params["mu"]) ** 2) / 2)
    result = jaxcheck.check(key, model, statistic, method=method, fit=fit_model)
    assert_tail(result, stats.norm.sf(1.5, mean, np.sqrt(1 + variance)))
