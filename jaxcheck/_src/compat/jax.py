"""JAX's internal and experimental APIs, other than jaxprs and caches.

Experimental modules are imported on use, so that `import jaxcheck` works if one is removed.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import util as numpyro_util

from jaxcheck._src.compat.jaxpr import ShapedArray

# The primitives that call a Python function for a value.
CALLBACK_PRIMITIVES = frozenset({"pure_callback", "io_callback"})

# For each public sampler, the name of the private `jit` function that it calls last.
SAMPLER_JIT_NAMES: dict[Callable[..., Array], str] = {
    jax.random.bernoulli: "_bernoulli",
    jax.random.cauchy: "_cauchy",
    jax.random.dirichlet: "_dirichlet",
    jax.random.exponential: "_exponential",
    jax.random.gamma: "_gamma",
    jax.random.gumbel: "_gumbel",
    jax.random.laplace: "_laplace",
    jax.random.logistic: "_logistic",
    jax.random.normal: "_normal",
    jax.random.poisson: "_poisson",
    jax.random.weibull_min: "_weibull_min",
    numpyro_util.binomial: "_binomial",
    numpyro_util.categorical: "_categorical",
}


def is_tracer(value: object) -> bool:
    """Return whether `value` is a tracer of an enclosing JAX transformation."""
    return isinstance(value, jax.core.Tracer)


def is_threefry(key: Array | ShapedArray) -> bool:
    """Return whether `key` is a single key of JAX's default generator."""
    return not key.shape and str(key.dtype) == "key<fry>"


def set_thread_float64(is_enabled: bool) -> None:
    """Set `jax_enable_x64` for the rest of the current thread's lifetime."""
    jax.enable_x64(is_enabled).__enter__()


def record_check(is_valid: Array, message: str) -> None:
    """Record a condition for the enclosing `call_with_checks`, even from a loop or a branch."""
    from jax.experimental import checkify

    checkify.check(is_valid, message)


def call_with_checks[T](fn: Callable[..., T], *args: object) -> tuple[T, Array]:
    """Return `fn(*args)`, and whether every condition passed to `record_check` was true."""
    from jax.experimental import checkify

    error, result = checkify.checkify(fn)(*args)
    # `error` has no traceable predicate. Its boolean leaves are the failure flags.
    failure_flags = [leaf for leaf in jax.tree.leaves(error) if jnp.result_type(leaf) == jnp.bool_]
    return result, ~jnp.asarray(failure_flags).any()


def concatenate_across_processes(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Concatenate each array over the processes of `jax.distributed`, along its first axis."""
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(arrays, tiled=True)
