"""A normal approximation of a posterior: Laplace's, refined by variational inference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.inference.target import Target
from jaxcheck._src.numerics.linalg import matmul
from jaxcheck._src.numerics.optimize import (
    GaussianApproximation,
    LogDensity,
    compute_root_from_precision,
    matvec,
    maximize_newton,
    run_gradient_ascent,
)

MODE_TOLERANCE = 0.5  # in standard deviations

_NUM_ASCENT_STEPS = 30  # from each start, before Newton's method runs from the best

# Variational steps from a mode, from a unit normal, and from each when the two are compared.
_NUM_STEPS_FROM_MODE = 8
_NUM_STEPS_FROM_UNIT_NORMAL = 16
_NUM_THOROUGH_STEPS = 50

_MIN_ELBO_GAIN = 1  # by which the fit from the unit normal must exceed that from the mode
_MAX_CURVATURE = 3  # whitened; limits how far one step can shrink the covariance

_MIN_DESIGN_PAIRS = 16
_DESIGN_PAIRS_PER_DIMENSION = 3


def approximate_posterior(
    target: Target, starts: Array, best_point: Array, *, is_thorough: bool
) -> tuple[Array, GaussianApproximation]:
    """Fit a normal distribution to a posterior that may be far from normal.

    A hierarchical model's density can peak at the narrow end of a funnel, which has almost no
    mass. So the approximation can also start as a unit normal at `best_point`. It does if no mode
    is found or, when `is_thorough`, if that gives the higher evidence lower bound.

    Returns:
        The mode if the approximation started at a converged one, and otherwise the
        approximation's mean; and the approximation.
    """
    log_density = target.compute_log_density
    identity = jnp.eye(target.size, dtype=starts.dtype)
    end_points, log_densities, _ = target.map_points(
        lambda start: run_gradient_ascent(log_density, start, identity, steps=_NUM_ASCENT_STEPS),
        starts,
    )
    best_end_point = end_points[log_densities.argmax()]
    mode = maximize_newton(log_density, best_end_point, tolerance=MODE_TOLERANCE)
    unit_normal = GaussianApproximation(best_point, identity, identity, jnp.bool_(False))
    if is_thorough:
        gaussian = _refine_and_select(target, mode, unit_normal)
    else:
        initial = _select_gaussian(mode.converged, mode, unit_normal)
        num_steps = jnp.where(mode.converged, _NUM_STEPS_FROM_MODE, _NUM_STEPS_FROM_UNIT_NORMAL)
        gaussian = refine_gaussian(target, initial, num_steps)
    return jnp.where(gaussian.converged, mode.position, gaussian.position), gaussian


def refine_gaussian(
    target: Target, initial: GaussianApproximation, num_steps: Array | int
) -> GaussianApproximation:
    """Take natural-gradient steps of Gaussian variational inference.

    An exact fit to a normal density is a fixed point. The precision is updated in the form of Lin,
    Schmidt and Khan (2020), which keeps it positive definite.
    """
    design = jnp.asarray(make_symmetric_design(len(initial.position)), initial.position.dtype)
    identity = jnp.eye(design.shape[1], dtype=design.dtype)

    def take_step(_: Array, gaussian: GaussianApproximation) -> GaussianApproximation:
        compute_gradient = functools.partial(
            _compute_whitened_gradient, target.compute_log_density, gaussian
        )
        gradients = target.map_points(compute_gradient, design)
        curvature = -matmul(gradients.T, design) / len(design)  # by Stein's lemma
        curvature = (curvature + curvature.T) / 2
        curvature /= jnp.maximum(jnp.abs(curvature).max() / _MAX_CURVATURE, 1)
        whitened_precision = (identity + matmul(curvature, curvature)) / 2
        whitened_factor = compute_root_from_precision(whitened_precision)
        step = matvec(whitened_factor.T, gradients.mean(0))
        step /= jnp.maximum(jnp.linalg.norm(step) / len(step) ** 0.5, 1)

        factor = matmul(gaussian.factor, whitened_factor)
        precision_factor = matmul(gaussian.precision, gaussian.factor)
        position = gaussian.position + matvec(factor, step)
        precision = matmul(matmul(precision_factor, whitened_precision), precision_factor.T)

        # After a step that is not finite, halve the scale of the previous approximation instead.
        is_finite = jnp.isfinite(position).all()
        return GaussianApproximation(
            jnp.where(is_finite, position, gaussian.position),
            jnp.where(is_finite, factor, gaussian.factor / 2),
            jnp.where(is_finite, precision, gaussian.precision * 4),
            gaussian.converged,
        )

    return jax.lax.fori_loop(0, num_steps, take_step, initial)


@functools.cache
def make_symmetric_design(dimension: int) -> np.ndarray:
    """Create antithetic points with exactly the mean and covariance of a standard normal."""
    num_pairs = max(_MIN_DESIGN_PAIRS, _DESIGN_PAIRS_PER_DIMENSION * dimension)
    orthonormal, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(num_pairs, dimension)))
    return np.concatenate([orthonormal, -orthonormal]) * num_pairs**0.5


def _refine_and_select(
    target: Target, mode: GaussianApproximation, unit_normal: GaussianApproximation
) -> GaussianApproximation:
    """Refine both approximations, and select one by the evidence lower bound."""
    candidates = jax.tree.map(lambda *fields: jnp.stack(fields), mode, unit_normal)
    candidates = jax.lax.map(
        lambda initial: refine_gaussian(target, initial, _NUM_THOROUGH_STEPS), candidates
    )
    elbos = jax.lax.map(functools.partial(_estimate_elbo, target), candidates)
    is_second_better = elbos[1] > elbos[0] + _MIN_ELBO_GAIN
    return jax.tree.map(lambda pair: jnp.where(is_second_better, pair[1], pair[0]), candidates)


def _select_gaussian(
    condition: Array, if_true: GaussianApproximation, if_false: GaussianApproximation
) -> GaussianApproximation:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def _estimate_elbo(target: Target, gaussian: GaussianApproximation) -> Array:
    """Estimate the evidence lower bound up to a constant, with -inf for NaN."""
    design = jnp.asarray(make_symmetric_design(target.size), gaussian.position.dtype)
    points = gaussian.position + matmul(design, gaussian.factor.T)
    mean_log_density = target.compute_log_densities(points).mean()
    _, log_determinant = jnp.linalg.slogdet(gaussian.factor)
    return jnp.nan_to_num(mean_log_density + log_determinant, nan=-jnp.inf)


def _compute_whitened_gradient(
    log_density: LogDensity, gaussian: GaussianApproximation, whitened_point: Array
) -> Array:
    point = gaussian.position + matvec(gaussian.factor, whitened_point)
    return matvec(gaussian.factor.T, jax.grad(log_density)(point))
