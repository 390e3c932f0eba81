"""The local false discovery rate of one p-value: the posterior probability of the null."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxcheck._src.evidence.backends import FloatArray, convert_results, enable_float64, get_backend
from jaxcheck._src.evidence.bayes_factors import max_bayes_factor
from jaxcheck._src.evidence.validation import validate_range
from jaxcheck._src.runtime.compilation import run_compiled

_GRID_SIZE = 512

_GRID_START = 0.99  # below 1, so that the smallest p-value on the grid does not underflow

_NUM_BISECTIONS = 52  # the mantissa bits of float64


class _Bracket(NamedTuple):
    """Log p-values at which the local rate is within the limit (`low`) and exceeds it (`high`)."""

    low: Array
    high: Array


@convert_results
def false_discovery_rate(bayes_factor: ArrayLike, prior_alternative: ArrayLike = 0.5) -> FloatArray:
    """Compute the posterior probability of the null, p₀ / (p₀ + p₁ B), where p₀ = 1 - p₁.

    Args:
        bayes_factor: The Bayes factor B for the alternative; non-negative.
        prior_alternative: The proportion p₁ of tests whose alternative is true, in [0, 1].

    Returns:
        Local false discovery rates, in the broadcast shape of the arguments.

    Raises:
        ValueError: If either argument is out of range.

    Examples:
        >>> from jaxcheck import evidence
        >>> print(f"{evidence.false_discovery_rate(3.0, prior_alternative=0.1):.2f}")
        0.75
    """
    factor = validate_range(bayes_factor, "bayes_factor", high=jnp.inf)
    prior = validate_range(prior_alternative, "prior_alternative")
    rate = (1 - prior) / (1 - prior + prior * factor)
    xp = get_backend(rate).xp
    # A degenerate prior is also the posterior, even where the formula gives 0 / 0 or 0 * inf.
    is_degenerate = (prior == 0) | (prior == 1)
    return xp.where(is_degenerate & ~xp.isnan(factor), 1 - prior, rate)


@convert_results
def min_false_discovery_rate(
    p_value: ArrayLike, prior_alternative: ArrayLike = 0.5, sides: int = 1
) -> FloatArray:
    """Compute the lowest local false discovery rate that any alternative gives for a normal test.

    Args:
        p_value: P-values in [0, 1], of any shape.
        prior_alternative: The proportion of tests whose alternative is true, in [0, 1].
        sides: 1 for a one-sided test, or 2 for a two-sided one such as `Result.p_value`.

    Returns:
        `false_discovery_rate` at `max_bayes_factor(p_value, sides)`.

    Raises:
        ValueError: If a probability is outside [0, 1], or `sides` is not 1 or 2.

    Examples:
        >>> from jaxcheck import evidence
        >>> print(f"{evidence.min_false_discovery_rate(0.05):.3f}")
        0.205
    """
    return false_discovery_rate(max_bayes_factor(p_value, sides), prior_alternative)


@convert_results
def required_p_value(
    rate: ArrayLike,
    prior_alternative: ArrayLike = 0.5,
    factor: Callable[[Array], FloatArray] = max_bayes_factor,
) -> FloatArray:
    """Find the largest p-value at and below which the local false discovery rate is within `rate`.

    Args:
        rate: The highest acceptable local false discovery rate, in [0, 1].
        prior_alternative: The proportion of tests whose alternative is true, in [0, 1].
        factor: A traceable function from a p-value to its Bayes factor. The default is the
            one-sided maximum, so no alternative attains `rate` at a larger p-value.

    Returns:
        P-values in the broadcast shape of `rate` and `prior_alternative`; NaN where no p-value
        attains `rate`.

    Raises:
        TypeError: If `factor` is not callable.
        ValueError: If `rate` or `prior_alternative` is outside [0, 1].

    Examples:
        >>> from jaxcheck import evidence
        >>> print(f"{evidence.required_p_value(0.05):.4f}")
        0.0076
    """
    if not callable(factor):
        raise TypeError(f"factor must be a function of the p-value, not {factor!r}")
    max_rate = validate_range(rate, "rate")
    prior = validate_range(prior_alternative, "prior_alternative")
    example_factor = factor(jnp.asarray(0.5))  # traced if `factor` closes over a tracer
    with enable_float64(max_rate, prior, example_factor):
        solve = jnp.vectorize(functools.partial(_solve_p_value, factor))
        return run_compiled(solve, max_rate, prior)


def _solve_p_value(factor: Callable[[Array], FloatArray], max_rate: Array, prior: Array) -> Array:
    """Compute `required_p_value` for scalars, by a grid search and bisection on log p."""

    def is_within_rate(log_p: Array) -> Array:
        return max_rate >= false_discovery_rate(factor(jnp.exp(log_p)), prior)

    def bisect_bracket(_: Array, bracket: _Bracket) -> _Bracket:
        midpoint = (bracket.low + bracket.high) / 2
        is_within = is_within_rate(midpoint)
        return _Bracket(
            low=jnp.where(is_within, midpoint, bracket.low),
            high=jnp.where(is_within, bracket.high, midpoint),
        )

    # `factor` need not be monotone, so a grid brackets the first crossing.
    min_log_p = jnp.log(jnp.finfo(max_rate.dtype).tiny)
    grid = min_log_p * jnp.linspace(_GRID_START, 0, _GRID_SIZE, dtype=max_rate.dtype) ** 2
    is_within = jax.vmap(is_within_rate)(grid)
    crossing_index = is_within.argmin()
    bracket = _Bracket(grid[crossing_index - 1], grid[crossing_index])
    bracket = jax.lax.fori_loop(0, _NUM_BISECTIONS, bisect_bracket, bracket)
    return jnp.where(is_within.all(), 1, jnp.where(is_within[0], jnp.exp(bracket.low), jnp.nan))
