"""Random variates by inversion of the distribution function, without loops.

JAX's samplers loop until every element is accepted, and its generator loops over its rounds. Each
sampler here compiles to one vectorized pass. Its random bits do not depend on the parameters, so a
block of datasets shares them. Tail probabilities are resolved to 2^-33, where JAX's float32 stops
at 2^-23: the largest of a million normals often lies beyond that.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcheck._src.compat.jax import is_threefry
from jaxcheck._src.core.device_config import materialize
from jaxcheck._src.core.types import Shape, as_float
from jaxcheck._src.rewrites.quantile_series import (
    MAX_EXACT_COUNT,
    MIN_SERIES_MEAN,
    compute_count_quantile,
    compute_gamma_log_quantile,
    compute_normal_quantile,
)

_THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_THREEFRY_PARITY = np.uint32(0x1BD11BDA)
_THREEFRY_ROUNDS = 20
_ROUNDS_PER_KEY_INJECTION = 4

_PROBABILITY_TOLERANCE = 4  # machine epsilons by which a probability may lie outside [0, 1]


def draw_word_pair(key: Array, shape: Shape) -> tuple[Array, Array]:
    """Draw two arrays of 32-bit words: Threefry-2x32 (Salmon et al. 2011) of each flat index.

    Their exclusive or equals `jax.random.bits(key, shape)`.
    """
    if not is_threefry(key) or math.prod(shape) >= 2**32:
        words = jax.random.bits(key, (2, *shape), jnp.uint32)
        return words[0], words[1]
    first_key, second_key = jnp.unstack(jax.random.key_data(key))
    key_schedule = (first_key, second_key, first_key ^ second_key ^ _THREEFRY_PARITY)
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    left = first_key
    right = counters + second_key
    for round_index in range(_THREEFRY_ROUNDS):
        rotation = _THREEFRY_ROTATIONS[round_index % len(_THREEFRY_ROTATIONS)]
        left = left + right
        right = left ^ ((right << rotation) | (right >> (32 - rotation)))
        injection, rounds_since_injection = divmod(round_index + 1, _ROUNDS_PER_KEY_INJECTION)
        if rounds_since_injection == 0:
            left = left + key_schedule[injection % 3]
            right = right + (key_schedule[(injection + 1) % 3] + injection)
    return left, right


def draw_bits(key: Array, shape: Shape) -> Array:
    """Draw 32 random bits for each element."""
    return jnp.bitwise_xor(*draw_word_pair(key, shape))


def draw_normal(key: Array, shape: Shape) -> Array:
    """Draw standard normal variates in float32."""
    return _convert_to_normal(draw_bits(key, shape), jnp.float32)


def draw_exponential(key: Array, shape: Shape) -> Array:
    """Draw standard exponential variates in float32."""
    bits = draw_bits(key, shape)
    lower_tail = _convert_to_uniform(bits, jnp.float32)
    upper_tail = _convert_to_uniform(~bits, jnp.float32)
    return -jnp.where(lower_tail < 0.5, jnp.log1p(-lower_tail), jnp.log(upper_tail))


def draw_laplace(key: Array, shape: Shape) -> Array:
    """Draw standard Laplace variates in float32."""
    bits = draw_bits(key, shape)
    return _invert_symmetric_cdf(bits, jnp.float32, lambda tail: -jnp.log(2 * tail))


def draw_logistic(key: Array, shape: Shape) -> Array:
    """Draw standard logistic variates in float32."""
    bits = draw_bits(key, shape)
    return _invert_symmetric_cdf(bits, jnp.float32, lambda tail: jnp.log((1 - tail) / tail))


def draw_cauchy(key: Array, shape: Shape) -> Array:
    """Draw standard Cauchy variates in float32."""
    bits = draw_bits(key, shape)
    return _invert_symmetric_cdf(
        bits, jnp.float32, lambda tail: jnp.abs(1 / jnp.tan(jnp.pi * tail))
    )


def draw_gumbel(key: Array, shape: Shape) -> Array:
    """Draw standard Gumbel variates in float32."""
    return -jnp.log(draw_exponential(key, shape))


def draw_weibull(key: Array, scale: Array, concentration: Array, shape: Shape) -> Array:
    """Draw Weibull variates."""
    return scale * draw_exponential(key, shape) ** (1 / concentration)


def draw_gamma(key: Array, concentration: Array, shape: Shape, *, log: bool = False) -> Array:
    """Draw gamma variates of unit scale or, if `log`, their logarithms, which do not underflow.

    If X is Gamma(a + 1) and U is uniform, then X * U ** (1 / a) is Gamma(a).
    """
    concentration = as_float(concentration)
    normal_bits, uniform_bits = draw_word_pair(key, shape)
    normal = _convert_to_normal(normal_bits, concentration.dtype)
    log_ratio = compute_gamma_log_quantile(normal, concentration + 1)  # log(X / (a + 1))
    log_ratio += jnp.log(_convert_to_uniform(uniform_bits, concentration.dtype)) / concentration
    scale = jnp.where(concentration >= 0, concentration + 1, jnp.nan)
    return jnp.log(scale) + log_ratio if log else scale * jnp.exp(log_ratio)


def draw_dirichlet(key: Array, concentration: Array, shape: Shape) -> Array:
    """Draw Dirichlet variates along the last axis, which is unrolled and so must be short."""
    keys = jax.random.split(key, shape[-1])
    components = jnp.unstack(concentration, axis=-1)
    log_gammas = [
        draw_gamma(component_key, component, shape[:-1], log=True)
        for component_key, component in zip(keys, components, strict=True)
    ]
    log_gammas = materialize(log_gammas)
    max_log_gamma = functools.reduce(jnp.maximum, log_gammas)
    weights = [jnp.exp(log_gamma - max_log_gamma) for log_gamma in log_gammas]
    return jnp.stack([weight / sum(weights) for weight in weights], -1)


def draw_bernoulli(key: Array, probability: Array, shape: Shape) -> Array:
    """Draw booleans. A `probability` of 0 never gives True, and one of 1 never gives False."""
    probability = as_float(probability)
    return _convert_to_uniform(draw_bits(key, shape), probability.dtype) <= probability


def draw_poisson(key: Array, rate: Array, shape: Shape) -> Array:
    """Draw Poisson counts as floats, which are infinite where `rate` is invalid."""
    rate = as_float(rate)
    return jnp.where(rate >= 0, _convert_to_poisson(draw_bits(key, shape), rate), jnp.inf)


def draw_binomial(key: Array, probability: Array, num_trials: Array, shape: Shape) -> Array:
    """Draw binomial counts. Invalid parameters give infinity, or the largest integer."""
    probability = as_float(probability)
    has_float_trials = num_trials.dtype.kind == "f"
    num_trials = jnp.floor(num_trials) if has_float_trials else num_trials.astype(int)

    # Count the rarer outcome, and take the complement if that is failure.
    rare_probability = jnp.minimum(probability, 1 - probability)
    float_trials = num_trials.astype(probability.dtype)
    tolerance = _PROBABILITY_TOLERANCE * jnp.finfo(probability.dtype).eps
    is_valid = ((rare_probability > -tolerance) & (float_trials >= 0)) | (float_trials == 0)
    rare_probability = jnp.fmax(rare_probability, 0)
    rare_count = _convert_to_binomial(draw_bits(key, shape), rare_probability, float_trials)
    rare_count = jnp.minimum(rare_count, float_trials).astype(num_trials.dtype)
    count = jnp.where(probability > 0.5, num_trials - rare_count, rare_count)
    invalid_count = jnp.inf if has_float_trials else jnp.iinfo(num_trials.dtype).max
    return jnp.where(is_valid, count, invalid_count)


def draw_categorical(key: Array, logits: Array, shape: Shape) -> Array:
    """Draw indices into the last axis of `logits`, which is unrolled and so must be short."""
    columns = jnp.unstack(as_float(logits), axis=-1)
    max_logit = functools.reduce(jnp.maximum, columns)
    # The comparison avoids inf - inf if the largest logit is infinite.
    weights = (jnp.exp(jnp.where(logit == max_logit, 0, logit - max_logit)) for logit in columns)
    *boundaries, total_weight = itertools.accumulate(weights)
    threshold = _convert_to_uniform(draw_bits(key, shape), max_logit.dtype) * total_weight
    indicators = ((boundary < threshold).astype(int) for boundary in boundaries)
    return sum(indicators, jnp.zeros(shape, int))


def _convert_to_uniform(bits: Array, dtype: DTypeLike) -> Array:
    """Map 32 bits to (0, 1], with the finest resolution near 0."""
    return (bits.astype(dtype) + 0.5) * 2.0**-32


def _invert_symmetric_cdf(
    bits: Array, dtype: DTypeLike, inverse_survival: Callable[[Array], Array]
) -> Array:
    """Compute the quantile at `_convert_to_uniform(bits)` of a distribution symmetric about 0."""
    is_upper_half = bits.view(jnp.int32) < 0
    tail_bits = jnp.where(is_upper_half, ~bits, bits).view(jnp.int32)
    magnitude = inverse_survival(_convert_to_uniform(tail_bits, dtype))
    return jnp.where(is_upper_half, magnitude, -magnitude)


def _convert_to_normal(bits: Array, dtype: DTypeLike) -> Array:
    return _invert_symmetric_cdf(bits, dtype, compute_normal_quantile)


def _convert_to_poisson(bits: Array, rate: Array) -> Array:
    """Compute the Poisson count whose upper tail probability is `_convert_to_uniform(bits)`."""
    masses = [jnp.exp(-rate)]
    is_small = rate < MIN_SERIES_MEAN
    for count in range(1, MAX_EXACT_COUNT + 1):
        ratio = rate * (1 / count)
        masses.append(masses[-1] * ratio)
    small_count = _invert_mass_function(_convert_to_uniform(bits, rate.dtype), masses)
    large_count = compute_count_quantile(-_convert_to_normal(bits, rate.dtype), rate, None)
    return jnp.where(is_small, small_count, large_count)


def _convert_to_binomial(bits: Array, probability: Array, num_trials: Array) -> Array:
    """Compute the binomial count whose upper tail probability is `_convert_to_uniform(bits)`."""
    mean = num_trials * probability
    masses = [jnp.exp(num_trials * jnp.log1p(-probability))]
    odds = probability / (1 - probability)
    is_small = (mean < MIN_SERIES_MEAN) | (num_trials <= MAX_EXACT_COUNT)
    for count in range(1, MAX_EXACT_COUNT + 1):
        ratio = odds * (num_trials * (1 / count) - (count - 1) / count)
        masses.append(masses[-1] * ratio)
    small_count = _invert_mass_function(_convert_to_uniform(bits, mean.dtype), masses)
    large_count = compute_count_quantile(-_convert_to_normal(bits, mean.dtype), mean, probability)
    return jnp.where(is_small, small_count, large_count)


def _invert_mass_function(upper_tail: Array, masses: list[Array]) -> Array:
    """Count the k >= 1 for which P(X >= k) exceeds `upper_tail`, where `masses[k]` is P(X = k)."""
    count = jnp.zeros_like(upper_tail)
    # The sums start at the largest k, so that rounding error cannot produce a large count.
    for survival in itertools.accumulate(reversed(masses[1:])):
        count = jnp.where(upper_tail < survival, count + 1, count)
    return count
