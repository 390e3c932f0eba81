"""The options that the built-in statistics share."""

import numpy as np
import pytest
import scipy.stats

import jaxcheck
from jaxcheck import stats
from jaxcheck._src.simulation.context import evaluate_quantity
from tests.cases import NORMALS, normal_mean
from tests.stats.poisson_regression import poisson_model


@pytest.mark.parametrize(
    ("create_statistic", "message"),
    [
        (lambda: stats.sd, r"stats\.sd\(\)"),
        (lambda: stats.trend("age"), "no argument or column 'age'"),
        (lambda: stats.mean(by=np.arange(5)), r"shape \(5,\), but the response has \(12,\)"),
        (lambda: stats.mean(by=["a", None] * 6), "missing values"),
        (lambda: stats.mean(combine="range"), "combine must be"),
        (lambda: stats.autocorrelation(12), "no lag 12"),
    ],
)
def test_invalid_option_raises_error_that_names_it(key, create_statistic, message):
    model = jaxcheck.from_numpyro(normal_mean, (NORMALS,))
    with pytest.raises((ValueError, TypeError), match=message):
        jaxcheck.check(key, model, create_statistic(), method="classic", params={"mu": 0.0})


def test_quantile_residuals_of_counts_are_uniform(key):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    mask = np.arange(2000) > 9
    rate = np.exp(x / 2)
    y = rng.poisson(rate)
    model = jaxcheck.from_numpyro(poisson_model, (x, 0, 0, mask, y))
    residuals = jaxcheck.residuals(
        key, model, jaxcheck.Posterior({"a": rng.normal(0, 1e-3, 1000)}, validate=False)
    )
    assert np.isnan(residuals.values[~mask]).all()
    values = residuals.values[mask]
    low, high = scipy.stats.poisson.cdf([y - 1, y], rate)[:, mask]
    assert ((low - 0.07 < values) & (values < high + 0.07)).all()
    assert scipy.stats.kstest(values, "uniform").pvalue > 0.01
    residual_sd = stats.sd(residuals="quantile")
    assert evaluate_quantity(residual_sd, model, model.y, {"a": 0.0}) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["zeros", "dispersion", "chi_square", "freeman_tukey", "deviance"])
@pytest.mark.parametrize(("option", "value"), [("residuals", True), ("category", 1)])
def test_statistic_of_raw_response_rejects_transformation_option(name, option, value):
    with pytest.raises(TypeError, match=f"{name} does not accept {option}={value}"):
        getattr(stats, name)(**{option: value})
