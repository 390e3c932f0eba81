"""Replicates at posterior draws, and the estimate of ρ from them.

ρ = Var(E[D | θ]) / E(Var[D | θ]), where θ follows the posterior and D is the replicated test
quantity minus the observed one. It is the fraction of the sampling variance that fitting the
parameters absorbs. The estimator is that of a one-way random-effects analysis of variance.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.draws import get_first_draw
from jaxcheck._src.core.types import Params, as_float
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.simulator import ReplicateSimulator

_MIN_REPEATS = 4  # replicates at each draw

# The size of the subsample, if the given draws cannot each have `_MIN_REPEATS` replicates.
_MIN_DRAWS = 256
_MAX_DRAWS = 4096


class PosteriorReplicates(NamedTuple):
    """Replicates at posterior `draws`. The other fields are shaped `(num_draws, num_repeats)`."""

    draws: Params
    keys: Array
    replicated: Array
    observed: Array

    def estimate_rho(self) -> Array:
        """Estimate ρ, truncated at 0."""
        differences = self.replicated - self.observed
        differences /= jnp.abs(differences).max()  # so that the squares cannot overflow
        within_variance = differences.var(1, ddof=1).mean()
        variance_of_means = differences.mean(1).var(ddof=1)
        num_repeats = differences.shape[1]
        return jnp.maximum(variance_of_means / within_variance - 1 / num_repeats, 0)


def simulate_posterior_replicates(context: CheckContext) -> PosteriorReplicates:
    """Simulate several replicates at each of a set of posterior draws.

    If possible, these are the replicates of the posterior predictive p-value, so that XLA
    computes them once.
    """
    posterior = context.posterior
    if posterior is not None and _MIN_REPEATS * math.prod(posterior.shape) <= context.num_draws:
        draws = posterior.pool_chains()
    else:
        num_draws = min(_MAX_DRAWS, max(context.num_draws // _MIN_REPEATS, _MIN_DRAWS))
        draws = context.select_shuffled_draws(num_draws)
    simulator = ReplicateSimulator(context, get_first_draw(draws))
    keys, replicated, observed = simulator.draw_repeated(draws, min_repeats=_MIN_REPEATS)
    return PosteriorReplicates(context.complete_draws(draws), keys, replicated, as_float(observed))
