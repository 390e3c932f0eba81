"""Validation of observed data against the part of a site's support that no parameter changes."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms

from jaxcheck._src.compat.numpyro import Site, is_scanned
from jaxcheck._src.core.types import get_namespace, is_traced
from jaxcheck._src.interop.numpyro.distributions import HURDLES, SIMPLEX_TOLERANCE
from jaxcheck._src.interop.numpyro.handlers import get_mask, unwrap_distribution

_BOUND_TOLERANCE = 4 * float(np.finfo(np.float32).eps)  # relative to the larger finite bound

_MAX_FLOAT32_INTEGER = 2**24  # float32 represents every integer up to this one

_BOUND_NAMES = ("low", "high", "total")

# Shape parameters of the lower and the upper bound: unless one is 1, the density there is 0 or inf.
_BOUNDARY_EXPONENTS: dict[UnionType, tuple[str, ...]] = {
    dist.Gamma | dist.Weibull | dist.Dirichlet: ("concentration",),
    dist.Beta | dist.Kumaraswamy: ("concentration1", "concentration0"),
}

_OPEN_AT_LOWER_BOUND = dist.LogNormal | dist.InverseGamma | dist.Levy | dist.Dagum

_MONOTONE_TRANSFORMS = (
    transforms.AffineTransform, transforms.ExpTransform, transforms.PowerTransform,
    transforms.SigmoidTransform, transforms.SoftplusTransform,
)  # fmt: skip


@dataclass(frozen=True)
class _Region:
    """A set of values. A support is a union of these. Arrays broadcast against the data."""

    low: ArrayLike = -math.inf
    high: ArrayLike = math.inf
    total: ArrayLike | None = None  # the sum over the last axis
    is_integer: bool = False
    is_low_open: ArrayLike = False
    is_high_open: ArrayLike = False
    fallback_low: float = -math.inf  # replaces a `low` that depends on a parameter
    is_fallback_low_open: bool = False
    # A multivariate set that the other fields cannot describe.
    constraint: constraints.Constraint | None = None

    def remove_bound(self, name: str) -> "_Region":
        """Remove a bound that depends on a parameter."""
        if name == "low":
            return replace(self, low=self.fallback_low, is_low_open=self.is_fallback_low_open)
        return replace(self, high=math.inf) if name == "high" else replace(self, total=None)


def _differs_from_one(exponent: ArrayLike) -> ArrayLike:
    return False if is_traced(exponent) else np.asarray(exponent) != 1


def _read_constraint(constraint: constraints.Constraint | None) -> _Region:
    constraint = getattr(constraint, "base_constraint", constraint)
    if constraint is None or constraints.is_dependent(constraint):
        return _Region()
    if constraint is constraints.boolean:
        return _Region(0, 1, is_integer=True)
    if constraint is constraints.simplex:
        return _Region(0.0, total=1.0)
    if isinstance(constraint, constraints.multinomial):
        return _Region(0, total=constraint.upper_bound, is_integer=True)
    if constraint.event_dim:
        is_fixed = isinstance(constraint, constraints.ParameterFreeConstraint)
        return _Region(constraint=constraint if is_fixed else None)
    low = getattr(constraint, "lower_bound", -math.inf)
    high = getattr(constraint, "upper_bound", math.inf)
    return _Region(low, high, is_integer=constraint.is_discrete)


def _transform_region(region: _Region, transform: transforms.Transform) -> _Region:
    """Map a region through a monotone transform. NumPyro reports only the last codomain."""
    if isinstance(transform, transforms.AffineTransform):
        xp = get_namespace(region.low, region.high, transform.loc, transform.scale)
        loc = xp.asarray(transform.loc)
        scale = xp.asarray(transform.scale)
        with np.errstate(invalid="ignore"):
            low_image, high_image = (loc + scale * xp.asarray(x) for x in (region.low, region.high))
    else:
        with jax.ensure_compile_time_eval():
            low_image, high_image = (
                transform(jnp.asarray(x, float)) for x in (region.low, region.high)
            )
        xp = get_namespace(low_image, high_image)
        is_sigmoid = isinstance(transform, transforms.SigmoidTransform)
        if is_sigmoid and not is_traced((region.low, region.high)):
            # NumPyro's sigmoid clips its result to the open interval.
            low_image, high_image = (
                1 / (1 + np.exp(-np.asarray(x))) for x in (region.low, region.high)
            )
    low = xp.minimum(xp.asarray(low_image), high_image)
    high = xp.maximum(xp.asarray(low_image), high_image)
    if is_traced((low_image, high_image, region.low, region.high)):
        return _Region(low, high)
    is_low_image_open = region.is_low_open | np.isinf(np.asarray(region.low))
    is_high_image_open = region.is_high_open | np.isinf(np.asarray(region.high))
    is_increasing = np.asarray(low_image) <= np.asarray(high_image)
    return _Region(
        low,
        high,
        is_low_open=np.where(is_increasing, is_low_image_open, is_high_image_open),
        is_high_open=np.where(is_increasing, is_high_image_open, is_low_image_open),
    )


def _find_regions(distribution: dist.Distribution) -> list[_Region]:
    """Find the regions whose union is the support of a distribution."""
    distribution = unwrap_distribution(distribution)
    if isinstance(distribution, dist.MixtureGeneral):
        return [
            region
            for component in distribution.component_distributions
            for region in _find_regions(component)
        ]
    if isinstance(distribution, dist.MixtureSameFamily):
        component = distribution.component_distribution
        region = _read_constraint(component.support)
        component_regions = _find_regions(component)
        is_low_open = all(np.all(x.is_low_open) for x in component_regions)
        is_high_open = all(np.all(x.is_high_open) for x in component_regions)
        return [replace(region, is_low_open=is_low_open, is_high_open=is_high_open)]
    if isinstance(distribution, dist.Delta):
        return [_Region(distribution.v, distribution.v)]
    if isinstance(distribution, dist.discrete.ZeroInflatedProbs):
        return [*_find_regions(distribution.base_dist), _Region(0, 0)]
    if isinstance(distribution, HURDLES):
        return _find_hurdle_regions(distribution)
    if type(distribution).support is dist.TransformedDistribution.support and all(
        isinstance(x, _MONOTONE_TRANSFORMS) for x in distribution.transforms
    ):
        regions = _find_regions(distribution.base_dist)
        for transform in distribution.transforms:
            regions = [_transform_region(region, transform) for region in regions]
        declared = _read_constraint(distribution.support)
        fallback_low = declared.low if isinstance(declared.low, float) else -math.inf
        return [replace(region, fallback_low=fallback_low) for region in regions]
    region = _read_constraint(distribution.support)
    if isinstance(distribution, dist.Pareto):
        return [replace(region, fallback_low=0.0, is_fallback_low_open=True)]
    if isinstance(distribution, _OPEN_AT_LOWER_BOUND):
        return [replace(region, is_low_open=True)]
    for classes, names in _BOUNDARY_EXPONENTS.items():
        if isinstance(distribution, classes):
            is_open = [_differs_from_one(getattr(distribution, name)) for name in names]
            return [replace(region, is_low_open=is_open[0], is_high_open=is_open[-1])]
    return [region]


def _find_hurdle_regions(hurdle: dist.Distribution) -> list[_Region]:
    """Find the regions of the positive part and of 0, which a gate of 0 excludes."""
    regions = [
        replace(x, low=1) if x.is_integer and isinstance(x.low, int) and x.low == 0 else x
        for x in _find_regions(hurdle.base_dist)
    ]
    xp = get_namespace(hurdle.gate)
    low = xp.where(xp.asarray(hurdle.gate) > 0, 0.0, math.inf)
    return [*regions, _Region(low, 0.0, fallback_low=0.0)]


def _broadcast_scanned_bounds(region: _Region, ndim: int) -> _Region:
    """Insert the broadcast axes that `scan` omits when it stacks bounds along axis 0."""

    def align_bound(bound: ArrayLike) -> np.ndarray:
        axes = range(1, 1 + ndim - np.ndim(bound)) if np.ndim(bound) else ()
        return np.expand_dims(np.asarray(bound), tuple(axes))

    return replace(region, low=align_bound(region.low), high=align_bound(region.high))


def get_traced_bounds(site: Site) -> Iterator[tuple[str, Array]]:
    """Yield the traced bounds of the site's support, each with a unique name such as "low 0"."""
    for index, region in enumerate(_find_regions(site["fn"])):
        for name in _BOUND_NAMES:
            if is_traced(bound := getattr(region, name)):
                yield f"{name} {index}", bound


