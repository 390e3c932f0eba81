"""log p(t | θ) as a smooth function of θ, fitted to the scores of level-set chains.

With features φ(θ) and the offset τ of t in its bin, the model is

    log p(t | θ) = (β₀ + τ β₁)ᵀ φ(θ) + c(t).

The score of a dataset with T(x) = t is unbiased for the gradient of the left side, so β is
estimated by ridge regression of the scores on ∇φ(θ). The function c is not identified, and is not
needed. The term in τ removes the first-order bias from the width of the window. The scores are
heteroscedastic, so the weights are re-estimated from the residuals (feasible generalised least
squares).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.methods.partial.density.basis import NUM_RADIAL_DIRECTIONS, Basis, choose_basis
from jaxcheck._src.methods.partial.density.level_set_mcmc import ScoreSums
from jaxcheck._src.numerics.linalg import (
    compute_covariance_root,
    compute_inverse_root,
    invert_triangular,
    matmul,
    solve_positive_semidefinite,
)

# The mass that may lie outside the fitted region, as a multiple of the mass sampled there.
_TRUNCATED_MASS_FACTOR = 5

_MAX_STANDARD_ERROR = 0.6  # of the log density, above which it counts as extrapolated
_DISTANCE_MARGIN = 0.5  # standard deviations outside the chains that do not count as extrapolated
_SQRT_EPSILON = 1e-6  # keeps the gradient of a square root finite at 0
_EPSILON = 1e-12  # prevents log(0) and 0 / 0

_NUM_REWEIGHTINGS = 4
_POLYNOMIAL_PENALTY = 1e-4  # on linear and quadratic features, relative to the others
_SLOPE_PENALTY = 10  # on β₁, relative to β₀
_RELATIVE_JITTER = 1e-6  # keeps the Gram matrix invertible in float32
_REMOVAL_PENALTY = 1e3  # times a feature's diagonal element, shrinks its coefficient to about 0
_LAG_DIVISOR = 8  # converts the autocorrelation of the residuals to an error in the curvature

# The model of the residuals' variance.
_VARIANCE_OFFSET = 0.03  # times their geometric mean, added to squared residuals before the log
_VARIANCE_PENALTY = 10
_LOG_VARIANCE_RANGE = (-3, 12)  # relative to the mean log variance
_MIN_FEATURE_SD = 1e-6
_MIN_RESIDUAL_SD = 1e-4


class ScoreRegression(NamedTuple):
    """A fitted log density, up to a function of t, and its errors.

    Attributes:
        basis: The features φ.
        coefficients: β₀ and β₁, shaped `(2, num_features)`.
        coefficient_errors: Independent errors in `coefficients`, along the leading axis. Each has
            the size of one standard error.
        mean_features: The mean of φ over the chains.
        covariance_factor: A matrix R such that Rᵀ R is the covariance of β₀.
        autocorrelation: For each radial direction, the correlation and the covariance between a
            chain's mean residuals in the first and second half of the sweeps.
    """

    basis: Basis
    coefficients: Array
    coefficient_errors: Array
    mean_features: Array
    covariance_factor: Array
    autocorrelation: Array

    def compute_log_density(self, theta: Array, tau: Array | float = 0.0) -> Array:
        """Compute (β₀ + τ β₁)ᵀ φ(θ)."""
        features = self.basis.compute_features(theta)
        return (features * (self.coefficients[0] + tau * self.coefficients[1])).sum()

    def compute_errors(
        self, theta: Array, tau: Array | float = 0.0, reference_theta: Array | None = None
    ) -> Array:
        """Compute each error at `theta`. The last is for mass outside the fitted region."""
        features = self.basis.compute_features(theta)
        is_extrapolated = self.compute_extrapolation(theta, reference_theta) > 0
        errors = self.coefficient_errors[:, 0] + tau * self.coefficient_errors[:, 1]
        return jnp.append(matmul(errors, features), _TRUNCATED_MASS_FACTOR * is_extrapolated)

    def compute_extrapolation(self, theta: Array, reference_theta: Array | None = None) -> Array:
        """Compute a measure that is 0 where the fit is precise, and grows away from that region.

        It uses the standard error of the difference between the log density at `theta` and that at
        `reference_theta`, or by default its mean over the chains. That error grows quickly where
        the basis extrapolates.
        """
        if reference_theta is None:
            reference_features = self.mean_features
        else:
            reference_features = self.basis.compute_features(reference_theta)
        contrast = self.basis.compute_features(theta) - reference_features
        variance = (matmul(self.covariance_factor, contrast) ** 2).sum()
        # A misspecified basis can have a small standard error, so the distance counts too. The
        # result must outgrow any fitted quadratic.
        distance = jnp.maximum(self.basis.compute_distance(theta) - _DISTANCE_MARGIN, 0)
        standard_error = jnp.sqrt(variance + _SQRT_EPSILON)
        excess = jnp.maximum(standard_error - _MAX_STANDARD_ERROR, 0) + distance
        return excess * (1 + excess)

    def is_autocorrelated(self, *, correlation: float, covariance: float) -> Array:
        """Return whether the residuals exceed both limits along any radial direction.

        If they do, the chains mix slowly or the basis cannot fit their scores.
        """
        return (self.autocorrelation > jnp.array([correlation, covariance])).all(1).any()


class _RegressionProblem(NamedTuple):
    """The data of the regression. Gradients and scores are in the coordinates u of the basis."""

    features: Array  # (num_chains, num_features)
    gradients: Array  # (num_chains, num_features, num_directions)
    half_sums: ScoreSums  # for each half of the sweeps
    total_sums: ScoreSums  # over all sweeps
    penalty: Array  # (2 * num_features,)
    radial_indices: np.ndarray  # counted from the first radial feature; negative before it
    num_groups: int


class _FitState(NamedTuple):
    coefficients: Array
    gram: Array  # includes the ridge penalty
    influences: Array  # terms of the normal equations, by half of the sweeps and group of chains
    autocorrelation: Array


def fit_score_regression(
    theta: Array, score_sums: ScoreSums, *, num_groups: int
) -> ScoreRegression:
    """Fit the scores of chains at the rows of `theta` by weighted least squares.

    The sampling error is estimated from `num_groups` independent groups of chains.
    """
    total_sums = _sum_halves(score_sums)
    mean_scores = total_sums.score / jnp.maximum(total_sums.num_samples, 1)[:, None]
    basis, score_projection = choose_basis(theta, mean_scores)
    u = jax.vmap(basis.project_theta)(theta)
    features = jax.vmap(basis.expand_coordinates)(u)
    gradients = jax.vmap(jax.jacfwd(basis.expand_coordinates))(u)
    half_sums = score_sums._replace(
        score=matmul(score_sums.score, score_projection),
        tau_score=matmul(score_sums.tau_score, score_projection),
    )
    total_sums = _sum_halves(half_sums)

    num_directions = u.shape[1]
    num_features = features.shape[1]
    radial_indices = np.arange(num_features) - num_directions * (num_directions + 3) // 2
    score_norms = jnp.sqrt((matmul(mean_scores, score_projection) ** 2).sum(1))
    score_scale = jnp.maximum(score_norms.mean(), 1)
    penalty = jnp.outer(
        jnp.array([1, _SLOPE_PENALTY]), jnp.where(radial_indices < 0, _POLYNOMIAL_PENALTY, 1)
    )
    penalty = (penalty.ravel() / score_scale**2).astype(theta.dtype)
    problem = _RegressionProblem(
        features, gradients, half_sums, total_sums, penalty, radial_indices, num_groups
    )

    fit = _FitState(
        coefficients=jnp.zeros((2, num_features), theta.dtype),
        gram=jnp.zeros((2 * num_features, 2 * num_features), theta.dtype),
        influences=jnp.zeros((2, num_groups, 2 * num_features), theta.dtype),
        autocorrelation=jnp.zeros((min(num_directions, NUM_RADIAL_DIRECTIONS), 2), theta.dtype),
    )
    fit = jax.lax.fori_loop(
        0, _NUM_REWEIGHTINGS, lambda _, fit: _update_fit(problem, fit.coefficients), fit
    )
    return ScoreRegression(
        basis=basis,
        coefficients=fit.coefficients,
        coefficient_errors=_estimate_errors(problem, fit, num_centers=len(basis.centers)),
        mean_features=features.mean(0),
        covariance_factor=jnp.linalg.qr(compute_inverse_root(fit.gram)[:, :num_features], mode="r"),
        autocorrelation=fit.autocorrelation,
    )


def _sum_halves(score_sums: ScoreSums) -> ScoreSums:
    return jax.tree.map(lambda x: x.sum(0), score_sums)


def _sum_residuals(gradients: Array, coefficients: Array, sums: ScoreSums) -> tuple[Array, Array]:
    """Compute each chain's sums over sweeps of the residual and of τ × the residual."""
    intercept, slope = jnp.einsum("npk,ap->ank", gradients, coefficients, precision="highest")
    num_samples = sums.num_samples[..., None]
    tau = sums.tau[..., None]
    tau_squared = sums.tau_squared[..., None]
    return (
        sums.score - num_samples * intercept - tau * slope,
        sums.tau_score - tau * intercept - tau_squared * slope,
    )


