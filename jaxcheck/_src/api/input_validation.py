"""The validation that an entry point applies to a model, its draws and its statistics.

Each function may raise `InsufficientPrecision`, so call it inside `call_in_sufficient_precision`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._src.core.draws import Diagnosis, Draws, as_single_draw, get_first_draw
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import (
    Bundle,
    Discrepancy,
    Quantity,
    Statistic,
    is_builtin_statistic,
)
from jaxcheck._src.core.status import Status
from jaxcheck._src.core.types import Params, get_namespace, is_traced, is_tracing
from jaxcheck._src.inference.base import WeightedDraws
from jaxcheck._src.inference.label_switching import select_consistent_chains
from jaxcheck._src.interop.posterior import (
    Posterior,
    SamplerOutput,
    make_draws,
    read_sampler_output,
)
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.runtime.compilation import Program, run_compiled
from jaxcheck._src.simulation.replicates import replicate, simulate
from jaxcheck._src.validation.cache import memoize
from jaxcheck._src.validation.completion import complete_from_prior
from jaxcheck._src.validation.data import validate_data_likelihood, validate_data_type
from jaxcheck._src.validation.indices import OUT_OF_RANGE, find_out_of_range_reads
from jaxcheck._src.validation.mixing import diagnose_mixing
from jaxcheck._src.validation.posterior import diagnose_posterior, select_probes
from jaxcheck._src.validation.precision import (
    NUM_PROBES,
    InsufficientPrecision,
    can_promote,
    changes_model,
    changes_statistic,
    has_ill_conditioned_inputs,
)
from jaxcheck._src.validation.statistics import find_used_inputs, make_evaluator, validate_statistic

_NUM_FIT_DRAWS = 1024  # of the user's `fit`, for its diagnosis

# A float64 draw and its float32 copy agree to these tolerances.
_SAME_DRAW_RTOL = 1e-5
_SAME_DRAW_ATOL = 1e-30

_PLACEHOLDER_VALUE = 0.5  # of an unknown parameter; it lies in most supports

_NOT_VALIDATED_NOTE = "The draws were not validated against the model: validate=False."


def validate_check_inputs(
    context: CheckContext,
    quantities: Collection[Statistic | Discrepancy],
    posterior: object,
    params: object = None,
) -> tuple[Draws | None, Diagnosis]:
    """Validate everything that a check reads.

    Args:
        context: The check, without its posterior.
        quantities: The members of `context.quantity`.
        posterior: The user's option of that name.
        params: The user's option of that name, before it was rounded.

    Returns:
        The draws, if `posterior` is given, and the diagnosis of them or of `context.fit`.
    """
    model = context.model
    draws = None
    diagnosis = Diagnosis()
    if params is not None:
        validate_params(model, params, "params")
    if posterior is not None:
        draws, diagnosis = load_draws(model, posterior, context.quantity)
    elif context.fit is not None:
        diagnosis = _diagnose_fit_function(context)
    known_params = context.params if draws is None else draws
    validate_quantities(model, quantities, known_params)
    if model.backend.has_known_supports:  # the adapter has validated the data
        return draws, diagnosis
    if not (is_traced((model, draws, context.params)) or is_tracing()):
        if (example := complete_params(model, known_params)) is not None:
            validate_data_type(model, example)
        if context.has_likelihood_engine:
            validate_data_likelihood(model)
    return draws, diagnosis


def load_draws(model: Model, posterior: object, quantity: Quantity) -> tuple[Draws, Diagnosis]:
    """Read the user's draws, and diagnose them.

    Returns:
        The draws, whose `status` includes that of the diagnosis, and the diagnosis.

    Raises:
        ValueError: If the draws are plainly not from the model's posterior.
    """
    source = read_sampler_output(model, posterior)
    draws = select_consistent_chains(make_draws(model, source), model, quantity)
    diagnose = functools.partial(_diagnose_draws, model, source, draws)
    if is_traced((model, draws)) or is_tracing():
        diagnosis = diagnose()
    else:
        options = (source.posterior.unconstrained, source.posterior.validate, draws.shape)
        program = _trace_model(model, get_first_draw(select_probes(model, draws, 1)))
        diagnosis = memoize(diagnose, ("draws", options, *draws.values), program, draws.values)
    return draws._replace(status=draws.status | diagnosis.status), diagnosis


def _trace_model(model: Model, params: Params) -> Program:
    """Trace what validation reads of the model, as the key of its cache."""

    def read_model(model: Model, params: Params) -> object:
        if model.log_prior is None or model.log_likelihood is None:
            return model.simulate(jax.random.key(0), params, *model.inputs)
        if not params.keys() >= {*model.backend.redrawn}:
            params = model.backend.redraw(jax.random.key(0), params, *model.inputs)
        return model.log_joint(params)

    return Program(read_model, model, params)


def _diagnose_draws(model: Model, source: SamplerOutput, draws: Draws) -> Diagnosis:
    is_on_host = not (is_traced((model, draws)) or is_tracing())
    if is_on_host:
        probes = select_probes(model, draws, NUM_PROBES)
        _validate_model(model, probes, lambda: _select_exact_probes(model, source, probes))
    mixing = diagnose_mixing(draws.values)
    if not source.posterior.validate:
        return mixing.merge(Diagnosis(notes=(_NOT_VALIDATED_NOTE,)))
    diagnosis = diagnose_posterior(model, draws)
    if not is_on_host or not diagnosis.status:
        return mixing.merge(diagnosis)
    _, detail = diagnosis.details[0]
    if source.posterior.unconstrained is None and _is_unconstrained(model, source):
        raise ValueError(
            f"{detail}, and they look unconstrained, as BlackJAX's positions are. If so, pass "
            "jaxcheck.Posterior(draws, unconstrained=True); if not, unconstrained=False"
        )
    # Unmixed chains, divergences and degenerate weights are the likelier cause, and have a status.
    if diagnosis.is_other_distribution and not mixing.status and not draws.status:
        raise ValueError(
            f"the draws are not from this model's posterior: {detail}. Fit this model to these "
            "data, in these units. To use draws of something else on purpose, pass "
            "jaxcheck.Posterior(draws, validate=False)"
        )
    return mixing.merge(diagnosis)


def _select_exact_probes(model: Model, source: SamplerOutput, probes: Params) -> Params | None:
    """Return the probes before they were rounded to float32, if the source holds them."""
    if all(getattr(x, "dtype", None) == np.float32 for x in source.posterior.draws.values()):
        return None
    with jax.enable_x64(True):
        exact = select_probes(model, make_draws(model, source), NUM_PROBES)
    # Resampling and the selection of chains can pick other draws in the other precision.
    is_same = all(
        np.allclose(exact[name], x, _SAME_DRAW_RTOL, _SAME_DRAW_ATOL) for name, x in probes.items()
    )
    return exact if is_same else None


def _is_unconstrained(model: Model, source: SamplerOutput) -> bool:
    """Return whether the draws pass validation once they are mapped to the supports."""
    posterior = dataclasses.replace(source.posterior, unconstrained=True)
    try:
        draws = make_draws(model, source._replace(posterior=posterior))
    except (ValueError, NotImplementedError):  # their shapes or supports rule that reading out
        return False
    return diagnose_posterior(model, draws) == Diagnosis()


def validate_params(model: Model, params: object, name: str) -> None:
    """Validate the model at one value of its parameters, given as the option `name`."""
    if is_traced((model, params)) or is_tracing():
        return

    def load_probes() -> Params:
        return jax.tree.map(lambda x: np.asarray(x)[None], as_single_draw(model, params, name))

    probes = load_probes()
    with jax.enable_x64(True):
        exact = load_probes()
    validate = functools.partial(_validate_model, model, probes, lambda: exact)
    memoize(validate, "params", _trace_model(model, get_first_draw(probes)), ())


def _validate_model(model: Model, probes: Params, get_exact: Callable[[], Params | None]) -> None:
    """Validate the model's precision and its indices at a few values of its parameters."""
    if not probes.keys() >= {*model.backend.redrawn}:
        probes = run_compiled(complete_from_prior, model, probes)
    if can_promote() and changes_model(model, probes, get_exact()):
        raise InsufficientPrecision
    if model.backend.has_known_supports:  # the adapter has validated its indices
        return
    example = get_first_draw(jax.tree.map(np.asarray, probes))

    def simulate_once(model: Model, params: Params) -> object:
        y, _, _ = simulate(jax.random.key(0), model, params)
        return y if model.mask is None else jax.tree.map(jnp.where, model.mask, y, model.y)

    if any(jax.tree.leaves(find_out_of_range_reads(simulate_once, model, example))):
        raise ValueError(f"simulate uses {OUT_OF_RANGE}")


