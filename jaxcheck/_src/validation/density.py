"""A test of the `log_density` that the user gave for a statistic, against simulations.

For parameter values a and b and the ratio r(t) = p(t | b) / p(t | a), the mean of min(1, r) over
statistics simulated at a equals the mean of min(1, 1 / r) over those simulated at b: both are the
overlap of the two distributions. A wrong density or a missing normalising term breaks that.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.device_config import get_chunk_size
from jaxcheck._src.core.draws import Diagnosis
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Quantity
from jaxcheck._src.core.status import Status
from jaxcheck._src.core.types import Params
from jaxcheck._src.numerics.control_flow import map_draws
from jaxcheck._src.runtime.compilation import run_compiled
from jaxcheck._src.simulation.context import evaluate_log_density
from jaxcheck._src.simulation.replicates import replicate

_NUM_PAIRS = 16

_REPLICATES_PER_VALUE = 256

_MAX_IMBALANCE = 0.03  # between the two means, beyond their sampling error

_STANDARD_ERRORS = 4.5


def diagnose_log_density(model: Model, quantity: Quantity, draws: Params) -> Diagnosis:
    """Set `DENSITY_MISFIT` if `quantity.log_density` is wrong at pairs of these posterior draws."""
    pairs = jax.tree.map(
        lambda x: np.asarray(x)[: 2 * _NUM_PAIRS].reshape(_NUM_PAIRS, 2, *x.shape[1:]), draws
    )
    overlaps = np.asarray(run_compiled(functools.partial(_simulate, quantity), model, pairs))
    imbalance = np.abs(overlaps[:, 0].mean(1) - overlaps[:, 1].mean(1))
    errors = np.sqrt(overlaps.var(2).sum(1) / _REPLICATES_PER_VALUE)
    if not (imbalance > _MAX_IMBALANCE + _STANDARD_ERRORS * errors).any():
        return Diagnosis()
    detail = "log_density does not match simulations of the statistic, or omits a normalising term"
    return Diagnosis.fail(Status.DENSITY_MISFIT, detail, density_imbalance=imbalance.max())


def _simulate(quantity: Quantity, model: Model, pairs: Params) -> Array:
    """Return the terms of each overlap, shaped (pairs, 2, replicates)."""

    def compute_term(key: Array, index: Array) -> Array:
        pair, side = jnp.divmod(index // _REPLICATES_PER_VALUE, 2)
        both = {name: x[pair] for name, x in pairs.items()}
        value = replicate(key, model, quantity, {name: x[side] for name, x in both.items()})
        log_densities = jax.vmap(
            lambda params: evaluate_log_density(quantity, model, value, params)
        )(both)
        return jnp.exp(jnp.minimum(log_densities[1 - side] - log_densities[side], 0))

    count = 2 * _NUM_PAIRS * _REPLICATES_PER_VALUE
    keys = jax.random.split(jax.random.key(0), count)
    terms = map_draws(compute_term, keys, np.arange(count), chunk_size=get_chunk_size(model.size))
    return terms.reshape(_NUM_PAIRS, 2, -1)
