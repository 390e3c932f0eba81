"""A multi-start search for minor modes of the posterior that the partial posterior may favour.

If a mode is minor because t is improbable there, division by p(t | θ) can give it substantial mass.
Chains that start from posterior draws never reach it, and gradients of log p(t | θ) do not
determine the density ratio between modes. So each local maximum θ_k of the posterior is compared
with the main one under a normal approximation of T, with mean m_k and standard deviation s_k:

    log π(θ_k | y) - log p(t | θ_k) ≈ log π(θ_k | y) + log s_k + (t - m_k)² / (2 s_k²) + constant.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.inference.multistart import (
    compute_barrier_threshold,
    draw_prior_point,
    is_local_maximum,
)
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.partial.density.diagnostics import find_central_point
from jaxcheck._src.methods.partial.density.likelihood import SamplingModel
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.linalg import compute_covariance_root
from jaxcheck._src.numerics.optimize import run_gradient_ascent
from jaxcheck._src.numerics.random import RandomStream, draw_keys_and_uniforms

_NUM_STARTS = 64
_NUM_REPLICATES = 32  # at each local maximum
_DISPERSION_RANGE = (2, 200)  # scale factors of `points - center` that give the starts

# In units of the standard deviation of T at the main mode:
_MIN_MEAN_DIFFERENCE = 0.3
_MIN_SD_DIFFERENCE = 0.2
_MIN_SD = 0.1

_MAX_LOG_DENSITY_DEFICIT = 8  # a mode this far below the main one is still reported
_QUADRATIC_INFLATION = 2  # of (t - m)² / (2 s²), for the error of the normal approximation


class _LocalMaximum(NamedTuple):
    point: Array
    log_posterior: Array
    gradient_norm: Array
    mean: Array  # of the replicated minus the observed test quantity
    sd: Array


def has_competing_mode(
    context: CheckContext,
    simulator: ReplicateSimulator,
    sampling_model: SamplingModel,
    points: Array,
) -> Array:
    """Return whether a separate mode, where T has another distribution, could have much mass.

    Gradient ascent starts from prior draws and from overdispersed copies of the posterior draws
    `points`. A mode due to label switching gives T the same distribution, and is ignored.
    """
    model = context.model
    space = sampling_model.space
    center = find_central_point(points)
    key = jax.random.fold_in(context.key, RandomStream.STARTS)
    (keys,) = draw_keys_and_uniforms(key, _NUM_STARTS + _NUM_REPLICATES)
    dispersions = np.geomspace(*_DISPERSION_RANGE, _NUM_STARTS, dtype=np.float32)[:, None]
    starts = center + dispersions * (points[:_NUM_STARTS] - center)
    if model.sample_prior is not None:
        prior_keys = keys[:_NUM_STARTS:2]
        prior_points = jax.vmap(lambda key: draw_prior_point(model, space, key))(prior_keys)
        starts = starts.at[::2].set(prior_points.astype(starts.dtype))
    scale_tril = compute_covariance_root(points)

    def find_maximum(start: Array) -> _LocalMaximum:
        point, log_posterior, gradient_norm = run_gradient_ascent(
            space.compute_log_posterior, start, scale_tril
        )
        params, _ = space.constrain(point)
        observed = simulator.evaluate_observed(params)

        def draw_replicate(key: Array) -> Array:
            _, t = sampling_model.draw(key, point[sampling_model.theta_indices])
            return t

        # With common random numbers, equal distributions give equal estimates.
        differences = simulator.map(draw_replicate, keys[_NUM_STARTS:]) - observed
        return _LocalMaximum(
            point, log_posterior, gradient_norm, differences.mean(), differences.std()
        )

    # Row 0 is the main mode.
    maxima = simulator.map(find_maximum, starts.at[0].set(center), repeats=_NUM_REPLICATES)
    midpoints = maxima.point + 0.5 * (maxima.point[0] - maxima.point)
    return _is_competing_mode(maxima, simulator.map(space.compute_log_posterior, midpoints)).any()


def _is_competing_mode(maxima: _LocalMaximum, midpoint_log_posterior: Array) -> Array:
    """Compare each maximum with the main one, given the log posterior midway between the two."""
    _, log_posterior, gradient_norm, mean, sd = maxima
    threshold = compute_barrier_threshold(log_posterior, log_posterior[0])
    is_separate = is_local_maximum(gradient_norm) & ~(midpoint_log_posterior > threshold)

    has_other_distribution = jnp.abs(mean - mean[0]) > _MIN_MEAN_DIFFERENCE * sd[0]
    has_other_distribution |= jnp.abs(sd - sd[0]) > _MIN_SD_DIFFERENCE * sd[0]

    sd = jnp.maximum(sd, _MIN_SD * sd[0])
    quadratic_term = (mean / sd) ** 2 / 2
    log_target = log_posterior + jnp.log(sd) + _QUADRATIC_INFLATION * quadratic_term
    min_log_target = log_posterior[0] + jnp.log(sd[0]) - _MAX_LOG_DENSITY_DEFICIT
    return is_separate & has_other_distribution & (log_target > min_log_target)
