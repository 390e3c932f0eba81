"""The MCMC engines: many short Hamiltonian chains with shared tuning, or NumPyro's NUTS."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.outcomes import OUTCOME_CODES
from jaxcheck._src.inference.base import NUM_CHAINS
from jaxcheck._src.inference.gaussian import approximate_posterior
from jaxcheck._src.inference.global_search import SearchResult
from jaxcheck._src.inference.hmc_kernel import (
    ChainState,
    Transition,
    adapt_step_size,
    apply_hmc_transition,
    get_uniforms_shape,
)
from jaxcheck._src.inference.mode_search import ModeReport, find_missed_modes
from jaxcheck._src.inference.mode_seeking import ModeSeekingEngine
from jaxcheck._src.inference.nuts import MAX_DENSE_DIMENSION, sample_nuts
from jaxcheck._src.inference.target import EngineOutput, Target
from jaxcheck._src.numerics.linalg import compute_covariance_root, invert_triangular, matmul
from jaxcheck._src.numerics.mcmc_diagnostics import MAX_DIVERGENT_FRACTION, split_rhat
from jaxcheck._src.numerics.optimize import MAX_DIMENSION, GaussianApproximation
from jaxcheck._src.numerics.random import draw_keys_and_uniforms

MAX_HMC_DIMENSION = 200
ADAPTATION_WINDOW = 5  # draws of each chain between updates of the metric

_TRAJECTORY_LENGTH = 2.5  # in standard deviations
_MIN_CHAIN_LENGTH = 20  # draws of each chain that the diagnostics need
_MIN_CHAIN_ACCEPTANCE = 0.1  # a chain with a lower mean acceptance probability barely moves
_MAX_DRIFT_Z_SCORE = 4.5  # of the difference between the halves of the chains

# Each chain must give one effective draw for every 8 draws, within these limits.
_MAX_AUTOCORRELATION_TIME = 8
_MIN_REQUIRED_CHAIN_ESS = 2.5
_MAX_REQUIRED_CHAIN_ESS = 10

# A normal log density peaks `dimension / 2` above its mean. A maximum more than `dimension` plus
# this margin above the mean indicates a funnel that the chains rarely enter.
_FUNNEL_MARGIN = 5

_NUTS_TARGET_ACCEPTANCE = 0.95
_NUTS_WARMUP_STEPS = 400
_NUTS_DENSE_TREE_DEPTH = 8
_NUTS_DIAGONAL_TREE_DEPTH = 10
_NUTS_MAX_RHAT = 1.05
# At this acceptance rate, even a few divergences indicate a region that NUTS cannot enter.
_NUTS_MAX_DIVERGENT_FRACTION = 0.002


class _Schedule(NamedTuple):
    num_warmup_windows: int
    target_acceptance: float
    min_leapfrog_steps: int
    max_leapfrog_steps: int
    uses_jumps: bool


class _SamplerState(NamedTuple):
    key: Array
    chains: ChainState


class _WindowState(NamedTuple):
    sampler: _SamplerState
    reference_points: Array  # of the jumps


class _WindowRecord(NamedTuple):
    draws: Array
    chain_acceptance: Array
    divergent_fraction: Array


class _ChainEngine(ModeSeekingEngine):
    """An engine that runs Markov chains, which are all initialised and diagnosed alike."""

    initializes_thoroughly = True

    @abc.abstractmethod
    def run_chains(
        self, key: Array, target: Target, initial_points: Array, chain_length: int
    ) -> tuple[Array, Array]:
        """Return draws of shape `(chain_length, NUM_CHAINS, dimension)`, and whether they pass."""

    def sample_points(
        self, key: Array, target: Target, starts: Array, search: SearchResult, num_draws: int
    ) -> EngineOutput:
        start_key, sample_key = jax.random.split(key)
        center, initial_points = _initialize_chains(
            start_key, target, search, is_thorough=self.initializes_thoroughly
        )
        draws_per_chain = num_draws // NUM_CHAINS
        chain_length = max(draws_per_chain, _MIN_CHAIN_LENGTH)
        draws, passes_diagnostics = self.run_chains(
            sample_key, target, initial_points, chain_length
        )

        points = draws.reshape(-1, target.size)
        log_densities, log_likelihoods = (
            x.reshape(-1, NUM_CHAINS) for x in target.compute_log_densities_and_likelihoods(points)
        )
        ess, has_mixed = _diagnose_mixing(jnp.concatenate([draws, log_densities[..., None]], -1))
        passes_diagnostics &= (
            log_densities.max() - log_densities.mean() < target.size + _FUNNEL_MARGIN
        )
        passes_diagnostics &= has_mixed

        report = ModeReport.create_empty(center)
        if target.size <= MAX_DIMENSION:
            gaussian = _match_moments(points)
            reference_points = jnp.concatenate([center[None], points[-2 * NUM_CHAINS :]])
            peak_log_density = log_densities.mean() + target.size / 2
            report = find_missed_modes(
                target, starts, search, gaussian, reference_points, peak_log_density
            )
        if num_draws < len(points):
            thinned_rows = np.arange(draws_per_chain) * chain_length // draws_per_chain
            points = draws[thinned_rows].reshape(num_draws, -1)
            log_likelihoods = log_likelihoods[thinned_rows]
        return EngineOutput(
            points=points,
            log_likelihood=log_likelihoods.ravel(),
            weights=jnp.ones(num_draws, points.dtype),
            ess=jnp.minimum(ess, num_draws),
            passes_diagnostics=passes_diagnostics,
            has_missed_mode=report.has_missed_mode,
            mode_pair=jnp.stack([points[-1], report.missed_mode]),
        )


class HMCEngine(_ChainEngine):
    """Short trajectories of a fixed length."""

    name = "hmc"
    code = OUTCOME_CODES[name]
    max_dimension = MAX_HMC_DIMENSION
    cpu_batch_size = 16
    is_vectorizable = True
    initializes_thoroughly = False
    schedule = _Schedule(
        num_warmup_windows=3,
        target_acceptance=0.92,
        min_leapfrog_steps=6,
        max_leapfrog_steps=6,
        uses_jumps=False,
    )

    def run_chains(
        self, key: Array, target: Target, initial_points: Array, chain_length: int
    ) -> tuple[Array, Array]:
        return _run_hmc(key, target, initial_points, chain_length, self.schedule)


class LongHMCEngine(HMCEngine):
    """A longer warm-up, smaller steps, and jumps between modes."""

    name = "long_hmc"
    code = OUTCOME_CODES[name]
    cpu_batch_size = 4
    initializes_thoroughly = True
    schedule = _Schedule(
        num_warmup_windows=8,
        target_acceptance=0.985,
        min_leapfrog_steps=12,
        max_leapfrog_steps=160,
        uses_jumps=True,
    )


class NUTSEngine(_ChainEngine):
    """NumPyro's NUTS, the slowest and most robust engine."""

    name = "nuts"
    code = OUTCOME_CODES[name]
    max_dimension = 10_000
    cpu_batch_size = 1
    is_vectorizable = False  # trajectories vary in length
    is_last_resort = True

    def run_chains(
        self, key: Array, target: Target, initial_points: Array, chain_length: int
    ) -> tuple[Array, Array]:
        return _run_nuts(key, target, initial_points, chain_length)


