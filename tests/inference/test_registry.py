"""The selection and the fallback of engines, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special

import jaxcheck
from benchmarks.refit_models import SCHOOL_ERRORS, schools
from jaxcheck import UnreliableWarning
from tests import cases
from tests.cases import WAITS, assert_tail
from tests.methods.closed_forms import EXPONENTIAL_MINIMUM_TAILS

SCHOOL_EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])


def centered_schools_model(y):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([8]))
    numpyro.sample("y", dist.Normal(effects, SCHOOL_ERRORS), obs=y)


def compute_schools_tail(y):
    """Compute P(max y_rep >= max y) by quadrature over tau and mu."""
    tau = 5 * np.tan(np.pi / 2 * (np.arange(400)[:, None] + 0.5) / 400)
    variance = SCHOOL_ERRORS**2 + tau**2
    mu_precision = (1 / variance).sum(1) + 1 / 25
    mu_mean = (y / variance).sum(1) / mu_precision
    deviance = (np.log(variance) + y**2 / variance).sum(1)
    tau_weights = special.softmax((mu_mean**2 * mu_precision - np.log(mu_precision) - deviance) / 2)
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(12)
    mu = (mu_mean[:, None] + nodes / mu_precision[:, None] ** 0.5)[..., None]
    data_weight = (tau**2 / variance)[:, None]
    predictive_mean = mu + data_weight * (y - mu)
    predictive_sd = SCHOOL_ERRORS * (1 + data_weight) ** 0.5
    cdf = special.ndtr((y.max() - predictive_mean) / predictive_sd)
    return tau_weights @ (1 - cdf.prod(-1)) @ node_weights / node_weights.sum()


@pytest.mark.parametrize(
    ("engine", "expected_engine"),
    [("auto", "laplace"), pytest.param("nuts", "nuts", marks=pytest.mark.slow)],
)
def test_check_fits_model_with_engine(key, engine, expected_engine):
    result = jaxcheck.check(
        key, cases.exponential(), jnp.min, method="posterior", engine=engine, num_draws=4000
    )
    assert_tail(result, EXPONENTIAL_MINIMUM_TAILS["posterior"])
    assert result.fits[expected_engine] == 1
    assert sum(result.fits.values()) == 1
    assert f"1 by {expected_engine}" in repr(result)


@pytest.mark.parametrize("scale", [1e-6, 1e7])
def test_fit_is_invariant_to_scale_of_data(key, scale):
    model = cases.exponential(scale * WAITS)
    result = jaxcheck.check(key, model, jnp.min, method="posterior", num_draws=4000)
    assert_tail(result, EXPONENTIAL_MINIMUM_TAILS["posterior"])


@pytest.mark.slow
def test_check_falls_back_to_hmc_for_hierarchical_model(key):
    model = jaxcheck.from_numpyro(schools, (SCHOOL_EFFECTS,))
    result = jaxcheck.check(key, model, jnp.max, method="posterior")
    assert_tail(result, compute_schools_tail(SCHOOL_EFFECTS))
    assert result.fits["hmc"] == 1


@pytest.mark.slow
def test_long_hmc_flags_centered_model_only_if_posterior_has_funnel(key):
    def run_check(y):
        model = jaxcheck.from_numpyro(centered_schools_model, (y,))
        return jaxcheck.check(key, model, jnp.max, method="posterior", engine="long_hmc")

    dispersed_effects = 3 * SCHOOL_EFFECTS  # these bound tau away from 0
    assert_tail(run_check(dispersed_effects), compute_schools_tail(dispersed_effects))
    with pytest.warns(UnreliableWarning, match="non-centred"):
        result = run_check(SCHOOL_EFFECTS / 3)
    assert result.fits["failed"] == 1


def test_check_rejects_fitting_model_without_log_prior(key):
    model = jaxcheck.Model(np.ones(3), lambda key, params: jnp.ones(3))
    with pytest.raises(ValueError, match="cannot fit this model.*log_prior"):
        jaxcheck.check(key, model, jnp.max)


def test_check_rejects_unknown_engine(key):
    with pytest.raises(ValueError, match="unknown engine"):
        jaxcheck.check(key, cases.exponential(), jnp.max, engine="gibbs")
