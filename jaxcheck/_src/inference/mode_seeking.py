"""The steps that the likelihood-based engines share: find the highest mode, and sample near it."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.inference.base import WeightedDraws
from jaxcheck._src.inference.global_search import SearchResult, search_modes
from jaxcheck._src.inference.interface import Engine, FitRequest
from jaxcheck._src.inference.target import EngineOutput, Target
from jaxcheck._src.numerics.optimize import MAX_DIMENSION

_SEARCH_EVALUATIONS_PER_DRAW = 256  # of the density, in the global search
_MAX_SEARCH_EVALUATIONS = 2**19

_KNOWN_MODE_COUNT = 3  # a sampled mode, a missed mode, and the best point of the global search


class ModeSeekingEngine(Engine):
    """An engine that starts from a global search, and passes its modes on to the next engine."""

    @abc.abstractmethod
    def sample_points(
        self, key: Array, target: Target, starts: Array, search: SearchResult, num_draws: int
    ) -> EngineOutput:
        """Draw `num_draws` unconstrained points, given the result of the search from `starts`."""

    def draw(self, key: Array, request: FitRequest) -> WeightedDraws:
        target = request.target
        # The engines of a fallback sequence receive the same key.
        start_key, sample_key = jax.random.split(jax.random.fold_in(key, self.code))
        starts = target.draw_starts(start_key, request.num_starts)
        known_modes = request.known_modes
        if known_modes is None:
            known_modes = create_known_modes(target)
        else:
            first_starts, last_starts = jnp.split(starts, [request.num_starts - _KNOWN_MODE_COUNT])
            last_starts = jnp.where(jnp.isnan(known_modes), last_starts, known_modes)
            starts = jnp.concatenate([first_starts, last_starts])
        search = _search_globally(request, starts)

        output = self.sample_points(sample_key, target, starts, search, request.num_draws)
        status = flag_status(output.has_missed_mode, Status.MULTIMODAL)
        status |= flag_status(~output.passes_diagnostics & ~output.has_missed_mode, Status.BAD_FIT)
        values = target.map_points(lambda point: target.space.constrain(point)[0], output.points)
        mode_pair = jnp.where(output.has_missed_mode, output.mode_pair, known_modes[:-1])
        best_point = jnp.where(search.is_multimodal, search.best_point, known_modes[-1])
        return WeightedDraws(
            values=values,
            log_likelihood=output.log_likelihood,
            weights=output.weights,
            ess=output.ess,
            status=status,
            engine=jnp.uint8(self.code),
            known_modes=jnp.concatenate([mode_pair, best_point[None]]),
        )


def needs_search(fit: WeightedDraws) -> bool:
    """Return whether this fit, or one before it, found that the likelihood is multimodal."""
    if fit.known_modes is None:
        return False
    best_search_point = np.asarray(fit.known_modes)[-1]
    return not np.isnan(best_search_point).all()


def create_known_modes(target: Target, *batch_shape: int) -> Array:
    """Create a value for `WeightedDraws.known_modes` that contains no mode."""
    return jnp.full((*batch_shape, _KNOWN_MODE_COUNT, target.size), jnp.nan, float)


def _search_globally(request: FitRequest, starts: Array) -> SearchResult:
    target = request.target
    if target.size > MAX_DIMENSION:
        best_start = starts[target.compute_log_densities(starts).argmax()]
        return SearchResult(starts, best_start, is_multimodal=jnp.bool_(False))
    num_evaluations = min(_SEARCH_EVALUATIONS_PER_DRAW * request.num_draws, _MAX_SEARCH_EVALUATIONS)
    num_steps = 0 if request.skips_search else num_evaluations // request.num_starts
    return search_modes(target.compute_log_densities_and_likelihoods, starts, num_steps=num_steps)
