"""Simulation of replicated datasets and of their test quantities."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from jaxcheck import kernels
from tests.cases import assert_tail
from tests.validation.classic import run_classic_check


def simulate_counts_in_scan(key, rate):
    keys = jax.random.split(key, 12)
    return jax.lax.scan(lambda _, key: (None, jax.random.poisson(key, rate) / 2.5), None, keys)[1]


@pytest.mark.parametrize(
    "simulate",
    [
        lambda key, rate: jax.random.poisson(key, rate, (12,)) / 2.5,
        pytest.param(
            lambda key, rate: 1.0 * (jax.random.poisson(key, rate, (12,)) > 0),
            marks=pytest.mark.slow,
        ),
        simulate_counts_in_scan,
        lambda key, rate: (
            jax.vmap(jax.random.poisson, (0, None))(jax.random.split(key, 12), rate) / 2.5
        ),
    ],
)
def test_check_detects_invalid_count_after_rescaling(simulate):
    model = jaxcheck.Model(np.eye(12)[0] / 2.5, lambda key, params: simulate(key, params["rate"]))
    assert_tail(
        run_classic_check(model, lambda y: (y > 0).sum(), rate=0.2),
        lower=stats.binom.cdf(1, 12, 1 - np.exp(-0.2)),
    )
    with pytest.raises(ValueError, match="invalid parameters"):
        run_classic_check(model, lambda y: (y > 0).sum(), rate=-0.2)


def simulate_normal(key, params):
    return params["mu"] + jax.random.normal(key, (2000,))


def simulate_poisson(key, params):
    return jax.random.poisson(key, params["rate"], (3,))


def test_simulate_draws_from_model_at_given_parameters(key):
    model = jaxcheck.Model(np.zeros(2000), simulate_normal)
    y, params, is_valid = jax.jit(kernels.simulate)(key, model, {"mu": 3.0})
    assert is_valid
    assert params == {"mu": 3.0}
    assert stats.kstest(y, stats.norm(3).cdf).pvalue > 1e-4


def test_simulate_reports_invalid_parameters_and_overflow(key):
    model = jaxcheck.Model([0, 1, 2], simulate_poisson)
    simulate_each = jax.jit(jax.vmap(lambda rate: kernels.simulate(key, model, {"rate": rate})))
    _, _, is_valid = simulate_each(jnp.array([2, -1, jnp.nan, 1e12]))
    assert is_valid.tolist() == [True, False, False, False]


def test_simulate_rejects_dataset_of_wrong_shape(key):
    model = jaxcheck.Model([0, 1], simulate_poisson)
    with pytest.raises(ValueError, match=r"simulate's result.*\(3,\)"):
        jax.eval_shape(kernels.simulate, key, model, {"rate": 2.0})


def test_simulate_resamples_redrawn_sites_unless_redraw_is_false(key):
    def random_effect_model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal()), 1e-3), obs=y)

    model = jaxcheck.from_numpyro(random_effect_model, (np.zeros(3),), redraw=["effect"])
    simulate = jax.jit(kernels.simulate, static_argnames="redraw")
    y, params, _ = simulate(key, model, {"effect": 50.0})
    assert abs(params["effect"]) < 4
    np.testing.assert_allclose(y, params["effect"], atol=4e-3)
    y, params, _ = simulate(key, model, {"effect": 50.0}, redraw=False)
    assert params["effect"] == 50
    np.testing.assert_allclose(y, 50, atol=4e-3)


def test_replicate_evaluates_quantity_on_simulated_dataset(key):
    model = jaxcheck.Model(np.zeros(2000), simulate_normal)
    quantities = [
        jaxcheck.Statistic(jnp.max),
        jaxcheck.Discrepancy(lambda y, params: y[0] - params["mu"]),
    ]

    @jax.jit
    def simulate_and_replicate(params):
        y, _, _ = kernels.simulate(key, model, params)
        return y, [kernels.replicate(key, model, quantity, params) for quantity in quantities]

    y, values = simulate_and_replicate({"mu": 3.0})
    np.testing.assert_allclose(values, [y.max(), y[0] - 3], atol=1e-5)


def test_replicate_is_nan_for_invalid_simulation(key):
    model = jaxcheck.Model([0, 1, 2], simulate_poisson)
    total = jaxcheck.Statistic(jnp.sum)
    replicate_each = jax.vmap(lambda rate: kernels.replicate(key, model, total, {"rate": rate}))
    np.testing.assert_array_equal(jax.jit(replicate_each)(jnp.array([0.0, -1])), [0, np.nan])
