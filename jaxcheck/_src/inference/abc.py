"""Rejection ABC: approximate Bayesian computation for a model that has no likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.compat.jaxpr import get_max_array_size
from jaxcheck._src.core.conversion import as_count
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.outcomes import OUTCOME_CODES
from jaxcheck._src.core.quantities import Statistic
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Data, Params, PyTree
from jaxcheck._src.inference.abc_adjustment import MIN_DRAWS_PER_COLUMN, correct_draws
from jaxcheck._src.inference.base import NUM_CHAINS, WeightedDraws
from jaxcheck._src.inference.interface import Engine, FitRequest
from jaxcheck._src.numerics.control_flow import map_draws
from jaxcheck._src.simulation.context import evaluate_vector
from jaxcheck._src.simulation.replicates import simulate

_MIN_SIMULATIONS = 1000
_MAX_SIMULATIONS = 10**8
_MIN_ACCEPTED_DRAWS = 100
_MAX_TABLE_ELEMENTS = 2**30  # simulations times summaries
_CHUNK_ELEMENTS = 2**18  # simulated at once
_NUM_SCALE_SIMULATIONS = 2000  # from which each summary's scale is estimated


@dataclass(frozen=True)
class ABC(Engine):
    """Configure rejection ABC, an engine for a model with only `simulate` and `sample_prior`.

    The engine accepts the prior draws whose simulated summaries are nearest to the observed ones.
    They follow the posterior given the summaries, which is wider than the posterior unless the
    summaries are sufficient. At most `num_kept` of the draws are distinct. Pass the instance as
    `engine=` to `check`, `calibrate` or `check_many`.

    Args:
        summaries: Function of the data, with the signature of a statistic, that returns from 1 to
            `num_kept // 4` numbers.
        num_simulations: Number of prior predictive datasets, from 1,000 to 100,000,000.
        num_kept: Number of draws to accept, from 100 to `num_simulations // 2`. It is rounded up
            to a multiple of 64.

    Raises:
        TypeError: If `summaries` is not callable.
        ValueError: If `num_simulations` or `num_kept` is not a whole number in its range.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxcheck
        >>> engine = jaxcheck.ABC(jnp.mean, num_simulations=10_000, num_kept=100)
        >>> engine.num_kept
        128
    """

    name = "abc"
    code = OUTCOME_CODES[name]
    is_vectorizable = True
    uses_likelihood = False
    notes = ("Fitted by ABC, so the posterior is given the summaries alone.",)

    summaries: Callable[..., PyTree]
    num_simulations: int = 100_000
    num_kept: int = 512

    def __post_init__(self) -> None:
        if not callable(self.summaries):
            raise TypeError(f"summaries must be a function of the data, not {self.summaries!r}")
        num_simulations = as_count(
            self.num_simulations, "num_simulations", _MIN_SIMULATIONS, _MAX_SIMULATIONS
        )
        num_kept = as_count(self.num_kept, "num_kept", _MIN_ACCEPTED_DRAWS, num_simulations // 2)
        num_kept = NUM_CHAINS * math.ceil(num_kept / NUM_CHAINS)
        vars(self).update(num_simulations=num_simulations, num_kept=num_kept)

    def draw(self, key: Array, request: FitRequest) -> WeightedDraws:
        """Draw `num_kept` values by rejection, whatever `request.num_draws` is."""
        return _fit_by_rejection(key, request.model, self)


def _fit_by_rejection(key: Array, model: Model, settings: ABC) -> WeightedDraws:
    """Accept the prior draws whose summaries are nearest to the data's, and correct their bias.

    Distances are Euclidean, with each summary in units of its median absolute deviation.
    """
    statistic = Statistic(settings.summaries)
    num_accepted = settings.num_kept
    max_summaries = num_accepted // MIN_DRAWS_PER_COLUMN

    def compute_summaries(y: Data) -> Array:
        return evaluate_vector(statistic, model, y, "summaries", max_summaries)

    def simulate_summaries(key: Array) -> Array:
        prior_key, data_key = jax.random.split(key)
        y, _, is_valid = simulate(data_key, model, model.draw_prior(prior_key), redraw=False)
        return jnp.where(is_valid, compute_summaries(y), jnp.nan)

    def regenerate_params(key: Array) -> Params:
        prior_key = jax.random.split(key)[0]  # as in `simulate_summaries`
        return model.draw_prior(prior_key)

    observed = compute_summaries(model.y)
    keys = jax.random.split(key, settings.num_simulations)
    as_count(len(keys) * len(observed), "the number of simulated summaries", 1, _MAX_TABLE_ELEMENTS)
    max_array_size = get_max_array_size(jax.make_jaxpr(simulate_summaries)(key).jaxpr)
    chunk_size = max(_CHUNK_ELEMENTS // max_array_size, 1)
    simulated = map_draws(simulate_summaries, keys, chunk_size=chunk_size)

    is_finite = jnp.isfinite(simulated).all(1, keepdims=True)
    scale = _compute_robust_scale(jnp.where(is_finite, simulated, jnp.nan)[:_NUM_SCALE_SIMULATIONS])
    squared_distances = (((simulated - observed) / scale) ** 2).sum(1)
    squared_distances = jnp.where(is_finite[:, 0], squared_distances, jnp.inf)
    _, accepted_rows = jax.lax.top_k(-squared_distances.astype(jnp.float32), num_accepted)
    accepted_rows = jnp.sort(accepted_rows)  # so that the order does not depend on the distance
    values = model.drop_discrete_latents(jax.vmap(regenerate_params)(keys[accepted_rows]))

    values, is_bias_negligible = correct_draws(values, simulated[accepted_rows] - observed)
    status = flag_status(~is_bias_negligible | ~is_finite[accepted_rows].all(), Status.LOOSE_ABC)
    weights = jnp.ones(num_accepted, simulated.dtype)
    return WeightedDraws(
        values=values,
        log_likelihood=jnp.nan * weights,
        weights=weights,
        ess=weights.sum(),
        status=status,
        engine=jnp.uint8(settings.code),
    )


def _compute_robust_scale(summaries: Array) -> Array:
    """Compute each column's median nonzero absolute deviation, or 1 for a constant column.

    The tail of a vague prior would inflate a scale that is based on a mean.
    """
    deviations = jnp.abs(summaries - jnp.nanmedian(summaries, 0))
    scale = jnp.nanmedian(jnp.where(deviations > 0, deviations, jnp.nan), 0)
    return jnp.where(scale > 0, scale, 1)
