"""Log survival functions that do not underflow, and their inverses.

The symmetric families are standardised and evaluated at `start + offset >= 0`. The normal's
log density and log survival function both include the term `start**2 / 2`, which cancels in any
conditional probability and would otherwise cost most of the significant digits.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy import special

_LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2

# Continued fractions are used above these standardised values, and below this tail probability.
_NORMAL_TAIL = 6.0
_STUDENT_TAIL = 4.0
_GAMMA_TAIL = 1e-20
_FRACTION_DEPTH = 16

_SOFT_LAPLACE_TAIL = 20.0  # above this x, arctan(exp(-x)) equals exp(-x)

_NORMAL_NEWTON_STEPS = 2
_STUDENT_NEWTON_STEPS = 7

_STUDENT_NODES, _STUDENT_WEIGHTS = np.polynomial.legendre.leggauss(16)


def draw_open_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Sample uniform variates strictly between 0 and 1."""
    uniform = jax.random.uniform(key, shape)
    return uniform + jnp.finfo(uniform.dtype).eps / 2


def compute_log_pdf(base: dist.Distribution, start: Array, offset: Array) -> Array:
    """Compute the log density of the standardised `base` at `start + offset`."""
    if isinstance(base, dist.Normal):
        return -offset * (start + offset / 2) - _LOG_SQRT_TWO_PI
    shape_parameters = (base.df,) if isinstance(base, dist.StudentT) else ()
    return type(base)(*shape_parameters, 0.0, 1.0, validate_args=False).log_prob(start + offset)


def compute_log_sf(base: dist.Distribution, start: Array, offset: Array) -> Array:
    """Compute the log survival function of the standardised `base` at `start + offset`."""
    x = start + offset
    if isinstance(base, dist.Normal):
        return compute_log_pdf(base, start, offset) + _compute_log_mills_ratio(x)
    if isinstance(base, dist.Laplace):
        return -x - math.log(2)
    if isinstance(base, dist.Logistic):
        return -jax.nn.softplus(x)
    if isinstance(base, dist.Cauchy):
        return jnp.log(jnp.arctan2(1.0, x) / math.pi)
    if isinstance(base, dist.SoftLaplace):
        tangent = jnp.exp(-jnp.minimum(x, _SOFT_LAPLACE_TAIL))
        return jnp.log(2 / math.pi * jnp.arctan(tangent) / tangent) - x
    return _compute_student_log_sf(base, x)


def invert_log_sf(base: dist.Distribution, start: Array, log_sf: Array) -> Array:
    """Find the offset at which `compute_log_sf` equals `log_sf`."""
    if isinstance(base, dist.Normal):
        return _invert_normal_log_sf(base, start, log_sf)
    if isinstance(base, dist.Laplace):
        return -log_sf - math.log(2) - start
    if isinstance(base, dist.Logistic):
        return jnp.log(-jnp.expm1(log_sf)) - log_sf - start
    if isinstance(base, dist.Cauchy):
        return 1 / jnp.tan(math.pi * jnp.exp(log_sf)) - start
    if isinstance(base, dist.SoftLaplace):
        angle = math.pi / 2 * jnp.exp(jnp.maximum(log_sf, -_SOFT_LAPLACE_TAIL))
        return -jnp.log(math.pi / 2 * jnp.tan(angle) / angle) - log_sf - start
    return _invert_student_log_sf(base, log_sf) - start


def _compute_log_mills_ratio(x: Array) -> Array:
    """Compute the normal's log(sf(x) / pdf(x)); in the tail, by Laplace's continued fraction."""
    is_tail = x > _NORMAL_TAIL
    central = jnp.where(is_tail, 0.0, x)
    direct = jnp.log(special.erfc(central / math.sqrt(2)) / 2) + central**2 / 2 + _LOG_SQRT_TWO_PI
    tail = jnp.where(is_tail, x, _NORMAL_TAIL)
    denominator = tail
    for depth in range(_FRACTION_DEPTH, 0, -1):
        denominator = tail + depth / denominator
    return jnp.where(is_tail, -jnp.log(denominator), direct)


