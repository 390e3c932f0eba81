"""The role of each site in a NumPyro model, and the dependencies between the sites."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxcheck._src.compat.jaxpr import find_dependencies
from jaxcheck._src.compat.numpyro import (
    Site,
    add_unobserved_suffix,
    has_unobserved_suffix,
    is_censored,
    strip_observed_suffix,
)
from jaxcheck._src.interop.numpyro.distributions import iterate_layers
from jaxcheck._src.interop.numpyro.handlers import (
    SiteValues,
    Trace,
    TraceFn,
    compute_log_prob,
    get_mask,
    select_sample_sites,
)
from jaxcheck._src.interop.numpyro.supports import get_traced_bounds

# By site name, the sample sites that the site depends on directly.
Parents = Mapping[str, set[str]]


@dataclass(frozen=True)
class SiteRoles:
    """Site names by role, each in the model's order.

    Attributes:
        responses: The replicated sites, as a map from the user's name to the site's name. The two
            differ for a site with `obs_mask`.
        latent: The latent sites.
        conditioned: The observed sites that are not replicated: covariates and prior factors.
        imputation: The sites that `obs_mask` creates for the missing elements of a response.
        deterministic: The `numpyro.deterministic` sites.
    """

    responses: dict[str, str]
    latent: tuple[str, ...]
    conditioned: tuple[str, ...]
    imputation: tuple[str, ...]
    deterministic: tuple[str, ...]


class SiteDependencies(NamedTuple):
    """The sample sites that each site depends on directly.

    Attributes:
        parents: By site, those of its distribution or its deterministic value.
        bound_parents: By observed site, those of each bound that `get_traced_bounds` names. For a
            conditioned site, the key "value" gives those of its value.
    """

    parents: dict[str, set[str]]
    bound_parents: dict[str, dict[str, set[str]]]


def assign_roles(
    trace: Trace,
    observed: Iterable[str] | None,
    prior_factors: Iterable[str],
    imputed_sites: Collection[str],
) -> SiteRoles:
    """Assign a role to each site.

    Args:
        trace: A trace of the model.
        observed: The user's names of the responses, or None for the default.
        prior_factors: The factors and observed sites that belong to the prior.
        imputed_sites: The observed sites with imputed elements. By default they are covariates,
            unless the model has no other observed site.

    Returns:
        The roles.

    Raises:
        ValueError: If a name is unknown, a factor is not declared, or no response can be
            replicated.
    """
    sample_sites = select_sample_sites(trace)
    observed_names = [name for name, site in sample_sites.items() if site["is_observed"]]
    prior_factors = validate_site_names(
        prior_factors, observed_names, "prior_factors", "factor and observed"
    )
    _reject_undeclared_factors(sample_sites, prior_factors)

    candidates = {
        _get_user_name(name, trace): name for name in observed_names if name not in prior_factors
    }
    responses = _select_responses(candidates, observed, imputed_sites)
    for site_name in responses.values():
        _require_replicable(trace[site_name])

    imputation = tuple(
        add_unobserved_suffix(name) for name, site_name in responses.items() if name != site_name
    )
    unobserved_names = [name for name, site in sample_sites.items() if not site["is_observed"]]
    return SiteRoles(
        responses=responses,
        latent=tuple(name for name in unobserved_names if name not in imputation),
        conditioned=tuple(name for name in observed_names if name not in responses.values()),
        imputation=imputation,
        deterministic=tuple(
            name for name, site in trace.items() if site["type"] == "deterministic"
        ),
    )


def _reject_undeclared_factors(sample_sites: Trace, prior_factors: Collection[str]) -> None:
    factor_names = [name for name, site in sample_sites.items() if _is_factor(site)]
    if undeclared := [name for name in factor_names if name not in prior_factors]:
        raise ValueError(
            f"the factor {undeclared[0]!r} is not declared; if it is part of the prior, pass "
            f"prior_factors={tuple(undeclared)}. A factor in the likelihood cannot be simulated. "
            "If it is a distribution's log_prob of the data, pass the data as obs= to that "
            "distribution; for censored rows or any other term, build a jaxcheck.Model with your "
            "own simulator"
        )


def _select_responses(
    candidates: dict[str, str], observed: Iterable[str] | None, imputed_sites: Collection[str]
) -> dict[str, str]:
    selected: Collection[str]
    if observed is None:
        complete = [name for name in candidates if name not in imputed_sites]
        selected = complete or candidates
    else:
        selected = validate_site_names(observed, candidates, "observed", "observed")
    responses = {name: site_name for name, site_name in candidates.items() if name in selected}
    if not responses:
        raise ValueError(
            "the model has no observed site; pass the arguments that you gave MCMC.run, "
            "data included, as model_args and model_kwargs"
        )
    return responses


def _require_replicable(site: Site) -> None:
    """Raise unless samples of the site's distribution follow the likelihood of its data."""
    name = site["name"]
    distribution = site["fn"]
    remedy = "build a jaxcheck.Model with your own simulator"
    if any(is_censored(layer) for layer in iterate_layers(distribution)):
        raise ValueError(f"site {name!r} is censored, but its samples are not; {remedy}")
    if _is_scaled(site):
        raise ValueError(
            f"site {name!r} has weights (handlers.scale), which cannot be simulated; "
            f"give each observation its own row, or {remedy}"
        )
    shape = jnp.shape(site["value"])
    padded_shape = (1,) * (len(shape) - len(distribution.shape())) + distribution.shape()
    is_broadcastable = len(padded_shape) == len(shape) and all(
        size in (1, data_size) for size, data_size in zip(padded_shape, shape, strict=True)
    )
    event_shape = shape[len(shape) - distribution.event_dim :]
    if not is_broadcastable or event_shape != distribution.event_shape:
        raise ValueError(
            f"the data at site {name!r} have shape {shape} but its distribution has shape "
            f"{distribution.shape()}, so the likelihood counts observations more than once; "
            "reshape one to match the other"
        )


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    """Convert an option that is one site name or several to a tuple."""
    return (names,) if isinstance(names, str) else tuple(names)