def validate_fit_precision(model: Model, fit: WeightedDraws) -> None:
    """Validate the precision of the model at the draws of largest weight in jaxcheck's own fit."""
    if not can_promote():
        return
    if fit.status:
        validate_conditioning(model)
    indices = np.argsort(fit.weights)[-NUM_PROBES:]
    probes = jax.tree.map(lambda x: np.asarray(x)[indices], fit.values)
    _validate_model(model, probes, lambda: None)


def diagnose_distorted_inputs(context: CheckContext, draws: Draws | None) -> int:
    """Return `ROUNDING` if a float32 replicate reads an input that float32 distorts, else 0.

    This serves calls under `jit`, which cannot be repeated in float64.
    """
    if jax.config.jax_enable_x64 or not context.model.distorted_input_indices:
        return 0
    params = complete_params(context.model, context.params if draws is None else draws)

    def draw_replicate(model: Model) -> jax.Array:
        return replicate(context.key, model, context.quantity, params or {})

    if find_used_inputs(draw_replicate, context.model).isdisjoint(
        context.model.distorted_input_indices
    ):
        return 0
    return int(Status.ROUNDING)


def validate_conditioning(model: Model) -> None:
    """Request float64 if the inputs are too collinear for jaxcheck's own fit in float32."""
    if can_promote() and has_ill_conditioned_inputs(model):
        raise InsufficientPrecision


