"""Count distributions that stay exact at a mean of 0, and hurdles at a low rate."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy import special
from numpyro.distributions.util import validate_sample

from jaxcheck._src.compat.numpyro import HurdleOverride
from jaxcheck._src.interop.numpyro.survival import draw_open_uniform

# From this argument on, four terms of Stirling's series are accurate to 1e-9.
_STIRLING_SHIFT = 5
# Below this P(2) / P(1), a zero-truncated count is 1 plus a Bernoulli variate.
_MAX_BERNOULLI_RATIO = 3e-4


@jax.jit
def compute_gamma_poisson_log_mass(y: Array, concentration: Array, rate: Array) -> Array:
    """Compute the negative binomial's log mass without `betaln`, which is slow to compile.

    With r the concentration, Γ(r + y) / Γ(r) comes from Stirling's series at r + `_STIRLING_SHIFT`,
    arranged so that nothing cancels as r grows towards the Poisson limit.
    """
    dtype = jnp.result_type(concentration, rate, float)
    y = jnp.asarray(y, dtype)
    r = jnp.asarray(concentration, dtype)
    rate = jnp.asarray(rate, dtype)
    # A mean of 0 has an infinite rate or a concentration of 0, whose gradients would be NaN.
    is_point_mass = (rate == jnp.inf) | (r == 0)
    r = jnp.where(is_point_mass, 1, r)
    rate = jnp.where(is_point_mass, 1, rate)
    low = r + _STIRLING_SHIFT
    high = r + _STIRLING_SHIFT + y

    def compute_remainder(x: Array) -> Array:
        inverse_square = 1 / x**2
        return (
            1 / 12
            - inverse_square * (1 / 360 - inverse_square * (1 / 1260 - inverse_square / 1680))
        ) / x

    shift_product = functools.reduce(
        operator.mul, (1 + y * (1 / (r + i)) for i in range(1, _STIRLING_SHIFT))
    )
    log_gamma_ratio = (
        (low - 0.5) * jnp.log1p(y / low) - y + compute_remainder(high) - compute_remainder(low)
    )
    log_gamma_ratio -= jnp.log1p(y / r) + jnp.log(shift_product)
    log_mass = log_gamma_ratio + y * jnp.log(high / (1 + rate)) - r * jnp.log1p(1 / rate)
    log_mass = jnp.where(y > 0, log_mass - jax.lax.lgamma(y + 1), -r * jnp.log1p(1 / rate))
    return jnp.where(is_point_mass, jnp.where(y == 0, 0, -jnp.inf), log_mass)


@jax.jit
def _compute_poisson_log_mass(y: Array, rate: Array) -> Array:
    y = jnp.asarray(y, float)
    rate = jnp.asarray(rate, float)
    # The gradient of 0 * log(0) is NaN.
    log_rate = jnp.log(jnp.where(rate == 0, 1, rate)) + jnp.where(rate == 0, -jnp.inf, 0)
    return jnp.where(y == 0, 0, y * log_rate - special.gammaln(y + 1)) - rate


class PoissonMixin:
    """A Poisson density whose gradient is finite at a rate of 0."""

    rate: Array

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return _compute_poisson_log_mass(value, self.rate)


def _get_gamma_rate(distribution: dist.Distribution) -> Array:
    """Return a gamma-Poisson's rate; NumPyro's is 0 / 0 at a mean and a concentration of 0."""
    return jnp.where(distribution.concentration == 0, jnp.inf, distribution.rate)


class GammaPoissonMixin:
    """The negative binomial in any parameterisation, with a mean of 0 allowed."""

    concentration: Array
    rate: Array
    batch_shape: tuple[int, ...]

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return compute_gamma_poisson_log_mass(value, self.concentration, self.rate)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        gamma_key, poisson_key = jax.random.split(key)
        shape = sample_shape + self.batch_shape
        gamma = jax.random.gamma(gamma_key, self.concentration, shape)
        mean = jnp.where(self.concentration == 0, 0, gamma / self.rate)
        return jax.random.poisson(poisson_key, mean, shape)

    @property
    def mean(self) -> Array:
        return self.concentration / _get_gamma_rate(self)

    @property
    def variance(self) -> Array:
        return self.mean * (1 + 1 / _get_gamma_rate(self))

    def check_parameters(self) -> Array:
        """Return, elementwise, whether the parameters define a distribution."""
        is_finite = (self.concentration >= 0) & (self.concentration < jnp.inf)
        return is_finite & (_get_gamma_rate(self) >= 0)


def _get_unexpanded(distribution: dist.Distribution) -> dist.Distribution:
    is_expanded = isinstance(distribution, dist.ExpandedDistribution)
    return distribution.base_dist if is_expanded else distribution


def _compute_log_zero_mass(base: dist.Distribution) -> Array:
    """Compute log P(0), clipped below 0. NumPyro's log-gamma terms have an error of 1e-6."""
    if isinstance(base, dist.BinomialProbs | dist.BinomialLogits):
        log_mass = special.xlog1py(jnp.asarray(base.total_count, float), -base.probs)
    else:
        log_mass = base.log_prob(jnp.zeros((), int))
    return jnp.minimum(log_mass, -(jnp.finfo(log_mass.dtype).tiny ** 0.5))


