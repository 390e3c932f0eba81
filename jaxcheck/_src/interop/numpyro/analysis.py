"""The passes that determine how to replicate a NumPyro model, and which uses are unavailable."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxcheck._src.compat.numpyro import is_scanned
from jaxcheck._src.core.types import Params
from jaxcheck._src.interop.numpyro.analysis_state import AnalysisState
from jaxcheck._src.interop.numpyro.argument_linking import (
    link_arguments,
    record_data_dependence,
    validate_unlinked_readers,
)
from jaxcheck._src.interop.numpyro.backend import NumPyroBackend
from jaxcheck._src.interop.numpyro.distributions import iterate_layers
from jaxcheck._src.interop.numpyro.enumeration import find_discrete_latents, find_mixture_components
from jaxcheck._src.interop.numpyro.enumeration_check import explain_enumeration_failure
from jaxcheck._src.interop.numpyro.handlers import (
    SiteValues,
    Trace,
    compute_log_prob,
    get_max_trials,
    get_observed_mask,
    get_original_value,
    get_response_kind,
    select_sample_sites,
)
from jaxcheck._src.interop.numpyro.singularities import has_infinite_bound, has_singular_parameter
from jaxcheck._src.interop.numpyro.site_roles import (
    collect_parents,
    explain_improper_prior,
    find_redrawn_sites,
    find_response_ancestors,
    find_site_dependencies,
    is_imputation_site,
    validate_site_names,
)
from jaxcheck._src.interop.numpyro.supports import Support


def analyze_model(
    backend: NumPyroBackend,
    inputs: tuple,
    trace: Trace,
    params: Params,
    *,
    redraw: Iterable[str],
    hold_arguments: bool,
) -> tuple[NumPyroBackend, Params]:
    """Run the passes that complete a backend.

    Args:
        backend: A backend with only its required attributes.
        inputs: The model's inputs.
        trace: A trace of the model at `params`.
        params: An arbitrary value of each latent site.
        redraw: See `from_numpyro`.
        hold_arguments: See `from_numpyro`.

    Returns:
        The complete backend, and an arbitrary value of each parameter that is not marginalised.

    Raises:
        TypeError: If JAX cannot trace the model.
        ValueError: If the data are invalid, or replicates would not follow the model.
    """
    analysis = _initialize_analysis(backend, inputs, trace, params)
    _validate_observed_data(analysis)

    # Which sites are parameters, and which of them a replicate samples.
    _promote_imputation_sites(analysis)
    _select_resampled_sites(analysis, redraw)

    # How the data reach the model. Links must not reach the resampled sites.
    dependence = link_arguments(analysis, hold_arguments)
    validate_unlinked_readers(analysis, dependence, hold_arguments)
    record_data_dependence(analysis, dependence)

    # Which densities and samplers exist. Enumeration is tested on a replicate, which needs links.
    _marginalize_discrete_sites(analysis)
    _record_prior_limitations(analysis)

    _validate_scan_substitution(analysis)
    return _finalize_backend(analysis), analysis.params


def _initialize_analysis(
    backend: NumPyroBackend, inputs: tuple, trace: Trace, params: Params
) -> AnalysisState:
    """Find the dependencies between the sites, which every pass reads."""
    roles = backend.roles
    data = {name: trace[name]["value"] for name in roles.responses.values()}
    imputed_values = {name: backend.constants[name] for name in roles.imputation}
    try:
        parents, bound_parents = find_site_dependencies(
            partial(backend.trace_sites, inputs=inputs),
            params | imputed_values | data,
            roles,
            backend.non_imputed_masks,
        )
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "JAX cannot trace the model: use jnp.where instead of `if` on a site's value, "
            "and jax.numpy instead of NumPy"
        ) from error
    return AnalysisState(backend, inputs, trace, params, data, parents, bound_parents)


def _validate_observed_data(analysis: AnalysisState) -> None:
    """Raise if data are outside their support; for a placeholder, defer the error."""
    data_supports = {}
    for name, bounds in analysis.bound_parents.items():
        site = analysis.trace[name]
        shape = site["value"].shape
        is_broadcast = np.broadcast_shapes(shape, site["fn"].shape()) != shape
        if bounds.get("value") or is_broadcast or not site["value"].size:
            continue  # a constraint on the parameters, or a factor
        latent_bounds = [
            bound_name for bound_name, parents in bounds.items() if parents - analysis.data.keys()
        ]
        support = Support.from_site(site, latent_bounds)
        values = get_original_value(site)
        is_response = name in analysis.data
        if is_response:
            data_supports[name] = support
        if message := support.describe_violation(values):
            if not is_response or not support.is_placeholder(values):
                raise ValueError(message)
            analysis.unavailable["data"] = message
    has_computed_bounds = any(analysis.bound_parents[name] for name in analysis.data)
    analysis.update_backend(data_supports=data_supports, has_computed_bounds=has_computed_bounds)


def _promote_imputation_sites(analysis: AnalysisState) -> None:
    """Make parameters of the imputed elements that other sites read, and constants of the rest."""
    roles = analysis.backend.roles
    trace = analysis.trace
    unobserved = (*roles.latent, *roles.imputation)
    imputation_sites = [name for name in unobserved if is_imputation_site(trace[name])]
    referenced = find_response_ancestors(roles, analysis.parents)
    referenced |= collect_parents((*roles.latent, *roles.conditioned), analysis.parents)

    masks = {}
    for name in imputation_sites:
        if name in referenced:
            event_axes = tuple(range(-trace[name]["fn"].event_dim, 0))
            masks[name] = np.asarray(np.all(get_observed_mask(trace[name]), event_axes))
    unused = tuple(name for name in imputation_sites if name not in masks or not masks[name].any())
    latent = tuple(name for name in trace if name in unobserved and name not in unused)

    values = analysis.backend.constants | analysis.params
    analysis.update_backend(
        roles=replace(roles, latent=latent, imputation=unused),
        constants={name: value for name, value in values.items() if name not in latent},
        example_values={name: values[name] for name in latent},
        imputation_masks={
            name: mask
            for name, mask in masks.items()
            if name in latent and not trace[name]["fn"].has_enumerate_support
        },
    )
    analysis.params = analysis.backend.get_example_params()
    analysis.parents = {name: parents - {*unused} for name, parents in analysis.parents.items()}


def _select_resampled_sites(analysis: AnalysisState, redraw: Iterable[str]) -> None:
    """Resample `redraw`, the latent sites between two observations, and their descendants."""
    roles = analysis.backend.roles
    parents = analysis.parents
    ancestors = find_response_ancestors(roles, parents)
    interleaved = [
        name for name in roles.latent if name in ancestors and parents[name] & analysis.data.keys()
    ]
    requested = validate_site_names(redraw, roles.latent, "redraw", "latent")
    resampled = find_redrawn_sites((*requested, *interleaved), roles, parents)
    analysis.update_backend(
        resampled_sites=resampled,
        interleaved_sites=find_redrawn_sites(interleaved, roles, parents),
        discrete=find_discrete_latents(analysis.trace, roles, parents, resampled),
    )


def _marginalize_discrete_sites(analysis: AnalysisState) -> None:
    """Remove the discrete sites from the parameters, by a mixture or else by enumeration."""
    backend = analysis.backend
    discrete = backend.discrete
    all_params = analysis.params
    analysis.params = {name: x for name, x in all_params.items() if name not in discrete.names}

    def trace_component(discrete_values: SiteValues) -> Trace:
        return backend.trace_sites({**all_params, **discrete_values}, analysis.inputs)

    names = discrete.likelihood_sites
    children = [name for name in analysis.data if analysis.parents[name] & {*names}]
    if len(children) == 1:
        (site_name,) = children
        if components := find_mixture_components(trace_component, names, site_name):
            discrete = replace(discrete, mixture_site=site_name, components=components)
            analysis.update_backend(discrete=discrete)
    if discrete.requires_joint_enumeration:
        _record_enumeration_failure(analysis, "log_likelihood", names)
    if discrete.prior_sites:
        _record_enumeration_failure(analysis, "log_prior", discrete.prior_sites)


def _record_enumeration_failure(
    analysis: AnalysisState, density_name: str, names: tuple[str, ...]
) -> None:
    """Mark a density as unavailable if the discrete sites `names` cannot be enumerated."""
    reason = explain_enumeration_failure(
        analysis.backend, analysis.params, analysis.inputs, analysis.trace, analysis.parents, names
    )
    if reason:
        analysis.unavailable[density_name] = (
            f"cannot sum out the discrete sites {list(names)}: {reason}. The methods "
            "'posterior' and 'sampled' need no sum, if you give them draws"
        )


def _record_prior_limitations(analysis: AnalysisState) -> None:
    """Record why prior sampling or maximum likelihood is unavailable.

    Raises:
        ValueError: If a replicate would sample a site with an improper prior.
    """
    roles = analysis.backend.roles
    unavailable = analysis.unavailable
    for name in roles.latent:
        if reason := explain_improper_prior(analysis.trace[name]):
            unavailable["sample_prior"] = f"the prior cannot be sampled: site {name!r} {reason}"
            if name in analysis.simulated_latents:
                raise ValueError(
                    f"each replicate would resample site {name!r}, but it {reason}; give it "
                    "a proper distribution, or build a jaxcheck.Model with your own simulator"
                )
    if informative := [name for name in roles.conditioned if analysis.parents[name]]:
        reason = f"site {informative[0]!r} is not replicated but informs the parameters"
        unavailable["sample_prior"] = f"the prior cannot be sampled: {reason}"
        unavailable["maximum_likelihood"] = f"the likelihood to maximise is ambiguous: {reason}"
    if redrawn := analysis.backend.redrawn:
        unavailable["maximum_likelihood"] = (
            f"maximum likelihood would need {list(redrawn)} integrated out; "
            "write the marginal model, or choose another method"
        )


def _validate_scan_substitution(analysis: AnalysisState) -> None:
    """Raise unless substituting a scan's own values into it reproduces its log densities."""
    trace = analysis.trace
    scanned = [name for name, site in select_sample_sites(trace).items() if is_scanned(site)]
    if not scanned:
        return
    # Masked elements get an arbitrary value, on which no density may depend.
    data = {
        name: jnp.where(get_observed_mask(trace[name]), y, 1).astype(y.dtype)
        for name, y in analysis.data.items()
    }
    new_trace = analysis.backend.trace_sites(analysis.params, analysis.inputs, data=data)
    for name in scanned:
        actual = compute_log_prob(new_trace[name])
        expected = compute_log_prob(trace[name])
        if not np.allclose(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True):
            raise ValueError(
                f"site {name!r} changes when its scan is run again with the same values; scan "
                "latent sites forwards, and mark missing values with obs_mask or handlers.mask"
            )


