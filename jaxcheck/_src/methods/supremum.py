"""The supremum p-value, with Berger and Boos's (1994) correction for a confidence set."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.special import logsumexp
from scipy import stats

from jaxcheck._src.core.conversion import as_array, as_fraction
from jaxcheck._src.core.draws import get_first_draw
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Params, as_float, is_traced
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.limits import get_unconstrained_dimension
from jaxcheck._src.methods.options import CheckOptions, RegionLike
from jaxcheck._src.methods.plugin import maximize_likelihood
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.linalg import matmul, solve_positive_semidefinite
from jaxcheck._src.numerics.optimize import matvec
from jaxcheck._src.numerics.random import RandomStream, draw_keys_and_uniforms
from jaxcheck._src.numerics.tail_probability import Tails

DEFAULT_BETA = 0.001  # the probability that the default confidence set excludes the truth

_MAX_PARAMETERS = 10

# The initial search draws points from a larger cube and clips them, so that some lie on its faces.
_NUM_INITIAL_POINTS = 128
_INITIAL_HALF_WIDTH = 1.2

# The local search, for each tail.
_NUM_ROUNDS = 8
_NUM_BEST_POINTS = 3
_NUM_NEIGHBOURS = 12
_MAX_STEP = 0.6
_MIN_STEP = 0.02
_STEP_DECAY = 0.8  # in each round
_TREND_STEPS = (0.1, 0.4, 8.0)  # the last reaches the cube's surface

# Each candidate is evaluated with `num_draws` over this divisor replicates, or the minimum.
_SEARCH_DRAW_DIVISOR = 25
_MIN_SEARCH_DRAWS = 50

_SMOOTHING_BANDWIDTH = 0.2  # in standard deviations of the replicates
_TINY = 1e-30  # added to a divisor that can be 0

# The boundary of the confidence set is sought up to this multiple of its Gaussian approximation.
_MAX_RADIUS_RATIO = 64
_NUM_BISECTIONS = 16
_MIN_DIRECTION_NORM = 0.01  # nearer to the centre, a point defines no direction
_SQUARED_NORM_OFFSET = 1e-12


class _Region(NamedTuple):
    """A region of parameters as the image of the cube [-1, 1]^d."""

    map_point: Callable[[Array], tuple[Params, Array]]  # returns parameters and status bits
    initial_point: Array  # the maximum likelihood estimate, or else the centre


class _SearchState(NamedTuple):
    key: Array
    best_points: Array  # shape (upper and lower tail, best points, d)
    trends: Array  # for each tail, the direction in which it increases
    status: Array


# Maps points and replicate keys to log tails of shape (points, 2), and their combined status.
_EvaluatePoints = Callable[[Array, Array], tuple[Array, Array]]


class SupremumMethod(Method):
    """Each tail's largest probability over a region of parameters. It is conservative.

    The region is the user's box, or else the likelihood-ratio confidence set. For a confidence
    set, the probability `beta` that it excludes the truth is added to each tail.
    """

    name = "supremum"
    title = "Supremum check over a region of parameters"
    option_names = ("region", "beta")
    accepts_params = True

    def needs_posterior(self, model: Model) -> bool:
        return False

    def configure_context(self, context: CheckContext, options: CheckOptions) -> CheckContext:
        return replace(
            context,
            region=None if options.region is None else _parse_region(context.model, options.region),
            beta=None if options.beta is None else as_fraction(options.beta, "beta"),
        )

    def validate_limits(self, context: CheckContext) -> None:
        if context.region is None:
            _validate_parameter_count(get_unconstrained_dimension(context.model))
        else:
            lower_bounds, _ = context.region
            _validate_parameter_count(sum(bound.size for bound in lower_bounds.values()))

    def compute_tails(self, context: CheckContext) -> Tails:
        region = _make_confidence_set(context) if context.region is None else _make_box(context)
        dimension = len(region.initial_point)
        _validate_parameter_count(dimension)
        example, _ = region.map_point(jnp.zeros(dimension))
        simulator = ReplicateSimulator(context, example)

        search_key = jax.random.fold_in(context.key, RandomStream.STARTS)
        evaluate_points = functools.partial(_evaluate_points, simulator, region)
        points, status = _search_region(
            search_key, evaluate_points, region.initial_point, context.num_draws
        )
        keys = context.make_keys(RandomStream.REPLICATES, context.num_draws)

        def compute_tails_at(point: Array) -> Tails:
            comparisons, _, _ = _simulate_at_point(simulator, region, point, keys)
            return context.compute_tails(comparisons)

        beta = context.beta
        if beta is None:
            beta = DEFAULT_BETA if context.region is None else 0.0
        tails, index = _take_supremum(jax.lax.map(compute_tails_at, points), status, beta)
        params, _ = region.map_point(points[index])
        return simulator.finalize_tails(tails, simulator.evaluate_observed(params))


def _validate_parameter_count(count: int) -> None:
    if count > _MAX_PARAMETERS:
        raise ValueError(
            f"method='supremum' searches up to {_MAX_PARAMETERS} parameters, not {count}"
        )


def _parse_region(model: Model, region: RegionLike) -> tuple[Params, Params]:
    """Validate the option `region`, and return the lower and the upper bounds."""
    if not isinstance(region, Mapping) or not region:
        raise TypeError("region must be a dict with a pair (low, high) for each parameter")
    shapes = model.get_parameter_shapes()
    if shapes is not None:
        expected = shapes.keys() - set(model.backend.redrawn)
        if region.keys() != expected:
            raise ValueError(f"region must bound exactly {sorted(expected)}, not {sorted(region)}")
    lower_bounds = {}
    upper_bounds = {}
    for name, pair in region.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"region[{name!r}] must be a pair (low, high), not {pair!r}")
        low, high = (as_float(as_array(x, f"region[{name!r}]")) for x in pair)
        if not is_traced(pair):
            width = np.subtract(pair[1], pair[0], dtype=float)
            if not (np.isfinite(width) & (width >= 0)).all():
                raise ValueError(f"region[{name!r}] must be finite, with low <= high, not {pair!r}")
        shape = np.broadcast_shapes(low.shape, high.shape) if shapes is None else shapes[name]
        lower_bounds[name] = jnp.broadcast_to(low, shape)
        upper_bounds[name] = jnp.broadcast_to(high, shape)
    return lower_bounds, upper_bounds


def _take_supremum(candidates: Tails, search_status: Array, beta: float) -> tuple[Tails, Array]:
    """Return each tail's maximum plus `beta`, and the candidate that attains the smaller one."""
    upper = candidates.upper.max()
    lower = candidates.lower.max()
    is_upper_smaller = upper <= lower
    index = jnp.where(is_upper_smaller, candidates.upper.argmax(), candidates.lower.argmax())
    tails = jax.tree.map(lambda x: x[index], candidates)
    # On a region's boundary, as at a probability of 0, a statistic may rightly be constant.
    varies_anywhere = (candidates.status & int(Status.ALL_TIED) == 0).any()
    tails = tails._replace(
        upper=jnp.minimum(upper + beta, 1),
        lower=jnp.minimum(lower + beta, 1),
        is_bound=tails.is_bound & (tails.smaller == jnp.minimum(upper, lower)),
        status=search_status | (tails.status & ~flag_status(varies_anywhere, Status.ALL_TIED)),
    )
    # If the search has converged, its best points agree.
    best_tails = jnp.where(
        is_upper_smaller, candidates.upper[:_NUM_BEST_POINTS], candidates.lower[_NUM_BEST_POINTS:]
    )
    return tails.with_added_error(best_tails.max() - jnp.median(best_tails)), index


