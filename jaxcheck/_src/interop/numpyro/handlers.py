"""Effect handlers that run a NumPyro model with chosen site values, and accessors for sites."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from jaxcheck._src.compat.numpyro import (
    Site,
    add_body_callback,
    disable_subsampling,
    get_distribution_mask,
    get_scan_iteration,
    is_reversed_scan,
    is_scanned,
)
from jaxcheck._src.core.conversion import as_array
from jaxcheck._src.interop.numpyro.arguments import Call
from jaxcheck._src.interop.numpyro.distributions import (
    check_parameters,
    iterate_layers,
    stabilize_distribution,
)
from jaxcheck._src.interop.numpyro.threads import HANDLER_LOCK
from jaxcheck._src.numerics.reductions import reduce_all

Trace = dict[str, Site]
TraceFn = Callable[..., Trace]
SiteValues = Mapping[str, Array]

_WRAPPERS = dist.MaskedDistribution | dist.ExpandedDistribution | dist.Independent

_DISTRIBUTIONS_WITH_TRIALS = (
    dist.BinomialProbs,
    dist.BinomialLogits,
    dist.BetaBinomial,
    dist.MultinomialProbs,
    dist.MultinomialLogits,
    dist.DirichletMultinomial,
)


class FixedValues(NamedTuple):
    """The elements of a response that every replicate copies from `values`."""

    is_fixed: Array
    values: Array


class HandlerOptions(TypedDict, total=False):
    """The sources of site values. Each mapping is by site name.

    Attributes:
        key: The key that samples the latent sites which have no other value.
        init_strategy: Maps a latent site without a value to one; takes precedence over `key`.
        data: Values that replace the data of observed sites.
        replicate_keys: Keys that sample observed sites; take precedence over `data`.
        fixed_values: The elements that are not sampled with `replicate_keys`.
        non_imputed_masks: Additional masks of observed sites, False at imputed elements.
    """

    key: Array | None
    init_strategy: Callable[[Site], Array | None] | None
    data: SiteValues | None
    replicate_keys: SiteValues | None
    fixed_values: Mapping[str, FixedValues] | None
    non_imputed_masks: Mapping[str, np.ndarray] | None


class SiteVisitor(Messenger):
    """Handler that also visits the sites inside `scan`, which forwards only substitutions."""

    def visit_site(self, site: Site, step: Array | None) -> None:
        """Modify a sample site. `step` is its row in the stacked site, or None outside `scan`."""
        raise NotImplementedError

    def process_message(self, message: Site) -> None:
        if message["type"] == "sample" and not is_scanned(message):
            self.visit_site(message, None)
        elif message["type"] == "control_flow":
            is_reversed = is_reversed_scan(message)

            def visit_body_site(site: Site) -> None:
                iteration: Any = get_scan_iteration(site)
                self.visit_site(site, -1 - iteration if is_reversed else iteration)

            add_body_callback(message, visit_body_site)


class _ObservationHandler(SiteVisitor):
    """Handler that gives observed sites other data, or replicates shaped like their data."""

    def __init__(self, fn: Callable, options: HandlerOptions) -> None:
        self.data = options.get("data") or {}
        self.replicate_keys = options.get("replicate_keys") or {}
        self.fixed_values = options.get("fixed_values") or {}
        self.non_imputed_masks = options.get("non_imputed_masks") or {}
        super().__init__(fn)

    def process_message(self, message: Site) -> None:
        if message["type"] == "param" and (message["value"] is None or is_scanned(message)):
            raise ValueError(
                f"numpyro.param site {message['name']!r} would take its initial value; declare it "
                "outside scan, and pass the fitted one in from_numpyro(..., param_values={...})"
            )
        if message["type"] == "mutable":
            # Copy the containers, because the model updates them in place.
            message["value"] = jax.tree.map(lambda leaf: leaf, message["value"])
        if message["type"] == "plate":
            disable_subsampling(message)
        super().process_message(message)

    def visit_site(self, site: Site, step: Array | None) -> None:
        site["fn"] = stabilize_distribution(site["fn"], is_observed=site["is_observed"])
        if not site["is_observed"]:
            return
        name = site["name"]
        if step is None:
            site["original_value"] = site["value"]
        observed = as_array(site["value"], f"the data at site {name!r}")
        site["value"] = observed
        if name in self.non_imputed_masks:
            site["fn"] = site["fn"].mask(self.non_imputed_masks[name])

        if name in self.replicate_keys:
            value = self._sample_replicate(site, step)
        elif name in self.data:
            value = _select_step(self.data[name], step, observed.shape)
        else:
            return
        if (mask := get_mask(site)) is not None:
            # Later sites may read the finite values that the model put in masked elements.
            value = jnp.where(mask | ~jnp.isfinite(observed), value, observed.astype(value.dtype))
        site["value"] = value

    def _sample_replicate(self, site: Site, step: Array | None) -> Array:
        name = site["name"]
        distribution = site["fn"]
        shape = site["value"].shape
        key = self.replicate_keys[name]
        if step is not None:
            key = jax.random.fold_in(key, step)
        replicate = distribution.expand(shape[: len(shape) - distribution.event_dim]).sample(key)
        if name not in self.fixed_values:
            return replicate
        is_fixed = _select_step(self.fixed_values[name].is_fixed, step, shape)
        values = _select_step(self.fixed_values[name].values, step, shape)
        return jnp.where(is_fixed, values.astype(replicate.dtype), replicate)


def _select_step(values: ArrayLike, step: Array | None, shape: tuple[int, ...]) -> Array:
    """Return row `step` of `values` in `shape`, or all of `values` outside `scan`."""
    array = jnp.asarray(values)
    return array if step is None else array[step].reshape(shape)


def apply_handlers(
    model_fn: Callable, values: SiteValues, **options: Unpack[HandlerOptions]
) -> Callable:
    """Wrap a model function so that its sites take `values`, or else follow `options`."""
    model_fn = handlers.substitute(model_fn, data=dict(values))
    if (key := options.get("key")) is not None:
        model_fn = handlers.seed(model_fn, key)
    if (init_strategy := options.get("init_strategy")) is not None:
        model_fn = handlers.substitute(model_fn, substitute_fn=init_strategy)
    return _ObservationHandler(model_fn, options)


def trace_model(
    model_fn: Callable, call: Call, values: SiteValues, **options: Unpack[HandlerOptions]
) -> Trace:
    """Run a model function under `apply_handlers`, and return its sites by name."""
    with HANDLER_LOCK:
        tracer = handlers.trace(apply_handlers(model_fn, values, **options))
        return tracer.get_trace(*call.args, **call.kwargs)


def select_sample_sites(trace: Trace) -> Trace:
    """Return the latent and the observed sample sites of a trace."""
    return {name: site for name, site in trace.items() if site["type"] == "sample"}


def get_original_value(site: Site) -> Any:
    """Return an observed site's data as the model passed them, before conversion to float32."""
    return site.get("original_value", site["value"])


