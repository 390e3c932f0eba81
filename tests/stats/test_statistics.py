"""Built-in statistics against NumPy and SciPy, with masked rows and by group."""

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxcheck
from jaxcheck import stats
from jaxcheck._src.core.quantities import Bundle
from jaxcheck._src.simulation.context import evaluate_quantity
from tests.stats.poisson_regression import poisson_model

NUM_ROWS = 40


def compute_lag_one_autocorrelation(data):
    """Use only consecutive rows; `data["row"]` is the index within the group before masking."""
    z = scipy.stats.zscore(data["y"])
    return (z[1:] * z[:-1])[np.diff(data["row"]) == 1].sum() / len(z)


def count_runs(data):
    signs = data["y"] > data["y"].mean()
    return 1 + ((signs[1:] != signs[:-1]) | (np.diff(data["row"]) > 1)).sum()


def compute_morans_i(data):
    distances = np.linalg.norm(data["location"][:, None] - data["location"], axis=-1)
    weights = 1 / np.where(distances > 0, distances, np.inf)
    z = data["y"] - data["y"].mean()
    return len(z) / weights.sum() * (z @ weights @ z) / (z @ z)


def compute_pearson_residuals(data):
    return (data["y"] - data["mean"]) / data["mean"] ** 0.5


CASES = [
    (stats.minimum, {}, lambda data: data["y"].min()),
    (stats.maximum, {"residuals": True}, lambda data: compute_pearson_residuals(data).max()),
    (stats.mean, {"category": 1}, lambda data: (data["y"] == 1).mean()),
    (
        stats.quantile,
        {"share": 0.8, "residuals": True},
        lambda data: np.quantile(compute_pearson_residuals(data), 0.8),
    ),
    (stats.median, {}, lambda data: np.median(data["y"])),
    (stats.sd, {}, lambda data: data["y"].std(ddof=1)),
    (stats.iqr, {}, lambda data: scipy.stats.iqr(data["y"])),
    (stats.skewness, {}, lambda data: scipy.stats.skew(data["y"])),
    (stats.kurtosis, {}, lambda data: scipy.stats.kurtosis(data["y"])),
    (stats.zeros, {}, lambda data: (data["y"] == 0).sum()),
    (stats.dispersion, {}, lambda data: data["y"].var(ddof=1) / data["y"].mean()),
    (stats.autocorrelation, {}, compute_lag_one_autocorrelation),
    (stats.runs, {}, count_runs),
    (stats.spatial_correlation, {"coordinates": "location"}, compute_morans_i),
    (stats.trend, {"against": "x"}, lambda data: np.polyfit(data["x"], data["y"], 1)[0]),
    (stats.trend, {"degree": 2}, lambda data: np.polyfit(data["mean"], data["y"], 2)[0]),
    (
        stats.spread_trend,
        {"against": 0},
        lambda data: np.polyfit(data["x"], abs(data["y"] - data["y"].mean()), 1)[0],
    ),
    (stats.chi_square, {}, lambda data: (compute_pearson_residuals(data) ** 2).sum()),
    (stats.freeman_tukey, {}, lambda data: ((data["y"] ** 0.5 - data["mean"] ** 0.5) ** 2).sum()),
    (
        stats.deviance,
        {},
        lambda data: -2 * scipy.stats.poisson.logpmf(data["y"], data["mean"]).sum(),
    ),
]
BUNDLE = Bundle(
    tuple(
        create_statistic(**options, **by)
        for by in ({}, {"by": "group"})
        for create_statistic, options, _ in CASES
    )
)
PLACEHOLDER_ARGS = (
    np.zeros(NUM_ROWS),
    np.zeros(NUM_ROWS, int),
    np.zeros((NUM_ROWS, 2)),
    np.ones(NUM_ROWS, bool),
    np.zeros(NUM_ROWS, int),
)
MODEL = jaxcheck.from_numpyro(poisson_model, PLACEHOLDER_ARGS)


@jax.jit
def evaluate_statistics(*inputs):
    model = MODEL.replace(inputs=inputs, mask=inputs[3], y=inputs[4])
    return evaluate_quantity(BUNDLE, model, model.y, {"a": 1.0})


@given(st.integers(0, 2**31))
def test_statistics_match_reference_overall_and_by_group(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=NUM_ROWS)
    group = rng.permutation(NUM_ROWS) % 3 * 7
    mask = rng.permutation(NUM_ROWS) > 4
    data = {"x": x, "location": rng.normal(size=(NUM_ROWS, 2)), "mean": np.exp(1 + x / 2)}
    data["y"] = rng.poisson(data["mean"])

    def compute_expected(formula, rows):
        group_data = {name: values[rows] for name, values in data.items()} | {
            "row": np.arange(rows.sum())
        }
        return formula({name: values[mask[rows]] for name, values in group_data.items()})

    expected_overall = [compute_expected(formula, group >= 0) for *_, formula in CASES]
    expected_by_group = [
        np.std([compute_expected(formula, group == label) for label in (0, 7, 14)], ddof=1)
        for *_, formula in CASES
    ]
    actual = evaluate_statistics(x, group, data["location"], mask, np.where(mask, data["y"], 999))
    assert actual.tolist() == pytest.approx(
        expected_overall + expected_by_group, rel=1e-3, abs=1e-4
    )
