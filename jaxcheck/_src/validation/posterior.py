"""The test of whether draws come from this model's posterior for these data."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from jaxcheck._src.compat.jaxpr import get_max_array_size
from jaxcheck._src.core.device_config import get_chunk_size
from jaxcheck._src.core.draws import Diagnosis, Draws, format_element
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.transforms import UnconstrainedSpace
from jaxcheck._src.core.types import Params, get_namespace, is_discrete, is_traced
from jaxcheck._src.numerics.control_flow import compute_if, map_draws
from jaxcheck._src.runtime.compilation import run_compiled
from jaxcheck._src.validation.completion import complete_from_posterior
from jaxcheck._src.validation.stationarity import (
    NUM_BATCHES,
    Candidates,
    Tolerance,
    Values,
    compute_acceptance,
    confirm_errors,
    find_candidates,
    get_test_half,
)

_TOLERANCE = Tolerance(offset=0.3, variance_ratio=1.8)

# Redrawn sites that jaxcheck fills in are only approximately from their posterior.
_COMPLETED_TOLERANCE = Tolerance(offset=1.5, variance_ratio=8.0)

_FOREIGN_OFFSET = 5  # standard deviations, beyond which the draws are of another distribution

_MAX_INVALID_FRACTION = 0.05

# For each parameter. A posterior's log density varies by less than 1, or by a few in a funnel.
_MAX_LOG_DENSITY_SPREAD = 20
_MIN_PROBES = 256

_MAX_PROBES = 1024

_PROBE_ELEMENTS = 2**21  # observations times probes, between those limits

# What a density without a gradient, a bijection or a value for some site raises while tracing.
_TRACING_ERRORS = (ValueError, TypeError, NotImplementedError, KeyError)


class _Evaluation(NamedTuple):
    """One row for each probe draw."""

    points: Values  # unconstrained
    log_densities: Values
    gradients: Values


def select_probes(model: Model, draws: Draws, count: int | None = None) -> Params:
    """Select `count` evenly spaced draws in chain order, without enumerated sites."""
    total = math.prod(draws.shape)
    if count is None:
        count = min(max(_PROBE_ELEMENTS // model.size, _MIN_PROBES), _MAX_PROBES, total)
        count -= count % (2 * NUM_BATCHES)
    chains, indices = np.divmod(np.arange(count) * total // max(count, 1), draws.shape[1])
    xp = get_namespace(draws.values)
    values = model.drop_discrete_latents(draws.values)
    return {name: xp.asarray(x)[chains, indices] for name, x in values.items()}


def diagnose_posterior(model: Model, draws: Draws) -> Diagnosis:
    """Compare the draws with the model's posterior density.

    Returns:
        `POOR_DRAWS` if they are a poor approximation, with `is_other_distribution` if they are
        plainly of another distribution; or a note if they cannot be tested.
    """
    if model.log_prior is None or model.log_likelihood is None:
        return _make_skipped_diagnosis("the model lacks log_prior or log_likelihood")
    probes = select_probes(model, draws)
    names = _select_tested_names(model, probes)
    if not names or not len(probes[names[0]]):
        return _make_skipped_diagnosis("there are too few draws of continuous parameters")
    if model.supports is None and not model.backend.has_known_supports:
        model = model.replace(supports=dict.fromkeys(names, constraints.real))
    try:
        if probes.keys() >= {*model.backend.redrawn}:
            return _compare_with_density(model, probes, names, _TOLERANCE)
        return _compare_with_marginal(model, probes, names)
    except _TRACING_ERRORS as error:
        return _make_skipped_diagnosis(f"the log density raised {type(error).__name__}")


def _make_skipped_diagnosis(reason: str) -> Diagnosis:
    return Diagnosis(notes=(f"The draws were not validated against the model: {reason}.",))


def _select_tested_names(model: Model, probes: Params) -> list[str]:
    """Return the continuous parameters. The test conditions on the others."""
    names = sorted(name for name, x in probes.items() if not is_discrete(x))
    if model.supports is not None or model.backend.has_known_supports:
        return names

    def has_full_dimension(x: Values) -> bool:
        """Without supports, a matrix, a simplex or a constant may lie on a manifold."""
        if is_traced(x) or x.ndim > 2 or not len(x):
            return x.ndim == 1
        rows = x.reshape(len(x), -1)
        return bool(rows.std(0).min() > 0 and rows.sum(1).std() > 1e-3 * rows.std(0).max())

    return [name for name in names if has_full_dimension(probes[name])]


def _compare_with_marginal(model: Model, probes: Params, names: list[str]) -> Diagnosis:
    """Test draws that leave out the redrawn sites, after sampling those sites."""
    probes = {name: x for name, x in probes.items() if name not in model.backend.redrawn}
    probes = {name: x[:: max(len(x) // _MIN_PROBES, 1)][:_MIN_PROBES] for name, x in probes.items()}
    completed, has_converged = run_compiled(complete_from_posterior, model, probes)
    names = [name for name in names if name in probes]
    diagnosis = _compare_with_density(model, completed, names, _COMPLETED_TOLERANCE)
    if is_traced(has_converged):
        return Diagnosis(jnp.where(has_converged, diagnosis.status, 0).astype(jnp.uint32))
    return (
        diagnosis
        if has_converged
        else _make_skipped_diagnosis("they leave out sites that could not be sampled")
    )


def _compare_with_density(
    model: Model, probes: Params, names: list[str], tolerance: Tolerance
) -> Diagnosis:
    evaluation = _evaluate_probes(model, probes, names)
    xp = get_namespace(evaluation)
    points, log_densities, gradients = (xp.asarray(x, float) for x in evaluation)
    # A draw that was rounded to a bound of its support is infinite on the unconstrained scale.
    is_at_bound = xp.isinf(points).any(1)
    is_valid = xp.isfinite(points).all(1) & xp.isfinite(log_densities)
    impossible_fraction = (~is_valid & ~is_at_bound).mean()
    is_testable = is_at_bound.mean() <= _MAX_INVALID_FRACTION
    is_impossible = impossible_fraction > _MAX_INVALID_FRACTION
    parameter_count = sum(x[0].size for x in probes.values())
    quartiles = xp.quantile(xp.where(is_valid, log_densities, 0), xp.asarray([0.25, 0.75]))
    spread = quartiles[1] - quartiles[0]
    is_scattered = is_testable & (spread > _MAX_LOG_DENSITY_SPREAD * (parameter_count + 10))
    with np.errstate(all="ignore"):
        candidates = find_candidates(points, gradients, is_valid, tolerance)
    is_suspect = is_testable & (candidates.excess > 1).any()

    def confirm() -> Values:
        # A plain model's density may omit the indicator of a bound, so moves stay among the draws.
        margin = np.inf if model.backend.has_known_supports else 0
        finite_points = xp.where(is_valid[:, None], points, points[is_valid.argmax()])
        bounds = finite_points.min(0) - margin, finite_points.max(0) + margin
        arguments = jax.tree.map(get_test_half, probes), candidates, bounds
        acceptance = run_compiled(functools.partial(_compute_acceptance, names), model, *arguments)
        return confirm_errors(candidates, xp.asarray(acceptance, float), get_test_half(is_valid))

    if xp is not np:
        is_poor = compute_if(is_suspect, lambda: jnp.any(confirm()), jnp.bool_(False))
        return Diagnosis(flag_status(is_poor | is_impossible | is_scattered, Status.POOR_DRAWS))
    if is_impossible:
        detail = _describe_impossible(model, probes, names, points, float(impossible_fraction))
        return Diagnosis.fail(
            Status.POOR_DRAWS,
            detail,
            is_other_distribution=impossible_fraction > 0.5,
            impossible_fraction=impossible_fraction,
        )
    if not is_testable:
        return _make_skipped_diagnosis("many are rounded to a bound of their support")
    if not is_suspect or not (is_confirmed := confirm()).any():
        if is_scattered:
            detail = f"the log density at the draws has an interquartile range of {spread:.2g}"
            return Diagnosis.fail(Status.POOR_DRAWS, detail, is_other_distribution=True)
        return Diagnosis()
    is_other_distribution = is_confirmed & (candidates.offset_lower_bound > _FOREIGN_OFFSET)
    index = (is_other_distribution if is_other_distribution.any() else is_confirmed).argmax()
    worst = Candidates(*(x[index] for x in candidates))
    detail = _describe_error(_get_shapes(model, probes, names), worst, tolerance)
    return Diagnosis.fail(
        Status.POOR_DRAWS,
        detail,
        is_other_distribution=bool(is_other_distribution.any()),
        draw_offset=worst.offset,
        draw_variance_ratio=worst.variance_ratio,
    )


def _make_coordinates(
    model: Model, params: Params, names: list[str]
) -> tuple[UnconstrainedSpace, Array]:
    """Return the coordinates of the tested parameters given the others, and the draw in them."""
    tested = {name: params[name] for name in names}
    fixed = {name: x for name, x in params.items() if name not in names}
    space = UnconstrainedSpace(model, tested, fixed=fixed)
    return space, space.unconstrain(tested)


def _map_probes[T](fn: Callable[..., T], *rows: object) -> T:
    """Apply `fn` to each row in bounded memory. It is traced once."""
    fn = jax.jit(fn)
    jaxpr = jax.make_jaxpr(fn)(*jax.tree.map(lambda x: x[0], rows)).jaxpr
    return map_draws(fn, *rows, chunk_size=get_chunk_size(get_max_array_size(jaxpr)))


def _evaluate_probes(model: Model, probes: Params, names: list[str]) -> _Evaluation:
    def evaluate_all(model: Model, probes: Params) -> _Evaluation:
        def evaluate(params: Params) -> _Evaluation:
            space, point = _make_coordinates(model, params, names)
            try:
                return _Evaluation(point, *jax.value_and_grad(space.compute_log_posterior)(point))
            except _TRACING_ERRORS:  # a zero gradient leaves the decision to the Metropolis test
                return _Evaluation(point, space.compute_log_posterior(point), jnp.zeros_like(point))

        return _map_probes(evaluate, probes)

    return run_compiled(evaluate_all, model, probes)


def _compute_acceptance(
    names: list[str],
    model: Model,
    probes: Params,
    candidates: Candidates,
    bounds: tuple[Array, Array],
) -> Array:
    def compute_for_draw(params: Params, projections: Array) -> Array:
        space, point = _make_coordinates(model, params, names)
        return compute_acceptance(
            space.compute_log_posterior, point, projections, candidates, bounds
        )

    return _map_probes(compute_for_draw, probes, candidates.projections.T)


def _get_shapes(model: Model, probes: Params, names: list[str]) -> dict[str, tuple[int, ...]]:
    """Return the unconstrained shape of each tested parameter."""
    shapes: dict[str, tuple[int, ...]] = {}
    example = {name: x[0] for name, x in probes.items()}
    jax.eval_shape(lambda x: shapes.update(_make_coordinates(model, x, names)[0].shapes), example)
    return shapes


def _describe_impossible(
    model: Model, probes: Params, names: list[str], points: Values, fraction: float
) -> str:
    is_outside = np.isnan(points).mean(0)
    if is_outside.any():
        name = format_element(_get_shapes(model, probes, names), int(is_outside.argmax()))
        return f"{is_outside.max():.0%} of the draws of {name} are outside its support"
    return f"the data or the parameters have probability 0 at {fraction:.0%} of the draws"


def _describe_error(
    shapes: dict[str, tuple[int, ...]], worst: Candidates, tolerance: Tolerance
) -> str:
    name = format_element(shapes, int(worst.coordinate))
    if np.count_nonzero(worst.direction) > 1:
        name += ", combined with other parameters,"
    if not worst.projections.any():
        return f"the draws of {name} are a point mass"
    if worst.offset_lower_bound > tolerance.offset:
        return f"the draws of {name} are about {worst.offset:.2g} standard deviations off"
    if worst.variance_ratio <= 0:
        return f"the draws of {name} do not lie around a mode of the posterior"
    return (
        f"the draws of {name} have about {worst.variance_ratio**0.5:.2g} times the posterior's "
        "standard deviation"
    )
