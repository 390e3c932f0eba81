"""Access to NumPyro's private attributes, message layouts and naming conventions.

`tests/compat/test_numpyro.py` has a contract test for each name in this module.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

# A message to an effect handler, which `handlers.trace` records as a site.
Site = dict[str, Any]

_SCAN_REVERSE_INDEX = 4  # in `scan_wrapper(f, init, xs, length, reverse)`
_HISTORY_PREFIX = "_PREV_"
_OBSERVED_SUFFIX = "_observed"
_UNOBSERVED_SUFFIX = "_unobserved"

_COMPONENT_ATTRIBUTES = (
    "base_dist",
    "_mixing_distribution",
    "_component_distribution",
    "_component_distributions",
)


def is_scanned(site: Site) -> bool:
    """Return whether a site ran inside `scan`, so that its value has one row per step."""
    return bool(site.get("_control_flow_done"))


def is_reversed_scan(message: Site) -> bool:
    """Return whether a control-flow message comes from `scan(..., reverse=True)`."""
    # A lazy import keeps `import jaxcheck` working if NumPyro removes the name.
    from numpyro.contrib.control_flow.scan import scan_wrapper

    return message["fn"] is scan_wrapper and bool(message["args"][_SCAN_REVERSE_INDEX])


def get_scan_iteration(site: Site) -> Array | None:
    """Return the number of completed iterations of the enclosing `scan`, or None outside one."""
    return site["infer"].get("_scan_current_index")


def add_body_callback(message: Site, callback: Callable[[Site], None]) -> None:
    """Make the primitive of a control-flow message call `callback` on each site in its body."""
    message["kwargs"]["substitute_stack"].append(("substitute", callback))


def disable_subsampling(message: Site) -> None:
    """Make a plate message select all of its indices."""
    size, subsample_size = message["args"]
    if subsample_size is not None:
        message["args"] = (size, size)
        message["value"] = jnp.arange(size)


def has_initial_value(message: Site) -> bool:
    """Return whether a mutable message carries the initial value that the model declared."""
    return message["value"] is message["args"][0]


def get_plate_depth(site: Site) -> int:
    """Return the number of batch axes up to and including a sample site's leftmost plate."""
    return max((-frame.dim for frame in site["cond_indep_stack"]), default=0)


def strip_history_prefix(site_name: str) -> str:
    """Remove the prefix that an enumerated `scan` gives to the sites of earlier steps."""
    return site_name.replace(_HISTORY_PREFIX, "")


def strip_observed_suffix(site_name: str) -> str:
    """Remove the suffix of the observed site that `sample(..., obs_mask=...)` creates."""
    return site_name.removesuffix(_OBSERVED_SUFFIX)


def add_unobserved_suffix(name: str) -> str:
    """Return the name of the latent site that `sample(name, ..., obs_mask=...)` creates."""
    return name + _UNOBSERVED_SUFFIX


def has_unobserved_suffix(site_name: str) -> bool:
    """Return whether a site is named like the latent site that `obs_mask` creates."""
    return site_name.endswith(_UNOBSERVED_SUFFIX)


def get_distribution_mask(distribution: dist.MaskedDistribution) -> ArrayLike:
    """Return the mask of a masked distribution, which broadcasts to its batch shape."""
    return distribution._mask


def get_stored_attributes(distribution: dist.Distribution) -> Mapping[str, Any]:
    """Return the attributes that a distribution stores, without evaluating lazy properties."""
    return vars(distribution)


def get_components(
    distribution: dist.Distribution,
) -> dict[str, dist.Distribution | list[dist.Distribution]]:
    """Return the base, mixing and component distributions, by attribute name."""
    attributes = vars(distribution)
    return {name: attributes[name] for name in _COMPONENT_ATTRIBUTES if name in attributes}


def copy_distribution(
    distribution: dist.Distribution, cls: type, changes: Mapping[str, object]
) -> dist.Distribution:
    """Copy a distribution into an instance of `cls`, with other attributes and no validation."""
    result: Any = object.__new__(cls)
    vars(result).update(vars(distribution))
    vars(result).update(changes)
    return result


def find_distribution_classes(*names: str) -> tuple[type, ...]:
    """Return those of the named distribution classes that the installed NumPyro defines."""
    modules = dist, dist.discrete, dist.truncated
    return tuple(
        getattr(module, name) for name in names for module in modules if hasattr(module, name)
    )


def is_censored(distribution: dist.Distribution) -> bool:
    """Return whether a distribution is censored. The censored classes share no base class."""
    return "Censored" in type(distribution).__name__


def is_discrete_hurdle(hurdle: dist.Distribution) -> bool:
    """Return whether a hurdle distribution has a discrete base distribution."""
    return bool(vars(hurdle)["_is_discrete"])


def get_validation_flag() -> object:
    """Return the process-wide default of `validate_args`."""
    return dist.Distribution._validate_args


def set_validation_flag(flag: object) -> None:
    """Set the process-wide default of `validate_args` to any object with a truth value."""
    dist.Distribution._validate_args = flag


class SupportOverride:
    """Base class of mixins that change which values a validated `log_prob` accepts."""

    def check_support(self, value: Array) -> Array:
        """Return whether each event is in the support. The default is NumPyro's test."""
        return super()._validate_sample(value)  # type: ignore[misc]

    def _validate_sample(self, value: Array) -> Array:
        return self.check_support(value)


class HurdleOverride:
    """Base class of mixins that replace the zero-truncated part of a hurdle distribution."""

    def compute_log_positive_mass(self) -> Array:
        """Return log(1 - P(0)) under the base distribution."""
        raise NotImplementedError

    def sample_positive(self, key: Array, sample_shape: tuple[int, ...]) -> Array:
        """Sample the base distribution conditional on a positive value."""
        raise NotImplementedError

    def _log_one_minus_p_zero(self) -> Array:
        return self.compute_log_positive_mass()

    def _sample_truncated(self, key: Array, sample_shape: tuple[int, ...]) -> Array:
        return self.sample_positive(key, sample_shape)