def validate_site_names(
    names: Iterable[str], valid_names: Iterable[str], option_name: str, role: str
) -> tuple[str, ...]:
    """Return `names` as a tuple, or raise if one is not among `valid_names`."""
    names = as_names(names)
    valid_names = list(valid_names)
    if unknown := [name for name in names if name not in valid_names]:
        raise ValueError(
            f"{option_name} names {unknown}, but the model's {role} sites are {valid_names}"
        )
    return names


def find_site_dependencies(
    trace_fn: TraceFn, values: SiteValues, roles: SiteRoles, imputed_sites: Collection[str]
) -> SiteDependencies:
    """Find the dependencies between sites from the model's jaxpr.

    Args:
        trace_fn: `trace_fn(latent_values, data=...)` traces the model.
        values: A value for each sample site that is not conditioned.
        roles: The roles of the sites.
        imputed_sites: The responses whose data may depend on latent sites.

    Returns:
        The dependencies.

    Raises:
        ValueError: If the data or the mask of a response depend on another site.
    """
    compute_outputs = partial(_compute_site_outputs, trace_fn, roles, imputed_sites)
    _, dependencies = find_dependencies(compute_outputs, dict(values))
    names = sorted(values)  # the order of a dict's leaves
    parents = {}
    bound_parents: dict[str, dict[str, set[str]]] = {
        name: {} for name in (*roles.responses.values(), *roles.conditioned)
    }
    for (output, name), indices in dependencies.items():
        sources = {names[index] for index in indices if index < len(names)}
        other_sources = sources - {name}
        if output == "distribution":
            parents[name] = other_sources
        elif output not in ("data", "mask"):
            bound_parents[name][output] = sources
        elif other_sources:
            raise ValueError(
                f"the {output} at site {name!r} changes with {sorted(other_sources)}, so there is "
                "no fixed dataset to check; put the parameters in the site's distribution "
                "instead, or leave the site out of observed=(...)"
            )
    return SiteDependencies(parents, bound_parents)


