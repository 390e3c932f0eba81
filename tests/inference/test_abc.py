"""Rejection ABC, against conjugate posteriors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcheck
from jaxcheck import UnreliableWarning
from tests.cases import NORMALS, assert_tail

MODEL = jaxcheck.Model(
    NORMALS,
    lambda key, params: params["mu"] + jax.random.normal(key, (12,)),
    sample_prior=lambda key: {"mu": 2 * jax.random.normal(key)},
)
EXACT_POSTERIOR = stats.norm(NORMALS.sum() / 12.25, 12.25**-0.5)
ENGINE = jaxcheck.ABC(jnp.mean, num_kept=1024)


def test_abc_draws_match_conjugate_posterior(key):
    sample = jaxcheck.draw_posterior(key, MODEL, 1024, engine=ENGINE)
    assert sample.status == 0
    assert stats.kstest(sample.draws["mu"], EXACT_POSTERIOR.cdf).pvalue > 0.01


@pytest.mark.slow
def test_check_with_abc_matches_closed_form(key):
    result = jaxcheck.check(key, MODEL, lambda y: y[0], method="posterior", engine=ENGINE)
    predictive_sd = (1 + EXACT_POSTERIOR.var()) ** 0.5
    assert_tail(result, stats.norm.sf(NORMALS[0], EXACT_POSTERIOR.mean(), predictive_sd))
    assert result.fits["abc"] == 1
    assert "ABC" in str(result)


@pytest.mark.parametrize(
    ("shift", "num_simulations"), [(30, 100_000), pytest.param(0, 2100, marks=pytest.mark.slow)]
)
def test_abc_flags_simulations_far_from_data(key, shift, num_simulations):
    engine = jaxcheck.ABC(jnp.mean, num_simulations, 1024)
    with pytest.warns(UnreliableWarning, match="not close to the data"):
        jaxcheck.draw_posterior(key, MODEL.with_data(NORMALS + shift), 1024, engine=engine)


@pytest.mark.slow
def test_abc_distance_is_robust_to_diffuse_prior(key):
    model = jaxcheck.Model(
        np.exp(NORMALS),
        lambda key, params: jnp.exp(params["mu"] + jax.random.normal(key, (12,))),
        sample_prior=lambda key: {"mu": 15 * jax.random.normal(key)},
    )
    engine = jaxcheck.ABC(lambda y: jnp.exp(jnp.log(y).mean()))
    mu = jaxcheck.draw_posterior(key, model, 512, engine=engine).draws["mu"]
    assert stats.kstest(mu, stats.norm(NORMALS.mean(), 12**-0.5).cdf).pvalue > 0.001


# The assertion on `fits` limits the number of datasets that this warning may report.
@pytest.mark.filterwarnings("ignore:.*of 300 datasets:jaxcheck.UnreliableWarning")
@pytest.mark.slow
def test_calibrate_with_abc_needs_no_likelihood(key):
    engine = jaxcheck.ABC(jnp.mean, 20_000, 128)
    run = jaxcheck.calibrate(
        key, MODEL, lambda y: y[0], "posterior", 300, engine=engine, keep_data=True, progress=False
    )
    errors = run.p_upper["posterior"] - stats.norm.sf(run.data[:, 0], run.data.sum(1) / 12.25, 1.04)
    assert run.fits["abc"] > 285
    assert run.ranks_are_uniform
    assert np.sqrt(np.mean(errors[run.reliable["posterior"]] ** 2)) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"jaxcheck\.ABC\(summaries\)"),
        ({"engine": "abc"}, "needs summaries"),
        ({"engine": ENGINE, "method": "sampled"}, "not valid with ABC"),
        ({"engine": ENGINE, "method": "partial"}, "needs the model's"),
    ],
)
def test_check_rejects_invalid_options_for_model_without_likelihood(key, options, message):
    with pytest.raises(ValueError, match=message):
        jaxcheck.check(key, MODEL, jnp.max, **{"method": "posterior"} | options)


@pytest.mark.slow
def test_check_many_states_that_fit_is_by_abc(key):
    table = jaxcheck.check_many(key, {"normal": MODEL}, [jnp.max], "posterior", engine=ENGINE)
    assert "Fitted by ABC" in table["notes"][0]
