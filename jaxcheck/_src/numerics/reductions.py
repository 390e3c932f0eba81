"""Reductions that are faster than those of XLA on a CPU."""

import functools

import jax.numpy as jnp
from jax import Array

# Smaller arrays use XLA's reduction.
_MIN_ARRAY_SIZE = 1024

# A last axis up to this length is reduced by unrolled elementwise operations.
_MAX_UNROLLED_LENGTH = 8


def reduce_all(x: Array) -> Array:
    """Compute `x.all()`. On a CPU, XLA reduces booleans and short axes several times slower."""
    if x.size < _MIN_ARRAY_SIZE:
        return x.all()
    if x.shape[-1] <= _MAX_UNROLLED_LENGTH:
        x = functools.reduce(jnp.logical_and, jnp.unstack(x, axis=-1))
    false_count = jnp.where(x, jnp.float32(0), 1).sum()
    return false_count == 0