def _finalize_backend(analysis: AnalysisState) -> NumPyroBackend:
    """Add the notes, the unavailable uses and the properties of the sites to the backend."""
    backend = analysis.backend
    roles = backend.roles
    trace = analysis.trace
    num_dependent_supports = sum(
        1 for name in roles.latent if analysis.parents[name] and _has_array_bound(trace[name]["fn"])
    )
    distributions = [trace[name]["fn"] for name in analysis.data]
    layers = [layer for distribution in distributions for layer in iterate_layers(distribution)]
    has_mixture_layer = any(hasattr(layer, "mixing_distribution") for layer in layers)
    simulated_sites = (*analysis.data, *backend.resampled_sites)
    return replace(
        backend,
        notes=(*_summarize_sites(analysis), *analysis.notes),
        observed_values={
            name: np.where(get_observed_mask(trace[name]), y, np.nan)
            for name, y in analysis.data.items()
        },
        unavailable=analysis.unavailable,
        support_depth=1 + num_dependent_supports,
        max_trials=max(get_max_trials(trace[name]) for name in simulated_sites),
        kinds={
            name: get_response_kind(trace[site_name]) for name, site_name in roles.responses.items()
        },
        is_mixture=has_mixture_layer or bool(backend.discrete.likelihood_sites),
        is_singular=has_singular_parameter(distributions),
        unbounded_sites=tuple(
            name for name in roles.latent if has_infinite_bound(trace[name]["fn"].support)
        ),
    )


def _summarize_sites(analysis: AnalysisState) -> list[str]:
    """Write the notes that state which sites are replicated, conditioned on, redrawn and masked."""
    roles = analysis.backend.roles
    masks = [get_observed_mask(analysis.trace[name]) for name in analysis.data]
    notes = []
    if len(roles.responses) > 1 or roles.conditioned:
        notes.append(f"Replicated: {', '.join(roles.responses)}.")
    if roles.conditioned:
        notes.append(f"Conditioned on: {', '.join(roles.conditioned)}.")
    if resampled := analysis.backend.resampled_sites:
        notes.append(f"Redrawn in each replicate: {', '.join(resampled)}.")
    if num_masked := sum(int(np.sum(~mask)) for mask in masks):
        notes.append(f"Masked entries: {num_masked}.")
    return notes


def _has_array_bound(distribution: dist.Distribution) -> bool:
    """Return whether the support contains JAX arrays, which other sites may have computed."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(distribution.support))
