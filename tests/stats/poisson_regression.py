"""A Poisson regression with masked rows."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def poisson_model(x, group, location, mask, y):
    rate = jnp.exp(numpyro.sample("a", dist.Normal()) + x / 2)
    numpyro.sample("y", dist.Poisson(rate).mask(mask), obs=y)
