"""One regression for each response family, as each tool's users would write it.

The linear predictor is `eta = a + b * x`, and `s` is a scale or a shape.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import random
from scipy import optimize, special
from scipy import stats as scipy_stats

import jaxcheck
from jaxcheck import stats

NUM_TRIALS = 50
NUM_GROUPS = 20
SLOPES = np.array([0, 0.5, -0.5, 1], np.float32)  # of the categories' logits in eta
TRUE_PARAMS = {"a": 1.0, "b": 0.5, "s": 4.0}


class Family(NamedTuple):
    numpyro: Callable  # (eta, s) -> a distribution
    numpy: Callable  # (generator, eta, s) -> data; in float32 where NumPy can
    pymc: Callable  # (pymc, eta, s) -> the class and its arguments
    plain: Callable | None = None  # (key, eta, s) -> data; by default NumPyro's sampler


def expit(x):
    return 1 / (1 + np.exp(-x))


def _sample_categorical(rng, eta, s):
    cumulative_weights = np.exp(SLOPES[:, None, None] * eta)
    for k in range(1, len(SLOPES)):
        cumulative_weights[k] += cumulative_weights[k - 1]
    return (cumulative_weights[:-1] < rng.random(eta.shape, "f") * cumulative_weights[-1]).sum(
        0, dtype=np.int8
    )


def _sample_negative_binomial(key, eta, s):
    gamma_key, poisson_key = random.split(key)
    return random.poisson(poisson_key, random.gamma(gamma_key, s, eta.shape) * jnp.exp(eta) / s)


FAMILIES = {
    "normal": Family(
        dist.Normal,
        lambda rng, eta, s: eta + s * rng.standard_normal(eta.shape, "f"),
        lambda pm, eta, s: (pm.Normal, {"mu": eta, "sigma": s}),
        lambda key, eta, s: eta + s * random.normal(key, eta.shape),
    ),
    "bernoulli": Family(
        lambda eta, s: dist.Bernoulli(logits=eta),
        lambda rng, eta, s: rng.random(eta.shape, "f") < expit(eta),
        lambda pm, eta, s: (pm.Bernoulli, {"logit_p": eta}),
        lambda key, eta, s: random.bernoulli(key, jax.nn.sigmoid(eta)),
    ),
    "binomial": Family(
        lambda eta, s: dist.Binomial(NUM_TRIALS, logits=eta),
        lambda rng, eta, s: rng.binomial(NUM_TRIALS, expit(eta)),
        lambda pm, eta, s: (pm.Binomial, {"n": NUM_TRIALS, "logit_p": eta}),
    ),
    "poisson": Family(
        lambda eta, s: dist.Poisson(jnp.exp(eta)),
        lambda rng, eta, s: rng.poisson(np.exp(eta)),
        lambda pm, eta, s: (pm.Poisson, {"mu": pm.math.exp(eta)}),
        lambda key, eta, s: random.poisson(key, jnp.exp(eta)),
    ),
    "negative-binomial": Family(
        lambda eta, s: dist.NegativeBinomial2(jnp.exp(eta), s),
        lambda rng, eta, s: rng.negative_binomial(s, s / (s + np.exp(eta))),
        lambda pm, eta, s: (pm.NegativeBinomial, {"mu": pm.math.exp(eta), "alpha": s}),
        _sample_negative_binomial,
    ),
    "gamma": Family(
        lambda eta, s: dist.Gamma(s, s * jnp.exp(-eta)),
        lambda rng, eta, s: rng.standard_gamma(s, eta.shape, "f") * np.exp(eta) / s,
        lambda pm, eta, s: (pm.Gamma, {"alpha": s, "beta": s * pm.math.exp(-eta)}),
        lambda key, eta, s: random.gamma(key, s, eta.shape) * jnp.exp(eta) / s,
    ),
    "beta": Family(
        lambda eta, s: dist.BetaProportion(jax.nn.sigmoid(eta), 4 * s),
        lambda rng, eta, s: rng.beta((a := 4 * s * expit(eta)), 4 * s - a),
        lambda pm, eta, s: (pm.Beta, {"mu": pm.math.sigmoid(eta), "nu": 4 * s}),
        lambda key, eta, s: random.beta(key, (a := 4 * s * jax.nn.sigmoid(eta)), 4 * s - a),
    ),
    "student-t": Family(
        lambda eta, s: dist.StudentT(s, eta),
        lambda rng, eta, s: eta + rng.standard_t(s, eta.shape),
        lambda pm, eta, s: (pm.StudentT, {"nu": s, "mu": eta, "sigma": 1}),
        lambda key, eta, s: eta + random.t(key, s, eta.shape),
    ),
    "categorical": Family(
        lambda eta, s: dist.Categorical(logits=eta[:, None] * SLOPES),
        _sample_categorical,
        lambda pm, eta, s: (pm.Categorical, {"logit_p": eta[:, None] * SLOPES}),
        lambda key, eta, s: random.categorical(key, eta[:, None] * SLOPES),
    ),
}


# By family: (y, eta, s) -> the terms of the log likelihood.
LOG_DENSITIES = {
    "normal": scipy_stats.norm.logpdf,
    "bernoulli": lambda y, eta, s: scipy_stats.bernoulli.logpmf(y, expit(eta)),
    "binomial": lambda y, eta, s: scipy_stats.binom.logpmf(y, NUM_TRIALS, expit(eta)),
    "poisson": lambda y, eta, s: scipy_stats.poisson.logpmf(y, np.exp(eta)),
    "negative-binomial": lambda y, eta, s: scipy_stats.nbinom.logpmf(y, s, s / (s + np.exp(eta))),
    "gamma": lambda y, eta, s: scipy_stats.gamma.logpdf(y, s, scale=np.exp(eta) / s),
    "beta": lambda y, eta, s: scipy_stats.beta.logpdf(y, 4 * s * expit(eta), 4 * s * expit(-eta)),
    "student-t": lambda y, eta, s: scipy_stats.t.logpdf(y, s, eta),
    "categorical": lambda y, eta, s: SLOPES[y] * eta - special.logsumexp(SLOPES[:, None] * eta, 0),
}


def _compute_sd_of_group_means(y, xp):
    """The groups are runs of equal length, which the peers may use and jaxcheck is not told."""
    return y.reshape(*y.shape[:-1], NUM_GROUPS, -1).mean(-1).std(-1, ddof=1)


def _compute_gini(y, xp):
    return (xp.sort(y, axis=-1) * xp.linspace(-1, 1, y.shape[-1], dtype="float32")).mean(-1)


# By name: the statistic along the last axis, in NumPy or JAX.
STATISTICS = {
    "sum": lambda y, xp: y.sum(-1),
    "max": lambda y, xp: y.max(-1),
    "quantile": lambda y, xp: xp.quantile(y, 0.9, axis=-1),
    "grouped": _compute_sd_of_group_means,
    "sorted": _compute_gini,
}


def make_jaxcheck_statistic(name, size):
    if name == "grouped":
        return stats.mean(by=np.arange(size) // (size // NUM_GROUPS))
    return lambda y: STATISTICS[name](y, jnp)


def make_problem(family, size, num_draws, seed=0):
    """Return a covariate, data, and `num_draws` draws from the Laplace approximation."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(size, "f")
    eta = TRUE_PARAMS["a"] + TRUE_PARAMS["b"] * x[None]
    y = FAMILIES[family].numpy(rng, eta, np.float32(TRUE_PARAMS["s"]))[0]
    y = y if y.dtype.kind == "f" else y.astype(int)
    mode, covariance = fit_laplace(family, x, y)
    a, b, log_s = rng.multivariate_normal(mode, covariance, num_draws).T.astype("f")
    return x, y, {"a": a, "b": b, "s": np.exp(log_s)}


