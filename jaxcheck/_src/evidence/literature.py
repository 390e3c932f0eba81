"""The proportion of false discoveries among published p-values, after Jager and Leek (2014).

Below the publication threshold, null p-values are uniform and the others follow a beta
distribution with a decreasing density. A rounded or censored p-value is treated as an interval.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy import stats

from jaxcheck._src.core.conversion import as_array, as_fraction
from jaxcheck._src.core.types import is_traced
from jaxcheck._src.evidence.backends import FloatArray, convert_results, enable_float64
from jaxcheck._src.evidence.censoring import LOG_RANGE, CensoredSample, build_censored_sample
from jaxcheck._src.evidence.validation import validate_range
from jaxcheck._src.numerics.optimize import maximize_newton

_MAX_P_VALUES = 10**6

_PROPORTION_GRID = np.linspace(0, 1, 201).clip(1e-4, 1 - 1e-4)  # clipped for finite logarithms

_NUM_QUADRATURE_NODES = 512

_SHAPE_PRIOR_SD = 4  # of a weak normal prior that keeps the beta's shape parameters finite

_NEWTON_TOLERANCE = 0.3

_MAX_EXACT_LOG_WIDTH = 0.01  # a narrower interval is treated as a point

_MAX_LOG_CDF_RATIO = -1e-6  # keeps the probability of an interval positive despite rounding


class Interval(NamedTuple):
    """A point estimate `value`, and the endpoints `low` and `high` of its confidence interval."""

    value: FloatArray
    low: FloatArray
    high: FloatArray


class _ProfilePoint(NamedTuple):
    """The maximum of the penalized log likelihood at one null proportion, and its location."""

    objective: Array
    shape_params: Array


@convert_results
def literature_false_discovery_rate(
    p_values: ArrayLike,
    truncated: ArrayLike = False,
    rounding: ArrayLike | None = None,
    *,
    papers: ArrayLike | None = None,
    threshold: float = 0.05,
    coverage: float = 0.95,
) -> Interval:
    """Estimate the proportion of true nulls among p-values published only if significant.

    This fits the uniform-beta mixture of Jager and Leek (2014) by maximum likelihood.

    Args:
        p_values: A vector of up to 1,000,000 reported p-values. NaN and values at or above
            `threshold` are excluded.
        truncated: True where the report was "p < value". A scalar, or one flag per p-value.
        rounding: The step that each value was rounded to, or 0 if it is exact. By default the
            step is the value's last decimal, from the second to the fifth.
        papers: A paper identifier per p-value. The interval widens if p-values are correlated
            within papers.
        threshold: The publication threshold, in (0, 1).
        coverage: The confidence level of the interval, in (0, 1).

    Returns:
        A named tuple `(value, low, high)`: the estimate and its profile likelihood interval.

    Raises:
        TypeError: If `p_values` is not numeric.
        ValueError: If an argument is out of range or has the wrong shape, or no p-value is below
            `threshold`.

    Examples:
        >>> import numpy as np
        >>> from jaxcheck import evidence
        >>> quantiles = (np.arange(1000) + 0.5) / 1000
        >>> p_values = 0.05 * np.append(quantiles, quantiles**4)  # half are null
        >>> estimate = evidence.literature_false_discovery_rate(p_values, rounding=0)
        >>> print(estimate.low < 0.5 < estimate.high)
        True
    """
    threshold = as_fraction(threshold, "threshold")
    coverage = as_fraction(coverage, "coverage")
    p_array = _validate_p_values(p_values)
    paper_ids = _encode_papers(papers, len(p_array))
    flags = validate_range(truncated, "truncated")
    steps = np.zeros(()) if rounding is None else validate_range(rounding, "rounding")
    for name, array in {"truncated": flags, "rounding": steps, "papers": paper_ids}.items():
        is_broadcast = array.ndim == 0 and name != "papers"
        if array.shape != p_array.shape and not is_broadcast:
            raise ValueError(f"{name} has shape {array.shape}, but p_values has {p_array.shape}")
    with enable_float64(p_array, flags, steps, paper_ids):
        known_steps = None if rounding is None else jnp.asarray(steps)
        sample = build_censored_sample(
            jnp.asarray(p_array), jnp.asarray(flags), known_steps, threshold
        )
        max_log_ratio = float(stats.chi2.ppf(coverage, 1)) / 2
        return _estimate_null_proportion(sample, paper_ids, threshold, max_log_ratio)


def _validate_p_values(p_values: ArrayLike) -> FloatArray:
    try:
        p_array = validate_range(p_values, "p-values")
    except TypeError as error:
        raise TypeError(f'{error}; pass "< 0.001" as 0.001, with True in `truncated`') from None
    if p_array.ndim != 1 or not 0 < len(p_array) <= _MAX_P_VALUES:
        raise ValueError(
            f"p_values must be a vector of 1 to {_MAX_P_VALUES:,} values, but has shape "
            f"{p_array.shape}"
        )
    return p_array


def _encode_papers(papers: ArrayLike | None, p_value_count: int) -> Array:
    """Convert `papers` to numeric identifiers. By default each p-value has its own."""
    if papers is None:
        return jnp.arange(p_value_count)
    if not is_traced(papers):
        _, papers = np.unique(np.asarray(papers).astype(str), return_inverse=True)
    return as_array(papers, "papers")


def _compute_log_ratios(sample: CensoredSample, threshold: float, shape_params: Array) -> Array:
    """Compute the log probability ratio of the truncated beta to the uniform distribution.

    Args:
        sample: Intervals of `n` p-values.
        threshold: The point at which both distributions are truncated.
        shape_params: The beta's unconstrained shape parameters, logit(a) and log(b - 1).

    Returns:
        `n + 1` log ratios: one for each interval, then one for the event of being included.
    """
    a = jax.nn.sigmoid(shape_params[0])
    b = 1 + jnp.exp(shape_params[1])

    def compute_log_density(log_x: Array) -> Array:
        """Compute the unnormalized log density of `log_x` = log(p / threshold)."""
        return a * log_x + (b - 1) * jnp.log1p(-threshold * jnp.exp(log_x))

    # The CDF comes from the midpoint rule on the grid. Below the grid it is a power of x.
    nodes = jnp.linspace(-LOG_RANGE, 0, _NUM_QUADRATURE_NODES, dtype=shape_params.dtype)
    spacing = nodes[1] - nodes[0]
    masses = jnp.exp(compute_log_density((nodes[1:] + nodes[:-1]) / 2)) * spacing
    node_cdf = jnp.append(jnp.exp(-a * LOG_RANGE) / a, masses).cumsum()

    def compute_log_cdf(log_x: Array) -> Array:
        position = (log_x / LOG_RANGE + 1) * (_NUM_QUADRATURE_NODES - 1)
        index = jnp.floor(position).astype(int).clip(0, _NUM_QUADRATURE_NODES - 2)
        offset = jnp.maximum(log_x, -LOG_RANGE) - nodes[index]
        cdf = node_cdf[index] + masses[index] * offset / spacing
        return jnp.log(cdf) + a * jnp.minimum(log_x + LOG_RANGE, 0)

    log_lower = jnp.append(sample.log_lower, -jnp.inf)
    log_upper = jnp.append(sample.log_upper, sample.log_limit)
    is_exact = log_upper - log_lower < _MAX_EXACT_LOG_WIDTH
    ignores_lower = is_exact | (log_lower == -jnp.inf)
    upper_log_cdf = compute_log_cdf(log_upper)
    # An ignored endpoint gets a finite placeholder, so that gradients are not NaN.
    lower_log_cdf = compute_log_cdf(jnp.where(ignores_lower, log_upper - 1, log_lower))
    log_cdf_ratio = jnp.minimum(lower_log_cdf - upper_log_cdf, _MAX_LOG_CDF_RATIO)
    beta_log_mass = upper_log_cdf + jnp.where(ignores_lower, 0, jnp.log(-jnp.expm1(log_cdf_ratio)))
    uniform_log_mass = log_upper + jnp.where(
        ignores_lower, 0, jnp.log(-jnp.expm1(log_lower - log_upper))
    )
    point_log_ratio = compute_log_density(log_upper) - log_upper
    log_ratios = jnp.where(is_exact, point_log_ratio, beta_log_mass - uniform_log_mass)
    return log_ratios - jnp.log(node_cdf[-1])


@jax.jit(static_argnums=(2, 3))
def _estimate_null_proportion(
    sample: CensoredSample, paper_ids: Array, threshold: float, max_log_ratio: float
) -> Interval:
    """Profile the likelihood over a grid of null proportions.

    The interval contains the proportions whose log likelihood is within `max_log_ratio` of the
    maximum, after a correction for clustering by paper.
    """
    dtype = sample.log_lower.dtype
    initial_params = jnp.array([0, np.log(2 / threshold)], dtype)
    proportions = jnp.asarray(_PROPORTION_GRID, dtype)

    def compute_log_likelihoods(proportion: Array, shape_params: Array) -> Array:
        log_ratios = _compute_log_ratios(sample, threshold, shape_params)
        log_mixture = jnp.logaddexp(jnp.log(proportion), jnp.log1p(-proportion) + log_ratios)
        return jnp.where(sample.is_included, log_mixture[:-1] - log_mixture[-1], 0)

    def compute_objective(proportion: Array, shape_params: Array) -> Array:
        log_likelihood = compute_log_likelihoods(proportion, shape_params).sum()
        penalty = ((shape_params - initial_params) ** 2).sum() / (2 * _SHAPE_PRIOR_SD**2)
        return log_likelihood - penalty

    def fit_shape(shape_params: Array, proportion: Array) -> tuple[Array, _ProfilePoint]:
        objective = functools.partial(compute_objective, proportion)
        optimum = maximize_newton(objective, shape_params, tolerance=_NEWTON_TOLERANCE).position
        return optimum, _ProfilePoint(objective(optimum), optimum)

    _, profile_points = jax.lax.scan(fit_shape, initial_params, proportions)
    profile, optima = profile_points
    best_index = profile.argmax()
    compute_scores = jax.jacfwd(compute_log_likelihoods, (0, 1))
    proportion_scores, shape_scores = compute_scores(proportions[best_index], optima[best_index])
    design_effect = _estimate_design_effect(
        proportion_scores, shape_scores, sample.is_included, paper_ids
    )
    is_in_interval = profile >= profile[best_index] - max_log_ratio * design_effect
    spacing = 1 / (len(proportions) - 1)
    low = proportions.min(where=is_in_interval, initial=1) - spacing / 2
    high = proportions.max(where=is_in_interval, initial=0) + spacing / 2
    # NaN if the likelihood is not finite or no p-value is included, and otherwise 0.
    nan_if_invalid = 0 * profile[best_index] / sample.is_included.any()
    return Interval(*(x.clip(0, 1) + nan_if_invalid for x in (best_index * spacing, low, high)))


def _estimate_design_effect(
    proportion_scores: Array, shape_scores: Array, is_included: Array, paper_ids: Array
) -> Array:
    """Estimate the factor, at least 1, by which correlation within papers inflates the variance."""
    coefficients, *_ = jnp.linalg.lstsq(shape_scores, proportion_scores)
    efficient_scores = proportion_scores - (shape_scores * coefficients).sum(1)
    centered = efficient_scores - efficient_scores.mean(where=is_included)
    centered = jnp.where(is_included, centered, 0)
    paper_indices = jnp.searchsorted(jnp.sort(paper_ids), paper_ids)
    paper_scores = jax.ops.segment_sum(centered, paper_indices, len(centered))
    return jnp.fmax((paper_scores**2).sum() / (centered**2).sum(), 1)