@dataclass(frozen=True, eq=False)
class Support:
    """The values that an observed site admits at some value of the parameters.

    Attributes:
        site_name: The name of the site.
        family: The name of its distribution, for error messages.
        regions: The regions whose union is the support.
        mask: The site's mask, if it has one.
        latent_bounds: The names of the bounds that depend on latent sites, and are not validated.
    """

    site_name: str
    family: str
    regions: tuple[_Region, ...]
    mask: np.ndarray | None
    latent_bounds: frozenset[str]

    @classmethod
    def from_site(cls, site: Site, latent_bounds: Collection[str]) -> "Support":
        """Read a site's support without `latent_bounds`, named as by `get_traced_bounds`."""
        regions = _find_regions(site["fn"])
        for bound in latent_bounds:
            name, index = bound.split()
            regions[int(index)] = regions[int(index)].remove_bound(name)
        if is_scanned(site):
            regions = [_broadcast_scanned_bounds(region, site["value"].ndim) for region in regions]
        mask = get_mask(site)
        family = type(unwrap_distribution(site["fn"])).__name__
        family = family.removesuffix("Probs").removesuffix("Logits")
        mask_array = None if mask is None else np.asarray(mask)
        return cls(site["name"], family, tuple(regions), mask_array, frozenset(latent_bounds))

    def is_placeholder(self, data: ArrayLike) -> bool:
        """Return whether the data are constant, as dummy data that only specify a shape are."""
        values = np.asarray(data) if self.mask is None else np.asarray(data)[self.mask]
        is_constant = (values == values.flat[0]).all()
        return bool(is_constant and (values.size > 1 or values.flat[0] in (0, 1)))

    def describe_violation(self, data: ArrayLike) -> str | None:
        """Return an error message if an unmasked, finite element is outside the support."""
        values = np.asarray(data, float)
        is_invalid = np.isfinite(values) if self.mask is None else np.isfinite(values) & self.mask
        for region in self.regions:
            is_invalid = is_invalid & ~_check_membership(region, values)
        if not is_invalid.any():
            return None
        index = tuple(np.argwhere(is_invalid)[0].tolist())
        support = " or ".join(_describe_region(x, values.shape, index) for x in self.regions)
        region = self.regions[0]
        event_dim = 1 if region.total is not None else getattr(region.constraint, "event_dim", 0)
        row = index[: len(index) - event_dim]
        formatted_row = np.array2string(
            values[row], formatter={"all": "{:.8g}".format}, threshold=12
        )
        return (
            f"the data at site {self.site_name!r} are outside the support of its {self.family} "
            f"distribution, {support}: {_describe_row(row)} is {formatted_row} "
            f"({is_invalid.sum()} of {values.size} values are affected); "
            f"{_suggest_remedy(self.family, region, values, index)}"
        )


