"""Quantile functions as polynomials, fitted to SciPy's by least squares on first use.

Each error is weighted by the probability mass that it moves, relative to a power of the tail
probability. The gamma and count quantiles are series in the standard normal quantile `z`, of the
form that Temme (1992) derived.
"""

import functools
from collections.abc import Sequence
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

# Below `MIN_SERIES_MEAN`, a count exceeds `MAX_EXACT_COUNT` with probability under 1e-10, so the
# samplers sum its mass function instead.
MIN_SERIES_MEAN = 12
MAX_EXACT_COUNT = 40

_MAX_Z = 6.4  # bounds the normal quantile of a tail probability of 2^-33
_TAIL_EXPONENT = 0.6  # the power of the tail probability in the weights

_NORMAL_DEGREE = 12
_GAMMA_TERM_COUNTS = (14, 12, 8, 4)  # of each polynomial in `compute_gamma_log_quantile`
_COUNT_TERM_COUNTS = (9, 6, 3)  # of each polynomial in `compute_count_quantile`
_MAX_SKEW_TERMS = 3  # in each coefficient of the latter


def compute_normal_quantile(tail_probability: Array) -> Array:
    """Compute the value that a standard normal exceeds with a probability from 2^-33 to 1/2."""
    return (1 - 2 * tail_probability) * _evaluate_polynomial(
        _fit_normal_coefficients(), _transform_tail_probability(tail_probability, jnp)
    )


def compute_gamma_log_quantile(z: Array, concentration: Array) -> Array:
    """Compute log(x / concentration) for the gamma quantile x that matches the normal quantile z.

    With s = concentration ** -0.5, the series is s (z P0 + s P1 + s³ P2 + s⁵ P3), where each P is
    a polynomial in s z. It requires `concentration >= 1`.
    """
    relative_sd = concentration**-0.5
    coefficients = iter(_fit_gamma_coefficients())
    leading_term, *corrections = (
        _evaluate_polynomial(
            [next(coefficients) for _ in range(term_count)], z * (relative_sd / _MAX_Z)
        )
        for term_count in _GAMMA_TERM_COUNTS
    )
    return relative_sd * (
        z * leading_term
        + relative_sd * _evaluate_polynomial(corrections, relative_sd * relative_sd)
    )


def compute_count_quantile(z: Array, mean: Array, probability: Array | None) -> Array:
    """Compute the binomial or Poisson quantile that matches the normal quantile `z`.

    The series is floor(mean + 1/2 + sd z + z² P0 + P1 + P2 / sd²), where each P is a polynomial in
    z / sd whose coefficients are polynomials in 1 - 2 * probability.

    Args:
        z: Standard normal quantile.
        mean: Mean of the count, at least `MIN_SERIES_MEAN`.
        probability: Success probability of a binomial, at most 1/2; None for a Poisson.
    """
    variance = mean if probability is None else mean * (1 - probability)
    skew_factor = 1.0 if probability is None else 1 - 2 * probability
    integer_part = jnp.floor(mean)  # added last, so that a large mean does not round the offset
    sd = jnp.sqrt(variance)
    coefficients = iter(_fit_count_coefficients())

    def evaluate_coefficient(powers: range) -> Array | float:
        return sum(next(coefficients) * skew_factor**power for power in powers)

    first, second, third = (
        _evaluate_polynomial([evaluate_coefficient(powers) for powers in polynomial], z / sd)
        for polynomial in _list_skew_powers()
    )
    offset = mean - integer_part + 0.5 + sd * z + z * z * first + second + third / variance
    return jnp.where(mean < jnp.inf, jnp.maximum(integer_part + jnp.floor(offset), 0), mean)


def _evaluate_polynomial(coefficients: Sequence[Array | float], x: Array) -> Array:
    """Evaluate by Horner's rule two or more coefficients, in order of increasing power."""
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _transform_tail_probability[T: (Array, np.ndarray)](tail_probability: T, xp: ModuleType) -> T:
    """Map the median to about -1 and the extreme tail to about 1. `xp` is NumPy or `jax.numpy`."""
    return xp.sqrt(6 - xp.log(4 * tail_probability * (1 - tail_probability))) * 0.7 - 2.7