def _invert_normal_log_sf(base: dist.Distribution, start: Array, log_sf: Array) -> Array:
    is_tail = start > _NORMAL_TAIL
    central = jnp.where(is_tail, -1.0, log_sf - start**2 / 2)
    direct = -special.ndtri(jnp.exp(central)) - start
    # Newton's method from the Rayleigh approximation, whose relative error is below 1 / start**2.
    tail = jnp.where(is_tail, start, _NORMAL_TAIL)
    log_decrease = jnp.where(
        is_tail, _compute_log_mills_ratio(tail) - _LOG_SQRT_TWO_PI - log_sf, 0.0
    )
    offset = 2 * log_decrease / (tail + jnp.sqrt(tail**2 + 2 * log_decrease))
    for _ in range(_NORMAL_NEWTON_STEPS):
        log_ratio = _compute_log_mills_ratio(tail + offset)
        residual = compute_log_pdf(base, tail, offset) + log_ratio - log_sf
        offset += jnp.where(is_tail, residual, 0.0) * jnp.exp(log_ratio)
    return jnp.where(is_tail, offset, direct)


def _compute_student_log_sf(base: dist.Distribution, x: Array) -> Array:
    """Compute the log survival function of Student's t.

    It uses quadrature up to `_STUDENT_TAIL`, and Gauss's continued fraction for 2F1 above. Unlike
    `betainc`, both have a derivative in `df`.
    """
    df = base.df
    zero = jnp.zeros(())
    tail = jnp.where(x > _STUDENT_TAIL, x, _STUDENT_TAIL)
    half_df = df / 2
    denominator = jnp.ones(())
    for depth in range(2 * _FRACTION_DEPTH, 0, -1):
        numerator = depth / 2 * (half_df + (depth - 1) / 2)
        coefficient = numerator / ((half_df + depth - 1) * (half_df + depth))
        denominator = 1 + coefficient * df / tail**2 / denominator
    log_ratio = jnp.log((df + tail**2) / (df * tail * denominator))
    log_tail = compute_log_pdf(base, tail, zero) + log_ratio

    # The mass between x and `_STUDENT_TAIL`, integrated over asinh(x).
    lower_limit = jnp.arcsinh(jnp.where(x > _STUDENT_TAIL, 0.0, x))
    half_width = (math.asinh(_STUDENT_TAIL) - lower_limit) / 2

    def compute_integrand(node: Array) -> Array:
        point = lower_limit + half_width * (node + 1)
        return jnp.exp(compute_log_pdf(base, jnp.sinh(point), zero)) * jnp.cosh(point)

    integrand = jax.vmap(compute_integrand)(jnp.asarray(_STUDENT_NODES))
    mass = half_width * jnp.tensordot(_STUDENT_WEIGHTS, integrand, 1)
    return jnp.where(x > _STUDENT_TAIL, log_tail, jnp.log(mass + jnp.exp(log_tail)))


def _invert_student_log_sf(base: dist.Distribution, log_sf: Array) -> Array:
    """Invert by Newton's method in log1p(x), in which a polynomial tail is linear."""
    zero = jnp.zeros(())

    def take_newton_step(_: int, x: Array) -> Array:
        current_log_sf = _compute_student_log_sf(base, x)
        slope = jnp.exp(compute_log_pdf(base, x, zero) - current_log_sf) * (1 + x)
        return jnp.maximum(x + (1 + x) * jnp.expm1((current_log_sf - log_sf) / slope), 0.0)

    initial = jnp.sqrt(jnp.maximum(-2 * (log_sf + math.log(2)), 0.0))
    return jax.lax.fori_loop(0, _STUDENT_NEWTON_STEPS, take_newton_step, initial)


def compute_gamma_log_tail(concentration: Array, x: Array, is_upper: Array) -> Array:
    """Compute the log of the regularised upper or lower incomplete gamma, for finite `x > 0`."""
    a = jnp.asarray(concentration, x.dtype)
    direct = jnp.where(is_upper, special.gammaincc(a, x), special.gammainc(a, x))
    is_tail = direct < _GAMMA_TAIL
    # Each continued fraction gets a point at which it converges, so that gradients are finite.
    high = jnp.where(is_tail & is_upper, x, 2 * a + 50)
    low = jnp.where(is_tail & ~is_upper, x, a / 2)
    upper = high + 2 * _FRACTION_DEPTH + 1 - a
    lower = a + _FRACTION_DEPTH
    for depth in range(_FRACTION_DEPTH, 0, -1):
        upper = high + 2 * depth - 1 - a - depth * (depth - a) / upper
        numerator = -(a + depth // 2) if depth % 2 else depth // 2
        lower = a + depth - 1 + numerator * low / lower
    point = jnp.where(is_upper, high, low)
    log_tail = a * jnp.log(point) - point - special.gammaln(a)
    log_tail -= jnp.log(jnp.where(is_upper, upper, lower))
    return jnp.where(is_tail, log_tail, jnp.log(jnp.where(is_tail, 1.0, direct)))
