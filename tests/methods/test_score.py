"""The score-adjusted p-value, against the exact tests that it approximates."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from jaxcheck import UnreliableWarning
from tests import cases
from tests.cases import NORMALS, assert_tail


@pytest.mark.parametrize(
    "precision", ["float32", pytest.param("float64", marks=pytest.mark.slow)], indirect=True
)
def test_score_matches_exact_tails_of_contrasts(key, precision):
    model = jaxcheck.from_numpyro(cases.normal_mean, (NORMALS,))
    statistics = {count: lambda y, count=count: y[:count].mean() for count in (1, 11, 12)}
    statistics["squares"] = cases.squares
    with pytest.warns(UnreliableWarning, match="12: .* sufficient"):
        results = jaxcheck.check(key, model, statistics, method="score", fit=cases.normal_fit)
    for count in (1, 11):
        contrast = NORMALS[:count].mean() - NORMALS.mean()
        assert_tail(results[count], stats.norm.sf(contrast, 0, (1 / count - 1 / 12) ** 0.5))
        assert results[count].rho == pytest.approx(count / 12, abs=0.02)
    assert_tail(results["squares"], stats.chi2.sf(cases.squares(NORMALS), 11))


@pytest.mark.slow
def test_score_detects_excess_zeros_that_posterior_p_value_misses(key):
    """Given their total, Poisson counts are multinomial."""

    def poisson_model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(1.0, 0.1))), obs=y)

    y = np.repeat([0, 1, 2, 3], [60, 22, 13, 5])
    replicates = np.random.default_rng(0).multinomial(y.sum(), [0.01] * 100, 200_000)
    expected = ((replicates == 0).sum(1) >= 60).mean()
    draws = {"rate": stats.gamma.rvs(1 + y.sum(), scale=1 / 100.1, size=2000, random_state=0)}
    model = jaxcheck.from_numpyro(poisson_model, (y,))
    result = jaxcheck.check(key, model, jaxcheck.stats.zeros(), draws, "score")
    assert_tail(result, expected)
    assert result.p_upper < 0.02
    assert result.posterior.p_upper > 0.15

    ax = jaxcheck.plots.reference(result)
    assert ax.lines[0].get_xdata()[0] == 60
    assert ax.patches[0].get_data().edges[0] > 40
    plt.close(ax.figure)


@pytest.mark.slow
def test_score_flags_prior_data_conflict(key):
    model = jaxcheck.from_numpyro(cases.normal_mean, (NORMALS,)).with_data(NORMALS + 300)
    with pytest.warns(UnreliableWarning, match="prior conflicts with the data"):
        jaxcheck.check(key, model, jnp.max, method="score", fit=cases.normal_fit)
