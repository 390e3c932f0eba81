"""The steps that all entry points share: validate, fit, evaluate, escalate and warn."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcheck._src.api.check_context import make_check_context
from jaxcheck._src.api.input_validation import (
    diagnose_distorted_inputs,
    validate_check_inputs,
    validate_fit_precision,
)
from jaxcheck._src.core.conversion import as_key
from jaxcheck._src.core.draws import Diagnosis, Draws
from jaxcheck._src.core.model import Model, require_model
from jaxcheck._src.core.quantities import Discrepancy, Statistic, as_quantity
from jaxcheck._src.core.status import FIT_FAILED, Status, UnreliableWarning, flag_status
from jaxcheck._src.core.types import is_traced, is_tracing
from jaxcheck._src.inference.base import WeightedDraws, count_outcomes
from jaxcheck._src.inference.interface import Engine
from jaxcheck._src.inference.mode_seeking import needs_search
from jaxcheck._src.methods.base import NUM_RETAINED_DRAWS, CheckContext, PyTree
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.options import MAX_DRAWS, CheckOptions
from jaxcheck._src.methods.predictive import PosteriorMethod
from jaxcheck._src.methods.registry import (
    CheckGroup,
    get_method,
    group_checks,
    resolve_method,
    validate_options,
    validate_params_option,
)
from jaxcheck._src.numerics.tail_probability import Tails
from jaxcheck._src.results.result import Result
from jaxcheck._src.runtime.batching import BatchProgram
from jaxcheck._src.runtime.compilation import run_compiled
from jaxcheck._src.runtime.runner import BatchRunner
from jaxcheck._src.validation.captures import clear_stale_traces
from jaxcheck._src.validation.precision import compute_in_sufficient_precision

StatisticLike = Statistic | Discrepancy | Callable[..., ArrayLike]

POSTERIOR_METHOD = get_method(PosteriorMethod.name)

_SOURCE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"

# To reach `precision`, the simulations grow by (mcse / precision)² times a margin, within limits.
_GROWTH_MARGIN = 1.3
_MIN_GROWTH = 2
_MAX_GROWTH = 64


def warn_unreliable(message: str) -> None:
    """Issue an `UnreliableWarning`, attributed to the first caller outside jaxcheck."""
    warnings.warn(message, UnreliableWarning, skip_file_prefixes=(_SOURCE_DIRECTORY,))


# Validation.


def select_methods[Name](
    method_name: str, quantities: Mapping[Name, Statistic | Discrepancy], options: CheckOptions
) -> dict[Name, Method]:
    """Resolve each quantity's method, and validate the options that need no model."""
    methods = {name: resolve_method(method_name, quantity) for name, quantity in quantities.items()}
    validate_options(methods.values(), options)
    validate_params_option(methods.values(), options)
    return methods


def add_diagnosis(result: Result, diagnosis: Diagnosis, context: CheckContext) -> Result:
    """Add the diagnosis of the user's posterior to each part of `result` that depends on it."""
    if result.posterior is not None:
        result = replace(result, posterior=add_diagnosis(result.posterior, diagnosis, context))
    if not get_method(result.method).needs_posterior(context.model):
        return result
    # Draws carry their own status into a method, but the user's `fit` cannot.
    return replace(
        result,
        status=result.status if context.fit is None else result.status | int(diagnosis.status),
        notes=result.notes + diagnosis.notes,
        details=result.details + diagnosis.details,
        measurements=result.measurements + diagnosis.measurements,
    )


# Fitting, with engine fallback on the host.


def needs_fit(method: Method, context: CheckContext, draws: Draws | None) -> bool:
    """Return whether an engine has to fit the whole dataset."""
    return method.needs_full_fit(context.model) and draws is None and context.fit is None


def has_failed_fit(status: ArrayLike) -> np.ndarray:
    """Test, for each status, whether it reports a failure that another engine may overcome."""
    return np.asarray(status) & int(FIT_FAILED) != 0


def fit_with_engine(
    engine: Engine,
    context: CheckContext,
    key: Array,
    model: Model,
    failed_fit: WeightedDraws | None,
    *,
    skips_search: bool = False,
) -> WeightedDraws:
    """Make the fit that `compute_result` would make with `engine`, after any `failed_fit`."""
    known_modes = None if failed_fit is None else failed_fit.known_modes
    context = context.for_model(key, model, engines=(engine,))
    fit = context.with_posterior(known_modes, skips_search=skips_search).weighted_draws
    assert fit is not None
    return fit


