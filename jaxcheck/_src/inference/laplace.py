"""The fastest engine: importance sampling from a Student t around the normal approximation."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.outcomes import OUTCOME_CODES
from jaxcheck._src.inference.gaussian import MODE_TOLERANCE, refine_gaussian
from jaxcheck._src.inference.global_search import SearchResult
from jaxcheck._src.inference.mode_search import ModeReport, find_missed_modes
from jaxcheck._src.inference.mode_seeking import ModeSeekingEngine
from jaxcheck._src.inference.proposal import compute_proposal_log_density, draw_proposal
from jaxcheck._src.inference.target import EngineOutput, Target
from jaxcheck._src.numerics.control_flow import compute_if
from jaxcheck._src.numerics.optimize import maximize_newton

_NUM_REFINEMENT_STEPS = 2
_MIN_RELATIVE_ESS = 0.4
_MAX_WEIGHT_FACTOR = 0.75  # times the square root of the number of draws, for weights of mean 1
_NEGLIGIBLE_WEIGHT = 1e-9  # relative to the largest weight


class LaplaceEngine(ModeSeekingEngine):
    """Importance sampling, for a posterior that is nearly normal."""

    name = "laplace"
    code = OUTCOME_CODES[name]
    max_dimension = 64
    cpu_batch_size = 64
    is_vectorizable = True

    def sample_points(
        self, key: Array, target: Target, starts: Array, search: SearchResult, num_draws: int
    ) -> EngineOutput:
        return _sample_by_importance(key, target, starts, search, num_draws)


def _sample_by_importance(
    key: Array, target: Target, starts: Array, search: SearchResult, num_draws: int
) -> EngineOutput:
    """Draw `num_draws` weighted points. The diagnostics pass only if the weights are near 1."""
    mode = maximize_newton(target.compute_log_density, search.best_point, tolerance=MODE_TOLERANCE)
    proposal = refine_gaussian(target, mode, _NUM_REFINEMENT_STEPS)
    keys = jax.random.split(key, num_draws)
    points, squared_distances = jax.vmap(draw_proposal, (0, None))(keys, proposal)
    log_densities, log_likelihoods = target.compute_log_densities_and_likelihoods(points)
    log_weights = log_densities - compute_proposal_log_density(proposal, squared_distances)
    log_weights = jax.lax.optimization_barrier(log_weights)
    weights = jnp.exp(log_weights - log_weights.max())

    # A replicate could overflow far in the tail, so draws of negligible weight move to the mode.
    has_weight = weights > _NEGLIGIBLE_WEIGHT
    points = jnp.where(has_weight[:, None], points, mode.position)
    weights = jax.lax.optimization_barrier(jnp.where(has_weight, weights, 0))
    max_weight = 1 / weights.mean()  # after normalization to mean 1
    ess = num_draws / ((weights**2).mean() * max_weight**2)
    is_proposal_accurate = (
        mode.converged
        & (ess > _MIN_RELATIVE_ESS * num_draws)
        & (max_weight < _MAX_WEIGHT_FACTOR * num_draws**0.5)
    )

    def search_for_modes() -> ModeReport:
        peak_log_density = target.compute_log_density(mode.position)
        reference_points = mode.position[None]
        return find_missed_modes(
            target, starts, search, proposal, reference_points, peak_log_density
        )

    empty_report = ModeReport.create_empty(mode.position)
    report = compute_if(is_proposal_accurate, search_for_modes, empty_report)
    return EngineOutput(
        points=points,
        log_likelihood=log_likelihoods,
        weights=weights * max_weight,
        ess=ess,
        # A point above the mode may lie in a funnel, whose large weights are too rare to observe.
        passes_diagnostics=is_proposal_accurate & ~report.has_higher_point,
        has_missed_mode=report.has_missed_mode,
        mode_pair=jnp.stack([mode.position, report.missed_mode]),
    )
