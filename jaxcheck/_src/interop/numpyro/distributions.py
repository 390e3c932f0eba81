"""Subclasses of NumPyro's distributions that are exact where the originals fail or hang."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from jaxcheck._src.compat.numpyro import (
    SupportOverride,
    copy_distribution,
    find_distribution_classes,
    get_components,
    get_stored_attributes,
    is_discrete_hurdle,
)
from jaxcheck._src.interop.numpyro.counts import GammaPoissonMixin, HurdleMixin, PoissonMixin
from jaxcheck._src.interop.numpyro.truncation import TruncatedGammaMixin, TruncatedMixin

SIMPLEX_TOLERANCE = 1e-5  # of a row's sum


@jax.jit
def _compute_log_softmax(logits: Array) -> Array:
    """Normalise logits. Those equal to +inf divide all the probability equally."""
    is_certain = logits == jnp.inf
    limit = jnp.where(is_certain, 0.0, -jnp.inf)
    return jax.nn.log_softmax(jnp.where(is_certain.any(-1, keepdims=True), limit, logits))


@jax.jit
def _select_category(log_probs: Array, value: Array) -> Array:
    shape = jnp.broadcast_shapes(jnp.shape(value), log_probs.shape[:-1])
    index = jnp.broadcast_to(jnp.asarray(value).astype(int), shape)
    log_probs = jnp.broadcast_to(log_probs, shape + log_probs.shape[-1:])
    return jnp.take_along_axis(log_probs, index[..., None], -1)[..., 0]


class _CategoricalMixin:
    """Adds the moments of the category index, and accepts float and boolean data."""

    probs: Any  # an attribute or a property, depending on the parameterisation
    logits: Array

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return _select_category(self.logits, value)

    def _get_indices(self) -> Array:
        indices = jnp.arange(jnp.shape(self.probs)[-1], dtype=float)
        return jnp.broadcast_to(indices, jnp.shape(self.probs))

    @property
    def mean(self) -> Array:
        return (self.probs * self._get_indices()).sum(-1)

    @property
    def variance(self) -> Array:
        return (self.probs * (self._get_indices() - self.mean[..., None]) ** 2).sum(-1)


class _CategoricalLogitsMixin(_CategoricalMixin):
    """Also accepts infinite logits."""

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return _select_category(_compute_log_softmax(self.logits), value)

    @property
    def probs(self) -> Array:
        return jnp.exp(_compute_log_softmax(self.logits))


class _ClosedSupportMixin(SupportOverride):
    """Admits data on the lower bound, where NumPyro's validation replaces a finite density."""

    support: constraints.Constraint

    def check_support(self, value: Array) -> Array:
        if not isinstance(self.support, constraints.greater_than):
            return super().check_support(value)
        return value >= self.support.lower_bound


@jax.jit
def _replace_boundary_zero(value: Array, concentration: Array) -> Array:
    epsilon = jnp.finfo(jnp.result_type(float)).tiny ** 0.5
    return jnp.where((value == 0) & (concentration == 1), epsilon, value)


class _UnitConcentrationMixin:
    """A gamma or Weibull with a concentration of 1 is an exponential, whose density at 0 exists."""

    concentration: Array

    def log_prob(self, value: Array) -> Array:
        return super().log_prob(_replace_boundary_zero(value, self.concentration))  # type: ignore[misc]


class _RoundedSimplexMixin(SupportOverride):
    """Admits data whose rows sum to 1 up to rounding."""

    def check_support(self, value: Array) -> Array:
        return (value >= 0).all(-1) & (abs(value.sum(-1) - 1) <= SIMPLEX_TOLERANCE)


_SIDES = ("Left", "Right", "TwoSided")

HURDLES = find_distribution_classes("HurdleProbs")

TRUNCATED_GAMMAS = find_distribution_classes(*(f"{side}TruncatedGamma" for side in _SIDES))

# By mixin, the NumPyro classes that it applies to.
_MIXINS: dict[type, tuple[type, ...]] = {
    PoissonMixin: (dist.Poisson,),
    GammaPoissonMixin: (dist.GammaPoisson,),
    HurdleMixin: HURDLES,
    TruncatedMixin: find_distribution_classes(*(f"{side}TruncatedDistribution" for side in _SIDES)),
    TruncatedGammaMixin: TRUNCATED_GAMMAS,
    _CategoricalMixin: (dist.CategoricalProbs,),
    _CategoricalLogitsMixin: (dist.CategoricalLogits,),
}

