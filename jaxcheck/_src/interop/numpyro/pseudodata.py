"""Detection of observed sites that are likelihood terms and not data: the ones and zeros tricks.

`sample("censored", Bernoulli(survival), obs=ones)` gives the right posterior, but replicates of it
and of the uncensored rows do not follow the process that produced the data.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from jaxcheck._src.compat.jaxpr import collect_primitives, eliminate_dead_code, find_dependencies
from jaxcheck._src.compat.numpyro import Site, get_stored_attributes, strip_observed_suffix
from jaxcheck._src.core.types import Params
from jaxcheck._src.interop.numpyro.arguments import (
    PERTURBATION_ERRORS,
    Arguments,
    Call,
    iterate_columns,
)
from jaxcheck._src.interop.numpyro.data_dependence import perturb_data
from jaxcheck._src.interop.numpyro.distributions import iterate_layers
from jaxcheck._src.interop.numpyro.handlers import (
    Trace,
    get_mask,
    get_original_value,
    select_sample_sites,
    unwrap_distribution,
)

_LOGIT_BINOMIALS = dist.BernoulliLogits | dist.BinomialLogits
_BINOMIALS = dist.BernoulliProbs | dist.BinomialProbs | _LOGIT_BINOMIALS

# Any survival function needs one of these; a probability that is itself a parameter needs none.
_SURVIVAL_PRIMITIVES = {"exp", "expm1", "pow", "integer_pow", "mul", "div", "igamma", "igammac"}


class _ObservedSite(NamedTuple):
    """An observed site and how the model computes it.

    Attributes:
        site: The site.
        parents: The latent sites that its distribution reads.
        primitives: The primitives that compute the parameters of its distribution.
        is_from_argument: Whether its value depends on an argument.
    """

    site: Site
    parents: set[str]
    primitives: frozenset[str]
    is_from_argument: bool


def reject_pseudodata(
    trace_fn: Callable[[Call, Params], Trace],
    arguments: Arguments,
    trace: Trace,
    declared: Collection[str],
) -> None:
    """Raise if an observed site with a constant outcome appears to be a likelihood term.

    Args:
        trace_fn: `trace_fn(call, latent_values)` traces the model.
        arguments: The model's arguments.
        trace: A trace of the model.
        declared: The names that the user has declared as responses or as prior factors.
    """
    sites = select_sample_sites(trace)
    observed = {
        name: site for name, site in sites.items() if site["is_observed"] and site["value"].size
    }
    constant_names = [name for name, site in observed.items() if _is_constant_outcome(site)]
    candidates = [
        name
        for name in constant_names
        if name not in declared and strip_observed_suffix(name) not in declared
    ]
    is_placeholder = all(
        name in constant_names and _is_argument(site, arguments) for name, site in observed.items()
    )
    if not candidates or is_placeholder:
        return

    latent = {name: site["value"] for name, site in sites.items() if not site["is_observed"]}
    trace_latent = partial(trace_fn, arguments.make_call())
    try:
        parents, primitives = _trace_dependencies(trace_latent, latent, observed)
    except jax.errors.JAXTypeError:
        return  # `analyze_model` reports that the model cannot be traced
    argument_sites = _find_argument_sites(lambda call: trace_fn(call, latent), arguments, observed)
    records = {
        name: _ObservedSite(site, parents[name], primitives[name], name in argument_sites)
        for name, site in observed.items()
    }
    data_records = [record for name, record in records.items() if name not in constant_names]

    for name in candidates:
        record = records[name]
        if related := [other for other in data_records if other.parents & record.parents]:
            is_pseudodata = any(_is_likelihood_term_of(record, other) for other in related)
        else:
            is_pseudodata = _is_whole_likelihood(record, arguments, partial(trace_latent, latent))
        if is_pseudodata:
            raise ValueError(_describe_pseudodata(name))


def _describe_pseudodata(name: str) -> str:
    return (
        f"site {name!r} observes a constant and so looks like a likelihood term, such as the "
        "survival probability of censored rows (the ones or zeros trick). Replicates would not be "
        "censored as the data are, and a true model would fail its checks; build a jaxcheck.Model "
        "with your own simulator. If the site contains real data, name it in observed=(...); if "
        f"it is part of the prior, pass prior_factors=({name!r},)"
    )


def _is_likelihood_term_of(candidate: _ObservedSite, data: _ObservedSite) -> bool:
    """Return whether `candidate` appears to add censored rows to the site `data`."""
    has_survival_primitive = bool(candidate.primitives & _SURVIVAL_PRIMITIVES)
    is_other_group = _is_same_family(candidate.site, data.site) and not has_survival_primitive
    if data.is_from_argument and not candidate.is_from_argument and not is_other_group:
        return True
    return data.parents == candidate.parents and _may_be_survival(candidate, data.site)


def _is_whole_likelihood(
    candidate: _ObservedSite, arguments: Arguments, trace_fn: Callable[[], Trace]
) -> bool:
    """Return whether `candidate` appears to have the data in its parameter, not in its value."""
    if candidate.is_from_argument or not candidate.parents:
        return False
    if not _has_row_parameter(candidate.site) or not _has_varying_argument(arguments):
        return False
    # The value must be computed from no array, as `jnp.ones(n)` is.
    name = candidate.site["name"]
    _, dependencies = find_dependencies(lambda: {name: trace_fn()[name]["value"]})
    return not dependencies[name]


def _may_be_survival(candidate: _ObservedSite, event_site: Site) -> bool:
    """Return whether the candidate's parameter could be a tail probability at `event_site`."""
    if _is_same_family(candidate.site, event_site):
        return False
    primitives = candidate.primitives
    layers = list(iterate_layers(event_site["fn"]))
    if any(isinstance(layer, dist.Normal | dist.HalfNormal) for layer in layers):
        return bool(primitives & {"erf", "erfc"})
    has_logits = isinstance(unwrap_distribution(candidate.site["fn"]), _LOGIT_BINOMIALS)
    if has_logits or "logistic" in primitives:
        is_logistic = any(isinstance(layer, dist.Logistic) for layer in layers)
        return is_logistic or (has_logits and bool(primitives & {"log1p", "expm1"}))
    return bool(primitives & _SURVIVAL_PRIMITIVES)


