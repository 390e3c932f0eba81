"""Calibration runs of the normal-mean study, whose p-values are known by quadrature."""

import functools

import jax
import numpy as np

import jaxcheck
from benchmarks.study import Study

STUDY = Study()


@functools.cache
def build_study_model(study=STUDY, uses_float64=False):
    with jax.enable_x64(uses_float64):
        return jaxcheck.from_numpyro(study.model, (np.zeros(study.n),))


def calibrate_study(
    methods, num_datasets, study=STUDY, scale="log", statistic=None, seed=0, **options
):
    """Run `calibrate` with the exact fit of `study`, by default on one device."""
    model = build_study_model(study, jax.config.jax_enable_x64)
    statistic = statistic or study.discrepancy(scale)
    options = {"progress": False, "devices": jax.devices()[:1]} | options
    return jaxcheck.calibrate(
        jax.random.key(seed), model, statistic, methods, num_datasets, study.fit, **options
    )


def compute_rms_error(run, method, study=STUDY, scale="log"):
    """Compute the RMS error of the upper tails of about 5,000 datasets."""
    rows = slice(None, None, max(run.num_datasets // 5000, 1))
    errors = run.p_upper[method][rows] - study.exact(run.data[rows], method, scale)
    return np.sqrt(np.mean(errors**2))