def _initialize_chains(
    key: Array, target: Target, search: SearchResult, *, is_thorough: bool
) -> tuple[Array, Array]:
    """Return a point in the mode to sample, and an initial point near it for each chain.

    The initial points are draws from the normal approximation, if the dimension permits one.
    """
    center = search.best_point
    normals = jax.random.normal(key, (NUM_CHAINS, target.size), search.points.dtype)
    if target.size <= MAX_HMC_DIMENSION:
        center, gaussian = approximate_posterior(
            target, search.points, center, is_thorough=is_thorough
        )
        points = gaussian.position + matmul(normals, gaussian.factor.T)
    else:
        points = center + normals / 2
    is_finite = jnp.isfinite(target.compute_log_densities(points))
    return center, jnp.where(is_finite[:, None], points, center)


def _run_nuts(
    key: Array, target: Target, initial_points: Array, chain_length: int
) -> tuple[Array, Array]:
    """Return draws of shape `(chain_length, NUM_CHAINS, dimension)`, and whether they are valid.

    NUTS runs a few long chains. Their consecutive segments serve as the `NUM_CHAINS` chains.
    """
    is_dense = target.size <= MAX_DENSE_DIMENSION
    draws, divergent_fraction = sample_nuts(
        key,
        target.compute_log_density,
        initial_points,
        num_draws=chain_length * NUM_CHAINS,
        target_acceptance=_NUTS_TARGET_ACCEPTANCE,
        num_warmup=_NUTS_WARMUP_STEPS,
        max_tree_depth=_NUTS_DENSE_TREE_DEPTH if is_dense else _NUTS_DIAGONAL_TREE_DEPTH,
    )
    has_few_divergences = divergent_fraction < _NUTS_MAX_DIVERGENT_FRACTION
    passes_diagnostics = has_few_divergences & (split_rhat(draws) < _NUTS_MAX_RHAT).all()
    return draws.reshape(NUM_CHAINS, chain_length, -1).swapaxes(0, 1), passes_diagnostics


