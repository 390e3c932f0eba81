"""Models whose p-values have closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxcheck

WAITS = np.random.RandomState(1).exponential(size=20).round(3) + 0.09
NORMALS = np.random.RandomState(2).normal(1, 1.3, size=12).round(3)


def assert_tail(result, upper=None, lower=None, slack=0.0):
    """A reliable result whose tail is within 4 of its own standard errors of the exact value."""
    found, exact = (result.p_lower, lower) if upper is None else (result.p_upper, upper)
    assert result.reliable and not result.is_bound
    assert 0 < result.mcse < 0.02
    assert abs(found - exact) <= 4 * result.mcse + slack, f"{found} against {exact}"


def skip_validation(draws):
    """Wrap arbitrary draws, for a test of the replicates that they give."""
    return jaxcheck.Posterior(draws, validate=False)


def exponential(y=WAITS):
    """Exponential data under the prior 1 / rate."""
    n = len(y)
    return jaxcheck.Model(
        y,
        lambda key, p: jax.random.exponential(key, (n,)) / p["rate"],
        log_prior=lambda p: -jnp.log(p["rate"]),
        log_likelihood=lambda y, p: jnp.log(p["rate"]) - p["rate"] * y,
        supports={"rate": "positive"},
        shapes={"rate": ()},
    )


def exponential_fit(key, y, num_draws):
    return {"rate": jax.random.gamma(key, len(y), (num_draws,)) / y.sum()}


def minimum(n=None):
    n = n or len(WAITS)
    return jaxcheck.Statistic(jnp.min, lambda t, p: jnp.log(p["rate"]) - n * p["rate"] * t)


def normal_mean(y):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    numpyro.sample("y", dist.Normal(mu, 1), obs=y)


def normal_fit(key, y, num_draws):
    variance = 1 / (jnp.isfinite(y).sum() + 1 / 4)
    return {"mu": variance * jnp.nansum(y) + variance**0.5 * jax.random.normal(key, (num_draws,))}


def squares(y):
    """A chi-square with n - 1 degrees of freedom under `normal_mean`, whatever mu is."""
    return jnp.nansum((y - jnp.nanmean(y)) ** 2)


def run_nuts(model, *args, **kwargs):
    options = {"num_chains": 2, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(NUTS(model, target_accept_prob=0.9), num_warmup=300, num_samples=1000, **options)
    mcmc.run(jax.random.key(1), *args, **kwargs)
    return mcmc
