"""Tail probabilities of replicated statistics, and their Monte Carlo error."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.device_config import materialize
from jaxcheck._src.core.status import MIN_ESS, Status, flag_status
from jaxcheck._src.core.types import Params, as_float
from jaxcheck._src.numerics.importance import compute_relative_weights
from jaxcheck._src.numerics.mcmc_diagnostics import effective_sample_size

TIE_RULES = ("include", "mid", "random")

MAX_REFERENCE_PAIRS = 4096

# The finite outputs of `compare`, and the indices of each category among them.
COMPARISON_VALUES = np.array([-1, -0.5, 0, 0.5, 1], np.float32)
_BELOW_COLUMNS = slice(None, 2)
_TIED_COLUMN = 2
_ABOVE_COLUMNS = slice(3, None)
_NEAR_TIE_COLUMNS = slice(1, None, 2)

# Values within this many machine epsilons are tied. Equal statistics of discrete data can be
# summed in different orders, which changes more than the last bit or two.
_CONTINUOUS_EPSILONS = 2
DISCRETE_EPSILONS = 32

# A replicate that is not tied is a near tie if it is within this many tolerances.
_NEAR_TIE_TOLERANCES = 4

# The tolerance may classify distinct values as tied. Near ties are about three times as frequent
# as such false ties. Their fraction is measured among the untied replicates, in case most
# replicates are falsely tied.
_MAX_NEAR_TIE_FRACTION = 0.02

# The 95% upper confidence limit for the mean of a Poisson count of 0 (the rule of three).
_ZERO_COUNT_UPPER_LIMIT = 3

# A tail is empty if it has less than this fraction of the mean weight of one replicate.
_MIN_TAIL_WEIGHT = 0.5


class Reference(NamedTuple):
    """The test quantity of the data and of a replicate, in equally weighted pairs."""

    observed: Array
    replicated: Array

    def thin(self) -> "Reference":
        """Select at most `MAX_REFERENCE_PAIRS` evenly spaced pairs, on one axis."""
        observed, replicated = (as_float(x).ravel() for x in jnp.broadcast_arrays(*self))
        step = (len(observed) + MAX_REFERENCE_PAIRS - 1) // MAX_REFERENCE_PAIRS
        return Reference(observed[::step], replicated[::step])


class Tails(NamedTuple):
    """Both tail probabilities of a test quantity T, as `tail_areas` returns them.

    Attributes:
        upper: P(T_rep >= T_obs).
        lower: P(T_rep <= T_obs).
        mcse: The Monte Carlo standard error of the smaller probability.
        ess: The effective number of replicates.
        is_bound: Whether one tail is empty, so that its value is an upper confidence limit.
        status: The `Status` bits of the failed diagnostics.
        pareto_k: The tail shape of the importance weights, or NaN if it was not estimated.
        rho: Var(E[T | θ]) / E(Var[T | θ]) over the posterior, if the method computes it.
        draws: Draws of the parameters, if the method retains them.
        fits: The number of the method's fits with each outcome, in the order of `outcome_codes`.
        reference: A sample of the observed and replicated values, if the method retains it.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxcheck import kernels
        >>> tails = kernels.tail_areas(jax.random.key(0), -jnp.ones(200))
        >>> bool(tails.is_bound), round(float(tails.upper), 3)
        (True, 0.015)
    """

    upper: Array
    lower: Array
    mcse: Array
    ess: Array
    is_bound: Array
    status: Array
    pareto_k: Array
    rho: Array | None = None
    draws: Params | None = None
    fits: Array | None = None
    reference: Reference | None = None

    @property
    def smaller(self) -> Array:
        """The smaller of the two tail probabilities."""
        return jnp.minimum(self.upper, self.lower)

    def with_status(self, status: Array) -> "Tails":
        """Return a copy with the bits of `status` also set."""
        return self._replace(status=self.status | status)

    def with_added_error(self, errors: Array) -> "Tails":
        """Return a copy with independent `errors` added in quadrature to `mcse`, unless a bound."""
        variance = self.mcse**2 + jnp.where(self.is_bound, 0, (errors**2).sum())
        return self._replace(mcse=jnp.sqrt(variance).astype(self.mcse.dtype))


class _BySide(NamedTuple):
    """One value for the replicates on each side of the observed value."""

    above: Array
    tied: Array
    below: Array


def compute_poisson_upper_limit(count: Array) -> Array:
    """Compute a conservative 95% upper confidence limit for the mean of a Poisson count."""
    normal_quantile = 1.7  # 1.645, rounded up
    return count + normal_quantile * jnp.sqrt(count) + _ZERO_COUNT_UPPER_LIMIT


def compare(replicated: Array, observed: Array, *, discrete: Array | bool = False) -> Array:
    """Compare each replicated statistic with the observed one, allowing for rounding error.

    Args:
        replicated: The statistic of each replicate.
        observed: A scalar, or an array shaped like `replicated`.
        discrete: Whether the data are discrete, which widens the tolerance for ties.

    Returns:
        An array shaped like `replicated`: 1 above the observed value, -1 below it, and 0 for a tie.
        A replicate just outside the tolerance gives 0.5 or -0.5, and a non-finite value gives NaN.

    Raises:
        ValueError: If `observed` is neither a scalar nor shaped like `replicated`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxcheck import kernels
        >>> kernels.compare(jnp.array([1.0, 3.0, jnp.inf]), jnp.array(2.0)).tolist()
        [-1.0, 1.0, nan]
    """
    is_discrete = None if discrete is False else discrete  # None is static under `jit`
    return _compare_floats(as_float(replicated), as_float(observed), is_discrete)


@jax.jit
def _compare_floats(replicated: Array, observed: Array, is_discrete: Array | bool | None) -> Array:
    if observed.shape not in ((), replicated.shape):
        raise ValueError(
            f"cannot compare shapes {replicated.shape} and {observed.shape}: "
            "observed must be a scalar or have the shape of replicated"
        )
    epsilon = max(float(jnp.finfo(x.dtype).eps) for x in (replicated, observed))
    tolerance = _CONTINUOUS_EPSILONS * epsilon * jnp.abs(observed)
    if is_discrete is not None:
        # A statistic that cancels to 0 still has the rounding error of its terms.
        scale = jnp.maximum(jnp.abs(observed), jnp.fmin(jnp.abs(replicated), 1).mean())
        tolerance = jnp.where(is_discrete, DISCRETE_EPSILONS * epsilon * scale, tolerance)
    difference = replicated - observed
    distance = jnp.abs(difference)
    is_distant = distance > _NEAR_TIE_TOLERANCES * tolerance
    magnitude = jnp.where(is_distant, 1, jnp.where(distance > tolerance, 0.5, 0))
    order = jnp.where(difference > 0, magnitude, -magnitude)
    order = jnp.where(jnp.isfinite(difference), order, jnp.nan).astype(difference.dtype)
    return materialize(order)  # prevents recomputation in each consumer


@jax.jit(static_argnames="ties")
def tail_areas(
    key: Array,
    order: Array,
    log_weights: Array | None = None,
    *,
    ties: str = "include",
    chain_ess: Array | None = None,
) -> Tails:
    """Estimate P(T_rep >= T_obs) and P(T_rep <= T_obs) from the output of `compare`.

    Args:
        key: The random key, used only if `ties="random"`.
        order: The output of `compare`, shaped (draws,) for independent draws, or
            (chains, draws, replicates) with `chain_ess`.
        log_weights: Unnormalised log importance weights, shaped like `order`.
        ties: Whether ties count fully in both tails (`"include"`), half in each (`"mid"`), or are
            divided by a uniform random fraction (`"random"`).
        chain_ess: The effective sample size of the Markov chains, which limits a bound. The
            standard error then comes from the autocorrelation of the tail indicators.

    Returns:
        Both tail probabilities with their diagnostics. An empty tail is reported as 3 / ESS, its
        95% upper confidence limit. Any NaN in `order` makes both NaN and sets `BAD_REPLICATE`.

    Raises:
        ValueError: If `order` or `log_weights` has the wrong shape, or `ties` is unknown.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxcheck import kernels
        >>> order = kernels.compare(jnp.arange(200.0), jnp.array(149.5))
        >>> tails = kernels.tail_areas(jax.random.key(0), order)
        >>> round(float(tails.upper), 3), round(float(tails.mcse), 3)
        (0.25, 0.031)
    """
    if order.ndim != (1 if chain_ess is None else 3):
        raise ValueError(
            f"order has shape {order.shape}; expected (draws,), or 3 axes with chain_ess"
        )
    masks = _BySide(above=order > 0, tied=order == 0, below=order < 0)
    weights = _get_weights(order, log_weights)
    weight_sums = _BySide(*(jnp.where(mask, weights, 0).sum() for mask in masks))
    if log_weights is None:
        # Counts are exact, so the subtraction saves a pass over the replicates.
        weight_sums = weight_sums._replace(below=order.size - weight_sums.above - weight_sums.tied)
        square_sums = weight_sums
    else:
        square_sums = _BySide(*(jnp.where(mask, weights**2, 0).sum() for mask in masks))
    total_weight = weight_sums.above + weight_sums.tied + weight_sums.below
    ess = total_weight**2 / sum(square_sums)
    if chain_ess is not None:
        ess = ess / order.size * chain_ess

    def compute_variance(residuals: _BySide) -> Array:
        if chain_ess is None:
            pairs = zip(square_sums, residuals, strict=True)
            return sum(square_sum * residual**2 for square_sum, residual in pairs) / total_weight**2
        series = (jnp.select(masks, residuals) * weights).mean(-1) * (order.size / total_weight)
        return series.var() / effective_sample_size(series)

    # This is 1 for a near tie and NaN for a NaN, so that one sum serves two diagnostics.
    near_tie_indicators = jnp.where(masks.tied, 0, 2 - 2 * jnp.abs(order))
    return _make_tails(
        key,
        fractions=_BySide(*(weight_sum / total_weight for weight_sum in weight_sums)),
        near_tie_fraction=(weights * near_tie_indicators).sum() / total_weight,
        num_replicates=order.size,
        ess=ess,
        compute_variance=compute_variance,
        ties=ties,
    )


@jax.jit(static_argnames="ties")
def compute_tails_from_counts(
    key: Array, counts: Array, *, ties: str = "include", ess: Array | None = None
) -> Tails:
    """Compute `tail_areas` from the counts of many short, independent chains.

    `counts[c, i]` is the number of chain c's replicates for which `compare` gave
    `COMPARISON_VALUES[i]`. The default `ess` is that of the indicator of T_rep > T_obs, or half the
    number of replicates if that indicator has no variance between chains.
    """
    total_count = counts.sum()
    side_counts = _BySide(
        above=counts[:, _ABOVE_COLUMNS].sum(1),
        tied=counts[:, _TIED_COLUMN],
        below=counts[:, _BELOW_COLUMNS].sum(1),
    )

    def compute_variance(residuals: _BySide) -> Array:
        pairs = zip(side_counts, residuals, strict=True)
        chain_residuals = sum(count * residual for count, residual in pairs)
        return jnp.square(chain_residuals / total_count).sum()

    fractions = _BySide(*(count.sum() / total_count for count in side_counts))
    if ess is None:
        above = fractions.above
        variance = compute_variance(_BySide(above=1 - above, tied=-above, below=-above))
        ess = jnp.where(variance > 0, above * (1 - above) / variance, total_count / 2)
        ess = ess.clip(max=total_count)
    return _make_tails(
        key,
        fractions=fractions,
        near_tie_fraction=counts[:, _NEAR_TIE_COLUMNS].sum() / total_count,
        num_replicates=total_count,
        ess=ess,
        compute_variance=compute_variance,
        ties=ties,
    )


def _make_tails(
    key: Array,
    *,
    fractions: _BySide,
    near_tie_fraction: Array,
    num_replicates: Array | int,
    ess: Array,
    compute_variance: Callable[[_BySide], Array],
    ties: str,
) -> Tails:
    """Compute the tail probabilities and diagnostics from the weighted fractions of replicates.

    `compute_variance` maps the residual of a replicate on each side to the variance of the mean
    residual. `near_tie_fraction` is NaN if any replicate is.
    """
    above, tied, below = fractions
    upper_tie_weight, lower_tie_weight = _get_tie_weights(key, ties, near_tie_fraction.dtype)
    upper = jnp.minimum(above + upper_tie_weight * tied, 1)
    lower = jnp.minimum(below + lower_tie_weight * tied, 1)

    # A residual is a replicate's contribution to the smaller tail, minus that tail's probability.
    is_upper = upper <= lower
    smaller = jnp.minimum(upper, lower)
    tie_weight = jnp.where(is_upper, upper_tie_weight, lower_tie_weight)
    residuals = _BySide(is_upper - smaller, tie_weight - smaller, ~is_upper - smaller)
    mcse = jnp.sqrt(compute_variance(residuals))

    is_upper_empty = (above + tied) * num_replicates < _MIN_TAIL_WEIGHT
    is_lower_empty = (below + tied) * num_replicates < _MIN_TAIL_WEIGHT
    is_bound = is_upper_empty | is_lower_empty
    bound = jnp.minimum(_ZERO_COUNT_UPPER_LIMIT / ess, 1)
    has_nan = jnp.isnan(near_tie_fraction)
    status = (
        flag_status(has_nan, Status.BAD_REPLICATE)
        | flag_status(near_tie_fraction > _MAX_NEAR_TIE_FRACTION * (above + below), Status.ROUNDING)
        | flag_status(above + below == 0, Status.ALL_TIED)
        | flag_status(ess < MIN_ESS, Status.FEW_DRAWS)
    )
    return Tails(
        upper=jnp.where(has_nan, jnp.nan, jnp.where(is_upper_empty, bound, upper)),
        lower=jnp.where(has_nan, jnp.nan, jnp.where(is_lower_empty, bound, lower)),
        mcse=jnp.where(has_nan, jnp.nan, jnp.where(is_bound, 1 / ess, mcse)),
        ess=ess,
        is_bound=is_bound & ~has_nan,
        status=status,
        pareto_k=jnp.full_like(ess, jnp.nan),
    )


def _get_tie_weights(key: Array, ties: str, dtype: jnp.dtype) -> tuple[Array, Array]:
    """Return the fractions of the ties that count in the upper and in the lower tail."""
    if ties not in TIE_RULES:
        raise ValueError(f"unknown tie rule ties={ties!r}; choose from {', '.join(TIE_RULES)}")
    if ties == "random":
        upper_weight = 1 - jax.random.uniform(key, dtype=dtype)
        return upper_weight, jnp.maximum(1 - upper_weight, jnp.finfo(dtype).eps)
    weight = jnp.asarray(1 if ties == "include" else 0.5, dtype)
    return weight, weight


def _get_weights(order: Array, log_weights: Array | None) -> Array:
    if log_weights is None:
        return jnp.ones((), order.dtype)
    if log_weights.shape != order.shape:
        raise ValueError(f"log_weights has shape {log_weights.shape}, expected {order.shape}")
    return compute_relative_weights(log_weights).astype(order.dtype)