def _run_hmc(
    key: Array, target: Target, initial_points: Array, chain_length: int, schedule: _Schedule
) -> tuple[Array, Array]:
    """Return draws of shape `(chain_length, NUM_CHAINS, dimension)`, and whether they are valid.

    During the warm-up, the step size is adapted after each transition, and the metric and the
    reference points after each window. All three are fixed afterwards.
    """

    def run_window(state: _WindowState, is_warmup: Array) -> tuple[_WindowState, _WindowRecord]:
        jump_points = state.reference_points if schedule.uses_jumps else None
        (key, chains), transitions = jax.lax.scan(
            lambda sampler, _: _advance_sampler(target, schedule, sampler, jump_points, is_warmup),
            state.sampler,
            length=ADAPTATION_WINDOW,
        )
        draws = transitions.points
        scale_tril, reference_points = jax.lax.cond(
            is_warmup,
            lambda: (compute_covariance_root(draws.reshape(-1, target.size)), chains.points),
            lambda: (chains.scale_tril, state.reference_points),
        )
        sampler = _SamplerState(key, chains._replace(scale_tril=scale_tril))
        record = _WindowRecord(
            draws, transitions.acceptance_probability.mean(0), transitions.is_divergent.mean()
        )
        return _WindowState(sampler, reference_points), record

    num_warmup = schedule.num_warmup_windows
    is_warmup = jnp.arange(num_warmup + chain_length // ADAPTATION_WINDOW) < num_warmup
    sampler = _SamplerState(key, ChainState.from_points(initial_points))
    _, records = jax.lax.scan(run_window, _WindowState(sampler, initial_points), is_warmup)
    records = jax.tree.map(lambda x: x[num_warmup:], records)
    has_few_divergences = records.divergent_fraction.mean() < MAX_DIVERGENT_FRACTION
    is_every_chain_moving = records.chain_acceptance.mean(0).min() > _MIN_CHAIN_ACCEPTANCE
    draws = records.draws.reshape(-1, NUM_CHAINS, target.size)
    return draws, has_few_divergences & is_every_chain_moving


def _advance_sampler(
    target: Target,
    schedule: _Schedule,
    state: _SamplerState,
    reference_points: Array | None,
    is_warmup: Array,
) -> tuple[_SamplerState, Transition]:
    """Apply one transition, and adapt the step size if `is_warmup`."""
    chains = state.chains
    next_keys, uniforms = draw_keys_and_uniforms(state.key, 1, get_uniforms_shape(chains)[::-1])
    num_steps = _compute_num_leapfrog_steps(schedule, chains.step_size)
    transition = apply_hmc_transition(
        uniforms.T,
        target.compute_log_density,
        chains,
        target.map_points,
        reference_points,
        num_steps,
    )
    adapted_step_size = adapt_step_size(
        chains.step_size, transition.acceptance_probability, schedule.target_acceptance
    )
    step_size = jnp.where(is_warmup, adapted_step_size, chains.step_size)
    next_chains = ChainState(transition.points, chains.scale_tril, step_size)
    return _SamplerState(next_keys[0], next_chains), transition


def _compute_num_leapfrog_steps(schedule: _Schedule, step_size: Array) -> Array | int:
    if schedule.min_leapfrog_steps == schedule.max_leapfrog_steps:
        return schedule.max_leapfrog_steps
    num_steps = (_TRAJECTORY_LENGTH / step_size).astype(int)
    return num_steps.clip(schedule.min_leapfrog_steps, schedule.max_leapfrog_steps)


def _match_moments(points: Array) -> GaussianApproximation:
    """Return the normal distribution with the mean and the covariance of `points`."""
    scale_tril = compute_covariance_root(points)
    whitening_matrix = invert_triangular(scale_tril)
    precision = matmul(whitening_matrix.T, whitening_matrix)
    return GaussianApproximation(points.mean(0), scale_tril, precision, jnp.bool_(True))


def _diagnose_mixing(draws: Array) -> tuple[Array, Array]:
    """Return the smallest effective sample size, and whether the chains are mixed and stationary.

    `draws` has shape `(chain_length, NUM_CHAINS, num_quantities)`. The effective sample size of
    one chain is the variance of the draws over that of the chain means. It is near 1 if the chains
    have not traversed the posterior.
    """
    chain_length = len(draws)
    standardized = (draws - draws.mean((0, 1))) / draws.std((0, 1))
    max_between_variance = standardized.mean(0).var(0, ddof=1).max()
    ess = jnp.minimum(NUM_CHAINS / max_between_variance, NUM_CHAINS * chain_length)

    half_length = chain_length // 2
    drift = standardized[-half_length:].mean(0) - standardized[:half_length].mean(0)
    max_drift = _MAX_DRIFT_Z_SCORE * drift.std(0) / NUM_CHAINS**0.5
    is_stationary = (jnp.abs(drift.mean(0)) < max_drift).all()

    required_chain_ess = max(chain_length / _MAX_AUTOCORRELATION_TIME, _MIN_REQUIRED_CHAIN_ESS)
    required_chain_ess = min(required_chain_ess, _MAX_REQUIRED_CHAIN_ESS)
    return ess, is_stationary & (ess > NUM_CHAINS * required_chain_ess)