def _simulate_at_point(
    simulator: ReplicateSimulator, region: _Region, point: Array, keys: Array
) -> tuple[Array, Array, Array]:
    """Return the replicates' comparisons with the data, their differences, and a status.

    All points use the same `keys`: common random numbers make their differences precise.
    """
    params, status = region.map_point(point)
    replicated = simulator.map(lambda key: simulator.draw_replicate(key, params), keys)
    observed = simulator.evaluate_observed(params)
    return simulator.compare(replicated, observed), replicated - observed, status


def _evaluate_points(
    simulator: ReplicateSimulator, region: _Region, points: Array, keys: Array
) -> tuple[Array, Array]:
    """Estimate both log tails at each point, smoothed so that an empty tail still has a slope."""

    def evaluate_point(point: Array) -> tuple[Array, Array]:
        comparisons, differences, status = _simulate_at_point(simulator, region, point, keys)
        is_in_tail = jnp.stack([comparisons >= 0, comparisons <= 0])
        bandwidth = _SMOOTHING_BANDWIDTH * differences.std() + _TINY
        log_kernels = jax.nn.log_sigmoid(jnp.stack([differences, -differences]) / bandwidth)
        log_smoothed = logsumexp(log_kernels, 1, b=1 / len(keys))
        log_tails = jnp.logaddexp(jnp.log(is_in_tail.mean(1)), log_smoothed)
        status |= flag_status(jnp.isnan(comparisons).any(), Status.BAD_REPLICATE)
        return log_tails.astype(point.dtype), status

    log_tails, statuses = simulator.map(evaluate_point, points, repeats=len(keys))
    return log_tails, jnp.bitwise_or.reduce(statuses)


