"""The distributions of p-values under true and misspecified models."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.tree_util import Partial
from scipy import stats

import jaxcheck
from jaxcheck import Split
from tests import cases
from tests.cases import NORMALS
from tests.statistical.study import calibrate_study

pytestmark = pytest.mark.slow

GROUPS = np.repeat(np.arange(6), [2, 3, 4, 2, 3, 4])


def assert_uniform(run, method, coverage=0.9999):
    assert run.ks_distance(method).value < run.uniform_band(method, coverage=coverage)


def assert_nominal_size(run, method):
    rate, error = run.rejection_rate(method, 0.1)
    assert abs(rate - 0.1) < 4 * error
    assert error < 0.0075


def build_normal_model(y):
    return jaxcheck.from_numpyro(cases.normal_mean, (y,))


def make_normal_source(sd, row_count):
    return Partial(lambda sd, key: sd * jax.random.normal(key, (row_count,)), sd)


def test_prior_and_sampled_p_values_are_uniform():
    run = calibrate_study(("prior", "sampled"), 20_000, statistic=jnp.max)
    for method in ("prior", "sampled"):
        assert_uniform(run, method)
        assert_nominal_size(run, method)


def test_classic_p_value_is_uniform_at_true_parameters():
    run = calibrate_study(
        "classic", 20_000, statistic=jnp.max, data_from={"mu": 4.5}, keep_data=True
    )
    assert run.data.mean() == pytest.approx(4.5, abs=0.01)
    assert_uniform(run, "classic")
    assert_nominal_size(run, "classic")


def test_posterior_p_value_has_chi_square_power():
    source = make_normal_source(1.5, 10)
    run = calibrate_study("posterior", 20_000, statistic=cases.squares, data_from=source)
    rate, error = run.rejection_rate("posterior", 0.05, "upper")
    expected = stats.chi2.sf(stats.chi2.isf(0.05, 9) / 1.5**2, 9)
    assert abs(rate - expected) < 4 * error


def test_conditional_p_value_is_uniform(key):
    model = build_normal_model(np.zeros(5))
    run = jaxcheck.pure_calibrate(
        key, model, jnp.max, "conditional", 200, given=jnp.mean, num_draws=400
    )
    assert run.reliable["conditional"].mean() > 0.9
    assert_uniform(run, "conditional", coverage=0.999)


def test_score_p_value_is_uniform_where_posterior_p_value_is_not(key):
    model = build_normal_model(NORMALS)
    run = jaxcheck.calibrate(
        key,
        model,
        lambda y: y[:9].max(),
        ("posterior", "score"),
        1000,
        cases.normal_fit,
        num_draws=1600,
        progress=False,
    )
    assert run.ks_distance("score").value < run.uniform_band("score")
    assert run.ks_distance("posterior").value > run.uniform_band("posterior")


def test_holdout_p_value_is_uniform_for_discrepancy_of_held_out_groups(key):
    """Evaluated at each draw instead of at the mean, this discrepancy rejects most datasets."""

    def grouped_model(y):
        effects = numpyro.sample("effects", dist.Normal(0, 2).expand([6]))
        numpyro.sample("y", dist.Normal(effects[GROUPS], 1), obs=y)

    def sum_squared_residuals(y, params, context):
        return jnp.nansum((y - params["effects"][GROUPS]) ** 2)

    model = jaxcheck.from_numpyro(grouped_model, (np.zeros(18),))
    discrepancy = jaxcheck.Discrepancy(sum_squared_residuals)
    run = jaxcheck.calibrate(key, model, discrepancy, "holdout", 3000, split=Split(groups=GROUPS))
    assert_uniform(run, "holdout")


def test_holdout_with_folds_has_nominal_size_and_power(key):
    model = build_normal_model(np.zeros(100))

    def calibrate_at_sd(sd):
        source = make_normal_source(sd, 100)
        return jaxcheck.calibrate(
            key,
            model,
            jnp.var,
            "holdout",
            400,
            data_from=source,
            split=Split(folds="auto"),
            num_draws=200,
        )

    assert_uniform(calibrate_at_sd(1.0), "holdout")
    assert calibrate_at_sd(1.7).rejection_rate("holdout", tail="upper").value > 0.8


def test_first_look_false_alarm_rate_is_at_most_level():
    def run_first_look(seed, y):
        model = jaxcheck.Model(
            y,
            lambda key, params: params["mu"] + jax.random.normal(key, (12,)),
            shapes={"mu": ()},
            log_likelihood=lambda y, params: -((y - params["mu"]) ** 2) / 2,
        )
        return jaxcheck.first_look(
            jax.random.key(seed), model, fit=cases.normal_fit, level=0.2, num_draws=2000
        )

    rng = np.random.default_rng(1)
    datasets = rng.normal(rng.normal(0, 2, (30, 1)), size=(30, 12))
    looks = [run_first_look(seed, y) for seed, y in enumerate(datasets)]
    assert all(look.reliable for look in looks)
    assert sum(look.alarm for look in looks) <= 9
    look_without_alarm = next(look for look in looks if not look.alarm)
    assert "does not show" in " ".join(str(look_without_alarm).split())
