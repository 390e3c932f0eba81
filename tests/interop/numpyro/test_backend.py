"""Replicates of NumPyro models: deterministic sites, several responses and redrawn sites."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import jaxcheck
from tests.cases import NORMALS, assert_tail, normal_mean, squares
from tests.interop.numpyro.normal_models import MU_DRAWS, run_posterior_check, sample_mu


def test_check_ignores_draws_of_deterministic_and_observed_sites():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("double", 2 * sample_mu()), 1), obs=y)

    draws = {"mu": MU_DRAWS / 2, "double": 0 * MU_DRAWS, "y": np.zeros((2000, 12))}
    residual = jaxcheck.Discrepancy(lambda y, p: y[0] - p["double"])
    result = run_posterior_check(
        jaxcheck.from_numpyro(model, model_kwargs={"y": NORMALS}), residual, draws
    )
    assert_tail(result, stats.norm.sf(NORMALS[0] - MU_DRAWS).mean())


def test_context_provides_response_distribution():
    deviance = jaxcheck.Discrepancy(lambda y, p, context: -context.distribution.log_prob(y).sum())
    expected = stats.chi2.sf(((NORMALS - MU_DRAWS[:, None]) ** 2).sum(1), 12).mean()
    assert_tail(
        run_posterior_check(jaxcheck.from_numpyro(normal_mean, (NORMALS,)), deviance), expected
    )


def two_response_model(x, y):
    x = numpyro.sample("x", dist.Normal(0, 1), obs=x)
    numpyro.sample("y", dist.Normal(sample_mu() + x, 1), obs=y)


@pytest.mark.slow
def test_responses_are_replicated_jointly_unless_observed_selects_one():
    args = (NORMALS[::-1] / 2, NORMALS)
    joint_result = run_posterior_check(
        jaxcheck.from_numpyro(two_response_model, args), lambda y: squares(y["y"])
    )
    assert_tail(joint_result, stats.chi2.sf(squares(NORMALS) / 2, 11))
    conditional_result = run_posterior_check(
        jaxcheck.from_numpyro(two_response_model, args, observed=["y"])
    )
    assert_tail(conditional_result, stats.ncx2.sf(squares(NORMALS), 11, squares(args[0])))
    assert "Replicated: x, y." in joint_result.notes
    assert "Conditioned on: x." in conditional_result.notes


def hierarchical_model(y):
    location = sample_mu()
    with numpyro.plate("group", 12):
        effect = numpyro.sample("effect", dist.Normal(location, 1))
        numpyro.sample("y", dist.Normal(effect, 0.5), obs=y)


EFFECTS = np.random.default_rng(1).normal(NORMALS, 0.4, (2000, 12))


def test_redraw_checks_group_level_distribution():
    model = jaxcheck.from_numpyro(hierarchical_model, (NORMALS,), redraw=["effect"])
    draws = {"mu": MU_DRAWS, "effect": EFFECTS}
    assert_tail(run_posterior_check(model, draws=draws), stats.chi2.sf(squares(NORMALS) / 1.25, 11))
    effect_squares = jaxcheck.Discrepancy(lambda y, p: ((p["effect"] - p["mu"]) ** 2).sum())
    expected = stats.chi2.sf(((EFFECTS - MU_DRAWS[:, None]) ** 2).sum(1), 12).mean()
    assert_tail(run_posterior_check(model, effect_squares, draws), expected)


@pytest.mark.slow
def test_redraw_accepts_decentered_site():
    model_fn = handlers.reparam(hierarchical_model, {"effect": LocScaleReparam(0)})
    model = jaxcheck.from_numpyro(model_fn, (NORMALS,), redraw=["effect_decentered"])
    draws = {"mu": MU_DRAWS, "effect_decentered": EFFECTS}
    assert_tail(run_posterior_check(model, draws=draws), stats.chi2.sf(squares(NORMALS) / 1.25, 11))
    with pytest.raises(ValueError, match="effect_decentered"):
        run_posterior_check(
            jaxcheck.from_numpyro(model_fn, (NORMALS,)), draws={"mu": MU_DRAWS, "effect": EFFECTS}
        )


@pytest.mark.slow
def test_partial_check_supports_redrawn_effects(key):
    """The partial posterior given y[0] is the normal posterior of the other 11 observations."""
    model = jaxcheck.from_numpyro(hierarchical_model, (NORMALS,), redraw=["effect"])
    first_observation = jaxcheck.Statistic(
        lambda y: y[0], lambda value, p: -((value - p["mu"]) ** 2) / 2.5
    )
    precision = 1 / 4 + 11 / 1.25
    expected = stats.norm.sf(
        NORMALS[0], NORMALS[1:].sum() / 1.25 / precision, np.sqrt(1.25 + 1 / precision)
    )
    assert_tail(
        jaxcheck.check(key, model, first_observation, {"mu": MU_DRAWS, "effect": EFFECTS}), expected
    )


def test_check_rejects_invalid_distribution_parameters():
    def model(y):
        numpyro.sample("y", dist.Normal(0, sample_mu()), obs=y)

    with pytest.raises(ValueError, match="invalid parameters"):
        run_posterior_check(jaxcheck.from_numpyro(model, (NORMALS,)), draws={"mu": MU_DRAWS - 1})


@pytest.mark.slow
def test_check_flags_counts_beyond_float32_resolution():
    def model(y):
        numpyro.sample("y", dist.Poisson(1e7 * jnp.exp(sample_mu() / 1e4)), obs=y)

    with pytest.warns(jaxcheck.UnreliableWarning, match="counts exceed"):
        run_posterior_check(
            jaxcheck.from_numpyro(model, (np.random.default_rng(0).poisson(1e7, 12),))
        )
