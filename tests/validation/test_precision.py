"""float64 input keeps its meaning under JAX's default float32."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jaxcheck
from tests.cases import assert_tail
from tests.validation.normal_mean import (
    DRAWS,
    KEY,
    MAXIMUM_TAIL,
    SECONDS,
    Y,
    normal_mean,
    run_check,
)

UNIX_TIME = 1_700_000_040 + SECONDS
TREND_TAIL = stats.norm.sf(Y @ SECONDS / np.linalg.norm(SECONDS))


@pytest.mark.parametrize(
    ("argument", "statistic"),
    [
        pytest.param(None, jaxcheck.stats.trend(UNIX_TIME), marks=pytest.mark.slow),
        pytest.param(
            None, jaxcheck.stats.trend((2 * UNIX_TIME).astype(int) * 1000), marks=pytest.mark.slow
        ),
        pytest.param(UNIX_TIME, jaxcheck.stats.trend(1), marks=pytest.mark.slow),
        (pd.DataFrame({"time": UNIX_TIME, "site": "a"}), jaxcheck.stats.trend("time")),
        (None, lambda y: jnp.cov(UNIX_TIME, y)[0, 1]),
        pytest.param(
            UNIX_TIME, lambda y, context: jnp.cov(context.args[1], y)[0, 1], marks=pytest.mark.slow
        ),
    ],
)
def test_check_resolves_trend_against_unix_time(argument, statistic):
    assert_tail(run_check(jaxcheck.from_numpyro(normal_mean, (Y, argument)), statistic), TREND_TAIL)


@pytest.mark.slow
def test_promotion_ignores_and_preserves_cached_traces():
    times = UNIX_TIME.copy()

    @jax.jit
    def compute_covariance(y):
        return jnp.cov(times, y)[0, 1]

    compute_covariance(Y)  # its trace keeps a float32 copy of `times` alive
    assert_tail(run_check(jaxcheck.from_numpyro(normal_mean, (Y,)), compute_covariance), TREND_TAIL)
    assert jax.jit(lambda y: y * times)(Y).dtype == np.float32


@pytest.mark.slow
def test_float_group_identifiers_stay_distinct():
    model = jaxcheck.from_numpyro(normal_mean, (Y, 70_000_000.0 + np.arange(60) % 12))
    expected = stats.chi2.sf(60 * Y.reshape(5, 12).mean(0).var(), 11)
    assert_tail(run_check(model, jaxcheck.stats.mean(by=1)), expected)


@pytest.mark.slow
def test_morans_i_is_invariant_to_utm_offset():
    coordinates = np.random.default_rng(0).uniform(0, 2, (60, 2))
    weights = 1 / (
        np.linalg.norm(coordinates[:, None] - coordinates, axis=-1) + np.diag([np.inf] * 60)
    )
    expected = stats.zscore(Y) @ weights @ stats.zscore(Y) / weights.sum()
    statistic = jaxcheck.stats.spatial_correlation(coordinates + [500_000, 5_400_000])
    result = run_check(jaxcheck.from_numpyro(normal_mean, (Y,)), statistic)
    assert result.reference.observed[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_every_entry_point_supports_response_with_large_offset():
    model = jaxcheck.from_numpyro(normal_mean, (Y + 1e9,))
    draws = {"mu": DRAWS["mu"] + 1e9}
    assert_tail(run_check(model, jnp.max, draws), MAXIMUM_TAIL)
    assert_tail(
        run_check(jaxcheck.from_numpyro(normal_mean, (Y,)).with_data(Y + 1e9), jnp.max, draws),
        MAXIMUM_TAIL,
    )
    expected = stats.norm.cdf(Y - Y.mean(), scale=(1 + 1 / 60) ** 0.5)
    assert jaxcheck.residuals(KEY, model, draws).values == pytest.approx(expected, abs=0.06)
    models = [model, jaxcheck.from_numpyro(normal_mean, (Y,))]
    table = jaxcheck.check_many(
        KEY, models, [jnp.max], "posterior", posteriors=[draws, DRAWS], progress=False
    )
    assert table["p_upper"] == pytest.approx(MAXIMUM_TAIL, abs=4 * table["mcse"].max())


def make_cubic_regression():
    """Return a cubic's design in the calendar year, data, and exact coefficient draws."""
    rng = np.random.default_rng(0)
    year = np.arange(1985.0, 2025)
    y = 3e-3 * (year - 2005) ** 3 + rng.normal(size=40)
    centered = np.vander(year - 2005, 4, True)
    covariance = np.linalg.inv(centered.T @ centered)
    mean = covariance @ centered.T @ y
    shift = np.zeros((4, 4))
    for degree in range(4):
        shift[degree, : degree + 1] = np.polynomial.polynomial.polypow([-2005, 1], degree)
    expected_tail = stats.norm.sf(
        y[7], centered[7] @ mean, (1 + centered[7] @ covariance @ centered[7]) ** 0.5
    )
    return year, y, {"beta": rng.multivariate_normal(mean, covariance, 4000) @ shift}, expected_tail


@pytest.mark.slow
@pytest.mark.parametrize("frontend", ["numpyro", "simulator"])
def test_check_resolves_cubic_in_calendar_year(frontend):
    year, y, draws, expected_tail = make_cubic_regression()

    def cubic(year, y):
        beta = numpyro.sample("beta", dist.Normal(0, 1e12).expand([4]))
        numpyro.sample("y", dist.Normal(jnp.polyval(beta[::-1], year)), obs=y)

    def simulate(key, params):
        return jnp.polyval(params["beta"][::-1], year) + jax.random.normal(key, (40,))

    model = (
        jaxcheck.from_numpyro(cubic, (year, y))
        if frontend == "numpyro"
        else jaxcheck.Model(y, simulate)
    )
    assert_tail(run_check(model, lambda y: y[7], draws), expected_tail)


@pytest.mark.slow
def test_check_fits_quadratic_in_calendar_year():
    year = np.arange(1965.0, 2025)

    def quadratic(x, y):
        numpyro.sample(
            "y", dist.Normal(x @ numpyro.sample("beta", dist.Normal(0, 1e7).expand([3]))), obs=y
        )

    basis = np.linalg.qr(np.vander(year - 1995, 3))[0]
    expected_tail = stats.norm.sf(Y[7], basis[7] @ basis.T @ Y, (1 + basis[7] @ basis[7]) ** 0.5)
    model = jaxcheck.from_numpyro(quadratic, (np.vander(year, 3), Y))
    assert_tail(run_check(model, lambda y: y[7], None), expected_tail)


@pytest.mark.slow
def test_pure_check_flags_rounding_only_for_inputs_that_it_reads():
    model = jaxcheck.from_numpyro(normal_mean, (Y, UNIX_TIME))

    def get_status(statistic):
        return jax.jit(lambda x: jaxcheck.pure_check(KEY, x, statistic, DRAWS, "posterior").status)(
            model
        )

    assert get_status(jaxcheck.stats.trend(1)) & jaxcheck.Status.ROUNDING
    assert get_status(jnp.max) == 0
