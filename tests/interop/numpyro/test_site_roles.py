"""Imputation sites, improper priors and prior factors."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from tests.cases import NORMALS, assert_tail, squares
from tests.interop.numpyro.normal_models import (
    INCOMPLETE_NORMALS,
    IS_OBSERVED,
    MU_DRAWS,
    run_posterior_check,
    sample_mu,
)


def sample_with_imputation(name, distribution, values):
    """Observe `values`, with an imputation site for its NaN elements, as in NumPyro's tutorial."""
    missing_indices = np.flatnonzero(np.isnan(values))
    imputed_values = numpyro.sample(
        f"{name}_imputed", distribution.expand([len(missing_indices)]).mask(False)
    )
    return numpyro.sample(
        name, distribution, obs=jnp.asarray(values).at[missing_indices].set(imputed_values)
    )


def test_imputation_site_of_response_belongs_to_prior():
    model = jaxcheck.from_numpyro(
        lambda y: sample_with_imputation("y", dist.Normal(sample_mu()), y), (INCOMPLETE_NORMALS,)
    )
    draws = {"mu": MU_DRAWS, "y_imputed": np.random.default_rng(0).normal(size=(2000, 4))}
    assert_tail(
        run_posterior_check(model, draws=draws), stats.chi2.sf(squares(INCOMPLETE_NORMALS), 7)
    )
    params = {"mu": 0.0, "y_imputed": np.ones(4)}
    assert model.total_log_likelihood(params) == pytest.approx(
        stats.norm.logpdf(NORMALS[IS_OBSERVED]).sum()
    )
    assert model.total_log_prior(params) == pytest.approx(
        4 * stats.norm.logpdf(1) + stats.norm.logpdf(0, 0, 2)
    )


@pytest.mark.slow
@pytest.mark.parametrize("has_obs_mask", [False, True])
def test_check_fits_covariate_with_missing_values(key, has_obs_mask):
    def model(x, y):
        distribution = dist.Normal()
        if has_obs_mask:
            x = numpyro.sample("x", distribution.expand([12]), obs=x, obs_mask=IS_OBSERVED)
        numpyro.sample(
            "y",
            dist.Normal(x if has_obs_mask else sample_with_imputation("x", distribution, x)),
            obs=y,
        )

    wrapped_model = jaxcheck.from_numpyro(model, (INCOMPLETE_NORMALS, NORMALS))
    statistic = (lambda y: y["y"][3]) if has_obs_mask else (lambda y: y[3])
    result = jaxcheck.check(key, wrapped_model, statistic, method="posterior")
    assert_tail(result, stats.norm.sf(NORMALS[3], NORMALS[3] / 2, 1.5**0.5))


def test_prior_check_rejects_improper_prior(key):
    def model(y):
        location = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(location, 1), obs=y)

    with pytest.raises(ValueError, match="'mu' is improper"):
        jaxcheck.check(key, jaxcheck.from_numpyro(model, (NORMALS,)), squares, method="prior")


@pytest.mark.slow
def test_fit_includes_prior_factor(key):
    def model(y):
        numpyro.factor("tilt", -30 * (location := sample_mu()))
        numpyro.sample("y", dist.Normal(location), obs=y)

    wrapped_model = jaxcheck.from_numpyro(model, (NORMALS,), prior_factors=["tilt"])
    expected = stats.norm.sf(NORMALS[1], (NORMALS.sum() - 30) / 12.25, (1 + 1 / 12.25) ** 0.5)
    assert_tail(jaxcheck.check(key, wrapped_model, lambda y: y[1], method="posterior"), expected)