# Those that apply only at observed sites.
_OBSERVED_MIXINS: dict[type, tuple[type, ...]] = {
    _ClosedSupportMixin: (
        dist.Exponential, dist.HalfNormal, dist.HalfCauchy, dist.Gompertz, dist.FoldedDistribution,
        dist.Pareto, dist.MixtureSameFamily, dist.MixtureGeneral,
    ),
    _UnitConcentrationMixin: (dist.Gamma, dist.Weibull),
    _RoundedSimplexMixin: (dist.Dirichlet,),
}  # fmt: skip


@functools.cache
def _create_subclass(cls: type, mixin: type) -> type:
    return type(cls)(cls.__name__, (mixin, cls), {"__module__": __name__})


@functools.cache
def _select_class(cls: Any, is_observed: bool) -> type:
    """Return the stable subclass of `cls`, or `cls` if there is none."""
    # A user's subclass keeps the density or the sampler that it overrides.
    if not all(method.__module__.startswith("numpyro.") for method in (cls.log_prob, cls.sample)):
        return cls
    mixins = _MIXINS | _OBSERVED_MIXINS if is_observed else _MIXINS
    for mixin, originals in mixins.items():
        if issubclass(cls, originals) and mixin not in cls.__mro__:
            return _create_subclass(cls, mixin)
    return cls


def stabilize_distribution(
    distribution: dist.Distribution, *, is_observed: bool
) -> dist.Distribution:
    """Convert a distribution and each of its components to the stable subclasses."""
    if not isinstance(distribution, dist.Distribution):
        return distribution
    cls: Any = type(distribution)
    if not isinstance(distribution, HURDLES) or is_discrete_hurdle(distribution):
        cls = _select_class(cls, is_observed)
    changes = {}
    for name, original in get_components(distribution).items():
        components = original if isinstance(original, list) else [original]
        stable = [
            stabilize_distribution(component, is_observed=is_observed) for component in components
        ]
        if any(new is not old for new, old in zip(stable, components, strict=True)):
            changes[name] = stable if isinstance(original, list) else stable[0]
    if cls is type(distribution) and not changes:
        return distribution
    return copy_distribution(distribution, cls, changes)


def iterate_layers(distribution: dist.Distribution) -> Iterator[dist.Distribution]:
    """Yield a distribution and, recursively, those that it is built from."""
    yield distribution
    if isinstance(distribution, GammaPoissonMixin):
        return  # it does not use its gamma distribution
    for attribute in get_stored_attributes(distribution).values():
        items = attribute if isinstance(attribute, list | tuple) else [attribute]
        for item in items:
            if isinstance(item, dist.Distribution):
                yield from iterate_layers(item)


def check_parameters(distribution: dist.Distribution) -> Iterator[Array]:
    """Yield, for each parameter of each layer, whether its elements are in range."""
    for layer in iterate_layers(distribution):
        if isinstance(layer, GammaPoissonMixin):
            yield jnp.asarray(layer.check_parameters())
            continue
        for name, constraint in layer.arg_constraints.items():
            value = get_stored_attributes(layer).get(name)
            if value is None or isinstance(value, dist.Distribution):
                continue
            is_bound = name in ("low", "high") and isinstance(layer, TruncatedMixin)
            allows_infinity = is_bound or name.endswith("logits")
            yield _check_range(jnp.asarray(value), constraint, allows_infinity=allows_infinity)


def _check_range(
    value: Array, constraint: constraints.Constraint, *, allows_infinity: bool
) -> Array:
    if constraint is constraints.simplex:
        return value >= 0
    if constraints.is_dependent(constraint) or constraint.event_dim:
        return ~jnp.isnan(value)
    if constraint is constraints.real:
        return ~jnp.isnan(value)
    # A rate that underflows to 0 still defines a distribution; one that overflows does not.
    is_in_range = value >= 0 if constraint is constraints.positive else constraint(value)
    return is_in_range if allows_infinity else is_in_range & (value < jnp.inf)
