"""Control flow that still skips work, or limits memory, under `vmap`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.compat.jaxpr import evaluate_jaxpr
from jaxcheck._src.core.types import PyTree


class _ConditionalState(NamedTuple):
    is_pending: Array
    result: PyTree


class _RetryState(NamedTuple):
    num_retried: Array | int
    num_failures: Array | int
    results: PyTree


def compute_if[T](condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """Return `compute()` if `condition` is true, and `otherwise` if it is false.

    Under `vmap`, `lax.cond` always runs both branches. This uses a loop of at most one iteration,
    which is skipped when `condition` is false for the whole batch.
    """
    closed_jaxpr, output_shapes = jax.make_jaxpr(compute, return_shape=True)()

    def compute_result(state: _ConditionalState) -> _ConditionalState:
        # Without a dependence on the loop state, XLA would hoist the work and always run it.
        _, constants = jax.lax.optimization_barrier((state.is_pending, closed_jaxpr.consts))
        outputs = evaluate_jaxpr(closed_jaxpr.jaxpr, constants)
        result = jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)
        return _ConditionalState(jnp.bool_(False), result)

    initial_state = _ConditionalState(condition, otherwise)
    return jax.lax.while_loop(lambda state: state.is_pending, compute_result, initial_state).result


def zeros_like_output[T](fn: Callable[..., T], *args: PyTree) -> T:
    """Return zeros shaped like `fn(*args)`, to initialise a loop without compiling `fn` twice."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(fn, *args))


def retry_failed_rows[T](
    has_failed: Callable[[T], Array],
    fn: Callable[..., T],
    inputs: tuple[PyTree, ...],
    results: T,
    *,
    batch_size: int,
    max_failures: int,
) -> T:
    """Recompute the rows of `results` that failed. The other rows cost nothing.

    Args:
        has_failed: Maps stacked results to one boolean for each row.
        fn: Computes one result row from one row of each of `inputs`.
        inputs: Pytrees with leading axis `num_rows`.
        results: A pytree with leading axis `num_rows`.
        batch_size: The number of rows recomputed in each iteration.
        max_failures: The loop stops when more than this many rows have failed again.

    Returns:
        `results`, with the recomputed rows replaced.
    """
    is_failed = has_failed(results)
    num_rows = len(is_failed)
    # The padding index is out of range: reads clip it to the last row, and writes drop it.
    (failed_indices,) = jnp.nonzero(is_failed, size=num_rows + batch_size, fill_value=num_rows)

    def should_continue(state: _RetryState) -> Array:
        return (state.num_retried < is_failed.sum()) & (state.num_failures <= max_failures)

    def retry_batch(state: _RetryState) -> _RetryState:
        indices = jax.lax.dynamic_slice_in_dim(failed_indices, state.num_retried, batch_size)
        batch_inputs = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), inputs)
        batch_results = jax.vmap(fn)(*batch_inputs)
        updated_results = jax.tree.map(
            lambda old, new: old.at[indices].set(new, mode="drop"), state.results, batch_results
        )
        return _RetryState(
            num_retried=state.num_retried + batch_size,
            num_failures=state.num_failures + has_failed(batch_results).sum(),
            results=updated_results,
        )

    initial_state = _RetryState(num_retried=0, num_failures=0, results=results)
    return jax.lax.while_loop(should_continue, retry_batch, initial_state).results


def map_draws(fn: Callable[..., PyTree], *xs: PyTree, chunk_size: int) -> PyTree:
    """Compute `vmap(fn)(*xs)` in chunks, to limit the memory of intermediate arrays.

    The chunk size does not change random draws, provided that `xs` has a key for each draw.

    Args:
        fn: A function of one draw.
        *xs: Pytrees whose leaves have the draws along their leading axis.
        chunk_size: The maximum number of draws to process at once.

    Returns:
        The outputs of `fn`, stacked along a leading axis.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxcheck import kernels
        >>> kernels.map_draws(jnp.square, jnp.arange(4), chunk_size=2).tolist()
        [0, 1, 4, 9]
    """
    num_draws = len(jax.tree.leaves(xs)[0])
    if num_draws <= chunk_size:
        return jax.vmap(fn)(*xs)
    # A size that divides `num_draws` avoids compiling `fn` again for the remainder.
    candidate_sizes = range(chunk_size, chunk_size // 2, -1)
    batch_size = next((size for size in candidate_sizes if num_draws % size == 0), chunk_size)
    return jax.lax.map(lambda args: fn(*args), xs, batch_size=batch_size)
