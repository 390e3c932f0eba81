"""Checks with closed-form p-values that the tests of several methods share."""

from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import jaxcheck
from tests.cases import WAITS

_MINIMUM_RATIO = len(WAITS) * WAITS.min() / WAITS.sum()

# The upper tail of the minimum under `cases.exponential`, by method.
EXPONENTIAL_MINIMUM_TAILS = {
    "plugin": np.exp(-len(WAITS) * _MINIMUM_RATIO),
    "posterior": (1 + _MINIMUM_RATIO) ** -len(WAITS),
    "partial": (1 - _MINIMUM_RATIO) ** (len(WAITS) - 1),
}

BERNOULLI_TRIALS = np.array([1] * 2 + [0] * 5 + [1] * 5 + [0] * 8)

_ROW_COUNT = 40
_BASIS = np.linalg.qr(
    np.c_[np.ones(_ROW_COUNT), np.random.RandomState(0).normal(size=(_ROW_COUNT, 2))]
)[0]
_DESIGN = _BASIS[:, :2] * _ROW_COUNT**0.5


class PartialPosterior(NamedTuple):
    """An exact normal partial posterior, and the statistic's upper tail under it."""

    tail: float
    mean: np.ndarray
    covariance: np.ndarray


def bernoulli_model(y):
    numpyro.sample("y", dist.Bernoulli(numpyro.sample("p", dist.Beta(1.0, 1.0))), obs=y)


def count_switches(y):
    return (y[1:] != y[:-1]).sum()


def regression_model(y, prior_sd):
    beta = numpyro.sample("beta", dist.Normal(0, prior_sd).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(_DESIGN @ beta, 1), obs=y)


def check_contrast(rho, z_score=2.0, *, prior_sd=3.0, seed=0, scale=1.0, **options):
    """Check T = w'y in a normal regression, with a learned density.

    The design explains the fraction `rho` of the variance of T, and the residual of T is `z_score`
    standard deviations. All settings enter through arrays, so all calls share one compilation.

    Returns:
        The `Result` and the exact `PartialPosterior`.
    """
    weights = rho**0.5 * _BASIS[:, 1] + (1 - rho) ** 0.5 * _BASIS[:, 2]
    rng = np.random.RandomState(1)
    y = _DESIGN @ [0.5, -0.3] + rng.normal(size=_ROW_COUNT)
    y += (z_score - y @ _BASIS[:, 2]) * _BASIS[:, 2]
    variance = 1 / (_ROW_COUNT + prior_sd**-2)
    draws = {"beta": variance * y @ _DESIGN + variance**0.5 * rng.normal(size=(4000, 2))}

    projection = np.eye(_ROW_COUNT) - np.outer(weights, weights)
    slope = weights @ _DESIGN
    covariance = np.linalg.inv(_DESIGN.T @ projection @ _DESIGN + np.eye(2) / prior_sd**2)
    mean = covariance @ _DESIGN.T @ projection @ y
    tail = stats.norm.sf(weights @ y, slope @ mean, (1 + slope @ covariance @ slope) ** 0.5)

    model = jaxcheck.from_numpyro(regression_model, (y, np.array(prior_sd)))
    scaled_weights = weights * scale
    result = jaxcheck.check(
        jax.random.key(seed), model, lambda y: (scaled_weights * y).sum(), draws, **options
    )
    return result, PartialPosterior(tail, mean, covariance)