def _search_region(
    key: Array, evaluate_points: _EvaluatePoints, initial_point: Array, num_draws: int
) -> tuple[Array, Array]:
    """Search the cube for the points that maximise each tail.

    The initial search evaluates `initial_point`, the ends of each axis and random points. Each
    round then tries neighbours of the best points at several distances, and steps along the trend.

    Returns:
        The best points for the upper tail, then those for the lower; and the status of all points.
    """
    dimension = len(initial_point)
    dtype = initial_point.dtype
    replicate_count = max(num_draws // _SEARCH_DRAW_DIVISOR, _MIN_SEARCH_DRAWS)
    keys, uniforms = draw_keys_and_uniforms(
        key, replicate_count // 2 + 1, (_NUM_INITIAL_POINTS, dimension)
    )
    axes = jnp.eye(dimension, dtype=dtype)
    random_points = 2 * _INITIAL_HALF_WIDTH * uniforms - _INITIAL_HALF_WIDTH
    points = jnp.concatenate([initial_point[None], axes, -axes, random_points]).clip(-1, 1)
    log_tails, status = evaluate_points(points, keys[1:])
    step_sizes = np.geomspace(_MAX_STEP, _MIN_STEP, _NUM_NEIGHBOURS, dtype=np.float32)[:, None]

    def run_round(index: Array, state: _SearchState) -> _SearchState:
        keys, uniforms = draw_keys_and_uniforms(
            state.key, replicate_count + 1, (2, _NUM_NEIGHBOURS, dimension)
        )
        steps = (2 * uniforms - 1) * step_sizes * _STEP_DECAY**index
        neighbours = state.best_points[:, np.arange(_NUM_NEIGHBOURS) % _NUM_BEST_POINTS] + steps
        trend_steps = state.trends[:, None] * jnp.array([[step] for step in _TREND_STEPS])
        extrapolated = state.best_points[:, :1] + trend_steps
        points = jnp.concatenate([state.best_points, neighbours, extrapolated], axis=1)
        points = points.clip(-1, 1).astype(dtype)
        log_tails, status = evaluate_points(points.reshape(-1, dimension), keys[1:])
        points_per_tail = points.shape[1]
        log_tails = jnp.stack([log_tails[:points_per_tail, 0], log_tails[points_per_tail:, 1]])
        best_points, trends = jax.vmap(_rank_points)(points, log_tails)
        return _SearchState(keys[0], best_points, trends, state.status | status)

    best_points, trends = jax.vmap(_rank_points, (None, 1))(points, log_tails)
    state = _SearchState(keys[0], best_points, trends, status)
    state = jax.lax.fori_loop(0, _NUM_ROUNDS, run_round, state)
    return state.best_points.reshape(-1, dimension), state.status


def _rank_points(points: Array, log_tails: Array) -> tuple[Array, Array]:
    """Return the best points, and the slope of a regression of rank on position."""
    order = jnp.argsort(-log_tails)
    centred = points[order] - points.mean(0)
    ranks = jnp.linspace(1, -1, len(order))
    slope = solve_positive_semidefinite(matmul(centred.T, centred), matmul(ranks, centred))
    trend = slope / (jnp.abs(slope).max() + _TINY)
    return points[order[:_NUM_BEST_POINTS]], trend.astype(points.dtype)


def _validate_elementwise_supports(context: CheckContext, lower_bounds: Params) -> None:
    """Raise if a box would leave the support of a parameter, such as a simplex."""
    model = context.model
    if not (model.supports or model.backend.has_known_supports):
        return
    corner = context.complete_draws({name: x[None] for name, x in lower_bounds.items()})
    for name, support in model.backend.get_supports(model, get_first_draw(corner)).items():
        if name in lower_bounds and getattr(support, "base_constraint", support).event_dim:
            raise ValueError(f"the elements of {name!r} constrain each other; omit region=")


def _make_box(context: CheckContext) -> _Region:
    """Parameterise the user's box, on the log scale where its lower bound is positive."""
    assert context.region is not None
    lower_bounds, upper_bounds = context.region
    low, unravel = ravel_pytree(lower_bounds)
    high, _ = ravel_pytree(upper_bounds)
    _validate_elementwise_supports(context, lower_bounds)
    is_positive = low > 0

    def to_search_scale(vector: Array) -> Array:
        return jnp.where(is_positive, jnp.log(vector), vector)

    origin = to_search_scale(low)
    width = to_search_scale(high) - origin

    def map_point(point: Array) -> tuple[Params, Array]:
        vector = origin + width * (point + 1) / 2
        vector = jnp.where(is_positive, jnp.exp(vector), vector).clip(low, high)
        return unravel(vector.astype(low.dtype)), jnp.uint32(0)

    try:
        estimate = maximize_likelihood(context)
    except ValueError:  # the model has no likelihood to maximise
        return _Region(map_point, jnp.zeros_like(low))
    params, _ = estimate.space.constrain(estimate.mode.position)
    vector, _ = ravel_pytree(params)
    point = 2 * (to_search_scale(vector.clip(low, high)) - origin) / width - 1
    return _Region(map_point, jnp.nan_to_num(point).clip(-1, 1))


def _make_confidence_set(context: CheckContext) -> _Region:
    """Parameterise the likelihood-ratio confidence set by rays from the maximum."""
    space, log_likelihood, mode, is_converged = maximize_likelihood(context)
    radius = float(stats.chi2.isf(context.beta or DEFAULT_BETA, space.size)) ** 0.5
    min_log_likelihood = log_likelihood(mode.position) - radius**2 / 2

    def map_point(point: Array) -> tuple[Params, Array]:
        norm = jnp.sqrt((point**2).sum() + _SQUARED_NORM_OFFSET)
        ray = (radius * matvec(mode.factor, point / norm)).astype(mode.position.dtype)

        def bisect_bracket(_index: Array, bracket: Array) -> Array:
            middle = bracket.mean()
            is_inside = log_likelihood(mode.position + middle * ray) >= min_log_likelihood
            return bracket.at[1 - is_inside].set(middle)

        bracket = jnp.array([0, _MAX_RADIUS_RATIO], ray.dtype)
        bracket = jax.lax.fori_loop(0, _NUM_BISECTIONS, bisect_bracket, bracket)
        # The surface of the cube maps to the boundary of the set.
        distance = (bracket[0] * jnp.abs(point).max()).astype(ray.dtype)
        is_unbounded = (bracket[1] == _MAX_RADIUS_RATIO) & (norm > _MIN_DIRECTION_NORM)
        params, _ = space.constrain(mode.position + distance * ray)
        return params, flag_status(~is_converged | is_unbounded, Status.NO_OPTIMUM)

    return _Region(map_point, jnp.zeros_like(mode.position))
