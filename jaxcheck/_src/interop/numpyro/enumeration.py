"""Marginalisation of discrete latent sites by enumeration, as in NumPyro's own samplers."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from jaxcheck._src.compat.numpyro import Site, get_plate_depth, strip_history_prefix
from jaxcheck._src.interop.numpyro.arguments import Call
from jaxcheck._src.interop.numpyro.handlers import (
    SiteValues,
    SiteVisitor,
    Trace,
    compute_log_prob,
    select_sample_sites,
)
from jaxcheck._src.interop.numpyro.site_roles import Parents, SiteRoles, collect_parents
from jaxcheck._src.interop.numpyro.threads import HANDLER_LOCK

_MAX_COMPONENTS = 32  # a mixture runs the model once per component
_NUM_RANDOM_ASSIGNMENTS = 3  # with which `find_mixture_components` tests independence
_EXCLUDED_LOGIT = -1e9  # a finite substitute for log(0)


@dataclass(frozen=True)
class DiscreteLatents:
    """The discrete latent sites that are marginalised.

    Attributes:
        likelihood_sites: Those that only responses depend on.
        prior_sites: Those that only continuous latent or conditioned sites depend on.
        unused_sites: The others.
        plate_depth: The number of batch axes that the model's plates span.
        mixture_site: The response, if any, each of whose elements depends only on the same
            element of each of the `likelihood_sites`.
        components: For each component of that mixture, the values of the `likelihood_sites`.
    """

    likelihood_sites: tuple[str, ...] = ()
    prior_sites: tuple[str, ...] = ()
    unused_sites: tuple[str, ...] = ()
    plate_depth: int = 0
    mixture_site: str | None = None
    components: tuple[tuple[int, ...], ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all the sites."""
        return self.likelihood_sites + self.prior_sites + self.unused_sites

    @property
    def requires_joint_enumeration(self) -> bool:
        """Whether the marginal likelihood needs funsor, because it is no elementwise mixture."""
        return bool(self.likelihood_sites) and self.mixture_site is None


def find_discrete_latents(
    trace: Trace, roles: SiteRoles, parents: Parents, redrawn: Collection[str]
) -> DiscreteLatents:
    """Find the discrete latent sites to marginalise.

    The result is empty if one of them enters both the likelihood and the prior, or if a redrawn
    continuous site depends on one.
    """
    names = [name for name in roles.latent if trace[name]["fn"].has_enumerate_support]

    def find_discrete_ancestors(children: Collection[str]) -> tuple[str, ...]:
        ancestors = collect_parents(children, parents) & {*names}
        while frontier := (collect_parents(ancestors, parents) & {*names}) - ancestors:
            ancestors |= frontier
        return tuple(name for name in names if name in ancestors)

    continuous = [name for name in roles.latent if name not in names]
    likelihood_sites = find_discrete_ancestors(roles.responses.values())
    prior_sites = find_discrete_ancestors([*continuous, *roles.conditioned])
    redrawn_continuous = [name for name in continuous if name in redrawn]
    if {*likelihood_sites} & {*prior_sites} or find_discrete_ancestors(redrawn_continuous):
        return DiscreteLatents()
    return DiscreteLatents(
        likelihood_sites=likelihood_sites,
        prior_sites=prior_sites,
        unused_sites=tuple(name for name in names if name not in likelihood_sites + prior_sites),
        plate_depth=max(map(get_plate_depth, select_sample_sites(trace).values()), default=0),
    )


def make_mixture(
    trace_fn: Callable[[SiteValues], Trace], discrete: DiscreteLatents, site_name: str
) -> dist.MixtureGeneral:
    """Build the marginal distribution of a site. `trace_fn(discrete_values)` traces the model."""
    names = discrete.likelihood_sites
    example_trace = trace_fn({})
    shapes = {name: jnp.shape(example_trace[name]["value"]) for name in names}
    logits = []
    components = []
    for values in discrete.components:
        assignment = zip(names, values, strict=True)
        trace = trace_fn({name: jnp.full(shapes[name], value) for name, value in assignment})
        logits.append(sum(compute_log_prob(trace[name]) for name in names))
        components.append(trace[site_name]["fn"])
    mixing = dist.CategoricalLogits(jnp.stack(logits, -1), validate_args=False)
    return dist.MixtureGeneral(mixing, components, validate_args=False)