def unwrap_distribution(distribution: dist.Distribution) -> dist.Distribution:
    """Remove the wrappers that `mask`, `expand` and `to_event` add."""
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def compute_log_prob(site: Site) -> Array:
    """Compute the site's terms in the log joint density, with its mask and scale."""
    log_prob = site["fn"].log_prob(site["value"])
    return log_prob if site["scale"] is None else site["scale"] * log_prob


def compute_unmasked_log_prob(site: Site) -> Array:
    """Compute the log density of the site's value, without its mask and scale."""
    return unwrap_distribution(site["fn"]).log_prob(site["value"])


def get_mask(site: Site) -> Array | None:
    """Return the conjunction of the site's masks in the shape of its value, or None."""
    distribution = site["fn"]
    shape = jnp.shape(site["value"])
    mask = None
    while isinstance(distribution, _WRAPPERS):
        if isinstance(distribution, dist.MaskedDistribution):
            layer_mask = jnp.asarray(get_distribution_mask(distribution), bool)
            layer_mask = layer_mask.reshape(layer_mask.shape + (1,) * distribution.event_dim)
            layer_mask = jnp.broadcast_to(layer_mask, shape)
            mask = layer_mask if mask is None else mask & layer_mask
        distribution = distribution.base_dist
    return mask


def get_observed_mask(site: Site) -> Array:
    """Return the site's mask, or all True if it has none."""
    mask = get_mask(site)
    return jnp.ones(site["value"].shape, bool) if mask is None else mask


def get_response_kind(site: Site) -> str:
    """Classify a site's values as "continuous", "count", "binary" or "categorical"."""
    distribution = unwrap_distribution(site["fn"])
    while hasattr(distribution, "mixing_distribution"):
        component = getattr(distribution, "component_distribution", None)
        if component is None:
            component = distribution.component_distributions[0]
        distribution = unwrap_distribution(component)
    if isinstance(distribution, dist.CategoricalProbs | dist.CategoricalLogits):
        return "categorical" if distribution.probs.shape[-1] > 2 else "binary"
    if distribution.support is constraints.boolean:
        return "binary"
    if get_max_trials(site) == 1 and not distribution.event_dim:
        return "binary"
    return "count" if distribution.support.is_discrete else "continuous"


def compute_moments(distribution: dist.Distribution) -> tuple[Array, Array]:
    """Compute the mean and the standard deviation.

    Student's t and the Cauchy, whose moments may not exist, give their location and scale.
    """
    distribution = unwrap_distribution(distribution)
    if isinstance(distribution, dist.StudentT | dist.Cauchy):
        return distribution.loc, distribution.scale
    return distribution.mean, jnp.sqrt(distribution.variance)


def get_max_trials(site: Site) -> float:
    """Return the largest number of trials of a binomial or multinomial site, and otherwise 0."""
    trial_counts = [
        float(np.max(layer.total_count))
        for layer in iterate_layers(site["fn"])
        if isinstance(layer, _DISTRIBUTIONS_WITH_TRIALS)
    ]
    return max(trial_counts, default=0)


def has_valid_parameters(site: Site) -> Array:
    """Return whether the distribution's parameters are in range at every unmasked element.

    NumPyro validates them only outside `jit`; inside, `Normal(0, -1)` samples without an error.
    """
    mask = get_mask(site)
    is_valid = jnp.bool_(True)
    for is_in_range in check_parameters(site["fn"]):
        if mask is not None and is_in_range.shape == mask.shape[mask.ndim - is_in_range.ndim :]:
            is_in_range |= ~mask
        is_valid &= reduce_all(is_in_range)
    return is_valid