def _describe_row(row: tuple[int, ...]) -> str:
    if not row:
        return "the value"
    return f"row {row[0]}" if len(row) == 1 else f"row {list(row)}"


def _check_membership(region: _Region, values: np.ndarray) -> np.ndarray:
    """Return whether each element of `values` is in the region."""
    if region.constraint is not None:
        is_member = np.asarray(region.constraint(np.nan_to_num(values).astype(np.float32)))
        return is_member.reshape(is_member.shape + (1,) * (values.ndim - is_member.ndim))
    low = np.asarray(region.low, float)
    high = np.asarray(region.high, float)
    if region.is_integer:
        rounded = values.clip(-_MAX_FLOAT32_INTEGER, _MAX_FLOAT32_INTEGER).astype(np.float32)
        values = np.where(np.abs(values) < _MAX_FLOAT32_INTEGER, rounded, values)
        is_outside = (values < low) | (values > high) | (values != np.floor(values))
    else:
        magnitudes = [np.where(np.isfinite(x), np.abs(x), 0) for x in (low, high)]
        tolerance = _BOUND_TOLERANCE * np.maximum(*magnitudes)
        is_outside = np.where(region.is_low_open, values <= low, values < low - tolerance)
        is_outside = is_outside | np.where(
            region.is_high_open, values >= high, values > high + tolerance
        )
    if region.total is not None:
        max_error = 0 if region.is_integer else SIMPLEX_TOLERANCE
        error = np.abs(values.sum(-1) - np.asarray(region.total, float))
        is_outside = is_outside | (error > max_error)[..., None]
    return ~is_outside


def _get_element(array: ArrayLike, shape: tuple[int, ...], index: tuple[int, ...]) -> Any:
    return np.broadcast_to(np.asarray(array), shape)[index]


def _describe_region(region: _Region, shape: tuple[int, ...], index: tuple[int, ...]) -> str:
    if region.constraint is not None:
        return repr(region.constraint)
    fields = region.low, region.high, region.is_low_open, region.is_high_open
    low, high, is_low_open, is_high_open = (_get_element(x, shape, index) for x in fields)
    if low >= high:
        return f"{{{low:.8g}}}" if low == high else "{}"
    left = "(" if is_low_open or np.isinf(low) else "["
    right = ")" if is_high_open or np.isinf(high) else "]"
    text = f"{'the integers in ' if region.is_integer else ''}{left}{low:.8g}, {high:.8g}{right}"
    if region.total is None:
        return text
    return f"{text} with a row sum of {_get_element(region.total, shape[:-1], index[:-1]):.8g}"


def _suggest_remedy(
    family: str, region: _Region, values: np.ndarray, index: tuple[int, ...]
) -> str:
    value = values[index]
    high = _get_element(region.high, values.shape, index)
    if region.total is not None and (value > 0 or (region.is_integer and value == 0)):
        if region.is_integer:
            return "pass counts, and each row's sum as total_count"
        return "divide each row by its sum"
    if region.is_integer and value != np.floor(value):
        return "pass counts, not proportions or rates, or choose a continuous distribution"
    if region.is_integer and value < 0:
        return "if the value marks missing data, mask it with obs_mask or handlers.mask"
    if family in ("Bernoulli", "Categorical", "OrderedLogistic"):
        return f"code the categories from 0 to {high:g}, and mask missing data with obs_mask"
    if region.is_integer and value > high and "Binomial" in family:
        return "check total_count, and mask missing data with obs_mask"
    if family == "VonMises":
        return "pass radians, wrapped as (y + pi) % (2 * pi) - pi"
    return (
        "correct the value or the bounds, mask missing data with obs_mask, or choose a "
        "distribution that admits the value"
    )
