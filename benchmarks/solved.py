"""Four checks with an exact posterior sampler, an exact partial p-value and a known departure."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats


class Example(NamedTuple):
    """A check with a known answer.

    `sample_alternative(effect_size, key)` draws a dataset that departs from the model, and
    `compute_exact_p_value(y)` returns the upper tail area of the partial p-value.
    """

    model: Callable
    statistic: Callable
    fit: Callable
    sample_alternative: Callable
    effect_size: float
    compute_exact_p_value: Callable[[np.ndarray], float]
    redraw: tuple[str, ...] = ()


def exponential_minimum(n: int = 20) -> Example:
    """Waiting times that are all delayed by `effect_size` times their mean."""

    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(1, 0.1))
        numpyro.sample("y", dist.Exponential(rate), obs=y)

    def fit(key, y, num_draws):
        return {"rate": jax.random.gamma(key, n + 1.0, (num_draws,)) / (y.sum() + 0.1)}

    def sample_alternative(effect_size, key):
        return effect_size + jax.random.exponential(key, (n,))

    def compute_exact_p_value(y):
        return (1 - n * y.min() / (y.sum() + 0.1)) ** n

    return Example(model, jnp.min, fit, sample_alternative, 0.15, compute_exact_p_value)


def poisson_zeros(n: int = 40) -> Example:
    """Counts of which a fraction `effect_size` is set to 0."""

    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(4, 4))
        numpyro.sample("y", dist.Poisson(rate), obs=y)

    def fit(key, y, num_draws):
        return {"rate": jax.random.gamma(key, 4 + y.sum(), (num_draws,)) / (4 + n)}

    def sample_alternative(effect_size, key):
        count_key, zero_key = jax.random.split(key)
        counts = jax.random.poisson(count_key, 1.5, (n,))
        is_retained = jax.random.uniform(zero_key, (n,)) > effect_size
        return counts * is_retained

    def compute_exact_p_value(y):
        rate = np.geomspace(0.005, 10, 600)
        zero_count = (y == 0).sum()
        distribution = stats.binom(n, np.exp(-rate))
        log_posterior = (4 + y.sum()) * np.log(rate) - (4 + n) * rate
        return special.softmax(log_posterior - distribution.logpmf(zero_count)) @ distribution.sf(
            zero_count - 1
        )

    return Example(
        model, lambda y: (y == 0).sum(), fit, sample_alternative, 0.3, compute_exact_p_value
    )


def contrast(n: int = 50, rho: float = 0.9) -> Example:
    """A regression whose mean is shifted by `effect_size` along an omitted direction."""
    basis = np.linalg.qr(np.c_[np.ones(n), np.random.RandomState(0).normal(size=(n, 2))])[0]
    x = basis[:, :2] * n**0.5
    w = rho**0.5 * basis[:, 1] + (1 - rho) ** 0.5 * basis[:, 2]

    def model(y):
        beta = numpyro.sample("beta", dist.Normal(0, 3).expand([2]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ beta, 1), obs=y)

    def fit(key, y, num_draws):
        precision = n + 1 / 9
        return {"beta": y @ x / precision + jax.random.normal(key, (num_draws, 2)) / precision**0.5}

    def sample_alternative(effect_size, key):
        return x.sum(1) + effect_size * basis[:, 2] + jax.random.normal(key, (n,))

    def compute_exact_p_value(y):
        projection = np.eye(n) - np.outer(w, w)
        slope = w @ x
        cov = np.linalg.inv(x.T @ projection @ x + np.eye(2) / 9)
        return stats.norm.sf(
            w @ y, slope @ cov @ x.T @ projection @ y, (1 + slope @ cov @ slope) ** 0.5
        )

    return Example(
        model, lambda y: (w * y).sum(), fit, sample_alternative, 2.5, compute_exact_p_value
    )


def largest_group(n: int = 8) -> Example:
    """Normal group effects, redrawn in each replicate, of which one is shifted by `effect_size`."""

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 3))
        effect = numpyro.sample("effect", dist.Normal(mu, 1).expand([n]))
        numpyro.sample("y", dist.Normal(effect, 1), obs=y)

    def fit(key, y, num_draws):
        z = jax.random.normal(key, (num_draws, n + 1))
        precision = n / 2 + 1 / 9
        mu = y.sum() / 2 / precision + z[:, 0] / precision**0.5
        return {"mu": mu, "effect": (mu[:, None] + y) / 2 + z[:, 1:] / 2**0.5}

    def sample_alternative(effect_size, key):
        return (2**0.5 * jax.random.normal(key, (n,))).at[0].add(effect_size)

    def compute_exact_p_value(y):
        mu = y.mean() + np.linspace(-6, 12, 600)
        distribution = stats.norm(mu, 2**0.5)
        log_cdf = distribution.logcdf(y.max())
        log_conditional = distribution.logpdf(np.sort(y)[:-1, None]).sum(0) - (n - 1) * log_cdf
        return special.softmax(stats.norm.logpdf(mu, 0, 3) + log_conditional) @ -np.expm1(
            n * log_cdf
        )

    return Example(model, jnp.max, fit, sample_alternative, 4.5, compute_exact_p_value, ("effect",))


EXAMPLES = {
    make_example.__name__: make_example()
    for make_example in (exponential_minimum, poisson_zeros, contrast, largest_group)
}