def _diagnose_fit_function(context: CheckContext) -> Diagnosis:
    """Diagnose a sample from the user's `fit`."""
    model = context.model
    if model.log_prior is None or model.log_likelihood is None or is_traced(model) or is_tracing():
        return Diagnosis()

    def draw_sample(model: Model) -> Params:
        return dataclasses.replace(context, model=model).draw_exact(
            jax.random.key(0), _NUM_FIT_DRAWS
        )

    values = run_compiled(draw_sample, model)
    if is_traced(values) or not all(np.isfinite(x).all() for x in values.values()):
        return Diagnosis()  # the check itself reports draws that are not finite
    _, diagnosis = load_draws(model, Posterior(values, unconstrained=False), context.quantity)
    return diagnosis


def validate_quantities(
    model: Model,
    quantities: Collection[Statistic | Discrepancy],
    params: Draws | Params | None = None,
    *,
    is_observed: bool = True,
) -> None:
    """Raise ValueError for a statistic that ignores its argument or reads the observed data.

    Args:
        model: The model and its data.
        quantities: The statistics and discrepancies.
        params: Values of the parameters at which discrepancies are evaluated, if any are known.
        is_observed: Whether `model.y` is the dataset to check, and not only a placeholder.
    """
    if is_traced((model, params)) or is_tracing():
        return
    built_in = tuple(quantity for quantity in quantities if is_builtin_statistic(quantity))
    pending: list[Quantity] = [
        quantity for quantity in quantities if not is_builtin_statistic(quantity)
    ]
    if built_in and is_observed:
        pending.insert(0, Bundle(built_in))
    for quantity in pending:
        values = {} if isinstance(quantity, Statistic) else complete_params(model, params)
        if values is not None:
            _validate_quantity(model, quantity, values, is_observed)


def complete_params(model: Model, params: Draws | Params | None) -> dict[str, Any] | None:
    """Return one value of each parameter; a placeholder if `params` lacks it."""
    if isinstance(params, Draws):
        xp = get_namespace(params.values)
        params = {name: xp.asarray(x)[0, 0] for name, x in params.values.items()}
    shapes = model.get_parameter_shapes()
    if shapes is None:
        return params
    placeholders = {
        name: np.full(shape, _PLACEHOLDER_VALUE, np.float32) for name, shape in shapes.items()
    }
    return placeholders | (params or {})


def _validate_quantity(model: Model, quantity: Quantity, params: Params, is_observed: bool) -> None:
    evaluator = make_evaluator(quantity)
    program = Program(evaluator, model.y, params, model)
    if program.is_traced:
        return
    is_precision_tested = is_observed and not isinstance(quantity, Bundle) and can_promote()

    def run_validation() -> None:
        validate_statistic(quantity, model, params, is_observed=is_observed)
        if is_precision_tested and changes_statistic(evaluator, model, params):
            raise InsufficientPrecision

    memoize(run_validation, ("statistic", is_observed), program, ())