def fit_laplace(family, x, y):
    """Return the mode and covariance of (a, b, log s). SciPy leaves JAX's caches cold."""

    def compute_loss(point):
        a, b, log_s = point
        terms = LOG_DENSITIES[family](y, a + b * x.astype(float), np.exp(log_s))
        prior_penalty = (((point - [0, 0, 1]) / [1, 1, 0.5]) ** 2).sum() / 2
        return (prior_penalty - terms.sum()) / len(y)

    start = [TRUE_PARAMS["a"], TRUE_PARAMS["b"], np.log(TRUE_PARAMS["s"])]
    mode = optimize.minimize(compute_loss, start, tol=1e-7).x
    hessian = optimize.approx_fprime(
        mode, lambda p: optimize.approx_fprime(p, compute_loss, 1e-4), 1e-4
    )
    return mode, np.linalg.inv(len(y) * (hessian + hessian.T) / 2)


def make_numpyro_model(family):
    def model(x, y=None):
        a, b = (numpyro.sample(name, dist.Normal(0, 1)) for name in "ab")
        s = numpyro.sample("s", dist.LogNormal(1, 0.5))
        numpyro.sample("y", FAMILIES[family].numpyro(a + b * x, s), obs=y)

    return model


def make_plain_model(family, x, y):
    make_distribution = FAMILIES[family].numpyro
    sampler = FAMILIES[family].plain

    def simulate(key, params, x):
        eta = params["a"] + params["b"] * x
        if sampler is None:
            return make_distribution(eta, params["s"]).sample(key)
        return sampler(key, eta, params["s"])

    return jaxcheck.Model(y, simulate, inputs=(x,), shapes=dict.fromkeys(TRUE_PARAMS, ()))
