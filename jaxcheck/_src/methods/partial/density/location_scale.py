"""The density of a discrepancy, from unconditional simulations pooled over θ.

The level sets of a discrepancy T(x, θ) move with θ, so their scores do not give its density. But
its distribution changes little with θ, so it is fitted as a location-scale family:

    g(T) = μ(θ) + σ(θ) R,    with R independent of θ.

g is the logarithm (up to sign) if all simulated values have one sign, and otherwise the identity.
Values on a lattice are jittered uniformly instead. μ and log σ are linear in the features of a
`Basis`, and are fitted by robust regression. The density of asinh(R / 3) is fitted by Poisson
regression of a histogram (Lindsey's method). Separate fits to four folds give the errors.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.methods.partial.density.basis import Basis, choose_basis
from jaxcheck._src.methods.partial.density.diagnostics import get_tie_tolerance
from jaxcheck._src.numerics.linalg import (
    compute_covariance_root,
    invert_triangular,
    matmul,
    solve_positive_semidefinite,
)

_NUM_FOLDS = 4
_MAX_FOLD_ERROR = 3  # in the log density
_NUM_DESIGN_ROWS = 4096  # the leading rows, from which the basis and the lattice are inferred
_LATTICE_TOLERANCE = 0.05  # as a fraction of the spacing
_MIN_ATOM_COUNT = 4

# The fit of the location and the scale.
_NUM_REGRESSION_STEPS = 12
_RELATIVE_RIDGE = 1e-5
_MAX_RESIDUAL = 5  # residuals are winsorised at this many scales
_NORMAL_MEAN_DEVIATION = 0.8  # E|Z| = √(2 / π) for a standard normal Z

# The fit of the residuals' density.
_TAIL_SCALE = 3  # asinh(R / 3) is linear for smaller residuals, and logarithmic for larger
_NUM_BINS = 256
_NUM_KNOTS = 16
_NUM_POISSON_STEPS = 20
_SPLINE_RIDGE = 0.05
_MAX_LOG_MEAN_INCREASE = 2  # in one step

# The tests of the fit.
_MAX_DEPENDENCE = 0.004  # the R² of a function of the residual on the features of θ
_MIN_FINITE_FRACTION = 0.99


class LocationScaleDensity(NamedTuple):
    """A `FittedDensity` of a discrepancy, which is also a `SharedDensity`.

    Row 0 of each array of coefficients is the fit to all simulations. Each other row is the fit
    to one fold.
    """

    basis: Basis
    sign: Array  # of every value if g is logarithmic, and otherwise 0
    location_coefficients: Array
    log_scale_coefficients: Array
    residual_range: Array  # the extremes of asinh(R / 3) in the simulations
    spline_coefficients: Array
    status: Array

    def select_density(self, t: Array, reference_theta: Array) -> "LocationScaleDensity":
        """Return this density, which is the same for every dataset."""
        return self

    def compute_log_density(self, t: Array, theta: Array) -> Array:
        """Compute log p(t | θ), up to a constant."""
        return self._compute_log_densities(t, theta)[0]

    def compute_errors(self, t: Array, theta: Array) -> Array:
        """Compute one error in the log density for each fold, and one for extrapolation."""
        by_fold = self._compute_log_densities(t, theta)[1:]
        errors = (by_fold - by_fold.mean()) / (_NUM_FOLDS * (_NUM_FOLDS - 1)) ** 0.5
        errors = errors.clip(-_MAX_FOLD_ERROR, _MAX_FOLD_ERROR)
        return jnp.append(errors, self.is_extrapolated(t, theta))

    def is_extrapolated(self, t: Array, theta: Array) -> Array:
        """Return whether the residual of `t` lies outside the range of the simulated residuals."""
        positions, _ = self._compute_positions(t, theta)
        return ~(jnp.abs(positions[0] - 0.5) <= 0.5)

    def _compute_positions(self, t: Array, theta: Array) -> tuple[Array, Array]:
        """Map `t` to [0, 1] within `residual_range` under each fit, with the log Jacobian."""
        features = _compute_features(self.basis, theta)
        value, log_derivative = _transform_values(t, self.sign)
        log_scale = matmul(self.log_scale_coefficients, features)
        residuals = (value - matmul(self.location_coefficients, features)) * jnp.exp(-log_scale)
        positions = _normalize_range(_compress_tails(residuals), self.residual_range)
        log_jacobian = log_derivative - log_scale - jnp.log1p((residuals / _TAIL_SCALE) ** 2) / 2
        return positions, log_jacobian

    def _compute_log_densities(self, t: Array, theta: Array) -> Array:
        positions, log_jacobian = self._compute_positions(t, theta)
        splines = jax.vmap(_compute_spline_features)(positions)
        return (splines * self.spline_coefficients).sum(1) + log_jacobian


class _Coefficients(NamedTuple):
    location: Array
    log_scale: Array


class _PoissonState(NamedTuple):
    log_means: Array
    coefficients: Array


def fit_location_scale(key: Array, theta: Array, t: Array) -> LocationScaleDensity:
    """Fit the distribution of `t`, shaped `(num_draws, num_repeats)`, given the rows of `theta`.

    The status has `DENSITY_MISFIT` if the residuals depend on θ, too many values are not finite,
    or the values have an atom but do not lie on a lattice.
    """
    is_finite = jnp.isfinite(t)
    t = t.astype(theta.dtype)
    t = jnp.where(is_finite, t, t.ravel()[is_finite.argmax()])
    spacing, has_atom = _detect_lattice(t[:_NUM_DESIGN_ROWS, 0])
    sign = jnp.where(spacing > 0, 0, (t > 0).all() * 1 - (t < 0).all())
    t += spacing * jax.random.uniform(key, t.shape, t.dtype, -0.5, 0.5)
    values, _ = _transform_values(t, sign)

    basis = _choose_regression_basis(theta, values)
    features = jax.vmap(_compute_features, (None, 0))(basis, theta)
    folds = jnp.arange(t.size).reshape(t.shape) % _NUM_FOLDS
    fold_masks = [is_finite & (folds == fold) for fold in range(_NUM_FOLDS)]
    weights = jnp.stack([is_finite, *fold_masks]).astype(t.dtype)
    coefficients = jax.lax.map(lambda row: _fit_coefficients(features, values, row), weights)

    residuals = values - matmul(coefficients.location, features.T)[..., None]
    residuals *= jnp.exp(-matmul(coefficients.log_scale, features.T))[..., None]
    compressed = _compress_tails(residuals)
    residual_range = jnp.stack([compressed[0].min(), compressed[0].max()])
    positions = _normalize_range(compressed, residual_range)
    spline_coefficients = jax.vmap(_fit_log_spline)(positions, weights)

    is_adequate = _are_residuals_independent(features, residuals, weights)
    is_adequate &= is_finite.mean() > _MIN_FINITE_FRACTION
    is_adequate &= (spacing > 0) | ~has_atom
    return LocationScaleDensity(
        basis=basis,
        sign=sign,
        location_coefficients=coefficients.location,
        log_scale_coefficients=coefficients.log_scale,
        residual_range=residual_range,
        spline_coefficients=spline_coefficients,
        status=flag_status(~is_adequate, Status.DENSITY_MISFIT),
    )


def _choose_regression_basis(theta: Array, values: Array) -> Basis:
    """Choose a basis along the directions in which the location and the scale of `values` vary."""
    theta = theta[:_NUM_DESIGN_ROWS]
    z = ((values - values.mean()) / values.std())[:_NUM_DESIGN_ROWS]
    whitening = invert_triangular(compute_covariance_root(theta))
    response = (z + jnp.abs(z) - jnp.abs(z).mean()).mean(1, keepdims=True)
    # By Stein's identity for normal θ, these rows average to the mean gradient of the response.
    gradients = matmul(matmul(theta - theta.mean(0), whitening.T), whitening) * response
    basis, _ = choose_basis(theta, gradients)
    return basis


def _fit_ridge(features: Array, response: Array, weights: Array) -> Array:
    """Regress the weighted row means of `response` on `features`, with a free intercept."""
    row_weights = weights.sum(1)
    gram = matmul(features.T * row_weights, features)
    ridge = jnp.diag((_RELATIVE_RIDGE * jnp.diag(gram)).at[0].set(0))
    return solve_positive_semidefinite(gram + ridge, matmul((weights * response).sum(1), features))


def _fit_coefficients(features: Array, values: Array, weights: Array) -> _Coefficients:
    """Fit μ and log σ by iterated regressions of the winsorised residuals and their magnitudes."""

    def update_coefficients(_: Array, coefficients: _Coefficients) -> _Coefficients:
        scale = jnp.exp(matmul(features, coefficients.log_scale))[:, None]
        residuals = (values - matmul(features, coefficients.location)[:, None]) / scale
        location_response = residuals.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL) * scale
        location_weights = weights * (scale.min() / scale) ** 2
        location = coefficients.location + _fit_ridge(features, location_response, location_weights)
        scale_response = jnp.abs(residuals).clip(max=_MAX_RESIDUAL) / _NORMAL_MEAN_DEVIATION - 1
        log_scale = coefficients.log_scale + _fit_ridge(features, scale_response, weights)
        return _Coefficients(location, log_scale)

    intercept = jnp.zeros_like(features[0]).at[0].set(1)
    initial = _Coefficients(intercept * values.mean(), intercept * jnp.log(values.std()))
    return jax.lax.fori_loop(0, _NUM_REGRESSION_STEPS, update_coefficients, initial)


def _are_residuals_independent(features: Array, residuals: Array, weights: Array) -> Array:
    """Test that bounded functions of the residuals of the fit in row 0 do not depend on θ."""

    def compute_r_squared(response: Array) -> Array:
        response = (response - response.mean()) / response.std()
        fitted = matmul(features, _fit_ridge(features, response, weights[0]))
        # The correction is twice the R² that is expected under independence.
        return (fitted**2).mean() - 2 * features.shape[1] / response.size

    bounded = jnp.tanh(residuals[0])
    responses = jnp.stack([bounded, bounded**2, jnp.sin(4 * bounded), jnp.cos(4 * bounded)])
    return (jax.lax.map(compute_r_squared, responses) < _MAX_DEPENDENCE).all()


def _detect_lattice(t: Array) -> tuple[Array, Array]:
    """Return the spacing of the lattice of `t` (0 if none), and whether 1% of `t` is one value."""
    t = jnp.sort(t)
    atom_count = max(len(t) // 100, _MIN_ATOM_COUNT)
    has_atom = (t[atom_count:] - t[:-atom_count] <= get_tie_tolerance(t[atom_count:])).any()
    differences = jnp.diff(t)
    is_distinct = differences > get_tie_tolerance(jnp.abs(t).max())
    spacing = jnp.where(is_distinct, differences, jnp.inf).min()
    remainders = jnp.abs(differences / spacing - jnp.round(differences / spacing))
    is_lattice = (remainders < _LATTICE_TOLERANCE).all()
    return jnp.where(has_atom & is_lattice & is_distinct.any(), spacing, 0), has_atom


def _compute_features(basis: Basis, theta: Array) -> Array:
    """Compute the features of `basis`, after an intercept."""
    features = basis.compute_features(theta)
    return jnp.concatenate([jnp.ones_like(features[:1]), features])


def _transform_values(t: Array, sign: Array) -> tuple[Array, Array]:
    """Compute g(t), which is increasing and closer to normal than `t`, and log g'(t)."""
    log_magnitude = jnp.log(jnp.where(sign == 0, 1, sign * t))
    return jnp.where(sign == 0, t, sign * log_magnitude), -log_magnitude


