"""The JAX options under which every public function runs."""

import functools
from collections.abc import Callable

import jax


def with_jax_options[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Decorate `fn` to run under the JAX options that jaxcheck relies on, in this thread only.

    Matrix products use the full precision of their dtype: by default NVIDIA GPUs round the
    operands to three decimal digits, in the user's `X @ beta` too. Debugging options are reset,
    because kernels report failures as NaN, broadcast across ranks, and are too slow without `jit`.
    """

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with (
            jax.default_matmul_precision("highest"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return fn(*args, **kwargs)

    return wrapper
