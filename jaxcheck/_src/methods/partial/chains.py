"""Hamiltonian chains on the partial posterior, for a fixed estimate of the density p(t | θ).

The log target is log π(θ | y) - log p(t | θ), minus a penalty where the estimate is extrapolated.
Each recorded transition simulates one replicate for each chain. A tail probability is estimated
by the fraction of replicates in that tail, with a standard error from the variance between chains.
The effect of an error δ(θ) in the log density is estimated by the sample covariance of δ with the
tail indicator, with δ centred across the chains at each transition.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Params
from jaxcheck._src.inference.hmc_kernel import ChainState, advance_chains, get_uniforms_shape
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.partial.density.base import (
    EXTRAPOLATION_PENALTY,
    MAX_EXTRAPOLATED_FRACTION,
    DensityEstimator,
)
from jaxcheck._src.methods.partial.density.likelihood import SamplingModel
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.control_flow import zeros_like_output
from jaxcheck._src.numerics.mcmc_diagnostics import MAX_DIVERGENT_FRACTION
from jaxcheck._src.numerics.random import draw_keys_and_uniforms
from jaxcheck._src.numerics.tail_probability import COMPARISON_VALUES, Tails

_MAX_NONFINITE_FRACTION = 0.002  # of the replicates

# Step sizes are random, so a divergence is only a rejection, unless it ends more than this
# fraction of a chain's transitions.
_STUCK_DIVERGENCE_RATE = 0.75


class _TransitionSums(NamedTuple):
    """Sums over the recorded transitions."""

    comparison_counts: Array  # for each chain, and each of `COMPARISON_VALUES`
    num_divergences: Array  # for each chain
    upper_errors: Array  # the centred errors of the density, over the draws in the upper tail
    lower_errors: Array
    num_extrapolated: Array
    num_nonfinite: Array


class _LoopState(NamedTuple):
    key: Array
    chains: ChainState
    sums: _TransitionSums


@dataclass(frozen=True)
class ChainRunner[State]:
    """Runs the chains of one check, for any state of its density estimator."""

    context: CheckContext
    simulator: ReplicateSimulator
    sampling_model: SamplingModel
    estimator: DensityEstimator[State]

    def run_chains(
        self,
        key: Array,
        density_state: State,
        chains: ChainState,
        *,
        num_warmup: Array,
        num_samples: Array,
    ) -> tuple[ChainState, Tails, Array]:
        """Apply `num_warmup` adaptive transitions, and then `num_samples` recorded transitions.

        Returns:
            The chains; the tails, whose `mcse` excludes the errors of the density; and the effect
            of each of those errors on the smaller tail.
        """
        num_chains = len(chains.points)
        # Under `jit`, it is traced once for both its output shapes and the loop.
        record_transition = jax.jit(lambda *args: self._record_transition(*args))

        def apply_transition(index: Array, state: _LoopState) -> _LoopState:
            keys, uniforms = draw_keys_and_uniforms(
                state.key, num_chains + 1, get_uniforms_shape(state.chains)
            )
            chains, is_divergent = advance_chains(
                uniforms,
                lambda point: self._compute_log_target(density_state, point),
                state.chains,
                self.simulator.map,
                adapt=index < num_warmup,
            )

            def update_sums() -> _TransitionSums:
                increments = record_transition(keys[1:], density_state, chains.points, is_divergent)
                return jax.tree.map(jnp.add, state.sums, increments)

            next_key = keys[0]
            sums = jax.lax.cond(index < num_warmup, lambda: state.sums, update_sums)
            return _LoopState(next_key, chains, sums)

        zeros = zeros_like_output(
            record_transition,
            jnp.broadcast_to(key, (num_chains,)),
            density_state,
            chains.points,
            jnp.zeros(num_chains, bool),
        )
        state = _LoopState(key, chains, zeros)
        state = jax.lax.fori_loop(0, num_warmup + num_samples, apply_transition, state)
        tails, error_effects = self._estimate_tails(state.sums, num_samples)
        return state.chains, tails, error_effects

    def _compute_log_target(self, density_state: State, point: Array) -> Array:
        space = self.sampling_model.space
        density = self.estimator.get_density(density_state)
        params, _ = space.constrain(point)
        log_target = space.compute_log_posterior(point)
        log_target -= density.compute_log_density(*self._get_density_arguments(point, params))
        theta = point[self.sampling_model.theta_indices]
        extrapolation = self.estimator.compute_extrapolation(density_state, theta)
        return log_target - EXTRAPOLATION_PENALTY * extrapolation

    def _get_density_arguments(self, point: Array, params: Params) -> tuple[Array, Array]:
        """Return the `(t, theta)` of a `FittedDensity`."""
        return self.estimator.evaluate_observed(params), point[self.sampling_model.theta_indices]

    def _record_transition(
        self, keys: Array, density_state: State, points: Array, is_divergent: Array
    ) -> _TransitionSums:
        """Simulate one replicate at each of `points`, and compute the increments of the sums."""
        density = self.estimator.get_density(density_state)

        def evaluate_point(key: Array, point: Array) -> tuple[Array, Array, Array, Array]:
            params, _ = self.sampling_model.space.constrain(point)
            _, replicated = self.sampling_model.draw(key, point[self.sampling_model.theta_indices])
            observed = self.simulator.evaluate_observed(params)
            errors = density.compute_errors(*self._get_density_arguments(point, params))
            is_extrapolated = density.is_extrapolated(*self._get_density_arguments(point, params))
            return replicated, observed, errors, is_extrapolated

        replicated, observed, errors, is_extrapolated = self.simulator.map(
            evaluate_point, keys, points
        )
        comparisons = self.simulator.compare(replicated, observed)[:, None]
        errors -= errors.mean(0)
        return _TransitionSums(
            comparison_counts=(comparisons == COMPARISON_VALUES).astype(comparisons.dtype),
            num_divergences=is_divergent * 1,
            upper_errors=jnp.where(comparisons >= 0, errors, 0).sum(0),
            lower_errors=jnp.where(comparisons <= 0, errors, 0).sum(0),
            num_extrapolated=is_extrapolated.sum(),
            num_nonfinite=jnp.isnan(comparisons).sum(),
        )

    def _estimate_tails(self, sums: _TransitionSums, num_samples: Array) -> tuple[Tails, Array]:
        """Estimate the tails, and the effect of each error of the density on the smaller one."""
        num_replicates = sums.comparison_counts.sum()
        stuck_fraction = (sums.num_divergences > _STUCK_DIVERGENCE_RATE * num_samples).mean()
        is_extrapolated = sums.num_extrapolated > MAX_EXTRAPOLATED_FRACTION * num_replicates
        has_nonfinite = sums.num_nonfinite > _MAX_NONFINITE_FRACTION * num_replicates
        tails = self.context.compute_tails_from_counts(sums.comparison_counts).with_status(
            flag_status(stuck_fraction > MAX_DIVERGENT_FRACTION, Status.DIVERGENT)
            | flag_status(is_extrapolated, Status.FEW_SIMULATIONS)
            | flag_status(has_nonfinite, Status.LOST_DRAWS)
        )
        error_sums = jnp.where(tails.upper <= tails.lower, sums.upper_errors, sums.lower_errors)
        return tails, error_sums / num_replicates