def _compress_tails(residuals: Array) -> Array:
    return jnp.arcsinh(residuals / _TAIL_SCALE)


def _normalize_range(x: Array, ends: Array) -> Array:
    return (x - ends[0]) / (ends[1] - ends[0])


def _compute_spline_features(position: Array) -> Array:
    """Compute 1, `position`, and second differences of multiquadrics at knots in [0, 1]."""
    knots = jnp.linspace(0, 1, _NUM_KNOTS, dtype=position.dtype)
    multiquadrics = jnp.sqrt(1 + ((position - knots) * _NUM_KNOTS) ** 2)
    linear = jnp.stack([jnp.ones_like(position), position])
    return jnp.concatenate([linear, jnp.diff(multiquadrics, 2)])


def _fit_log_spline(positions: Array, weights: Array) -> Array:
    """Fit the coefficients of a log density on [0, 1] by Poisson regression of a histogram."""
    bins = (positions.ravel() * _NUM_BINS).astype(int).clip(0, _NUM_BINS - 1)
    counts = jnp.zeros(_NUM_BINS, positions.dtype).at[bins].add(weights.ravel())
    midpoints = (jnp.arange(_NUM_BINS, dtype=positions.dtype) + 0.5) / _NUM_BINS
    design = jax.vmap(_compute_spline_features)(midpoints)
    ridge = jnp.full_like(design[0], _SPLINE_RIDGE).at[:2].set(0)  # the linear part is free

    def apply_newton_step(_: Array, state: _PoissonState) -> _PoissonState:
        means = jnp.exp(state.log_means)
        gram = matmul(design.T * means, design) + jnp.diag(ridge)
        weighted_response = means * state.log_means + counts - means
        coefficients = solve_positive_semidefinite(gram, matmul(weighted_response, design))
        log_means = matmul(design, coefficients)
        log_means = jnp.minimum(log_means, state.log_means + _MAX_LOG_MEAN_INCREASE)
        return _PoissonState(log_means, coefficients)

    # No step reads the previous coefficients, so `ridge` only supplies their shape.
    state = _PoissonState(log_means=jnp.log(counts + 0.5), coefficients=ridge)
    return jax.lax.fori_loop(0, _NUM_POISSON_STEPS, apply_newton_step, state).coefficients
