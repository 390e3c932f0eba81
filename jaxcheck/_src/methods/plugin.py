"""The plug-in p-value, also called the parametric bootstrap."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.draws import as_single_draw, get_first_draw
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.transforms import UnconstrainedSpace
from jaxcheck._src.core.types import Params
from jaxcheck._src.inference.global_search import SearchResult, search_modes
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.limits import get_unconstrained_dimension
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.optimize import (
    GaussianApproximation,
    LogDensity,
    maximize_lbfgs,
    validate_dimension,
)
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import Tails

_NUM_POSTERIOR_CANDIDATES = 16  # posterior draws among which the initial point is chosen

# Without a posterior: random points that are evaluated, and local searches from the best of them.
_NUM_RANDOM_CANDIDATES = 256
_NUM_LOCAL_SEARCHES = 8

_NUM_GLOBAL_STARTS = 64
_NUM_GLOBAL_STEPS = 4096

_LOG_LIKELIHOOD_TOLERANCE = 0.1  # local maxima that differ by less count as the same


class MaximumLikelihood(NamedTuple):
    """The outcome of `maximize_likelihood`.

    Attributes:
        space: The unconstrained coordinates.
        log_likelihood: The log likelihood as a function of those coordinates.
        mode: The best maximum, with its curvature.
        is_converged: Whether the local searches agree on that maximum.
    """

    space: UnconstrainedSpace
    log_likelihood: LogDensity
    mode: GaussianApproximation
    is_converged: Array


class PluginMethod(Method):
    """The tail probability at the maximum likelihood estimate. Asymptotically conservative."""

    name = "plugin"
    title = "Plug-in check at the maximum likelihood estimate"
    is_conservative = True
    accepts_params = True
    supports_bundles = True

    def needs_posterior(self, model: Model) -> bool:
        return False

    def validate_limits(self, context: CheckContext) -> None:
        validate_dimension(get_unconstrained_dimension(context.model))

    def compute_tails(self, context: CheckContext) -> Tails:
        estimate = maximize_likelihood(context)
        params, _ = estimate.space.constrain(estimate.mode.position)
        tails = ReplicateSimulator(context, params).estimate_at_params(params)
        return tails.with_status(flag_status(~estimate.is_converged, Status.NO_OPTIMUM))


def maximize_likelihood(context: CheckContext) -> MaximumLikelihood:
    """Find the maximum likelihood estimate.

    The search starts from `params`, else from the posterior draw of highest likelihood, else from
    several random points, of which a majority must agree. If the likelihood has many local maxima,
    a global search supplies the best initial point.
    """
    model = context.model
    model.require_available("maximum_likelihood")
    candidates = model.drop_discrete_latents(_draw_candidates(context))
    space = UnconstrainedSpace(model, get_first_draw(candidates))

    @jax.jit
    def log_likelihood(position: Array) -> Array:
        params, _ = space.constrain(position)
        value = model.total_log_likelihood(params)
        return jnp.where(value < jnp.inf, value, -jnp.inf)

    points = jax.vmap(space.unconstrain)(candidates)
    simulator = ReplicateSimulator(context, get_first_draw(candidates))

    def evaluate_points(points: Array) -> Array:
        return simulator.map(log_likelihood, points)

    def select_best_points(points: Array, count: int) -> Array:
        _, indices = jax.lax.top_k(evaluate_points(points), count)
        return points[indices]

    if context.params is not None or context.has_posterior:
        starts = select_best_points(points, 1)
        is_multimodal = jnp.bool_(False)
    else:
        key = jax.random.fold_in(context.key, RandomStream.STARTS)
        points = jnp.concatenate([points, _draw_multiscale_points(key, space.size)])
        starts = select_best_points(points, _NUM_LOCAL_SEARCHES)
        search = _search_globally(evaluate_points, points, starts)
        starts = starts.at[0].set(search.best_point)
        is_multimodal = search.is_multimodal
    modes = jax.lax.map(lambda start: maximize_lbfgs(log_likelihood, start), starts)
    maxima = jax.vmap(log_likelihood)(modes.position)

    is_best = modes.converged & (maxima > maxima.max() - _LOG_LIKELIHOOD_TOLERANCE)
    has_majority = 2 * is_best.sum() > modes.converged.sum()
    is_converged = has_majority | (is_multimodal & is_best[0])
    best_index = jnp.lexsort((maxima, is_best))[-1]
    best_mode = jax.tree.map(lambda x: x[best_index], modes)
    return MaximumLikelihood(space, log_likelihood, best_mode, is_converged)


def _draw_candidates(context: CheckContext) -> Params:
    """Draw candidates for the initial point from the most informative source available."""
    model = context.model
    if context.params is not None:
        params = as_single_draw(model, context.params, "params")
        return {name: x[None] for name, x in params.items()}
    if context.has_posterior:
        return context.select_draws(_NUM_POSTERIOR_CANDIDATES)
    if model.sample_prior is not None:
        keys = context.make_keys(RandomStream.PARAMETERS, _NUM_RANDOM_CANDIDATES)
        return jax.vmap(model.draw_prior)(keys)
    return {name: jnp.ones((1, *shape)) for name, shape in model.require("shapes").items()}


def _search_globally(
    evaluate_points: Callable[[Array], Array], points: Array, best_points: Array
) -> SearchResult:
    """Run the global search from `best_points` and an evenly spaced subset of `points`."""

    def evaluate_density_and_likelihood(points: Array) -> tuple[Array, Array]:
        log_likelihoods = evaluate_points(points).astype(points.dtype)
        return log_likelihoods, log_likelihoods

    count = _NUM_GLOBAL_STARTS - len(best_points)
    starts = jnp.concatenate([best_points, points[np.arange(count) * len(points) // count]])
    return search_modes(evaluate_density_and_likelihood, starts, num_steps=_NUM_GLOBAL_STEPS)


def _draw_multiscale_points(key: Array, dimension: int) -> Array:
    """Draw normal points whose scales are log-uniform between 0.1 and 1,000."""
    scale_key, normal_key = jax.random.split(key)
    scales = 10 ** jax.random.uniform(scale_key, (_NUM_RANDOM_CANDIDATES, 1), minval=-1, maxval=3)
    return scales * jax.random.normal(normal_key, (_NUM_RANDOM_CANDIDATES, dimension))
