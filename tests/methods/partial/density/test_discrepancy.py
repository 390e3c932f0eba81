"""The learned density of a discrepancy, against quadrature."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxcheck
from tests import cases
from tests.cases import NORMALS, assert_tail

SCALES = ["log", "identity", "likelihood", "proportion"]


@pytest.mark.slow
@pytest.mark.parametrize("scale", SCALES)
def test_partial_uses_density_on_scale_of_discrepancy(key, scale):
    """The scales are log S, S and -exp(-S / 2) for a chi-square S, and a binomial proportion."""
    mu = np.linspace(-6, 8, 4000)
    residuals = NORMALS[:, None] - mu
    sum_of_squares = (residuals**2).sum(0)
    if scale == "proportion":
        count = (residuals > 1).sum(0)
        distribution = stats.binom(12, stats.norm.sf(1))
        log_density = distribution.logpmf(count)
        upper_tails = distribution.sf(count - 1)
    else:
        log_jacobians = {
            "log": np.log(sum_of_squares),
            "identity": 0,
            "likelihood": sum_of_squares / 2,
        }
        log_density = stats.chi2.logpdf(sum_of_squares, 12) + log_jacobians[scale]
        upper_tails = stats.chi2.sf(sum_of_squares, 12)
    weights = special.softmax(stats.norm.logpdf(mu, 0, 2) - sum_of_squares / 2 - log_density)

    # An array selects the scale, so that all scales share one compilation.
    selector = np.eye(len(SCALES))[SCALES.index(scale)]

    def compute_discrepancy(y, params):
        total = ((y - params["mu"]) ** 2).sum()
        values = [jnp.log(total), total, -jnp.exp(-total / 2), (y - params["mu"] > 1).mean()]
        return (selector * jnp.stack(values)).sum()

    model = jaxcheck.from_numpyro(cases.normal_mean, (NORMALS,))
    discrepancy = jaxcheck.Discrepancy(compute_discrepancy)
    result = jaxcheck.check(key, model, discrepancy, fit=cases.normal_fit, method="partial")
    assert_tail(result, weights @ upper_tails)
