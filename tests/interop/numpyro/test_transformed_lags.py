"""Detection of covariates that are transformed lags of the response."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, special, stats

import jaxcheck
from jaxcheck._src.interop.numpyro.transformed_lags import has_transformed_lag
from tests.interop.numpyro.regression import regression_model


def simulate_series(rng, shape, coefficient=0.7):
    return signal.lfilter([1], [1, -coefficient], rng.normal(size=shape))


def generate_lags(rng):
    series = simulate_series(rng, 203)
    yield "standardized", stats.zscore(series[:-1]), series[1:]
    yield "third, decreasing", np.exp(-series[:-3]), series[3:]
    yield "short", stats.zscore(series[:12]), series[1:13]
    yield "filled", np.r_[0, np.tanh(series[:-1])], series
    yield "column", np.c_[rng.normal(size=201), series[:-2] / 3], series[2:]
    counts = rng.poisson(np.exp(series / 2))
    yield "counts", np.log1p(counts[:-2]), counts[2:]
    yield "binary", (series[:-1] > 0) - 0.5, series[1:] > 0
    growth = np.exp(np.cumsum(rng.uniform(0.01, 0.1, 60)))
    yield "growth", stats.zscore(np.log(growth[:-2])), growth[2:]
    panel = simulate_series(rng, (80, 7))
    lagged = stats.zscore(panel[:, :-1], axis=None)
    y = panel[:, 1:]
    yield "wide panel", np.exp(lagged), y
    yield "long panel", np.exp(lagged).ravel(), y.ravel()
    yield "time-major panel", np.exp(lagged).T.ravel(), y.T.ravel()
    order = rng.permutation(y.size)
    yield "shuffled panel", lagged.ravel()[order], y.ravel()[order]
    counts = rng.poisson(np.exp(simulate_series(rng, (30, 11)) / 2))
    yield "count panel", np.log1p(counts[:, :-1]).ravel(), counts[:, 1:].ravel()


def generate_covariates(rng):
    size = int(rng.choice([12, 30, 100, 400]))
    time = np.arange(size, dtype=float)
    noise = rng.normal(size=size)
    seasons = np.c_[np.eye(7)[time.astype(int) % 7], np.sin(time / 2), np.cos(time / 2)]
    trends = np.c_[time, np.log1p(time), (time - size / 3) ** 2, time > size / 2]
    x = np.c_[seasons, trends, rng.random((size, 3)) < 0.03, simulate_series(rng, size, 0.99)]
    yield "trend", x, time + 0.3 * noise
    yield "exact growth", x, np.exp(time / size)
    yield "logistic growth", x, special.expit(10 * time / size - 5) + 1e-3 * noise
    yield "cumulative counts", x, np.cumsum(rng.poisson(3, size))
    yield "quadratic", x, (time + 1 - size / 3) ** 2 + 0.01 * noise
    yield "sinusoid", x, np.sin((time + 1) / 2) + 1e-3 * noise
    yield "weekly events", x, rng.random(size) < np.where(time % 7 == 0, 0.98, 0.01)
    yield "rare events", x, rng.random(size) < 0.03
    yield "regression", x, x[:, -1] + 0.01 * noise
    yield "rounded", np.round(rng.normal(size=(size, 5)), 2), np.round(noise, 2)
    yield "ranks", x, rng.permutation(size)


def detect_lag(x, y):
    return has_transformed_lag(x.astype(np.float32), y.astype(np.float32))


def test_has_transformed_lag_detects_lags():
    cases = [case for seed in range(5) for case in generate_lags(np.random.default_rng(seed))]
    assert [name for name, x, y in cases if not detect_lag(x, y)] == []


def test_has_transformed_lag_ignores_trends_seasons_and_rare_events():
    cases = [x for seed in range(40) for x in generate_covariates(np.random.default_rng(seed))]
    assert [name for name, x, y in cases if detect_lag(x, y)] == []


SERIES = simulate_series(np.random.default_rng(0), 41)
LAG = stats.zscore(SERIES[:-1])
TABLE = pd.DataFrame({"x": LAG, "y": SERIES[1:]})


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (regression_model, (LAG, SERIES[1:])),
        (lambda y: regression_model(LAG, y), (SERIES[1:],)),
        (lambda z, y: regression_model(z[:-1], y), (stats.zscore(SERIES), SERIES[1:])),
        (lambda table: regression_model(table.x.values, table.y.values), (TABLE,)),
    ],
)
def test_from_numpyro_requires_hold_arguments_for_standardized_lag(model, args):
    with pytest.raises(ValueError, match="'y' is computed from the observed data"):
        jaxcheck.from_numpyro(model, args)
    notes = jaxcheck.from_numpyro(model, args, hold_arguments=True).backend.notes
    assert "Computed from the observed data in each replicate: y." in notes