def find_mixture_components(
    trace_fn: Callable[[SiteValues], Trace], discrete_names: tuple[str, ...], site_name: str
) -> tuple[tuple[int, ...], ...]:
    """List the joint values of the discrete sites, if `site_name` is an elementwise mixture.

    The test assigns a random component to each element. An element's log densities must equal
    those that it has when all elements are in that component.

    Returns:
        One tuple of values per component, or an empty tuple if the site is no such mixture.
    """
    example_trace = trace_fn({})
    shape = compute_log_prob(example_trace[site_name]).shape
    supports = [enumerate_values(example_trace[name]) for name in discrete_names]
    is_aligned = all(jnp.shape(example_trace[name]["value"]) == shape for name in discrete_names)
    if not is_aligned or math.prod(map(len, supports)) > _MAX_COMPONENTS:
        return ()

    def compute_terms(values: Iterable[np.ndarray]) -> np.ndarray:
        assignment = zip(discrete_names, values, strict=True)
        trace = trace_fn({name: jnp.broadcast_to(value, shape) for name, value in assignment})
        return np.stack([compute_log_prob(trace[name]) for name in (*discrete_names, site_name)])

    components = np.array(list(itertools.product(*supports)))
    component_terms = np.stack([compute_terms(values) for values in components])
    rng = np.random.default_rng(0)
    for indices in rng.integers(len(components), size=(_NUM_RANDOM_ASSIGNMENTS, *shape)):
        expected = np.take_along_axis(component_terms, indices[None, None], 0)[0]
        actual = compute_terms(np.moveaxis(components[indices], -1, 0))
        if not np.allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True):
            return ()
    return tuple(map(tuple, components.tolist()))


def enumerate_values(site: Site) -> list[int]:
    """List the support of a discrete site."""
    return np.ravel(site["fn"].enumerate_support(expand=False)).tolist()


class _MaskOtherSites(Messenger):
    """Handler that removes every sample site but those in `names` from the density."""

    def __init__(self, fn: Callable, names: Collection[str]) -> None:
        self.names = names
        super().__init__(fn)

    def process_message(self, message: Site) -> None:
        if message["type"] == "sample" and strip_history_prefix(message["name"]) not in self.names:
            message["fn"] = message["fn"].mask(False)


def compute_enumerated_log_density(
    model_fn: Callable, call: Call, site_names: Collection[str], plate_depth: int
) -> Array:
    """Compute the log density of `site_names`, summed over the discrete sites without a value."""
    from numpyro.contrib import funsor  # an optional dependency

    configured = funsor.config_enumerate(_MaskOtherSites(model_fn, site_names))
    enumerated = funsor.enum(configured, first_available_dim=-plate_depth - 1)
    with HANDLER_LOCK:
        log_density, _ = funsor.log_density(enumerated, call.args, call.kwargs, {})
    return log_density


class PinDiscreteLatents(SiteVisitor):
    """Handler that makes discrete sites point masses, so that their marginalisation is known.

    Args:
        fn: The model function.
        trace: A trace that has the value of each point mass.
        names: The discrete sites.
    """

    def __init__(self, fn: Callable, trace: Trace, names: Collection[str]) -> None:
        self.values = {name: trace[name]["value"] for name in names}
        self.category_counts = {name: max(enumerate_values(trace[name])) + 1 for name in names}
        super().__init__(fn)

    def visit_site(self, site: Site, step: Array | None) -> None:
        name = site["name"]
        if name not in self.values:
            return
        value = self.values[name] if step is None else self.values[name][step]
        is_selected = jax.nn.one_hot(value, self.category_counts[name], dtype=bool)
        logits = jnp.where(is_selected, 0, _EXCLUDED_LOGIT)
        site["fn"] = dist.CategoricalLogits(logits, validate_args=False)
