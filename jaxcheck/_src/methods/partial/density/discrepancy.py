"""The adaptive estimator of θ ↦ log p(T(y, θ) | θ) for a discrepancy and one dataset y.

It fits the model of `location_scale` to replicates at two equally large sets of θ: posterior
draws, and the current positions of the chains that sample the partial posterior.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.types import Params, as_float
from jaxcheck._src.methods.partial.density.base import FittedDensity, MapFunction
from jaxcheck._src.methods.partial.density.likelihood import SamplingModel
from jaxcheck._src.methods.partial.density.location_scale import (
    LocationScaleDensity,
    fit_location_scale,
)
from jaxcheck._src.numerics.control_flow import zeros_like_output

_DISTANCE_MARGIN = 2  # standard deviations outside the design points that are not penalised


class DiscrepancyDensityEstimator:
    """A `DensityEstimator` that simulates and fits anew whenever the chains have moved.

    Args:
        sampling_model: The family of distributions, with the discrepancy.
        map_fn: Maps a function over draws.
        evaluate_observed: Maps parameters to the discrepancy of the observed data.
        points: Posterior draws, one for each chain.
        num_repeats: The number of replicates at each θ.
    """

    is_refinable = False

    def __init__(
        self,
        sampling_model: SamplingModel,
        map_fn: MapFunction,
        evaluate_observed: Callable[[Params], Array],
        points: Array,
        num_repeats: int,
    ) -> None:
        self._theta_indices = sampling_model.theta_indices
        self._evaluate_observed = evaluate_observed
        self._posterior_theta = points[:, self._theta_indices]

        @jax.jit
        def fit_density(key: Array, theta: Array) -> LocationScaleDensity:
            return fit_simulated_density(key, sampling_model, map_fn, theta, num_repeats)

        self._fit_density = fit_density
        self.initial_state: LocationScaleDensity = zeros_like_output(
            fit_density, jax.random.key(0), jnp.concatenate([self._posterior_theta] * 2)
        )
        self.initial_status = jnp.uint32(0)

    def update_state(
        self,
        key: Array,
        state: LocationScaleDensity,
        points: Array,
        added_work: Array | int,
        total_work: Array | int,
    ) -> LocationScaleDensity:
        """Fit at the posterior draws and `points` if `total_work` is 0, or else return `state`."""
        theta = jnp.concatenate([self._posterior_theta, points[:, self._theta_indices]])
        # Interleave the rows of the two sets.
        theta = theta.reshape(2, -1, theta.shape[1]).swapaxes(0, 1).reshape(theta.shape)
        return jax.lax.cond(total_work == 0, lambda: self._fit_density(key, theta), lambda: state)

    def get_density(self, state: LocationScaleDensity) -> FittedDensity:
        return state

    def evaluate_observed(self, params: Params) -> Array:
        return as_float(self._evaluate_observed(params))

    def compute_extrapolation(self, state: LocationScaleDensity, theta: Array) -> Array:
        return jnp.maximum(state.basis.compute_distance(theta) - _DISTANCE_MARGIN, 0) ** 2

    def project_points(self, state: LocationScaleDensity, points: Array) -> Array:
        return points[:, self._theta_indices]

    def compute_status(self, state: LocationScaleDensity, points: Array) -> Array:
        return state.status


def fit_simulated_density(
    key: Array, sampling_model: SamplingModel, map_fn: MapFunction, theta: Array, num_repeats: int
) -> LocationScaleDensity:
    """Fit the location-scale model to `num_repeats` replicates at each row of `theta`."""
    simulation_key, fit_key = jax.random.split(key)

    def draw_replicate(key: Array, theta: Array) -> Array:
        _, t = sampling_model.draw(key, theta)
        return t

    def draw_replicates(key: Array) -> Array:
        return map_fn(draw_replicate, jax.random.split(key, len(theta)), theta)

    replicated = jax.lax.map(draw_replicates, jax.random.split(simulation_key, num_repeats))
    return fit_location_scale(fit_key, theta, replicated.T)
