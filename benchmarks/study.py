"""The normal-mean study, and its p-values by quadrature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special

import jaxcheck

METHODS = ("posterior", "partial")


class Study(NamedTuple):
    """n observations from N(mu, sigma²), with mu ~ N(prior_mean, prior_sd²).

    The discrepancy is an increasing function of S = sum((y - mu)²) / sigma², a chi-square.
    """

    n: int = 10
    sigma: float = 1.0
    prior_mean: float = 0.0
    prior_sd: float = 10.0

    def model(self, y=None):
        mu = numpyro.sample("mu", dist.Normal(self.prior_mean, self.prior_sd))
        with numpyro.plate("observations", self.n):
            numpyro.sample("y", dist.Normal(mu, self.sigma), obs=y)

    @property
    def posterior_sd(self):
        return (self.n / self.sigma**2 + self.prior_sd**-2) ** -0.5

    def posterior_mean(self, y):
        return self.posterior_sd**2 * (
            y.sum(-1) / self.sigma**2 + self.prior_mean / self.prior_sd**2
        )

    def fit(self, key, y, num_draws):
        noise = jax.random.normal(key, (num_draws,))
        return {"mu": self.posterior_mean(y) + self.posterior_sd * noise}

    def discrepancy(self, scale="log"):
        """Return T = log S, S, or minus the likelihood (up to a factor), with its density."""
        half_n = self.n / 2

        def compute_sum_of_squares(y, params):
            return ((y - params["mu"]) ** 2).sum() / self.sigma**2

        def compute_chi_square_log_density(s):
            return (half_n - 1) * jnp.log(s) - s / 2

        forms = {
            "log": (jnp.log, lambda t: half_n * t - jnp.exp(t) / 2),
            "squares": (lambda s: s, compute_chi_square_log_density),
            "likelihood": (
                lambda s: -jnp.exp(-s / 2),
                lambda t: compute_chi_square_log_density(-2 * jnp.log(-t)) - jnp.log(-t),
            ),
        }
        transform, log_density = forms[scale]
        return jaxcheck.Discrepancy(
            lambda y, p: transform(compute_sum_of_squares(y, p)), lambda t, _: log_density(t)
        )

    def exact(self, y, method, scale="log"):
        """Compute the upper tail area for each row of `y`, in float64."""
        y = np.asarray(y, float)
        u = np.linspace(-7, 7, 1401)  # a sinh grid resolves the peak and covers the tails
        offset = np.sinh(u) * self.posterior_sd / 2
        mu = y.mean(1, keepdims=True) + offset
        s = self.n * (y.var(1, keepdims=True) + offset**2) / self.sigma**2
        log_mass = np.log(np.cosh(u)) - ((mu - self.prior_mean) / self.prior_sd) ** 2 / 2
        if method == "posterior" or scale == "likelihood":
            log_mass -= s / 2
        if method == "partial":
            exponent = self.n / 2 if scale == "log" else self.n / 2 - 1
            log_mass -= exponent * np.log(s)
        return (special.softmax(log_mass, 1) * special.chdtrc(self.n, s)).sum(1)
