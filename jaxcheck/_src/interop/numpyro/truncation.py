"""Truncated symmetric distributions, accurate for infinite bounds and far in either tail.

Points are written as `start + offset` in units of the scale, where `start` is the distance from
the location to the nearest point of the interval. Nothing then underflows or cancels in a tail.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxcheck._src.interop.numpyro.survival import (
    compute_gamma_log_tail,
    compute_log_pdf,
    compute_log_sf,
    draw_open_uniform,
    invert_log_sf,
)

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)

_QUADRATURE_LOG_RANGE = 22.0  # the quadrature omits densities below exp(-22) of the largest

_EXTRA_BISECTION_STEPS = 8  # beyond the mantissa's bits, because the log-scale bracket is wide


class _Interval(NamedTuple):
    """A truncation interval, reflected by `sign` so that most of it lies above the location."""

    mode: Array  # the point of the interval that is nearest to the location
    sign: Array
    start: Array
    is_tail: Array  # whether the location lies outside the interval
    log_below: Array  # in a tail, the log survival function at `start`; else the log mass below
    log_above: Array  # the log mass above the interval
    log_mass: Array


class _GammaInterval(NamedTuple):
    """The probability of a truncation interval under a gamma distribution."""

    log_mass: Array
    is_upper: Array  # whether upper tail probabilities are used
    log_outer_tail: Array  # the smaller of the log tail probabilities at the two bounds


class _Bracket(NamedTuple):
    lower: Array
    upper: Array


def _get_bounds(distribution: dist.Distribution) -> tuple[Array, Array]:
    low = getattr(distribution, "low", -math.inf)
    high = getattr(distribution, "high", math.inf)
    return jnp.asarray(low, float), jnp.asarray(high, float)


def _standardize_interval(base: dist.Distribution, low: Array, high: Array) -> _Interval:
    mode = jnp.where(base.loc < low, low, jnp.where(base.loc > high, high, base.loc))
    is_reflected = high - base.loc < base.loc - low
    sign = jnp.where(is_reflected, -1.0, 1.0)
    start = sign * (mode - base.loc) / base.scale
    is_tail = start > 0

    def compute_log_tail(bound: Array, direction: Array) -> Array:
        # An infinite bound must not enter the arithmetic: its gradient would be NaN.
        is_infinite = jnp.isinf(bound)
        offset = direction * (jnp.where(is_infinite, mode, bound) - mode) / base.scale
        return jnp.where(is_infinite, -jnp.inf, compute_log_sf(base, start, offset))

    log_below = compute_log_tail(jnp.where(is_reflected, high, low), -sign)
    log_above = compute_log_tail(jnp.where(is_reflected, low, high), sign)
    log_ratio = jnp.where(is_tail, log_above - log_below, -1.0)
    excluded = jnp.where(is_tail, 0.0, jnp.exp(log_below) + jnp.exp(log_above))
    log_mass = jnp.where(is_tail, log_below + jnp.log(-jnp.expm1(log_ratio)), jnp.log1p(-excluded))
    log_mass = jnp.where(low < high, log_mass, jnp.nan)
    return _Interval(mode, sign, start, is_tail, log_below, log_above, log_mass)


@jax.jit
def _compute_log_density(base: dist.Distribution, low: Array, high: Array, value: Array) -> Array:
    interval = _standardize_interval(base, low, high)
    offset = interval.sign * (value - interval.mode) / base.scale
    log_density = compute_log_pdf(base, interval.start, offset)
    return log_density - jnp.log(base.scale) - interval.log_mass


@jax.jit
def _compute_quantile(
    base: dist.Distribution, low: Array, high: Array, probability: Array
) -> Array:
    interval = _standardize_interval(base, low, high)
    below = jnp.where(interval.sign > 0, probability, 1 - probability)
    above = jnp.where(interval.sign > 0, 1 - probability, probability)
    log_lower_tail = jnp.logaddexp(interval.log_below, jnp.log(below) + interval.log_mass)
    log_upper_tail = jnp.logaddexp(interval.log_above, jnp.log(above) + interval.log_mass)
    is_upper = interval.is_tail | (log_upper_tail <= log_lower_tail)
    log_tail = jnp.where(is_upper, log_upper_tail, log_lower_tail)
    offset = invert_log_sf(base, interval.start, log_tail)
    direction = jnp.where(is_upper, interval.sign, -interval.sign)
    return jnp.clip(interval.mode + direction * base.scale * offset, low, high)


@jax.jit
def _compute_normal_moments(
    base: dist.Distribution, low: Array, high: Array
) -> tuple[Array, Array]:
    """Compute the mean and the variance by Gauss-Legendre quadrature; the closed forms cancel."""
    mode = _standardize_interval(base, low, high).mode
    start = (mode - base.loc) / base.scale
    log_range = 2 * _QUADRATURE_LOG_RANGE
    radius = base.scale * log_range / (jnp.sqrt(start**2 + log_range) + jnp.abs(start))
    lower_limit = jnp.maximum(low - mode, -radius) / base.scale
    upper_limit = jnp.minimum(high - mode, radius) / base.scale
    nodes, weights = (x.reshape(-1, *[1] * lower_limit.ndim) for x in (_NODES, _WEIGHTS))
    offsets = lower_limit[None] + (upper_limit - lower_limit)[None] * (nodes + 1) / 2
    masses = weights * jnp.exp(-offsets * (start[None] + offsets / 2))
    mean = (masses * offsets).sum(0) / masses.sum(0)
    variance = (masses * (offsets - mean[None]) ** 2).sum(0) / masses.sum(0)
    return mode + base.scale * mean, base.scale**2 * variance


class TruncatedMixin:
    """Overrides for NumPyro's left-, right- and two-sided truncated distributions."""

    base_dist: dist.Distribution
    batch_shape: tuple[int, ...]

    @dist.util.validate_sample
    def log_prob(self, value: Array) -> Array:
        return _compute_log_density(self.base_dist, *_get_bounds(self), value)

    def icdf(self, q: Array) -> Array:
        return _compute_quantile(self.base_dist, *_get_bounds(self), q)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.icdf(draw_open_uniform(key, sample_shape + self.batch_shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        if not isinstance(self.base_dist, dist.Normal):
            raise NotImplementedError("only a truncated normal has closed-form moments")
        return _compute_normal_moments(self.base_dist, *_get_bounds(self))

    @property
    def mean(self) -> Array:
        mean, _ = self._compute_moments()
        return mean

    @property
    def variance(self) -> Array:
        _, variance = self._compute_moments()
        return variance


def _compute_gamma_interval(base: dist.Distribution, low: Array, high: Array) -> _GammaInterval:
    is_upper = base.rate * low > base.concentration
    is_unbounded = jnp.isinf(high)
    has_low = low > 0

    def compute_log_tail(bound: Array, is_finite: Array) -> Array:
        scaled = jnp.where(is_finite, base.rate * jnp.where(is_finite, bound, 1.0), 1.0)
        return compute_gamma_log_tail(base.concentration, scaled, is_upper)

    log_tail_at_low = jnp.where(has_low, compute_log_tail(low, has_low), -jnp.inf)
    log_tail_at_infinity = jnp.where(is_upper, -jnp.inf, 0.0)
    log_tail_at_high = jnp.where(
        is_unbounded, log_tail_at_infinity, compute_log_tail(high, ~is_unbounded)
    )
    larger = jnp.where(is_upper, log_tail_at_low, log_tail_at_high)
    smaller = jnp.where(is_upper, log_tail_at_high, log_tail_at_low)
    return _GammaInterval(larger + jnp.log(-jnp.expm1(smaller - larger)), is_upper, smaller)


@jax.jit
def _compute_gamma_quantile(
    base: dist.Distribution, low: Array, high: Array, probability: Array
) -> Array:
    """Find a quantile by bisection on the log of the distance from `low`."""
    log_mass, is_upper, log_outer_tail = _compute_gamma_interval(base, low, high)
    log_fraction = jnp.where(is_upper, jnp.log1p(-probability), jnp.log(probability))
    target = jnp.logaddexp(log_outer_tail, log_fraction + log_mass)
    lower_limit = base.rate * jnp.maximum(low, 0)
    # The mass further than this from the lower bound is negligible.
    max_width = base.concentration + 10 * jnp.sqrt(base.concentration) + 40
    width = jnp.minimum(base.rate * high - lower_limit, max_width)
    precision = jnp.finfo(target.dtype)

    def bisect_bracket(_: int, bracket: _Bracket) -> _Bracket:
        middle = (bracket.lower + bracket.upper) / 2
        point = lower_limit + width * jnp.exp(middle)
        log_tail = compute_gamma_log_tail(base.concentration, point, is_upper)
        is_too_low = (log_tail > target) == is_upper
        return _Bracket(
            jnp.where(is_too_low, middle, bracket.lower),
            jnp.where(is_too_low, bracket.upper, middle),
        )

    bracket = _Bracket(jnp.full_like(target, math.log(precision.tiny)), jnp.zeros_like(target))
    log_distance = jax.lax.fori_loop(
        0, precision.nmant + _EXTRA_BISECTION_STEPS, bisect_bracket, bracket
    ).upper
    quantile = jnp.clip((lower_limit + width * jnp.exp(log_distance)) / base.rate, low, high)
    return jnp.where(jnp.isnan(target), jnp.nan, quantile)


@jax.jit
def _compute_gamma_log_density(
    base: dist.Distribution, low: Array, high: Array, value: Array
) -> Array:
    return base.log_prob(value) - _compute_gamma_interval(base, low, high).log_mass


@jax.jit
def _compute_gamma_moments(base: dist.Distribution, low: Array, high: Array) -> tuple[Array, Array]:
    """Compute the mean and the variance by Gauss-Legendre quadrature over the quantiles."""
    ndim = len(jnp.broadcast_shapes(base.batch_shape, low.shape, high.shape))
    # The substitution clusters the nodes at both ends, where the quantile function is singular.
    angles = np.pi * (_NODES.reshape(-1, *[1] * ndim) + 1) / 2
    weights = _WEIGHTS.reshape(angles.shape) * np.sin(angles) * np.pi / 4
    probabilities = jnp.asarray(np.sin(angles / 2) ** 2)
    quantiles = jax.vmap(lambda q: _compute_gamma_quantile(base, low, high, q))(probabilities)
    mean = (weights * quantiles).sum(0)
    return mean, (weights * (quantiles - mean[None]) ** 2).sum(0)


class TruncatedGammaMixin(TruncatedMixin):
    """Overrides for NumPyro's truncated gamma distributions."""

    @dist.util.validate_sample
    def log_prob(self, value: Array) -> Array:
        return _compute_gamma_log_density(self.base_dist, *_get_bounds(self), value)

    def icdf(self, q: Array) -> Array:
        return _compute_gamma_quantile(self.base_dist, *_get_bounds(self), q)

    def _compute_moments(self) -> tuple[Array, Array]:
        return _compute_gamma_moments(self.base_dist, *_get_bounds(self))
