"""The analysis passes for sites that read the observed data from the model's arguments."""

from functools import partial
from typing import NamedTuple

from jaxcheck._src.compat.numpyro import is_scanned
from jaxcheck._src.interop.numpyro.analysis_state import AnalysisState
from jaxcheck._src.interop.numpyro.autoregression import (
    MAX_STEPS,
    ArgumentLink,
    analyze_links,
    find_links,
)
from jaxcheck._src.interop.numpyro.data_dependence import find_data_dependent_sites
from jaxcheck._src.interop.numpyro.lags import find_lagged_sites


class DataDependence(NamedTuple):
    """The sites that depend on the observed data.

    Attributes:
        unlinked_readers: Those that read the data where other data cannot be substituted.
        argument_readers: Those that read the data from a located argument.
        unlinked_children: The latent children of responses, unless the arguments are linked.
    """

    unlinked_readers: set[str]
    argument_readers: set[str]
    unlinked_children: set[str]


def link_arguments(analysis: AnalysisState, hold_arguments: bool) -> DataDependence:
    """Find the sites that read the data, and link the arguments if replicates can follow them."""
    backend = analysis.backend
    data = analysis.data
    readers = _find_unlinked_readers(analysis, links=())
    children = {name for name in backend.roles.latent if analysis.parents[name] & data.keys()}
    dependence = DataDependence(readers, argument_readers=set(), unlinked_children=children)
    is_held = hold_arguments and bool(readers & {*data, *analysis.simulated_latents})
    if not (readers or children) or is_held or backend.non_imputed_masks:
        return dependence

    trace_fn = partial(backend.trace_sites, analysis.params)
    links = find_links(trace_fn, analysis.inputs, {name: analysis.trace[name] for name in data})
    if not links:
        return dependence
    argument_readers, num_steps, time_axis = analyze_links(trace_fn, analysis.inputs, data, links)
    # Resampled sites may depend on the response sites, but not on the linked arguments.
    unsupported_readers = {*analysis.simulated_latents, *backend.roles.conditioned}
    if not num_steps or argument_readers & unsupported_readers:
        return dependence._replace(argument_readers=argument_readers)

    if argument_readers.isdisjoint(data):  # only priors read them, so no iteration is needed
        num_steps = 0
        time_axis = None
    if num_steps > MAX_STEPS:
        raise ValueError(
            f"a series that reads lags from an argument can have {MAX_STEPS:,} "
            f"steps, not {num_steps:,}; use scan, and carry what `sample` returns"
        )
    readers = _find_unlinked_readers(analysis, links)
    analysis.update_backend(links=links, num_fixed_point_steps=num_steps, time_axis=time_axis)
    return DataDependence(readers, argument_readers, unlinked_children=set())


def _find_unlinked_readers(analysis: AnalysisState, links: tuple[ArgumentLink, ...]) -> set[str]:
    """Find the sites that read the observed data through neither a response site nor `links`."""
    backend = analysis.backend
    arguments = backend.model_arguments
    trace_fn = partial(backend.trace_sites, analysis.params)
    lagged_sites = find_lagged_sites(trace_fn, analysis.inputs, analysis.data, links)
    linked_indices = [arguments.input_indices[link.input_index] for link in links]
    return lagged_sites | find_data_dependent_sites(
        backend.trace_call, arguments, analysis.data, linked_indices
    )


def validate_unlinked_readers(
    analysis: AnalysisState, dependence: DataDependence, hold_arguments: bool
) -> None:
    """Raise if a simulated site would read the observed data, unless the user allows it."""
    names = sorted(dependence.unlinked_readers & {*analysis.data, *analysis.simulated_latents})
    if not names:
        return
    if not hold_arguments:
        raise ValueError(
            f"the distribution or mask at site {names[0]!r} is computed from the observed data, "
            "so its replicates would be too. jaxcheck follows lags, and one response read by "
            "another, if each response is an array argument or a slice or logarithm of one. "
            "Pass anything else that the model computes from the data (differences, an initial "
            "variance, the outcome of an `if`) as a separate argument, and mark missing values "
            "with obs_mask. To keep lags, totals or masks at their observed values, pass "
            "hold_arguments=True. If a covariate has obs=, leave it out of observed=(...). "
            "For a hurdle or censoring, build a jaxcheck.Model with your own simulator"
        )
    analysis.notes.append(f"Computed from the observed data in each replicate: {', '.join(names)}.")


def record_data_dependence(analysis: AnalysisState, dependence: DataDependence) -> None:
    """Record the effects of `dependence` on other data, splits, series and deterministic sites."""
    roles = analysis.backend.roles
    readers = dependence.unlinked_readers
    if names := sorted((readers - {*roles.deterministic}) | dependence.unlinked_children):
        analysis.unavailable["new_data"] = (
            f"site {names[0]!r} is computed from the observed data, and would not be updated "
            "for other data; pass the data as an array argument, and any summary as another"
        )
    if priors := sorted(dependence.argument_readers & {*roles.latent}):
        analysis.unavailable["split"] = (
            f"the prior at site {priors[0]!r} is computed from the data, held-out rows "
            "included; pass what it needs as a separate argument"
        )
        analysis.notes.append(f"Priors computed from the data: {', '.join(priors)}.")

    if any(is_scanned(analysis.trace[name]) for name in analysis.data):
        analysis.update_backend(time_axis=0)
    if analysis.backend.time_axis is not None and readers.isdisjoint(analysis.data):
        analysis.notes.append("Each replicate is a free-running series.")

    deterministic_sites = {
        name: not analysis.parents[name].isdisjoint(analysis.backend.discrete.names)
        for name in roles.deterministic
        if name not in readers
    }
    analysis.update_backend(
        deterministic_sites=deterministic_sites, has_data_dependent_prior=bool(priors)
    )