def fit_with_fallback(
    method: Method, context: CheckContext, draws: Draws | None
) -> tuple[WeightedDraws | None, tuple[Engine, ...]]:
    """Fit one dataset with each engine in turn, until one succeeds.

    A later engine, and the global search for modes, are compiled only when they are needed.

    Returns:
        The fit, or None if the method needs none; and the engines from the one that succeeded
        onwards, or all engines if none did.
    """
    if not needs_fit(method, context, draws):
        return None, context.engines
    fit = None
    for index, engine in enumerate(context.engines):
        fit = _run_engine(engine, context, fit)
        if is_traced(fit):
            return fit, context.engines[index:]
        validate_fit_precision(context.model, fit)
        if not has_failed_fit(fit.status):
            return fit, context.engines[index:]
    return fit, context.engines


def _run_engine(
    engine: Engine, context: CheckContext, failed_fit: WeightedDraws | None
) -> WeightedDraws:
    """Run one engine, with the global search only once a fit has detected multimodality."""

    def run_fit(*, skips_search: bool) -> WeightedDraws:
        fit_model = functools.partial(fit_with_engine, engine, context, skips_search=skips_search)
        return run_compiled(fit_model, context.key, context.model, failed_fit)

    if failed_fit is None or not needs_search(failed_fit):
        fit = run_fit(skips_search=True)
        if not (is_traced(fit) or needs_search(fit)):
            return fit
    return run_fit(skips_search=False)


def run_batch_with_fallback(
    runner: BatchRunner,
    first_batch: BatchProgram,
    engines: Sequence[Engine],
    build_retry: Callable[[tuple[Engine, ...]], BatchProgram],
    get_status: Callable[[PyTree], np.ndarray],
) -> PyTree:
    """Run a batch with the first engine, then with each later one on the rows that failed.

    Args:
        runner: Stores the results of all rows.
        first_batch: The program that uses `engines[0]`.
        engines: The engines in fallback order.
        build_retry: Builds a retry's program from the engines up to the retry's own.
        get_status: Maps the stacked results to the status bits of each row.

    Returns:
        The stacked results.
    """
    retries = [
        functools.partial(build_retry, tuple(engines[:count]))
        for count in range(2, len(engines) + 1)
    ]
    return runner.run(first_batch, retries, lambda results: has_failed_fit(get_status(results)))


# Evaluation.


def compute_result(
    method: Method,
    context: CheckContext,
    key: Array,
    model: Model,
    draws: Draws | None,
    fit: WeightedDraws | None = None,
) -> Result:
    """Compute a check, as a pure function of `key`, `model`, `draws` and `fit`."""
    context = context.for_model(key, model, posterior=draws, weighted_draws=fit)
    if needs_fit(method, context, draws):
        context = context.with_posterior()
    tails = method.compute_p_value(context)
    if context.precision is not None:
        is_imprecise = (tails.mcse > context.precision) & ~tails.is_bound
        tails = tails.with_status(flag_status(is_imprecise, Status.IMPRECISE))
    if context.weighted_draws is not None:
        inner_fits = 0 if tails.fits is None else tails.fits
        full_fit = count_outcomes(context.weighted_draws.outcome, context.outcome_codes)
        tails = tails._replace(fits=full_fit + inner_fits)
    posterior_result = _compute_posterior_result(method, context)
    notes = context.notes + method.get_notes(context)
    return _make_result(method, context, tails, posterior=posterior_result, notes=notes)


def _compute_posterior_result(method: Method, context: CheckContext) -> Result | None:
    """Compute the posterior predictive result that is reported alongside that of `method`."""
    is_reported = method.reports_posterior_result and context.includes_posterior_result
    if not (is_reported and context.has_posterior):
        return None
    draws = None
    if method.retains_posterior_draws:
        draws = context.select_shuffled_draws(NUM_RETAINED_DRAWS)
    tails = POSTERIOR_METHOD.compute_p_value(context)
    return _make_result(POSTERIOR_METHOD, context, tails, draws=draws)


def _make_result(method: Method, context: CheckContext, tails: Tails, **fields: PyTree) -> Result:
    return Result.from_tails(
        tails,
        method.name,
        outcome_names=context.outcome_codes,
        title=method.title,
        is_conservative=method.is_conservative,
        **fields,
    )


def _fit_and_evaluate(method: Method, context: CheckContext, draws: Draws | None) -> Result:
    """Fit and evaluate on the host. Inner fits start with the engine that the data needed."""
    fit, engines = fit_with_fallback(method, context, draws)
    is_failed = fit is not None and not is_traced(fit) and has_failed_fit(fit.status)
    if is_failed and context.refits is not None:
        engines = engines[:1]  # replicates of a failed fit are not worth retrying

    def evaluate_with(engines: tuple[Engine, ...]) -> Result:
        compute = functools.partial(compute_result, method, replace(context, engines=engines))
        result = run_compiled(compute, context.key, context.model, draws, fit)
        return result if is_traced(result) else jax.tree.map(np.asarray, result)

    result = evaluate_with(engines[:1])
    can_retry = context.has_inner_fits and len(engines) > 1 and not is_traced(result)
    # Any failed inner fit is retried, even if too few failed to set a status bit.
    if can_retry and result.fits["failed"]:
        return evaluate_with(engines)
    return result


