"""Group labels and covariates of the built-in statistics."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats

import jaxcheck
from jaxcheck import stats
from tests.cases import NORMALS, assert_tail, normal_fit, normal_mean


@pytest.mark.slow
def test_check_supports_text_labels_and_several_statistics(key):
    """The statistics of one call use the same replicates."""
    labels = np.array(["a", "b", "c"] * 4)
    model = jaxcheck.from_numpyro(normal_mean, (NORMALS,))
    statistics = {"means": stats.mean(by=labels), "sd": stats.sd(), "var": jnp.var}
    results = jaxcheck.check(key, model, statistics, method="posterior", fit=normal_fit)
    means = NORMALS.reshape(4, 3).mean(0)
    assert_tail(results["means"], scipy.stats.chi2.sf(4 * 3 * means.var(), 2))
    assert_tail(results["sd"], scipy.stats.chi2.sf(12 * NORMALS.var(), 11))
    assert results["sd"].p_upper == results["var"].p_upper
    sds, variances = (results[name].reference.replicated for name in ("sd", "var"))
    assert sds**2 * 11 / 12 == pytest.approx(variances, rel=1e-4)


@pytest.mark.slow
def test_covariate_that_is_a_response_follows_replicate(key):
    def model(dose, y):
        x = numpyro.sample("x", dist.Normal(), obs=jnp.log(dose))
        numpyro.sample("y", dist.Normal(x), obs=y)

    dose = np.exp(NORMALS[::-1] - 1)
    wrapped_model = jaxcheck.from_numpyro(model, (dose, NORMALS))
    statistics = {
        "name": stats.trend("dose", response="y"),
        "array": stats.trend(dose, response="y"),
        "function": lambda y: jnp.polyfit(jnp.exp(y["x"]), y["y"], 1)[0],
    }
    p_values = [
        x.p_upper for x in jaxcheck.check(key, wrapped_model, statistics, method="classic").values()
    ]
    assert p_values == pytest.approx([p_values[2]] * 3, abs=1e-4)
