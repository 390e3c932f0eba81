"""The posterior predictive p-value, ranked among those of refitted replicates.

Sources: Hjort, Dahl and Steinbakk (2006); Paganin and de Valpine (2025).
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from jaxcheck._src.core.conversion import as_count
from jaxcheck._src.core.device_config import get_batch_size
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.outcomes import FAILED_OUTCOME
from jaxcheck._src.core.quantities import Bundle
from jaxcheck._src.core.status import FATAL, MIN_ESS, Status, flag_status
from jaxcheck._src.core.types import Params
from jaxcheck._src.inference.base import count_outcomes
from jaxcheck._src.inference.interface import Engine
from jaxcheck._src.inference.mode_seeking import create_known_modes
from jaxcheck._src.inference.registry import DEFAULT_ENGINE
from jaxcheck._src.inference.target import Target
from jaxcheck._src.methods.base import CheckContext, PyTree, RefitPlan
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.options import MAX_DRAWS, CheckOptions, get_default_num_draws
from jaxcheck._src.methods.predictive import compute_posterior_tails
from jaxcheck._src.numerics.control_flow import retry_failed_rows
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import Reference, Tails, compute_poisson_upper_limit
from jaxcheck._src.results.result import Result
from jaxcheck._src.simulation.replicates import simulate

_MAX_REFITS = 10**6
_MAX_REFINEMENT_REFITS = 20_000  # when `check_many` repeats a check that gave a bound
_MIN_DEFAULT_REFITS = 500
_DEFAULT_BATCHED_REFITS = 200
_DEFAULT_DRAWS_PER_REFIT = 400
_REPLICATES_PER_DEFAULT_REFIT = 20
_NOISY_REFIT_DRAW_FACTOR = 8  # multiplies the draws of each refit after `NOISY_REFITS`

# Batch means over consecutive posterior draws account for their autocorrelation.
_NUM_BATCH_MEANS = 50

_MAX_FAILED_FRACTION = 0.01  # of the refits
_MAX_NOISE_FRACTION = 0.3  # of the variance between refits that is Monte Carlo error
_BOUND_MARGIN = 3  # standard errors of the data's own p-value that a bound allows for
_MIN_ANGLE_ERROR = 1e-6  # a divisor


class _Refit(NamedTuple):
    """A refit's posterior p-value on the arcsine scale, where its error is nearly normal."""

    angle: Array
    error: Array
    outcome: Array
    known_modes: Array | None = None  # of the fit, for the next engine


class CalibratedMethod(Method):
    """The fraction of replicates whose own posterior p-value is as small as that of the data.

    Monte Carlo error in the refits spreads their p-values out and biases this fraction. Adding
    the same error again, analytically, measures the bias. It is removed, and also added to `mcse`.
    """

    name = "calibrated"
    title = "Calibrated posterior predictive check"
    option_names = ("num_refits", "refit_draws", "refit_from")
    supports_bundles = True

    def configure_context(self, context: CheckContext, options: CheckOptions) -> CheckContext:
        model = context.model
        model.require_available("new_data")
        num_refits = options.num_refits
        if num_refits is None:
            num_refits = (
                _DEFAULT_BATCHED_REFITS if context.is_batched else _get_default_refits(model)
            )
        num_refits = as_count(num_refits, "num_refits", MIN_ESS, _MAX_REFITS)
        num_draws = _DEFAULT_DRAWS_PER_REFIT if options.refit_draws is None else options.refit_draws
        plan = RefitPlan(
            num_refits=_NUM_BATCH_MEANS * math.ceil(num_refits / _NUM_BATCH_MEANS),
            num_draws=as_count(num_draws, "refit_draws", MIN_ESS, MAX_DRAWS),
            source=options.refit_from or "posterior",
        )
        return replace(context, refits=plan)

    def compute_tails(self, context: CheckContext) -> Tails:
        context = replace(context, ties="mid")  # one ordering then serves both tails
        observed = compute_posterior_tails(context)
        refits = _refit_replicates(context, observed.upper.shape)
        if isinstance(context.quantity, Bundle):
            member_axes: PyTree = dict(angle=1, error=1, outcome=None, known_modes=None)
            tails = jax.vmap(_rank_among_refits, (0, _Refit(**member_axes)))(observed, refits)
        else:
            tails = _rank_among_refits(observed, refits)
        return tails._replace(
            fits=None
            if context.fit is not None
            else count_outcomes(refits.outcome, context.outcome_codes),
            reference=None if context.is_batched else tails.reference,
        )

    def escalate_context(
        self, context: CheckContext, options: CheckOptions, result: Result
    ) -> CheckContext | None:
        """Increase the draws of each refit if they were too noisy, unless the user set them."""
        if options.refit_draws is not None or result.status != Status.NOISY_REFITS:
            return None
        plan = _get_plan(context)
        num_draws = _NOISY_REFIT_DRAW_FACTOR * plan.num_draws
        return replace(context, refits=plan._replace(num_draws=num_draws))

    def increase_simulations(self, context: CheckContext, factor: float) -> CheckContext | None:
        plan = _get_plan(context)
        plan = plan._replace(
            num_refits=min(plan.num_refits * math.ceil(factor), _MAX_REFITS),
            num_draws=math.ceil(plan.num_draws * factor**0.5),  # the bias falls as 1 / num_draws
        )
        return super().increase_simulations(replace(context, refits=plan), factor)

    def refine_bound(
        self, model: Model, options: CheckOptions, required_count: int
    ) -> CheckOptions | None:
        assert options.num_draws is not None
        if options.num_refits is not None or required_count <= _get_default_refits(model):
            return None
        return replace(
            options,
            num_draws=max(required_count, options.num_draws),
            num_refits=min(required_count, _MAX_REFINEMENT_REFITS),
        )