def _update_fit(problem: _RegressionProblem, coefficients: Array) -> _FitState:
    """Estimate weights from the residuals of `coefficients`, and solve the normal equations.

    The einsum axes are: n chain, p and q feature, k direction, m moment of τ, a intercept or
    slope, h half of the sweeps.
    """
    gradients = problem.gradients
    total_sums = problem.total_sums
    num_features = gradients.shape[1]
    residuals, _ = _sum_residuals(gradients, coefficients, total_sums)
    residuals /= jnp.sqrt(jnp.maximum(total_sums.num_samples, 1))[:, None]
    weights, whitening = _fit_variance_model(residuals, problem.features)

    design = matmul(gradients, whitening.T) * jnp.sqrt(weights)[:, None, None]
    moments = jnp.stack([total_sums.num_samples, total_sums.tau, total_sums.tau_squared])
    intercept_gram, cross_gram, slope_gram = jnp.einsum(
        "npk,mn,nqk->mpq", design, moments, design, precision="highest"
    )
    gram = jnp.block([[intercept_gram, cross_gram], [cross_gram, slope_gram]])
    is_nonpolynomial = np.tile(problem.radial_indices >= 0, 2)
    ridge = problem.penalty + _RELATIVE_JITTER * jnp.diag(gram) * is_nonpolynomial

    half_residuals = jnp.stack(_sum_residuals(gradients, coefficients, problem.half_sums))
    half_residuals = matmul(half_residuals, whitening.T) * jnp.sqrt(weights)[:, None]
    influences = jnp.einsum("npk,ahnk->hnap", design, half_residuals, precision="highest")
    influences = influences.reshape(2, problem.num_groups, -1, 2 * num_features).sum(2)
    gram += jnp.diag(ridge)
    step = solve_positive_semidefinite(gram, influences.sum((0, 1)) - ridge * coefficients.ravel())
    autocorrelation = _compute_autocorrelation(problem, coefficients, weights)
    coefficients += step.reshape(2, num_features)
    return _FitState(coefficients, gram, influences, autocorrelation)


