"""Construction of a `Model` from an unmodified NumPyro model."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import init_to_uniform

from jaxcheck._src.compat.numpyro import is_scanned
from jaxcheck._src.core.conversion import as_array
from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import Params, is_traced, is_tracing
from jaxcheck._src.interop.numpyro.analysis import analyze_model
from jaxcheck._src.interop.numpyro.arguments import Arguments, to_numeric_array
from jaxcheck._src.interop.numpyro.backend import NumPyroBackend
from jaxcheck._src.interop.numpyro.handlers import (
    Trace,
    TraceFn,
    compute_log_prob,
    get_mask,
    get_observed_mask,
    select_sample_sites,
    trace_model,
)
from jaxcheck._src.interop.numpyro.mutables import RequireFittedState
from jaxcheck._src.interop.numpyro.pseudodata import reject_pseudodata
from jaxcheck._src.interop.numpyro.singularities import extend_site_support
from jaxcheck._src.interop.numpyro.site_roles import as_names, assign_roles, explain_improper_prior
from jaxcheck._src.interop.numpyro.threads import disable_validation
from jaxcheck._src.runtime.compilation import Program
from jaxcheck._src.validation.captures import clear_stale_traces_of
from jaxcheck._src.validation.indices import OUT_OF_RANGE, find_out_of_range_reads

_logger = logging.getLogger(__name__)

_OPTIONAL_FUNCTIONS = ("sample_prior", "log_prior", "log_likelihood")
_INIT_RADIUS = 0.5  # of the arbitrary parameters, on the unconstrained scale


@with_jax_options
def from_numpyro(
    fn: Callable,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
    redraw: Iterable[str] = (),
    *,
    observed: Iterable[str] | None = None,
    prior_factors: Iterable[str] = (),
    param_values: Mapping[str, Any] | None = None,
    hold_arguments: bool = False,
) -> Model:
    """Build a `Model` from a NumPyro model and the arguments that you gave `MCMC.run`.

    Args:
        fn: The NumPyro model function.
        model_args: Its positional arguments, data included.
        model_kwargs: Its keyword arguments, data included.
        redraw: The latent sites that each replicate resamples, together with their descendants.
        observed: The sites to replicate; by default every observed site.
        prior_factors: The `numpyro.factor` sites and constant observed sites that belong to the
            prior.
        param_values: The fitted values of `numpyro.param` and mutable sites, such as an SVI
            result's `params` and `state.mutable_state`.
        hold_arguments: Whether what a response's distribution computes from the data, such as
            lags or totals, keeps its observed value in every replicate.

    Returns:
        The model. Its data `y` are an array if there is one response, and otherwise a dict by
        site name.

    Raises:
        TypeError: If `model_args` is not a tuple or a list, if the call is under `jit` or `vmap`,
            or if JAX cannot trace `fn`.
        ValueError: If an option names an unknown site, if the data are outside their support, or
            if a site cannot be replicated faithfully. The message names the site.

    Examples:
        >>> import numpy as np
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> import jaxcheck
        >>> def normal_model(y):
        ...     mean = numpyro.sample("mean", dist.Normal(0.0, 10.0))
        ...     numpyro.sample("y", dist.Normal(mean, 1.0), obs=y)
        >>> model = jaxcheck.from_numpyro(normal_model, (np.array([0.3, -1.2, 0.8]),))
        >>> model.shapes
        {'mean': ()}
        >>> model.y.shape
        (3,)
    """
    if not isinstance(model_args, tuple | list):
        raise TypeError(
            f"model_args must be a tuple, not {type(model_args).__name__}; "
            "write model_args=(y,) for one argument"
        )
    arguments = Arguments.copy_from(tuple(model_args), dict(model_kwargs or {}))
    if is_traced(arguments.leaves) or is_tracing():
        raise TypeError("call from_numpyro outside jit and vmap, and model.with_data(y) inside")
    clear_stale_traces_of([fn])
    redraw = as_names(redraw)
    observed = None if observed is None else as_names(observed)
    prior_factors = as_names(prior_factors)
    rebuild = partial(
        from_numpyro,
        fn,
        *arguments.make_call(),
        redraw,
        observed=observed,
        prior_factors=prior_factors,
        param_values=param_values,
        hold_arguments=hold_arguments,
    )
    constants = _convert_param_values(param_values or {})

    # The model is analysed at arbitrary parameters, under which the data may be impossible.
    with disable_validation():
        backend, trace = _initialize_backend(fn, arguments, constants, observed, prior_factors)
        params = {name: jnp.asarray(trace[name]["value"]) for name in backend.roles.latent}
        backend, inputs = _select_inputs(backend, params)
        backend, params = analyze_model(
            backend, inputs, trace, params, redraw=redraw, hold_arguments=hold_arguments
        )
    _validate_indices(backend, params, inputs)
    model = _create_model(backend, trace, params, inputs)
    model.rebuild = functools.cache(rebuild)
    return model


def _convert_param_values(param_values: Mapping[str, Any]) -> Params:
    def is_numeric_list(value: object) -> bool:
        return isinstance(value, list) and to_numeric_array(value) is not None

    constants = {}
    for name, tree in param_values.items():
        convert = partial(as_array, name=f"param_values[{name!r}]")
        constants[name] = jax.tree.map(convert, tree, is_leaf=is_numeric_list)
    return constants


def _initialize_backend(
    model_fn: Callable,
    arguments: Arguments,
    constants: Params,
    observed: tuple[str, ...] | None,
    prior_factors: tuple[str, ...],
) -> tuple[NumPyroBackend, Trace]:
    """Trace the model at arbitrary parameters, and assign the roles of its sites."""
    trace = _trace_arbitrary(model_fn, arguments, constants)
    if sampled := [name for name in constants if trace.get(name, {}).get("type") == "sample"]:
        raise ValueError(
            f"param_values names {sampled}, which are sample sites; pass only the values of "
            "numpyro.param and mutable sites"
        )
    constants = {name: value for name, value in constants.items() if name in trace}
    retrace = partial(_trace_arbitrary, model_fn, arguments, constants)
    masks = _find_non_imputed_masks(trace, retrace)
    reject_pseudodata(
        lambda call, values: trace_model(model_fn, call, constants | values),
        arguments,
        trace,
        declared=(*(observed or ()), *prior_factors),
    )
    roles = assign_roles(trace, observed, prior_factors, imputed_sites=masks)
    masks = {name: mask for name, mask in masks.items() if name in roles.responses.values()}
    if masks:
        trace = retrace(non_imputed_masks=masks)
    imputed_values = {name: trace[name]["value"] for name in roles.imputation}
    return NumPyroBackend(model_fn, arguments, roles, constants | imputed_values, masks), trace


def _trace_arbitrary(
    model_fn: Callable,
    arguments: Arguments,
    constants: Params,
    *,
    seed: int = 0,
    non_imputed_masks: Mapping[str, np.ndarray] | None = None,
) -> Trace:
    """Trace the model at random parameters, which need no sampler for the prior."""
    return trace_model(
        RequireFittedState(model_fn, constants),
        arguments.make_call(),
        constants,
        key=jax.random.key(seed),
        init_strategy=lambda site: init_to_uniform(extend_site_support(site), _INIT_RADIUS),
        non_imputed_masks=non_imputed_masks,
    )


def _find_non_imputed_masks(trace: Trace, retrace: TraceFn) -> dict[str, np.ndarray]:
    """Find the observed sites that are partly imputed from a latent site with a flat prior.

    Returns:
        By site name, whether each element keeps its value at other parameters.
    """
    sites = select_sample_sites(trace)
    if not any(explain_improper_prior(site) for site in sites.values() if not site["is_observed"]):
        return {}
    other_trace = retrace(seed=1)
    masks = {}
    for name, site in sites.items():
        if not site["is_observed"] or site["fn"].event_dim or is_scanned(site):
            continue
        other_value = other_trace[name]["value"]
        mask = np.asarray(np.isclose(site["value"], other_value, rtol=0, atol=0, equal_nan=True))
        if mask.any() and not mask.all():
            masks[name] = mask
    return masks


def _select_inputs(backend: NumPyroBackend, params: Params) -> tuple[NumPyroBackend, tuple]:
    """Turn the array arguments into traced inputs, except those that must stay static.

    The model may, for example, call `np.unique` on an argument, or centre it in float64.
    """
    leaves = backend.model_arguments.leaves
    indices = [index for index, leaf in enumerate(leaves) if to_numeric_array(leaf) is not None]
    try:
        expected = _evaluate_sites(backend, params)
    except (TypeError, AttributeError) as error:
        error.add_note("If the model computes with a list or a pandas object, pass an array.")
        raise
    if (result := _try_inputs(backend, params, indices, expected)) is not None:
        return result
    inputs: tuple = ()
    for index in indices:
        candidate_indices = [*backend.model_arguments.input_indices, index]
        if (result := _try_inputs(backend, params, candidate_indices, expected)) is not None:
            backend, inputs = result
    return backend, inputs


def _try_inputs(
    backend: NumPyroBackend, params: Params, indices: Sequence[int], expected: list[Array]
) -> tuple[NumPyroBackend, tuple] | None:
    """Trace the leaves at `indices`; return None if the model fails or departs from `expected`."""
    arguments = dataclasses.replace(backend.model_arguments, input_indices=tuple(indices))
    backend = dataclasses.replace(backend, model_arguments=arguments)
    leaves = arguments.leaves
    key = jax.random.key(0)
    is_close = partial(np.allclose, rtol=1e-4, atol=1e-5, equal_nan=True)
    try:
        inputs = tuple(as_array(leaves[index], "an argument") for index in indices)
        program = Program(partial(_evaluate_sites, backend, params), *inputs)
        actual = program(*program.inputs)  # eager evaluation, which compiles nothing new
        # A sampler may need a static count, such as a multinomial's.
        jax.eval_shape(partial(backend.simulate, key, params), *inputs)
        is_unchanged = all(map(is_close, actual, expected))
    except Exception:  # the user's code may raise anything for a traced argument
        _logger.debug("The model fails if argument leaves %s are traced", indices, exc_info=True)
        return None
    if not is_unchanged:
        _logger.debug("The model's sites change if argument leaves %s are traced", indices)
        return None
    return backend, inputs


def _evaluate_sites(backend: NumPyroBackend, params: Params, *inputs: Array) -> list[Array]:
    """Return the value and the log density of each sample site."""
    sites = select_sample_sites(backend.trace_sites(params, inputs)).values()
    return [array for site in sites for array in (site["value"], compute_log_prob(site))]


def _validate_indices(backend: NumPyroBackend, params: Params, inputs: tuple) -> None:
    """Raise if a site's density depends on an out-of-range index."""

    def compute_terms(params: Params, inputs: tuple) -> dict[str, Array]:
        sites = select_sample_sites(backend.trace_sites(params, inputs))
        return {name: compute_log_prob(site) for name, site in sites.items()}

    is_affected = find_out_of_range_reads(compute_terms, params, inputs) or {}
    if names := [name for name in is_affected if is_affected[name]]:
        raise ValueError(f"the distribution at site {names[0]!r} uses {OUT_OF_RANGE}")


def _create_model(backend: NumPyroBackend, trace: Trace, params: Params, inputs: tuple) -> Model:
    is_masked = any(get_mask(trace[name]) is not None for name in backend.roles.responses.values())
    available = [name for name in _OPTIONAL_FUNCTIONS if name not in backend.unavailable]
    return Model(
        backend.map_responses(lambda site: site["value"], trace),
        backend.simulate,
        inputs=inputs,
        shapes={name: value.shape for name, value in params.items()},
        mask=backend.map_responses(get_observed_mask, trace) if is_masked else None,
        backend=backend,
        **{name: getattr(backend, name) for name in available},
    )
