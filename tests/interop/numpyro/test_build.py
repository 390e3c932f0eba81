"""`from_numpyro` gives the exact p-value, or raises an error that names the site."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from scipy import stats

import jaxcheck
from tests.cases import NORMALS, assert_tail, normal_mean, squares
from tests.interop.numpyro.normal_models import (
    INCOMPLETE_NORMALS,
    IS_OBSERVED,
    MU_DRAWS,
    run_posterior_check,
    sample_mu,
)


def plate_model(y):
    location = sample_mu()
    with numpyro.plate("i", len(y)):
        numpyro.sample("y", dist.Normal(location, 1), obs=y)


def event_model(y):
    numpyro.sample("y", dist.Normal(sample_mu(), 1).expand([12]).to_event(1), obs=y)


def data_frame_model(table):
    numpyro.sample("y", dist.Normal(sample_mu(), 1), obs=table["y"].to_numpy())


def handler_mask_model(y):
    location = sample_mu()
    with handlers.mask(mask=~jnp.isnan(y)):
        numpyro.sample("y", dist.Normal(location, 1), obs=jnp.nan_to_num(y))


def obs_mask_model(y, is_observed):
    location = sample_mu()
    with numpyro.plate("i", 12):
        numpyro.sample("y", dist.Normal(location, 1), obs=y, obs_mask=is_observed)


@pytest.mark.parametrize(
    ("model_fn", "args", "y"),
    [
        (normal_mean, (NORMALS,), NORMALS),
        (normal_mean, (NORMALS.tolist(),), NORMALS),
        (normal_mean, (pd.Series(NORMALS),), NORMALS),
        pytest.param(normal_mean, (NORMALS.reshape(3, 4),), NORMALS, marks=pytest.mark.slow),
        pytest.param(plate_model, (NORMALS,), NORMALS, marks=pytest.mark.slow),
        pytest.param(event_model, (NORMALS,), NORMALS, marks=pytest.mark.slow),
        (data_frame_model, (pd.DataFrame({"y": NORMALS, "name": "a"}),), NORMALS),
        pytest.param(lambda: normal_mean(NORMALS), (), NORMALS, marks=pytest.mark.slow),
        (lambda y: normal_mean(jnp.log(y)), (np.exp(NORMALS),), NORMALS),
        pytest.param(
            handler_mask_model, (INCOMPLETE_NORMALS,), INCOMPLETE_NORMALS, marks=pytest.mark.slow
        ),
        (
            lambda table: numpyro.sample(
                "y", dist.Normal(sample_mu()).mask(IS_OBSERVED), obs=table.y.values
            ),
            (pd.DataFrame({"y": NORMALS}),),
            INCOMPLETE_NORMALS,
        ),
        (obs_mask_model, (INCOMPLETE_NORMALS, IS_OBSERVED), INCOMPLETE_NORMALS),
    ],
)
def test_equivalent_models_give_exact_p_value(model_fn, args, y):
    expected = stats.chi2.sf(squares(y), np.isfinite(y).sum() - 1)
    assert_tail(run_posterior_check(jaxcheck.from_numpyro(model_fn, args)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_fn", "args"),
    [
        (handler_mask_model, (INCOMPLETE_NORMALS,)),
        (obs_mask_model, (INCOMPLETE_NORMALS, IS_OBSERVED)),
    ],
)
def test_likelihood_excludes_masked_observations(key, model_fn, args):
    result = jaxcheck.check(
        key, jaxcheck.from_numpyro(model_fn, args), lambda y: y[1], method="plugin"
    )
    assert_tail(result, stats.norm.sf(NORMALS[1], np.nanmean(INCOMPLETE_NORMALS)))
    assert "Masked entries: 4." in result.notes


def param_model(y):
    numpyro.sample("y", dist.Normal(sample_mu(), numpyro.param("scale", 1.0)), obs=y)


@pytest.mark.slow
def test_from_numpyro_uses_param_values():
    model = jaxcheck.from_numpyro(param_model, (NORMALS,), param_values={"scale": 2.0})
    assert_tail(run_posterior_check(model), stats.chi2.sf(squares(NORMALS) / 4, 11))


def factor_model(y):
    numpyro.factor("penalty", -1.0)
    normal_mean(y)


def subsampled_model(y):
    location = sample_mu()
    with numpyro.plate("rows", 12, subsample_size=4):
        numpyro.sample("y", dist.Normal(location, 1), obs=numpyro.subsample(jnp.asarray(y), 0))


def censored_model(y):
    distribution = dist.RightCensoredDistribution(dist.Normal(sample_mu(), 1), y > 2)
    numpyro.sample("y", distribution, obs=jnp.minimum(y, 2))


def branching_model(y):
    numpyro.sample("y", dist.Normal(1 if sample_mu() > 0 else 0, 1), obs=y)


@pytest.mark.parametrize(
    ("model_fn", "message"),
    [
        (lambda y: normal_mean(None), "no observed site"),
        (lambda y: normal_mean(INCOMPLETE_NORMALS), "not finite"),
        (
            lambda y: numpyro.sample("y", dist.Normal(sample_mu() * jnp.ones(12)), obs=y[:, None]),
            r"'y' have shape \(12, 1\) but its distribution has shape \(12,\)",
        ),
        (param_model, "'scale'.*param_values"),
        (factor_model, "'penalty'.*prior_factors"),
        (handlers.scale(normal_mean, 2.0), "'y' has weights"),
        (censored_model, "'y' is censored"),
        (branching_model, "jnp.where"),
    ],
)
def test_from_numpyro_rejects_models_that_cannot_be_replicated(model_fn, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxcheck.from_numpyro(model_fn, (NORMALS,))


@pytest.mark.slow
def test_subsampled_plate_uses_all_rows():
    model = jaxcheck.from_numpyro(subsampled_model, (NORMALS,))
    assert_tail(run_posterior_check(model), stats.chi2.sf(squares(NORMALS), 11))
    assert model.total_log_likelihood({"mu": 0.0}) == pytest.approx(
        stats.norm.logpdf(NORMALS).sum()
    )


def combined_model(x, y, is_observed):
    """Model log y ~ N(2 mu + x, 2²) and x ~ N(0, 1), with subsampling, a mask and a param."""
    double = numpyro.deterministic("double", 2 * sample_mu())
    with numpyro.plate("rows", 12, subsample_size=5) as rows:
        x = numpyro.sample("x", dist.Normal(), obs=jnp.asarray(x)[rows])
        distribution = dist.Normal(double + x, numpyro.param("scale", 1.0))
        numpyro.sample(
            "y", distribution, obs=jnp.log(y)[rows], obs_mask=jnp.asarray(is_observed)[rows]
        )


@pytest.mark.slow
def test_calibrate_and_check_many_support_combined_model_features(key):
    def build_model(y):
        return jaxcheck.from_numpyro(
            combined_model, (MU_DRAWS[:12], np.exp(y), IS_OBSERVED), param_values={"scale": 2.0}
        )

    def compute_squares(y):
        return squares(y["y"])

    models = {
        "valid": build_model(2 * INCOMPLETE_NORMALS),
        "invalid": lambda: jaxcheck.from_numpyro(param_model, (MU_DRAWS,)),
    }
    statistics = {"squares": compute_squares, "raises": lambda y: y["z"]}
    with pytest.warns(jaxcheck.UnreliableWarning):
        table = jaxcheck.check_many(key, models, statistics, "posterior", progress=False)
    assert_tail(table["valid", "squares"], stats.chi2.sf(squares(2 * INCOMPLETE_NORMALS) / 5, 7))
    assert "'scale'" in table["invalid", "squares"].reason
    assert "KeyError" in table["valid", "raises"].reason
    run = jaxcheck.calibrate(
        key, models["valid"], compute_squares, "posterior", 300, keep_data=True, progress=False
    )
    expected = stats.chi2.sf(8 * run.data["y"][:, IS_OBSERVED].var(1) / 5, 7)
    assert run.ranks_are_uniform
    assert np.abs(run.p_upper["posterior"] - expected).max() < 0.08
