"""The score-adjusted p-value, which is calibrated without a refit or a density."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxcheck._src.core.device_config import materialize
from jaxcheck._src.core.draws import get_first_draw
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.status import MIN_ESS, Status, flag_status
from jaxcheck._src.core.types import Data, Params, as_float, is_discrete
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.linalg import compute_inverse_root, matmul
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import (
    COMPARISON_VALUES,
    Reference,
    Tails,
    compute_poisson_upper_limit,
)
from jaxcheck._src.simulation.replicates import simulate

_TARGET_POSTERIOR_DRAWS = 64
_MIN_POSTERIOR_DRAWS = 8

# Replicates at each posterior draw, for each regressor.
_TARGET_REPLICATES_PER_SCORE = 10
_MIN_REPLICATES_PER_SCORE = 4

_MIN_TAIL_COUNT = 5  # with fewer replicates in the smaller tail, only a bound is reported

_RIDGE_PENALTY = 1e-4

_MIN_SCALE = 1e-6  # a standard deviation or variance of normalised values that counts as 0

_MAX_NONFINITE_FRACTION = 0.01  # of the score vectors

# The prior conflicts with the data if a smaller fraction of the replicates have a score whose
# Mahalanobis norm is at least that of the data.
_CONFLICT_LEVEL = 0.002

_MAX_R_SQUARED = 0.98  # above this, the quantity only restates the fit


class _RegressionPlan(NamedTuple):
    replicates_per_draw: int
    adjusted_names: list[str]  # the parameters whose scores are regressors


class _Adjustment(NamedTuple):
    """The regression at one posterior draw."""

    signs: Array  # of each adjusted replicate minus the data; 0 for a tie
    replicated: Array  # each replicate's value, adjusted to the data's score
    r_squared: Array


class ScoreMethod(Method):
    """The tail probability of the quantity minus its regression on the likelihood's gradient.

    At each of some posterior draws the data and their replicates are exchangeable, so the data's
    rank is uniform over the prior. The regression removes, to first order, all that depends on the
    draw, so the mean of these ranks is nearly uniform too.
    """

    name = "score"
    title = "Score-adjusted predictive check"
    supports_bundles = True

    def compute_tails(self, context: CheckContext) -> Tails:
        model = context.model
        model.require("log_likelihood")
        example = get_first_draw(context.select_draws(1))
        if missing := [name for name in model.backend.redrawn if name not in example]:
            raise ValueError(f"method='score' needs posterior draws of the redrawn sites {missing}")
        plan = _plan_regression(model, example, context.num_draws)
        simulator = ReplicateSimulator(context, example)
        values, scores = _simulate_values_and_scores(context, simulator, plan)

        nonfinite_fraction = (~jnp.isfinite(scores)).any(2).mean()
        status = flag_status(nonfinite_fraction > _MAX_NONFINITE_FRACTION, Status.NO_GRADIENT)
        scores = jax.vmap(_whiten_scores)(_standardize(scores, axis=1).astype(values.dtype))
        tails = simulator.map_members(functools.partial(_estimate_tails, context, scores), values)
        # Data with an extreme score have high leverage, so the regression would hide their misfit.
        squared_norms = (scores**2).sum(2)
        has_conflict = (squared_norms[:, 1:] >= squared_norms[:, :1]).mean() < _CONFLICT_LEVEL
        status |= context.get_posterior_status()
        return tails.with_status(status | flag_status(has_conflict, Status.PRIOR_CONFLICT))

    def get_notes(self, context: CheckContext) -> tuple[str, ...]:
        example = jax.eval_shape(lambda: get_first_draw(context.select_draws(1)))
        plan = _plan_regression(context.model, example, context.num_draws)
        unadjusted = [name for name in example if name not in plan.adjusted_names]
        notes = super().get_notes(context)
        if not unadjusted:
            return notes
        caveat = f"Not adjusted for {', '.join(unadjusted)}, so the p-value is conservative."
        return (caveat, *notes)


def _plan_regression(model: Model, example: Params, num_draws: int) -> _RegressionPlan:
    """Choose the replicates per draw, and as many parameters as they allow, smallest first."""
    sizes = {
        name: example[name].size
        for name in sorted(example)
        if name not in model.backend.redrawn and not is_discrete(example[name])
    }
    target_count = min(
        _TARGET_REPLICATES_PER_SCORE * sum(sizes.values()), num_draws // _MIN_POSTERIOR_DRAWS
    )
    replicates_per_draw = max(num_draws // _TARGET_POSTERIOR_DRAWS, target_count, MIN_ESS)
    remaining_regressors = replicates_per_draw // _MIN_REPLICATES_PER_SCORE
    adjusted_names = []
    for name in sorted(sizes, key=sizes.__getitem__):
        remaining_regressors -= sizes[name]
        if remaining_regressors >= 0:
            adjusted_names.append(name)
    return _RegressionPlan(replicates_per_draw, adjusted_names)


def _simulate_values_and_scores(
    context: CheckContext, simulator: ReplicateSimulator, plan: _RegressionPlan
) -> tuple[Array, Array]:
    """Return the quantity and the score, with leading axes (draws, 1 + replicates), data first."""
    model = context.model
    draw_count = max(context.num_draws // plan.replicates_per_draw, _MIN_POSTERIOR_DRAWS)
    dataset_count = plan.replicates_per_draw + 1

    def evaluate_dataset(params: Params, key: Array, is_observed: Array) -> tuple[Array, Array]:
        # The data replace one replicate, so that the quantity and the score are compiled once.
        def select_leaf(observed: Array, simulated: Array) -> Array:
            if observed is simulated:
                return simulated
            return jnp.where(is_observed, observed, simulated)

        y, redrawn_params, is_valid = simulate(key, model, params)
        y, params = jax.tree.map(select_leaf, (model.y, params), (y, redrawn_params))
        y = materialize(y)
        value = as_float(simulator.evaluate_dataset(y, params))
        value = jnp.where(is_valid | is_observed, value, jnp.nan)
        return value, _compute_score(model, y, params, plan.adjusted_names)

    def evaluate_draw(keys: Array, params: Params) -> tuple[Array, Array]:
        is_observed = jnp.arange(dataset_count) == 0
        return simulator.map(functools.partial(evaluate_dataset, params), keys, is_observed)

    keys = context.make_keys(RandomStream.REPLICATES, draw_count * dataset_count)
    rows = (keys.reshape(draw_count, -1), context.select_draws(draw_count))
    return jax.lax.map(lambda row: evaluate_draw(*row), rows)


def _compute_score(model: Model, y: Data, params: Params, names: list[str]) -> Array:
    """Differentiate the log density of the data and the redrawn sites in the named parameters."""
    if not names:
        return jnp.zeros(1)

    def compute_log_density(adjusted_params: Params) -> Array:
        all_params = params | adjusted_params
        likelihood_terms = model.pointwise_log_likelihood(y, all_params)
        redrawn_terms = model.compute_redrawn_log_density(y, all_params)
        terms = jax.tree.leaves((likelihood_terms, redrawn_terms))
        return jnp.asarray(sum(jnp.sum(x) for x in terms))

    gradient = jax.grad(compute_log_density)({name: params[name] for name in names})
    return jnp.concatenate([x.ravel() for x in gradient.values()])


def _standardize(x: Array, axis: int) -> Array:
    """Scale to mean 0 and variance 1. A constant gives 0, and a non-finite value counts as 0."""
    x = jnp.where(jnp.isfinite(x), x, 0)
    x -= x.min(axis, keepdims=True)
    x /= jnp.maximum(x.max(axis, keepdims=True), jnp.finfo(x.dtype).tiny)  # squares could overflow
    x -= x.mean(axis, keepdims=True)
    return x / jnp.maximum(jnp.sqrt((x**2).mean(axis, keepdims=True)), _MIN_SCALE)


def _whiten_scores(scores: Array) -> Array:
    """Orthonormalise the columns, shrinking the directions that have almost no variance."""
    ridge = _RIDGE_PENALTY * len(scores) * jnp.eye(scores.shape[1], dtype=scores.dtype)
    return matmul(scores, compute_inverse_root(matmul(scores.T, scores) + ridge).T)


def _estimate_tails(
    context: CheckContext, scores: Array, simulator: ReplicateSimulator, values: Array
) -> Tails:
    """Estimate the tails from `values` of shape (draws, 1 + replicates), with the data first."""
    observed = values[:, :1]
    replicated = values[:, 1:]
    unadjusted = simulator.compare(replicated, jnp.broadcast_to(observed, replicated.shape))
    adjustment = jax.vmap(_adjust_replicates)(scores, values, unadjusted == 0)
    # Near-ties, which `compare` marks by ±0.5, stay marked; `0 * x` propagates NaN.
    is_near_tie = jnp.abs(unadjusted) == 0.5
    comparisons = jnp.where(is_near_tie, adjustment.signs / 2, adjustment.signs) + 0 * unadjusted
    counts = [((comparisons == value) + 0 * comparisons).sum(1) for value in COMPARISON_VALUES]
    ess = jnp.asarray(comparisons.size, comparisons.dtype)
    tails = context.compute_tails_from_counts(jnp.stack(counts, 1), ess=ess)
    if not context.is_batched:
        tails = _bound_rare_tail(tails)
    r_squared = adjustment.r_squared.mean()
    tails = tails.with_status(flag_status(r_squared > _MAX_R_SQUARED, Status.SUFFICIENT))
    tails = tails._replace(rho=r_squared)
    return simulator.finalize_tails(tails, observed, Reference(observed, adjustment.replicated))


def _bound_rare_tail(tails: Tails) -> Tails:
    """Replace a tail with too few replicates for one significant digit by its upper limit."""
    tail_count = tails.smaller * tails.ess
    is_rare = ~tails.is_bound & (tail_count < _MIN_TAIL_COUNT - 0.5)
    upper_limit = compute_poisson_upper_limit(tail_count) / tails.ess
    is_upper_smaller = tails.upper <= tails.lower
    return tails._replace(
        upper=jnp.where(is_rare & is_upper_smaller, upper_limit, tails.upper),
        lower=jnp.where(is_rare & ~is_upper_smaller, upper_limit, tails.lower),
        is_bound=tails.is_bound | is_rare,
    )


def _adjust_replicates(scores: Array, values: Array, is_tied: Array) -> _Adjustment:
    """Regress `values` on the whitened `scores`, and move each replicate to the data's score."""
    values = values.at[1:].set(jnp.where(is_tied, values[0], values[1:]))
    sorted_values = jnp.sort(values)
    doubled_ranks = sum(jnp.searchsorted(sorted_values, values, side) for side in ("left", "right"))
    # Normal scores keep a value near a boundary extreme; standardised values keep an outlier so.
    normal_scores = ndtri(jnp.asarray(doubled_ranks / (2 * len(values)), values.dtype))
    response = normal_scores + _standardize(values, 0)
    predicted = matmul(scores, matmul(response, scores))
    adjusted = (response - predicted + predicted[0])[1:]

    upper_margin, lower_margin = _compute_tie_margins(response[1:] - response[0], is_tied)
    differences = adjusted - response[0]
    signs = jnp.where(differences > upper_margin, 1, jnp.where(differences < -lower_margin, -1, 0))
    variance = response.var()
    r_squared = jnp.where(variance > _MIN_SCALE, 1 - (response - predicted).var() / variance, 0)
    replicated = jnp.interp(adjusted, jnp.sort(response), sorted_values)
    replicated = jnp.where((values == values.round()).all(), replicated.round(), replicated)
    return _Adjustment(signs.astype(values.dtype), replicated, r_squared)


def _compute_tie_margins(differences: Array, is_tied: Array) -> tuple[Array, Array]:
    """Return the continuity corrections above and below the data's value.

    On a lattice, a replicate ties with the data until the adjustment moves it halfway to the next
    value. A side with no next value takes the other side's margin. Without ties both are 0.
    """

    def compute_half_step(sign: int) -> Array:
        return jnp.where(sign * differences > 0, sign * differences, jnp.inf).min() / 2

    def select_margin(half_step: Array, fallback: Array) -> Array:
        return jnp.where(is_tied.any(), jnp.where(half_step < jnp.inf, half_step, fallback), 0)

    above = compute_half_step(1)
    below = compute_half_step(-1)
    return select_margin(above, below), select_margin(below, above)