def _get_default_refits(model: Model) -> int:
    """Return the refit count of a single check: 2,000, falling to 500 for large datasets."""
    return max(get_default_num_draws(model) // _REPLICATES_PER_DEFAULT_REFIT, _MIN_DEFAULT_REFITS)


def _get_plan(context: CheckContext) -> RefitPlan:
    assert context.refits is not None
    return context.refits


def _average_valid(values: Array, is_valid: Array) -> Array:
    return jnp.where(is_valid, values, 0).sum() / is_valid.sum()


def _rank_among_refits(observed: Tails, refits: _Refit) -> Tails:
    """Compute the tails of the data's posterior p-value among those of the refits."""
    angle, error = _transform_to_arcsine(observed, 0, bound_fraction=1)
    is_valid = ~_has_failed(refits) & ~jnp.isnan(refits.angle)
    failed_fraction = 1 - is_valid.mean(dtype=angle.dtype)
    valid_count = is_valid.sum()
    average = functools.partial(_average_valid, is_valid=is_valid)

    is_upper_smaller = average(refits.angle <= angle) <= 0.5
    margins = jnp.where(is_upper_smaller, 1, -1) * (angle - refits.angle)  # >= 0 in that tail
    raw_tail = average(margins >= 0)
    tail, mcse = _correct_noise_bias(raw_tail, margins, error, refits.error, is_valid)
    mcse += failed_fraction  # a refit that failed could lie on either side

    # The error of the data's own p-value can move it past every refit, so a bound allows for that.
    is_bound = observed.is_bound | (raw_tail == 0)
    widened_tail = average(margins + _BOUND_MARGIN * error >= 0)
    upper_limit = compute_poisson_upper_limit(widened_tail * valid_count) / valid_count
    tail = jnp.where(is_bound, jnp.minimum(upper_limit + failed_fraction, 1), tail)
    larger_tail = jnp.where(is_bound, 1, 1 - tail)

    refit_variance = average((refits.angle - average(refits.angle)) ** 2)
    noise_variance = average(refits.error**2) + error**2
    is_noisy = (noise_variance > _MAX_NOISE_FRACTION * refit_variance) & (widened_tail > 0)
    status = flag_status(failed_fraction > _MAX_FAILED_FRACTION, Status.BAD_FIT)
    status |= flag_status(is_noisy, Status.NOISY_REFITS)
    nan_or_zero = 0 * (observed.upper + raw_tail)
    refit_p_values = jnp.where(is_valid, jnp.sin(refits.angle) ** 2, jnp.nan)
    return Tails(
        upper=jnp.where(is_upper_smaller, tail, larger_tail) + nan_or_zero,
        lower=jnp.where(is_upper_smaller, larger_tail, tail) + nan_or_zero,
        mcse=jnp.where(is_bound, tail / 3, mcse) + nan_or_zero,
        ess=valid_count.astype(angle.dtype),
        is_bound=is_bound & ~jnp.isnan(nan_or_zero),
        status=observed.status | status | flag_status(refit_variance == 0, Status.ALL_TIED),
        pareto_k=observed.pareto_k,
        reference=Reference(jnp.sin(angle) ** 2, refit_p_values).thin(),
    )


def _correct_noise_bias(
    raw_tail: Array, margins: Array, observed_error: Array, refit_errors: Array, is_valid: Array
) -> tuple[Array, Array]:
    """Extrapolate the smaller tail to refits without Monte Carlo error.

    With their error variance doubled, the tail is the mean of Φ(margins / refit_errors).
    Log-linear extrapolation to no error gives `raw_tail**2` divided by that mean.

    Returns:
        The corrected tail, and its standard error. That includes the size of the correction and
        the effect of the error in the data's own p-value.
    """
    average = functools.partial(_average_valid, is_valid=is_valid)

    def smooth_indicators(shift: Array | float) -> Array:
        return ndtr((margins + shift) / refit_errors)

    smoothed = smooth_indicators(0)
    tail = jnp.where(raw_tail > 0, raw_tail**2 / average(smoothed), 0)
    tail = tail.clip(max=0.5).astype(observed_error.dtype)
    influences = 2 * (margins >= 0) - smoothed
    influences = jnp.where(is_valid, influences - average(influences), 0)
    batch_sums = influences.reshape(_NUM_BATCH_MEANS, -1).sum(1)
    sum_variance = jnp.maximum((influences**2).sum(), (batch_sums**2).sum())
    sensitivity = (
        average(smooth_indicators(observed_error) - smooth_indicators(-observed_error)) / 2
    )
    variance = sum_variance / is_valid.sum() ** 2 + (tail - raw_tail) ** 2 + sensitivity**2
    return tail, jnp.sqrt(variance)


def _transform_to_arcsine(
    tails: Tails, dither: Array | float, *, bound_fraction: float
) -> tuple[Array, Array]:
    """Return arcsin √(upper + dither) and its error. A bound counts as `bound_fraction` of it."""
    smaller = jnp.where(tails.is_bound, bound_fraction * tails.smaller, tails.smaller)
    relative_error = jnp.where(
        tails.is_bound, tails.ess**-0.5, tails.mcse / (smaller * (1 - smaller)) ** 0.5
    )
    upper = jnp.where(tails.upper <= tails.lower, smaller, 1 - smaller) + dither
    return jnp.arcsin(upper.clip(0, 1) ** 0.5), jnp.maximum(relative_error / 2, _MIN_ANGLE_ERROR)


def _refit_replicates(context: CheckContext, member_shape: tuple[int, ...]) -> _Refit:
    """Refit the replicates with each engine in turn, wherever the engines before it failed."""
    model = context.model
    plan = _get_plan(context)
    count = plan.num_refits
    if plan.source == "prior":
        params = jax.vmap(model.draw_prior)(context.make_keys(RandomStream.PARAMETERS, count))
    else:
        params = context.select_draws(count)
    zeros = jnp.zeros((count, *member_shape))
    refits = _Refit(zeros, zeros, jnp.full(count, FAILED_OUTCOME, jnp.uint8))
    engines = context.engines if context.fit is None else (DEFAULT_ENGINE,)
    for engine in engines:
        elements_per_refit = 2 * plan.num_draws * model.size
        batch_size = get_batch_size(elements_per_refit, engine.cpu_batch_size, count)
        inputs = (context.make_keys(RandomStream.REFITS, count), params, refits.known_modes)
        if refits.known_modes is None and len(engines) > 1:
            refits = refits._replace(known_modes=create_known_modes(Target(model), count))
        # After this many failures of the slowest engine, the result is unreliable in any case.
        max_failures = int(_MAX_FAILED_FRACTION * count) if engine.is_last_resort else count
        refit = functools.partial(_refit_replicate, context, engine)
        refits = retry_failed_rows(
            _has_failed, refit, inputs, refits, batch_size=batch_size, max_failures=max_failures
        )
    return refits


def _has_failed(refits: _Refit) -> Array:
    return refits.outcome == FAILED_OUTCOME


def _refit_replicate(
    context: CheckContext, engine: Engine, key: Array, params: Params, known_modes: Array | None
) -> _Refit:
    """Simulate one replicate at `params`, fit it, and compute its posterior p-value."""
    num_draws = _get_plan(context).num_draws
    data_key, dither_key, fit_key = jax.random.split(key, 3)
    y, _, is_valid = simulate(data_key, context.model, context.model.drop_discrete_latents(params))
    model = context.model.with_data(jax.lax.optimization_barrier(y))
    refit_context = context.for_model(
        fit_key, model, num_draws=num_draws, engines=(engine,), is_batched=True
    ).with_posterior(known_modes)
    tails = compute_posterior_tails(refit_context)
    # Unweighted p-values are multiples of 1 / num_draws; a threshold between two would be biased.
    dither = (jax.random.uniform(dither_key) - 0.5) / num_draws * (tails.mcse > 0)
    angle, error = _transform_to_arcsine(tails, dither, bound_fraction=0)

    fit = refit_context.weighted_draws
    has_p_value = is_valid & ((tails.status & int(FATAL)) == 0).any()
    outcome = jnp.where(has_p_value, 0 if fit is None else fit.outcome, FAILED_OUTCOME)
    if fit is not None and len(context.engines) > 1:
        known_modes = fit.known_modes
    return _Refit(angle.astype(float), error.astype(float), outcome.astype(jnp.uint8), known_modes)
