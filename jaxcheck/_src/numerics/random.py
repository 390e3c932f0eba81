"""Independent random streams, and batched generation of keys and uniform variates."""

import enum
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.types import Shape

_FLOAT32_SIGNIFICAND_BITS = 24


class RandomStream(enum.IntEnum):
    """The integer that each consumer of a check's key passes to `jax.random.fold_in`.

    No consumer uses the key itself: `split(key)[i]` equals `fold_in(key, i)`, so it would repeat
    the random numbers of another stream. Changing a value changes the results for every seed.
    """

    FIT = 1
    PARAMETERS = 2
    REPLICATES = 3
    TIES = 4
    STARTS = 5
    DIAGNOSTICS = 6
    COMPLETION = 7
    DENSITY = 8
    REFITS = 9
    RANKS = 10
    REFERENCE = 11


def draw_keys_and_uniforms(key: Array, num_keys: int, *shapes: Shape) -> tuple[Array, ...]:
    """Draw keys and uniform variates with a single call to the generator.

    On a CPU each call compiles to a loop of about ten kernels, and one step of a sampler would
    otherwise make a dozen calls.

    Returns:
        An array of `num_keys` keys, followed by an array of float32 uniforms in the open interval
        (0, 1) for each of `shapes`.
    """
    words_per_key = jax.random.key_data(key).shape[-1]
    sizes = [num_keys * words_per_key, *map(math.prod, shapes)]
    key_words, *uniform_words = jax.lax.split(
        jax.random.bits(key, (sum(sizes),), jnp.uint32), sizes
    )
    keys = jax.random.wrap_key_data(
        key_words.reshape(num_keys, words_per_key), impl=jax.random.key_impl(key)
    )
    uniforms = [
        _convert_to_uniform(words).reshape(shape)
        for words, shape in zip(uniform_words, shapes, strict=True)
    ]
    return keys, *uniforms


def _convert_to_uniform(words: Array) -> Array:
    """Map uint32 words to odd multiples of 2⁻²⁴, which are exact in float32 and never 0 or 1."""
    numerators = (words >> (32 - _FLOAT32_SIGNIFICAND_BITS)) | 1
    return numerators.astype(jnp.float32) / 2**_FLOAT32_SIGNIFICAND_BITS