def _list_skew_powers() -> list[list[range]]:
    """List, for each term of each count polynomial, the powers of 1 - 2p that symmetry allows."""
    extra_degrees = (0, 0, 2)
    return [
        [range((i + 1) % 2, i + 2 + extra_degree, 2)[:_MAX_SKEW_TERMS] for i in range(term_count)]
        for term_count, extra_degree in zip(_COUNT_TERM_COUNTS, extra_degrees, strict=True)
    ]


def _fit_least_squares(
    columns: list[np.ndarray], targets: np.ndarray, weights: np.ndarray
) -> list[float]:
    design = np.stack(np.broadcast_arrays(*columns), 1) * weights[:, None]
    return np.linalg.lstsq(design, targets * weights)[0].tolist()


@functools.cache
def _fit_normal_coefficients() -> list[float]:
    tail_probability = np.geomspace(2.0**-33, 0.4999, 500)
    x = _transform_tail_probability(tail_probability, np)
    columns = [x**power for power in range(_NORMAL_DEGREE + 1)]
    targets = -special.ndtri(tail_probability) / (1 - 2 * tail_probability)
    return _fit_least_squares(columns, targets, weights=tail_probability**0.25)


@functools.cache
def _fit_gamma_coefficients() -> list[float]:
    chebyshev_nodes = _MAX_Z * np.cos(np.linspace(0, np.pi, 101))
    relative_sd, z = (x.ravel() for x in np.meshgrid(np.linspace(0.01, 1, 40), chebyshev_nodes))
    concentration = relative_sd**-2
    tail_probability = special.ndtr(-np.abs(z))
    quantile = np.where(
        z < 0,
        special.gammaincinv(concentration, tail_probability),
        special.gammainccinv(concentration, tail_probability),
    )
    factors = (z, relative_sd, relative_sd**3, relative_sd**5)
    columns = [
        factor * (relative_sd * z / _MAX_Z) ** power
        for factor, term_count in zip(factors, _GAMMA_TERM_COUNTS, strict=True)
        for power in range(term_count)
    ]
    # The density of log(x), whose error the series controls.
    density = np.exp(concentration * np.log(quantile) - quantile - special.gammaln(concentration))
    weights = relative_sd * density / tail_probability**_TAIL_EXPONENT
    # The uniform factor in `draw_gamma` dominates the extreme lower tail, so that gets less weight.
    weights *= np.minimum(quantile / concentration, 1)
    return _fit_least_squares(columns, np.log(quantile / concentration) / relative_sd, weights)


@functools.cache
def _fit_count_coefficients() -> list[float]:
    mean, probability, standardized_count = np.meshgrid(
        np.geomspace(MIN_SERIES_MEAN, 1e4, 30), np.linspace(1e-9, 0.5, 18), np.linspace(-6.5, 9, 50)
    )
    num_trials = mean / probability
    sd = np.sqrt(mean * (1 - probability))
    count = np.round(mean + sd * standardized_count)
    # The normal quantile at which the binomial quantile steps from `count - 1` to `count`.
    z = -special.ndtri(special.betainc(count, num_trials - count + 1, probability))
    is_in_domain = (num_trials > MAX_EXACT_COUNT) & (np.abs(z) < _MAX_Z)
    mean, probability, sd, count, z = (x[is_in_domain] for x in (mean, probability, sd, count, z))
    columns = [
        factor * (z / sd) ** power * (1 - 2 * probability) ** skew_power
        for factor, polynomial in zip((z * z, 1, sd**-2), _list_skew_powers(), strict=True)
        for power, skew_powers in enumerate(polynomial)
        for skew_power in skew_powers
    ]
    weights = np.exp(-z * z / 2) / special.ndtr(-np.abs(z)) ** _TAIL_EXPONENT / sd
    return _fit_least_squares(columns, count - 0.5 - mean - sd * z, weights)