# Escalation.


def _escalate_result(
    method: Method,
    context: CheckContext,
    options: CheckOptions,
    draws: Draws | None,
    result: Result,
) -> Result:
    """Repeat a check with the method's remedy, then with more simulations up to `precision`."""
    escalated = method.escalate_context(context, options, result)
    if escalated is not None:
        context = escalated
        result = _fit_and_evaluate(method, context, draws).to_host()
    while context.precision and result.status == Status.IMPRECISE:
        previous_mcse = result.mcse
        growth = _GROWTH_MARGIN * (previous_mcse / context.precision) ** 2
        growth = min(max(growth, _MIN_GROWTH), _MAX_GROWTH)
        enlarged = method.increase_simulations(context, growth)
        if enlarged is None:
            break
        context = enlarged
        result = _fit_and_evaluate(method, context, draws).to_host()
        # The error should fall as growth^(-1/2). At half that rate, the posterior draws limit it.
        if result.mcse > previous_mcse * growth**-0.25 or context.num_draws == MAX_DRAWS:
            break
    return result


# All steps, for one model.


def run_checks[Name](
    key: Array,
    model: Model,
    statistics: Mapping[Name, StatisticLike],
    posterior: object,
    method_name: str,
    options: CheckOptions,
    *,
    is_pure: bool = False,
    includes_posterior_result: bool = True,
) -> dict[Name, Result]:
    """Check each statistic of one model, without raising or warning for a status.

    Args:
        key: A random key.
        model: The model and its data.
        statistics: The test quantities by name.
        posterior: The user's posterior in any form that `check` accepts, or None.
        method_name: A registered name, or `"auto"`.
        options: The user's options.
        is_pure: Whether to skip every step that needs concrete values.
        includes_posterior_result: Whether to report the posterior predictive p-value too.

    Returns:
        The results, by the names in `statistics`.
    """
    key = as_key(key)
    model = require_model(model)
    quantities = {name: as_quantity(statistic) for name, statistic in statistics.items()}
    if not quantities:
        raise ValueError("the dict of statistics is empty; pass at least one statistic")
    groups = list(group_checks(select_methods(method_name, quantities, options), quantities))
    model.require_available("data")
    clear_stale_traces(model, quantities.values(), options.fit)

    def build_context(group: CheckGroup[Name], model: Model) -> CheckContext:
        context = make_check_context(
            key, model, group.quantity, [group.method], options, has_draws=posterior is not None
        )
        return replace(context, includes_posterior_result=includes_posterior_result)

    def run_group(group: CheckGroup[Name], model: Model) -> list[Result]:
        members = [quantities[name] for name in group.names]
        context = build_context(group, model)
        return _run_group(group.method, context, members, posterior, options, is_pure=is_pure)

    for group in groups[1:]:  # an exceeded limit raises before any group is fitted
        build_context(group, model)
    results: dict[Name, Result] = {}
    for group in groups:
        group_results = compute_in_sufficient_precision(
            functools.partial(run_group, group), model, key, posterior, vars(options)
        )
        results.update(zip(group.names, group_results, strict=True))
    return {name: results[name] for name in quantities}


def _run_group(
    method: Method,
    context: CheckContext,
    members: Sequence[Statistic | Discrepancy],
    posterior: object,
    options: CheckOptions,
    *,
    is_pure: bool,
) -> list[Result]:
    """Validate, fit, evaluate and escalate the `members` of `context.quantity`."""
    draws, diagnosis = validate_check_inputs(context, members, posterior, options.params)
    draws = method.select_latents(draws, context.model)
    inputs = (context.key, context.model, draws, context.params, context.region)
    if is_pure or is_traced(inputs) or is_tracing():
        results = compute_result(method, context, context.key, context.model, draws).split_members()
        if status := diagnose_distorted_inputs(context, draws):
            results = [replace(result, status=result.status | status) for result in results]
    else:
        results = _fit_and_evaluate(method, context, draws).split_members()
        if not is_traced(results):  # the user's functions can close over tracers
            for index, member in enumerate(members):
                member_context = replace(context, quantity=member)
                result = results[index].to_host()
                result = _escalate_result(method, member_context, options, draws, result)
                results[index] = method.diagnose_result(member_context, result)
    return [add_diagnosis(result, diagnosis, context) for result in results]
