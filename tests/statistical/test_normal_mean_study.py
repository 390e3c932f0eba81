"""Calibration runs of the normal-mean study, against quadrature."""

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxcheck
from benchmarks.study import METHODS, Study
from jaxcheck import UnreliableWarning
from tests.statistical.study import STUDY, build_study_model, calibrate_study, compute_rms_error

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("scale", "partial_ks_distance"), [("log", 0), ("squares", 0.026), ("likelihood", 0.045)]
)
def test_calibrate_reproduces_million_dataset_study(scale, partial_ks_distance):
    run = calibrate_study(METHODS, 10**6, scale=scale, keep_data=True)
    for method, expected in zip(METHODS, [0.034, partial_ks_distance], strict=True):
        assert run.reliable[method].all()
        assert run.p_upper[method].shape == (10**6,)
        assert run.ks_distance(method).value == pytest.approx(expected, abs=0.003)
        assert compute_rms_error(run, method, scale=scale) <= 0.016


# The assertion on `reliable` limits the fraction of datasets that this warning may report.
@pytest.mark.filterwarnings("ignore:.*of 50,000 datasets:jaxcheck.UnreliableWarning")
def test_calibrate_matches_quadrature_for_other_sizes_and_priors(precision):
    study = Study(75, 2.5, 3, 1) if precision == "float32" else Study(6, 0.3, -2, 0.4)
    run = calibrate_study(METHODS, 50_000, study, keep_data=True)
    for method in METHODS:
        assert run.reliable[method].mean() > 0.999
        assert run.p_upper[method].dtype == precision
        assert compute_rms_error(run, method, study) <= 0.016


def test_calibrate_flags_only_datasets_with_heavy_weights():
    study = Study(4, 0.3, -2, 0.4)
    with pytest.warns(UnreliableWarning, match="weights dominate"):
        run = calibrate_study("partial", 5000, study, keep_data=True)
    errors = run.p_upper["partial"] - study.exact(run.data, "partial")
    is_reliable = run.reliable["partial"]
    assert is_reliable.mean() > 0.98
    assert np.sqrt(np.mean(errors[is_reliable] ** 2)) <= 0.016


@pytest.mark.parametrize("sd", [0.05, 0.6, 2.0])
def test_calibrate_matches_quadrature_under_misspecification(sd):
    source = Partial(lambda sd, key: 4.5 + sd * jax.random.normal(key, (10,)), sd)
    run = calibrate_study(METHODS, 1000, data_from=source, keep_data=True)
    for method in METHODS:
        expected = STUDY.exact(run.data, method).mean()
        assert run.mean(method).value == pytest.approx(expected, abs=0.003)


def test_calibrate_matches_quadrature_with_automatic_fits(key):
    methods = (*METHODS, "sampled")
    run = jaxcheck.calibrate(
        key, build_study_model(), STUDY.discrepancy(), methods, 20_000, keep_data=True
    )
    for method in METHODS:
        errors = run.p_upper[method][::10] - STUDY.exact(run.data[::10], method)
        assert np.sqrt(np.mean(errors**2)) < 0.016
        assert np.std(errors / run.mcse[method][::10].clip(1e-3)) == pytest.approx(1, abs=0.15)
    assert run.ks_distance("sampled").value < run.uniform_band("sampled", coverage=0.9999)
    assert run.fits["laplace"] == 20_000
    assert run.ranks.keys() == {"mu", "log_likelihood"}
    assert run.ranks_are_uniform
    assert "Ranks" in repr(run)
