"""The results, errors and warnings of `calibrate` and `pure_calibrate`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcheck
from benchmarks.study import METHODS, Study
from jaxcheck import UnreliableWarning
from tests import cases
from tests.statistical.study import STUDY, build_study_model, calibrate_study


@pytest.mark.slow
def test_calibrate_matches_closed_form_for_exponential_minimum(key):
    run = jaxcheck.calibrate(
        key,
        cases.exponential(),
        cases.minimum(),
        ("plugin", "partial"),
        2000,
        cases.exponential_fit,
        data_from={"rate": 3.0},
        keep_data=True,
        progress=False,
    )
    ratio = 20 * run.data.min(1) / run.data.sum(1)
    for method, expected in [("plugin", np.exp(-20 * ratio)), ("partial", (1 - ratio) ** 19)]:
        assert np.sqrt(np.mean((run.p_upper[method] - expected) ** 2)) < 0.017


@pytest.mark.slow
def test_pure_calibrate_matches_calibrate(key):
    @jax.jit
    def calibrate_model(key, model):
        return jaxcheck.pure_calibrate(key, model, STUDY.discrepancy(), METHODS, 1000, STUDY.fit)

    expected = calibrate_study(METHODS, 1000)
    actual = calibrate_model(key, build_study_model())
    for method in METHODS:  # rounding can change the comparison of a nearly tied replicate
        assert np.mean(np.abs(actual.p_upper[method] - expected.p_upper[method]) > 1e-4) < 0.01


def test_pure_calibrate_runs_under_vmap(key):
    model = build_study_model()

    def calibrate_at_mean(mu):
        return jaxcheck.pure_calibrate(
            key, model, jnp.mean, "classic", 500, data_from={"mu": mu}, params={"mu": 0.0}
        )

    runs = jax.jit(jax.vmap(calibrate_at_mean))(jnp.array([0.0, 0.5]))
    expected = stats.norm.sf([0, 0.5 * 5**0.5])
    np.testing.assert_allclose(runs.p_upper["classic"].mean(1), expected, atol=0.05)


def test_calibrate_excludes_failed_datasets_from_summaries():
    def simulate_with_missing_value(key):
        y = jax.random.normal(key, (10,))
        return y.at[1].set(jnp.where(y[0] > 1, jnp.nan, y[1]))

    with pytest.warns(UnreliableWarning, match="of 2,000 datasets have no reliable"):
        run = calibrate_study(
            "posterior", 2000, data_from=simulate_with_missing_value, keep_data=True
        )
    has_failed = np.isnan(run.data).any(1)
    assert (run.reliable["posterior"] == ~has_failed).all()
    assert (np.isnan(run.p_value["posterior"]) == has_failed).all()
    assert run.mean("posterior").error > has_failed.mean()
    assert "UNRELIABLE" in repr(run)


@pytest.mark.slow
def test_calibrate_ranks_detect_likelihood_inconsistent_with_simulator(key):
    model = jaxcheck.Model(
        np.zeros(4),
        lambda key, params: params["mu"] + 1.3 * jax.random.normal(key, (4,)),
        sample_prior=lambda key: {"mu": jax.random.normal(key)},
        log_prior=lambda params: -(params["mu"] ** 2) / 2,
        log_likelihood=lambda y, params: -((y - params["mu"]) ** 2) / 2,
        supports={"mu": "real"},
    )
    with pytest.warns(UnreliableWarning, match="the fits are wrong"):
        run = jaxcheck.calibrate(key, model, jnp.max, "posterior", 10_000, progress=False)
    assert not run.ranks_are_uniform
    assert "UNRELIABLE" in repr(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_datasets": 0}, "num_datasets"),
        ({"num_datasets": 10**9}, "num_datasets"),
        ({"num_datasets": 10**8, "keep_data": True, "study": Study(n=50)}, "keep_data"),
        ({"methods": ()}, "methods is empty"),
        ({"methods": ["partial", "best"]}, "unknown method"),
        ({"data_from": {"mean": 1}}, "lacks"),
        ({"data_from": lambda key: jnp.ones(3)}, "shape"),
        ({"statistic": lambda y: jnp.nan * y[0]}, "not finite"),
    ],
)
def test_calibrate_rejects_invalid_argument(options, message):
    with pytest.raises(ValueError, match=message):
        calibrate_study(**{"methods": "posterior", "num_datasets": 10} | options)


@pytest.mark.parametrize("option", ["progress", "checkpoint", "devices"])
def test_pure_calibrate_rejects_host_option(key, option):
    with pytest.raises(TypeError, match=option):
        jaxcheck.pure_calibrate(key, build_study_model(), jnp.max, "prior", 10, **{option: None})


def test_calibrate_runs_one_dataset_with_progress_bar(capsys):
    run = calibrate_study("posterior", 1, progress=True)
    assert run.p_upper["posterior"].shape == (1,)
    assert run.num_datasets == 1
    assert re.search(r"\b1 datasets?\b", repr(run))
    assert "100%" in capsys.readouterr().err
