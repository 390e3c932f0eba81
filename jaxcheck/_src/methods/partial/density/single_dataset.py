"""The adaptive estimator of θ ↦ log p(t | θ) for a statistic at one observed value t.

Level-set chains sample p(x | θ, T(x) ≈ t), each at a different θ, and a `ScoreRegression` is
fitted to their scores. The values of θ follow the chains that sample the partial posterior, and
also cover the path back to the posterior, where unconditional replicates can test the fit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Params
from jaxcheck._src.methods.partial.density.base import FittedDensity, MapFunction
from jaxcheck._src.methods.partial.density.basis import NUM_RADIAL_DIRECTIONS
from jaxcheck._src.methods.partial.density.diagnostics import (
    choose_window,
    contradicts_simulations,
    find_dominant_direction,
    get_tie_tolerance,
    inspect_pilot,
)
from jaxcheck._src.methods.partial.density.level_set_mcmc import (
    LevelSetChains,
    ScoreSums,
    StatisticBin,
    are_chains_stuck,
    run_level_set_chains,
)
from jaxcheck._src.methods.partial.density.likelihood import SamplingModel
from jaxcheck._src.methods.partial.density.score_regression import (
    ScoreRegression,
    fit_score_regression,
)
from jaxcheck._src.numerics.control_flow import zeros_like_output
from jaxcheck._src.numerics.linalg import matmul
from jaxcheck._src.numerics.random import draw_keys_and_uniforms

_NUM_GROUPS = 32  # of chains, for the sampling error of the regression
_TIE_WIDTH_FACTOR = 4  # a window of at most this many tie tolerances holds a single value

# Numbers of sweeps.
_MAX_BURN_IN = 24
_NUM_ADAPTATION_SWEEPS = 2
_MIN_SWEEPS_PER_UNIT = 8  # in a unit of work
_MAX_SWEEPS_PER_UNIT = 20 * _MAX_BURN_IN
_RETRY_GROWTH_FACTOR = 3

_MAX_SIMULATED_ELEMENTS = 2**25  # in the longest attempt

# Above both limits on the residuals' autocorrelation, the first refinement is retried ...
_RETRY_CORRELATION = 0.2
_RETRY_COVARIANCE = 0.015

# ... or the final fit is flagged.
_MAX_CORRELATION = 0.6
_MAX_COVARIANCE = 0.5

_MIN_WINDOW_COUNT = 2  # of pilot replicates

# The prior governs if it supplies less than the first fraction of the posterior's precision, and
# more than the second fraction of the partial posterior's.
_WEAK_PRIOR_FRACTION = 0.4
_DOMINANT_PRIOR_FRACTION = 0.8

# A mixture of two independent draws with weights w has its variance scaled by |w|². The exponent
# -0.5 would undo that fully.
_VARIANCE_CORRECTION_EXPONENT = -0.4


class PilotSimulation(NamedTuple):
    """Replicates at posterior draws `points`. Keys and replicates are `(num_draws, repeats)`."""

    points: Array
    keys: Array
    replicated: Array
    observed: Array


class LocalState(NamedTuple):
    """The state of a `LocalDensityEstimator`."""

    chains: LevelSetChains
    score_sums: ScoreSums
    regression: ScoreRegression
    mixing_time: Array  # in sweeps


class _LocalDensity(NamedTuple):
    """The `FittedDensity` at the observed value, where τ = 0."""

    regression: ScoreRegression
    status: Array

    def compute_log_density(self, t: Array, theta: Array) -> Array:
        return self.regression.compute_log_density(theta)

    def compute_errors(self, t: Array, theta: Array) -> Array:
        return self.regression.compute_errors(theta)

    def is_extrapolated(self, t: Array, theta: Array) -> Array:
        return self.regression.compute_extrapolation(theta) > 0


class _Attempt(NamedTuple):
    num_attempts: Array | int
    key: Array
    state: LocalState


class LocalDensityEstimator:
    """A `DensityEstimator` for a statistic. A unit of work is one mixing time of its chains.

    Args:
        keys: One random key for each of `points`.
        sampling_model: The family of distributions, with the statistic.
        map_fn: Maps a function over chains.
        points: Posterior draws, one for each level-set chain.
        pilot: Unconditional replicates, which set the window and the initial datasets.
    """

    is_refinable = True

    def __init__(
        self,
        keys: Array,
        sampling_model: SamplingModel,
        map_fn: MapFunction,
        points: Array,
        pilot: PilotSimulation,
    ) -> None:
        self._sampling_model = sampling_model
        self._map_fn = map_fn
        self._theta_indices = sampling_model.theta_indices
        self._posterior_theta = points[:, self._theta_indices]
        self._pilot_theta = pilot.points[:, self._theta_indices]
        affordable_sweeps = _MAX_SIMULATED_ELEMENTS // (len(points) * sampling_model.model.size)
        self._max_sweeps = min(max(affordable_sweeps, _MAX_BURN_IN), _MAX_SWEEPS_PER_UNIT)
        self._slope, self._step = find_dominant_direction(self._pilot_theta, pilot.replicated)

        diagnostics = inspect_pilot(sampling_model, self._posterior_theta, keys, map_fn)
        self._blocks = diagnostics.blocks
        self.initial_status = diagnostics.status

        self._observed = pilot.observed.astype(pilot.replicated.dtype)
        low, high = choose_window(pilot.replicated, self._observed, diagnostics.residual_sd)
        is_single_value = high - low <= _TIE_WIDTH_FACTOR * get_tie_tolerance(self._observed)
        self._bin = StatisticBin(self._observed, jnp.where(is_single_value, 0, (high - low) / 2))
        is_in_window = (pilot.replicated >= low) & (pilot.replicated <= high)
        self._window_counts = is_in_window.sum(1)

        chains = self._initialize_chains(pilot, is_in_window, low, high)
        score_sums = ScoreSums.make_zeros(self._posterior_theta)
        regression = zeros_like_output(_fit_regression, self._posterior_theta, score_sums)
        self.initial_state = LocalState(chains, score_sums, regression, jnp.zeros((), int))

    def update_state(
        self,
        key: Array,
        state: LocalState,
        points: Array,
        added_work: Array | int,
        total_work: Array | int,
    ) -> LocalState:
        """Refit after moving the chains to `points`, or after `added_work` more units of sweeps.

        The first refinement discards the earlier scores. It is repeated with a longer mixing time
        while the residuals are autocorrelated.
        """
        is_adapting = total_work == 0
        keys, uniforms = draw_keys_and_uniforms(key, 1, (len(points), 1))
        relocated = self._relocate_chains(uniforms.astype(points.dtype), state.chains, points)
        chains, score_sums = jax.tree.map(
            lambda new, old: jnp.where(is_adapting, new, old),
            (relocated, ScoreSums.make_zeros(self._posterior_theta)),
            (state.chains, state.score_sums),
        )
        is_first_refinement = ~is_adapting & (added_work == total_work)

        def run_attempt(previous: _Attempt) -> _Attempt:
            mixing_time = previous.state.mixing_time
            # A retry uses the previous attempt as its burn-in.
            mixing_time = jnp.where(
                previous.num_attempts > 0,
                _RETRY_GROWTH_FACTOR * jnp.maximum(mixing_time, _MIN_SWEEPS_PER_UNIT),
                mixing_time,
            )
            score_sums = jax.tree.map(
                lambda x: jnp.where(is_first_refinement, 0, x), previous.state.score_sums
            )
            refinement_sweeps = added_work * jnp.maximum(mixing_time, _MIN_SWEEPS_PER_UNIT)
            key, chains, score_sums, num_burn_in = run_level_set_chains(
                previous.key,
                self._sampling_model,
                self._blocks,
                self._bin,
                previous.state.chains,
                score_sums,
                self._map_fn,
                max_burn_in=jnp.where(is_adapting, _MAX_BURN_IN, 0),
                num_sweeps=jnp.where(is_adapting, _NUM_ADAPTATION_SWEEPS, refinement_sweeps),
            )
            mixing_time = jnp.where(is_adapting, num_burn_in, mixing_time)
            regression = _fit_regression(chains.theta, score_sums)
            state = LocalState(chains, score_sums, regression, mixing_time)
            return _Attempt(previous.num_attempts + 1, key, state)

        def needs_attempt(previous: _Attempt) -> Array:
            is_autocorrelated = previous.state.regression.is_autocorrelated(
                correlation=_RETRY_CORRELATION, covariance=_RETRY_COVARIANCE
            )
            needs_retry = is_first_refinement & is_autocorrelated
            needs_retry &= _RETRY_GROWTH_FACTOR * previous.state.mixing_time <= self._max_sweeps
            return (previous.num_attempts == 0) | needs_retry

        initial = _Attempt(0, keys[0], state._replace(chains=chains, score_sums=score_sums))
        return jax.lax.while_loop(needs_attempt, run_attempt, initial).state

    def get_density(self, state: LocalState) -> FittedDensity:
        return _LocalDensity(state.regression, self.initial_status)

    def evaluate_observed(self, params: Params) -> Array:
        return self._observed

    def compute_extrapolation(self, state: LocalState, theta: Array) -> Array:
        return state.regression.compute_extrapolation(theta)

    def project_points(self, state: LocalState, points: Array) -> Array:
        theta = points[:, self._theta_indices]
        return jax.vmap(state.regression.basis.project_theta)(theta)[:, :NUM_RADIAL_DIRECTIONS]

    def compute_status(self, state: LocalState, points: Array) -> Array:
        """Test the fit against the pilot, the mixing of the chains, and the prior's influence."""
        regression = state.regression
        is_misfit = contradicts_simulations(regression, self._pilot_theta, self._window_counts)
        is_autocorrelated = regression.is_autocorrelated(
            correlation=_MAX_CORRELATION, covariance=_MAX_COVARIANCE
        )
        is_undersampled = are_chains_stuck(state.chains) | is_autocorrelated
        is_undersampled |= self._window_counts.sum() < _MIN_WINDOW_COUNT
        samples = jnp.stack([self._posterior_theta, points[:, self._theta_indices]])
        prior_fractions = jax.vmap(self._estimate_prior_fraction)(samples)
        is_prior_governed = prior_fractions[0] < _WEAK_PRIOR_FRACTION
        is_prior_governed &= prior_fractions[1] > _DOMINANT_PRIOR_FRACTION
        return (
            flag_status(is_misfit, Status.DENSITY_MISFIT)
            | flag_status(is_undersampled, Status.FEW_SIMULATIONS)
            | flag_status(is_prior_governed, Status.PRIOR_GOVERNED)
        )

    def _initialize_chains(
        self, pilot: PilotSimulation, is_in_window: Array, low: Array, high: Array
    ) -> LevelSetChains:
        """Start from the pilot replicates in the window, or else from the observed data."""
        sampling_model = self._sampling_model

        def initialize_chain(key: Array, point: Array) -> LevelSetChains:
            theta = point[self._theta_indices]
            replicate, replicate_t = sampling_model.draw(key, theta)
            params, _ = sampling_model.space.constrain(point)
            observed_dataset = sampling_model.make_dataset(sampling_model.model.y, params)

            def select_start(simulated: Array, observed: Array) -> Array:
                is_usable = (replicate_t >= low) & (replicate_t <= high)
                return jnp.where(is_usable, simulated, observed.astype(simulated.dtype))

            dataset, t = jax.tree.map(
                select_start, (replicate, replicate_t), (observed_dataset, self._observed)
            )
            return LevelSetChains(theta, theta, low, high, dataset, t, jnp.ones_like(t))

        # Cycle through the replicates in the window. Their keys reproduce their datasets.
        num_chains = len(self._posterior_theta)
        order = jnp.argsort(~is_in_window.ravel())
        indices = order[jnp.arange(num_chains) % jnp.maximum(is_in_window.sum(), 1)]
        keys = pilot.keys.ravel()[indices]
        return self._map_fn(initialize_chain, keys, pilot.points[indices // is_in_window.shape[1]])

    def _relocate_chains(
        self, uniforms: Array, chains: LevelSetChains, points: Array
    ) -> LevelSetChains:
        """Give each chain a θ on the line through one of `points` and one posterior draw."""
        # The weight of the posterior draw is in [-0.3, 0) for 15% of the chains, which lie beyond
        # `points`. It is 0 for 45%, in (0, 1) for 33%, and 1 for 7%.
        posterior_weight = (3 * uniforms - 1.8).clip(0, 1) + (2 * uniforms - 0.3).clip(max=0)
        endpoints = jnp.stack([points[:, self._theta_indices], self._posterior_theta])
        weights = jnp.stack([1 - posterior_weight, posterior_weight])
        means = endpoints.mean(1, keepdims=True)
        deviations = endpoints - means
        deviations *= (weights**2).sum(0).clip(max=1) ** _VARIANCE_CORRECTION_EXPONENT
        theta = (weights * (means + deviations)).sum(0)

        mean_shifts = matmul(self._posterior_theta - theta, self._slope)  # in E[T | θ]
        auxiliary_theta = (theta + jnp.outer(mean_shifts, self._step)).astype(theta.dtype)
        # Each dataset keeps its rank in E[T | θ], which shortens the burn-in.
        ranks = jnp.argsort(jnp.argsort(matmul(theta, self._slope)))
        rows = jnp.argsort(matmul(chains.theta, self._slope))[ranks]
        chains = jax.tree.map(lambda x: x[rows], chains)
        return chains._replace(
            theta=theta,
            auxiliary_theta=auxiliary_theta,
            initial_fraction=jnp.ones_like(chains.initial_fraction),
        )

    def _estimate_prior_fraction(self, theta: Array) -> Array:
        """Estimate the prior's fraction of the precision of E[T | θ] under the draws `theta`.

        By Stein's identity, the covariances of θ with the gradients of the log prior and of the
        rest of the log target sum to minus the identity matrix.
        """
        predictor = matmul(theta - theta.mean(0), self._slope.astype(theta.dtype))
        direction = matmul(predictor, theta - theta.mean(0)) / (predictor**2).sum()
        gradients = self._map_fn(jax.grad(self._sampling_model.log_prior), theta)
        return -(predictor * matmul(gradients, direction)).mean()


@jax.jit
def _fit_regression(theta: Array, score_sums: ScoreSums) -> ScoreRegression:
    return fit_score_regression(theta, score_sums, num_groups=_NUM_GROUPS)