def _compute_site_outputs(
    trace_fn: TraceFn, roles: SiteRoles, imputed_sites: Collection[str], values: SiteValues
) -> dict[tuple[str, str], Array]:
    """Compute the arrays whose dependencies are needed, by output name and site name."""
    responses = set(roles.responses.values())
    latent_values = {name: x for name, x in values.items() if name not in responses}
    trace = trace_fn(latent_values, data={name: values[name] for name in responses})
    outputs = {}
    for name, site in select_sample_sites(trace).items():
        outputs["distribution", name] = compute_log_prob(site)
    for name in roles.deterministic:
        outputs["distribution", name] = _sum_array_leaves(trace[name]["value"])
    for name in (*responses, *roles.conditioned):
        for bound_name, bound in get_traced_bounds(trace[name]):
            outputs[bound_name, name] = bound
    for name in roles.conditioned:
        outputs["value", name] = trace[name]["value"]

    # Without `data`, the responses have the values that the model computes for them.
    original_trace = trace_fn(latent_values)
    for name in responses:
        if (mask := get_mask(original_trace[name])) is not None:
            outputs["mask", name] = mask
        if name not in imputed_sites:
            outputs["data", name] = original_trace[name]["value"]
    return outputs


def _sum_array_leaves(tree: object) -> Array:
    return jnp.asarray(sum(jnp.sum(x) for x in jax.tree.leaves(tree) if hasattr(x, "dtype")))


def collect_parents(names: Iterable[str], parents: Parents) -> set[str]:
    """Return the union of the parents of the named sites."""
    return {parent for name in names for parent in parents[name]}


def find_response_ancestors(roles: SiteRoles, parents: Parents) -> set[str]:
    """Find the sites that the responses depend on, directly or indirectly."""
    ancestors = collect_parents(roles.responses.values(), parents)
    while frontier := collect_parents(ancestors, parents) - ancestors:
        ancestors |= frontier
    return ancestors


def find_redrawn_sites(
    requested: Iterable[str], roles: SiteRoles, parents: Parents
) -> tuple[str, ...]:
    """Find the latent sites that each replicate resamples: `requested` and their descendants.

    Raises:
        ValueError: If a conditioned site depends on a response or on a resampled site.
    """
    redrawn = set(validate_site_names(requested, roles.latent, "redraw", "latent"))
    while frontier := {name for name in roles.latent if parents[name] & redrawn} - redrawn:
        redrawn |= frontier
    for name in roles.conditioned:
        if response_parents := parents[name] & {*roles.responses.values(), *roles.imputation}:
            raise ValueError(
                f"site {name!r} depends on the response {sorted(response_parents)}, but would "
                "keep its observed value in a replicate; choose the responses with observed=(...)"
            )
        if redrawn_parents := parents[name] & redrawn:
            raise ValueError(
                f"cannot redraw {sorted(redrawn_parents)}: site {name!r} depends on it, "
                "so it does not follow its own distribution"
            )
    return tuple(name for name in roles.latent if name in redrawn)


def explain_improper_prior(site: Site) -> str | None:
    """Return why samples of a latent site's distribution do not follow its prior, or None."""
    if any(isinstance(layer, dist.ImproperUniform) for layer in iterate_layers(site["fn"])):
        return "is improper"
    mask = get_mask(site)
    if mask is not None and not np.all(mask) and not is_imputation_site(site):
        return "is masked, so it is flat"
    return "is scaled" if _is_scaled(site) else None


def is_imputation_site(site: Site) -> bool:
    """Return whether `obs_mask` created this latent site for an observed site's missing values."""
    return has_unobserved_suffix(site["name"]) and get_mask(site) is not None


def _get_user_name(site_name: str, trace: Trace) -> str:
    """Return the name that the user passed to `numpyro.sample` for an observed site."""
    name = strip_observed_suffix(site_name)
    return name if add_unobserved_suffix(name) in trace else site_name


def _is_factor(site: Site) -> bool:
    return any(isinstance(layer, dist.Unit) for layer in iterate_layers(site["fn"]))


def _is_scaled(site: Site) -> bool:
    return site["scale"] is not None and bool(np.any(np.asarray(site["scale"]) != 1))
