"""The maximum likelihood search of the plug-in p-value."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxcheck
from jaxcheck import UnreliableWarning
from tests.cases import NORMALS, assert_tail

pytestmark = pytest.mark.slow


def test_plugin_finds_maximum_far_from_origin(key):
    def normal_model(y):
        mean = numpyro.sample("a", dist.Normal())
        sd = numpyro.sample("s", dist.HalfNormal())
        numpyro.sample("y", dist.Normal(mean, sd), obs=y)

    y = 5000 + 300 * NORMALS
    result = jaxcheck.check(
        key, jaxcheck.from_numpyro(normal_model, (y,)), jnp.max, method="plugin"
    )
    assert_tail(result, 1 - stats.norm.cdf(y.max(), y.mean(), y.std()) ** 12)


def test_plugin_finds_global_maximum(key):
    x = np.linspace(0, 6, 12)
    y = np.sin(4 * x) + 0.1 * (NORMALS - 1)

    def sinusoid_model(y):
        frequency = numpyro.sample("w", dist.Uniform(0, 5))
        numpyro.sample("y", dist.Normal(jnp.sin(frequency * x), 0.13), obs=y)

    grid_means = np.sin(np.linspace(3, 5, 20_001)[:, None] * x)
    fitted_mean = grid_means[((y - grid_means) ** 2).sum(1).argmin()]
    model = jaxcheck.from_numpyro(sinusoid_model, (y,))
    result = jaxcheck.check(key, model, lambda y: y[5], method="plugin")
    assert_tail(result, stats.norm.sf(y[5], fitted_mean[5], 0.13))


def test_plugin_flags_unidentified_maximum(key):
    def unidentified_model(y):
        a, b = numpyro.sample("ab", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(a + b, 1), obs=y)

    model = jaxcheck.from_numpyro(unidentified_model, (NORMALS,))
    with pytest.warns(UnreliableWarning, match="no isolated maximum"):
        jaxcheck.check(key, model, jnp.max, method="plugin")