def _draw_positive_count(key: Array, base: dist.Distribution, shape: tuple[int, ...]) -> Array:
    """Sample `base` conditional on being positive, in a time that does not depend on P(0).

    A count is the number of events in a unit of time. The time of the first event is drawn by
    inverting its distribution function, and the later events are an unconditional count.
    """
    uniform_key, key = jax.random.split(key)
    log_zero_mass = _compute_log_zero_mass(base)
    uniform = draw_open_uniform(uniform_key, shape)
    log_survival = jnp.log1p(uniform * jnp.expm1(log_zero_mass))  # at the first event
    if isinstance(base, PoissonMixin):
        return 1 + jax.random.poisson(key, jnp.maximum(base.rate + log_survival, 0), shape)
    if isinstance(base, GammaPoissonMixin):
        gamma_key, poisson_key = jax.random.split(key)
        # (1 - time) / (rate + time), where (1 + time / rate) ** -concentration is the survival.
        exponent = jnp.log1p(1 / base.rate) + log_survival / base.concentration
        scale = jnp.fmax(jnp.expm1(exponent), 0)
        gamma = jax.random.gamma(gamma_key, base.concentration + 1.0, shape)
        return 1 + jax.random.poisson(poisson_key, gamma * scale, shape)
    if isinstance(base, dist.BinomialProbs | dist.BinomialLogits):
        first_success = jnp.fmax(jnp.ceil(log_survival / jnp.log1p(-base.probs)), 1)
        remaining = jnp.maximum(base.total_count - first_success, 0).astype(int)
        return 1 + dist.BinomialProbs(base.probs, remaining, validate_args=False).sample(key)
    if isinstance(base, dist.GeometricProbs | dist.GeometricLogits):
        return 1 + base.expand(shape).sample(key)
    return _search_positive_count(key, base, uniform, log_zero_mass)


class _SearchState(NamedTuple):
    value: Array  # the count whose mass is subtracted next
    remainder: Array  # the uniform variate minus the mass of the smaller counts
    draws: Array  # 0 where no count has been accepted yet


def _search_positive_count(
    key: Array, base: dist.Distribution, uniform: Array, log_zero_mass: Array
) -> Array:
    """Sample by sequential inversion where P(0) > 1/2, and by rejection elsewhere."""
    is_inverted = log_zero_mass > -jnp.log(2.0)
    positive_mass = -jnp.expm1(log_zero_mass)
    expanded = base.expand(uniform.shape)

    def test_next_count(state: _SearchState) -> _SearchState:
        count, remainder, draws = state
        is_possible = base.support(count)
        mass = jnp.where(is_possible, jnp.exp(base.log_prob(count)) / positive_mass, 0)
        is_last = ~(remainder - mass < remainder) | ~base.support(count + 1)
        inverted = jnp.where((remainder <= mass) | is_last, count, 0)
        proposed = expanded.sample(jax.random.fold_in(key, count)).astype(int)
        proposed = jnp.where(jnp.isnan(log_zero_mass), jnp.iinfo(draws.dtype).max, proposed)
        draws = jnp.where(draws == 0, jnp.where(is_inverted, inverted, proposed), draws)
        return _SearchState(count + 1, remainder - mass, draws)

    state = _SearchState(jnp.ones((), int), uniform, jnp.zeros(uniform.shape, int))
    return jax.lax.while_loop(lambda state: (state.draws == 0).any(), test_next_count, state).draws


class HurdleMixin(HurdleOverride):
    """A hurdle over a count. NumPyro's rejection loop needs about 1 / (1 - P(0)) iterations."""

    base_dist: dist.Distribution
    gate: Array
    batch_shape: tuple[int, ...]

    def compute_log_positive_mass(self) -> Array:
        return jnp.log(-jnp.expm1(_compute_log_zero_mass(_get_unexpanded(self.base_dist))))

    def sample_positive(self, key: Array, sample_shape: tuple[int, ...]) -> Array:
        base = _get_unexpanded(self.base_dist)
        return _draw_positive_count(key, base, sample_shape + self.batch_shape)

    def _compute_positive_moments(self) -> tuple[Array, Array]:
        base = _get_unexpanded(self.base_dist)
        positive_mass = -jnp.expm1(_compute_log_zero_mass(base))
        mean = base.mean / positive_mass
        variance = (base.variance + base.mean**2) / positive_mass - mean**2
        log_mass_at_one = base.log_prob(jnp.asarray(1))
        log_mass_at_two = base.log_prob(jnp.asarray(2))
        ratio = jnp.where(
            log_mass_at_two == -jnp.inf, 0, jnp.exp(log_mass_at_two - log_mass_at_one)
        )
        # In this case the two terms of `variance` cancel.
        is_bernoulli = (ratio < _MAX_BERNOULLI_RATIO) & (positive_mass < 0.5)
        return jnp.where(is_bernoulli, 1 + ratio, mean), jnp.where(is_bernoulli, ratio, variance)

    @property
    def mean(self) -> Array:
        mean, _ = self._compute_positive_moments()
        return (1 - self.gate) * mean

    @property
    def variance(self) -> Array:
        mean, variance = self._compute_positive_moments()
        return (1 - self.gate) * (variance + self.gate * mean**2)