def _compute_autocorrelation(
    problem: _RegressionProblem, coefficients: Array, weights: Array
) -> Array:
    """Compute `ScoreRegression.autocorrelation`, with one of `weights` for each chain."""
    residuals, _ = _sum_residuals(problem.gradients, coefficients, problem.half_sums)
    means = residuals / jnp.maximum(problem.half_sums.num_samples, 1)[..., None]
    early, late = means[..., :NUM_RADIAL_DIRECTIONS] * jnp.sqrt(weights / weights.sum())[:, None]
    covariance = (early * late).sum(0)
    variance = (early**2 + late**2).sum(0) / 2
    return jnp.stack([covariance / (variance + _EPSILON), covariance], axis=1)


def _estimate_errors(problem: _RegressionProblem, fit: _FitState, *, num_centers: int) -> Array:
    """Estimate independent errors in the coefficients, shaped `(num_groups + 3, 2, num_features)`.

    They are, in order: one for each group of chains; the drift from the first half of the sweeps
    to the second; half the change from a coarser basis; and the lag of slowly mixing chains.
    """
    num_groups = problem.num_groups
    _, num_features, num_directions = problem.gradients.shape
    group_influences = fit.influences.sum(0) - fit.influences.sum(0).mean(0)
    group_influences *= (num_groups / (num_groups - 1)) ** 0.5
    drift_influence = (fit.influences[1] - fit.influences[0]).sum(0)[None] / 2
    influences = jnp.concatenate([group_influences, drift_influence])
    sampling_errors = solve_positive_semidefinite(fit.gram, influences.T).T

    # The coarser basis omits the second half of the centers, and the interactions.
    is_omitted = np.tile(problem.radial_indices >= num_centers // 2, 2)
    penalty = _REMOVAL_PENALTY * jnp.diag(fit.gram) * is_omitted
    coarse_gram = fit.gram + jnp.diag(penalty)
    basis_error = solve_positive_semidefinite(coarse_gram, penalty * fit.coefficients.ravel()) / 2

    # A dataset that is still correlated with the chain's previous θ attenuates the trend of the
    # scores, which is given by the coefficients of u_i².
    is_square = np.equal(*np.triu_indices(num_directions))
    square_indices = num_directions + np.flatnonzero(is_square)[:NUM_RADIAL_DIRECTIONS]
    attenuation = fit.autocorrelation.clip(0, 1).prod(1) / _LAG_DIVISOR
    lag_error = jnp.zeros_like(basis_error).at[square_indices].set(attenuation)

    errors = jnp.concatenate([sampling_errors, basis_error[None], lag_error[None]])
    return errors.reshape(-1, 2, num_features)


def _fit_variance_model(residuals: Array, features: Array) -> tuple[Array, Array]:
    """Regress the log squared norm of each chain's residual on its features.

    Returns:
        Each chain's inverse-variance weight, and the matrix that whitens the weighted residuals.
    """
    squared_norms = (residuals**2).sum(1)
    geometric_mean = jnp.exp(jnp.log(squared_norms + _EPSILON).mean())
    response = jnp.log(squared_norms + _VARIANCE_OFFSET * geometric_mean)
    design = (features - features.mean(0)) / (features.std(0) + _MIN_FEATURE_SD)
    gram = matmul(design.T, design)
    gram += _VARIANCE_PENALTY * jnp.eye(design.shape[1], dtype=design.dtype)
    coefficients = solve_positive_semidefinite(gram, matmul(design.T, response - response.mean()))
    weights = jnp.exp(-matmul(design, coefficients).clip(*_LOG_VARIANCE_RANGE))
    weighted_residuals = residuals * jnp.sqrt(weights)[:, None]
    scale_tril = compute_covariance_root(weighted_residuals, floor=_MIN_RESIDUAL_SD)
    return weights, invert_triangular(scale_tril)
