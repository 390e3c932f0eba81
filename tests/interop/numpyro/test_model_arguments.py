"""Model arguments that contain the response are rejected, and the others are copied."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from scipy import stats
from scipy.signal import lfilter

import jaxcheck
from jaxcheck._src.interop.numpyro.lags import _contains_lag
from tests.cases import NORMALS, assert_tail

PANEL = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(30, 6)))
BINARY_SERIES = np.repeat([0, 1] * 5, 15)


def test_from_numpyro_rejects_mask_computed_from_response():
    def hurdle_model(y):
        with handlers.mask(mask=y > 0):
            numpyro.sample("amount", dist.Poisson(2.0), obs=y)

    with pytest.raises(ValueError, match="mask at site 'amount'"):
        jaxcheck.from_numpyro(hurdle_model, (np.array([0, 3, 0, 1, 2]),))


@pytest.mark.parametrize(
    ("lagged_y", "y"),
    [
        (PANEL[:, :-1], PANEL[:, 1:]),
        (PANEL[:, :-1].ravel(), PANEL[:, 1:].ravel()),
        (PANEL[:, :-1].T.ravel(), PANEL[:, 1:].T.ravel()),
        (BINARY_SERIES[:-1], BINARY_SERIES[1:]),
    ],
    ids=["panel", "row_major", "column_major", "binary"],
)
def test_from_numpyro_rejects_lag_passed_as_argument(lagged_y, y):
    def autoregressive_model(lagged_y, y):
        numpyro.sample("y", dist.Normal(0.8 * lagged_y, 1), obs=y)

    with pytest.raises(ValueError, match="hold_arguments"):
        jaxcheck.from_numpyro(autoregressive_model, (lagged_y, y))


@given(st.integers(0, 2**31), st.integers(5, 300), st.integers(-1, 3), st.booleans())
def test_contains_lag_is_false_for_covariates(seed, row_count, decimals, is_sorted):
    def discretize_values(values):
        return values > 0 if decimals < 0 else values.round(decimals)

    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3))
    if is_sorted:
        x = np.sort(x, 0)
    y = x[:, 0] + 0.5 * rng.normal(size=row_count)
    assert not _contains_lag(discretize_values(x), discretize_values(y), is_source=False)


def test_from_numpyro_copies_data_frame(key):
    def table_model(table):
        numpyro.sample("y", dist.Normal(table["x"].to_numpy()), obs=table["y"].to_numpy())

    table = pd.DataFrame({"x": np.ones(12), "y": NORMALS})
    model = jaxcheck.from_numpyro(table_model, (table,))
    table["x"] *= 5
    result = jaxcheck.check(key, model, lambda y: y[0], method="classic")
    assert_tail(result, stats.norm.sf(NORMALS[0] - 1))


@pytest.mark.slow
def test_from_numpyro_accepts_array_of_multinomial_totals(key):
    def multinomial_model(totals, y):
        numpyro.sample("y", dist.Multinomial(totals, jnp.array([0.2, 0.8])), obs=y)

    model = jaxcheck.from_numpyro(
        multinomial_model, (np.array([10, 6]), np.array([[3, 7], [2, 4]]))
    )
    result = jaxcheck.check(key, model, lambda y: y[:, 0].sum(), method="classic")
    assert_tail(result, stats.binom.sf(4, 16, 0.2))
