"""The conversion of a user's options to a `CheckContext`, before anything is fitted."""

from collections.abc import Collection
from dataclasses import replace

from jax import Array

from jaxcheck._src.core.conversion import as_count, as_fraction
from jaxcheck._src.core.draws import as_single_draw
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.outcomes import extend_outcome_codes
from jaxcheck._src.core.quantities import Quantity
from jaxcheck._src.core.status import MIN_ESS
from jaxcheck._src.inference.abc import ABC
from jaxcheck._src.inference.interface import Engine
from jaxcheck._src.inference.registry import get_custom_codes, resolve_engines, select_engines
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.options import MAX_DRAWS, CheckOptions, get_default_num_draws


def make_check_context(
    key: Array,
    model: Model,
    quantity: Quantity,
    methods: Collection[Method],
    options: CheckOptions,
    *,
    has_draws: bool = False,
    is_batched: bool = False,
) -> CheckContext:
    """Validate the options against the model, and build a context without a posterior.

    Args:
        key: A random key.
        model: The model and its data.
        quantity: The test quantity.
        methods: The methods that will receive the context. Options of other methods are ignored.
        options: Options that have passed `validate_options`.
        has_draws: Whether the user gives posterior draws.
        is_batched: Whether the context serves the datasets of a calibration run.

    Raises:
        ValueError: If an option does not suit the model, or the model exceeds a method's limit.
    """
    if has_draws and options.fit is not None:
        raise ValueError("pass posterior= or fit=, not both")
    num_draws = get_default_num_draws(model) if options.num_draws is None else options.num_draws
    params = options.params
    precision = options.precision
    context = CheckContext(
        key=key,
        dataset_key=key,
        model=model,
        quantity=quantity,
        num_draws=as_count(num_draws, "num_draws", MIN_ESS, MAX_DRAWS),
        ties=options.ties,
        fit=options.fit,
        params=None if params is None else as_single_draw(model, params, "params"),
        precision=None if precision is None else as_fraction(precision, "precision"),
        is_batched=is_batched,
    )
    for method in methods:
        context = method.configure_context(context, options)
    if _needs_engine(context, methods, has_draws):
        engines = _select_engines(context, methods, options.engine)
        outcome_codes = extend_outcome_codes(get_custom_codes(engines))
        context = replace(context, engines=engines, outcome_codes=outcome_codes)
    for method in methods:
        method.validate_limits(context)
    return context


def _needs_engine(context: CheckContext, methods: Collection[Method], has_draws: bool) -> bool:
    if context.folds is not None:  # the user's `fit` cannot omit rows
        return True
    if context.fit is not None:
        return False
    lacks_draws = not has_draws and any(method.needs_posterior(context.model) for method in methods)
    return lacks_draws or context.refits is not None


def _select_engines(
    context: CheckContext, methods: Collection[Method], engine: str | ABC
) -> tuple[Engine, ...]:
    """Return the engines for the option `engine`, in fallback order."""
    model = context.model
    candidates = resolve_engines(engine)
    if not any(candidate.uses_likelihood for candidate in candidates):
        for method in methods:
            if not method.supports_abc:
                raise ValueError(
                    f"method={method.name!r} is not valid with ABC, whose draws condition only on "
                    "summaries of all the data; use 'posterior' or 'calibrated'"
                )
        model.require("sample_prior")
        return candidates
    try:
        return select_engines(model, engine)
    except ValueError as error:
        remedy = "or pass posterior= or fit="
        if context.has_inner_fits:
            remedy = "or give your own draws to a method that refits nothing, such as 'sampled'"
        if model.log_likelihood is None and model.sample_prior is not None:
            remedy = f"use engine=jaxcheck.ABC(summaries), {remedy}"
        raise ValueError(f"jaxcheck cannot fit this model: {error}. Fix that, {remedy}") from None