def _is_same_family(site: Site, other_site: Site) -> bool:
    """Return whether both sites are Poisson or both binomial, as one outcome in two groups is."""
    is_poisson = isinstance(unwrap_distribution(site["fn"]), dist.Poisson)
    family = dist.Poisson if is_poisson else _BINOMIALS
    return any(isinstance(layer, family) for layer in iterate_layers(other_site["fn"]))


def _get_unmasked_values(site: Site) -> np.ndarray:
    values = np.asarray(site["value"])
    mask = get_mask(site)
    return values.ravel() if mask is None else values[np.asarray(mask)]


def _is_constant_outcome(site: Site) -> bool:
    """Return whether every count is 0, or every trial is a success."""
    distribution = unwrap_distribution(site["fn"])
    if not isinstance(distribution, _BINOMIALS | dist.Poisson):
        return False
    values = _get_unmasked_values(site)
    if not values.any():
        return bool(values.size)
    if isinstance(distribution, dist.Poisson):
        return False
    failures = np.asarray(getattr(distribution, "total_count", 1)) - np.asarray(site["value"])
    is_aligned = failures.shape == site["value"].shape
    return is_aligned and not _get_unmasked_values(site | {"value": failures}).any()


def _is_argument(site: Site, arguments: Arguments) -> bool:
    return any(leaf is get_original_value(site) for leaf in arguments.leaves)


def _has_varying_argument(arguments: Arguments) -> bool:
    columns = (column for leaf in arguments.leaves for column in iterate_columns(leaf))
    return any(np.ptp(column.values.astype(float)) for column in columns)


def _has_row_parameter(site: Site) -> bool:
    """Return whether the rate or the success probability has more than one element."""
    distribution = unwrap_distribution(site["fn"])
    attributes = get_stored_attributes(distribution)
    if isinstance(distribution, _LOGIT_BINOMIALS):
        return np.size(attributes["logits"]) > 1
    return np.size(attributes.get("rate", attributes.get("probs"))) > 1


def _trace_dependencies(
    trace_fn: Callable[[Params], Trace], latent_values: Params, site_names: Collection[str]
) -> tuple[Mapping[str, set[str]], Mapping[str, frozenset[str]]]:
    """Find, by site, the latent sites and the primitives that its distribution depends on."""
    # JAX flattens a dict in the order of its sorted keys.
    site_names = sorted(site_names)
    latent_names = sorted(latent_values)

    def read_parameters(values: Params) -> dict[str, list]:
        trace = trace_fn(values)
        return {
            name: jax.tree.leaves(unwrap_distribution(trace[name]["fn"])) for name in site_names
        }

    closed_jaxpr, shapes = jax.make_jaxpr(read_parameters, return_shape=True)(latent_values)
    output_sites = [name for name in site_names for _ in shapes[name]]
    parents = {}
    primitives = {}
    for name in site_names:
        is_site_output = [output_site == name for output_site in output_sites]
        jaxpr, is_input_used = eliminate_dead_code(closed_jaxpr.jaxpr, is_site_output)
        is_latent_used = is_input_used[len(is_input_used) - len(latent_names) :]
        usage = zip(latent_names, is_latent_used, strict=True)
        parents[name] = {latent_name for latent_name, is_used in usage if is_used}
        primitives[name] = collect_primitives(jaxpr)
    return parents, primitives


def _find_argument_sites(
    trace_fn: Callable[[Call], Trace], arguments: Arguments, observed: Trace
) -> set[str]:
    """Find the observed sites whose set of values changes if an argument is perturbed."""
    names = {name for name, site in observed.items() if _is_argument(site, arguments)}
    for leaf_index, leaf in enumerate(arguments.leaves):
        perturbed_leaves = [
            column.replace_values(values)
            for column in iterate_columns(leaf)
            for values in perturb_data(column.values)
        ]
        for perturbed_leaf in perturbed_leaves:
            try:
                trace = trace_fn(arguments.make_call({leaf_index: perturbed_leaf}))
            except PERTURBATION_ERRORS:
                continue  # the argument determines shapes
            for name in observed.keys() & trace.keys():
                original = np.asarray(observed[name]["value"])
                perturbed = np.asarray(trace[name]["value"])
                has_new_value = not np.isin(perturbed, original).all()
                if has_new_value or np.unique(perturbed).size < np.unique(original).size:
                    names.add(name)
    return names
