"""`Result.diagnostics` holds the numbers behind a status."""

import arviz_stats.base
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxcheck

Y = np.random.default_rng(0).normal(size=25)
POSTERIOR_SD = len(Y) ** -0.5


def run_unreliable_check(mu):
    def normal_mean(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1000))), obs=y)

    model = jaxcheck.from_numpyro(normal_mean, (Y,))
    with pytest.warns(jaxcheck.UnreliableWarning):
        return jaxcheck.check(
            jax.random.key(0), model, jaxcheck.stats.maximum(), {"mu": mu}, "posterior"
        )


def test_diagnostics_hold_rhat_of_unmixed_chains():
    offsets = np.array([[-1.0], [-1.0], [1.0], [1.0]])
    mu = Y.mean() + POSTERIOR_SD * np.random.default_rng(1).normal(offsets, 0.5, (4, 500))
    expected = arviz_stats.base.array_stats.rhat(mu, method="rank")
    assert run_unreliable_check(mu).diagnostics["max_rhat"] == pytest.approx(expected, rel=1e-3)


def test_diagnostics_hold_offset_of_shifted_draws():
    mu = Y.mean() + POSTERIOR_SD * np.random.default_rng(1).normal(2, 1, (4, 500))
    result = run_unreliable_check(mu)
    assert result.diagnostics["draw_offset"] == pytest.approx(2, abs=0.3)
    assert result.diagnostics["draw_variance_ratio"] == pytest.approx(1, abs=0.3)
    assert result.diagnostics["ess"] == result.ess
