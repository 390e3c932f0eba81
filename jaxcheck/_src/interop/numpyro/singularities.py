"""Finite gradients and bijections for models with infinite parameters or bounds.

With an exposure of 0, `concentration / mean` or `log(mean)` is infinite. The density of such a row
is constant, but the chain rule multiplies its zero gradient by an infinite derivative.
"""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from jaxcheck._src.compat.jaxpr import Jaxpr, JaxprEqn, bind_equation, to_shape_dtype
from jaxcheck._src.compat.numpyro import Site, get_stored_attributes
from jaxcheck._src.core.types import is_traced
from jaxcheck._src.interop.numpyro.distributions import iterate_layers
from jaxcheck._src.rewrites.interpreter import Substitution, call_rewritten

# By primitive: the values of its last operand at which its derivative is infinite.
_SINGULAR_POINTS = {"div": (0.0, np.inf), "log": (0.0,), "log1p": (-1.0,), "exp": (np.inf,)}

# By parameter name: the finite values at which a log mass has an infinite derivative.
_SINGULAR_PARAMETER_VALUES = {
    "rate": (0,),
    "concentration": (0,),
    "probs": (0,),
    "gate": (0, 1),
    "logits": (),
    "gate_logits": (),
}


def has_singular_parameter(distributions: Iterable[dist.Distribution]) -> bool:
    """Return whether a discrete distribution has a parameter that is infinite or singular."""
    layers = (layer for distribution in distributions for layer in iterate_layers(distribution))
    for layer in layers:
        attributes = get_stored_attributes(layer)
        if not getattr(layer.support, "is_discrete", False) and "gate" not in attributes:
            continue
        for name in attributes.keys() & _SINGULAR_PARAMETER_VALUES.keys():
            value = np.asarray(attributes[name], float)
            singular_values = _SINGULAR_PARAMETER_VALUES[name]
            if np.isinf(value).any() or any((value == x).any() for x in singular_values):
                return True
    return False


def _evaluate_guarded(eqn: JaxprEqn, *operands: Array) -> Array:
    """Evaluate an equation, with a derivative of 0 at its singular points."""
    points = _SINGULAR_POINTS[eqn.primitive.name]
    is_singular = functools.reduce(jnp.logical_or, (operands[-1] == x for x in points))
    regular = bind_equation(eqn, [*operands[:-1], jnp.where(is_singular, 1, operands[-1])])
    singular = bind_equation(eqn, list(jax.lax.stop_gradient(operands)))
    return jnp.where(is_singular, singular, regular)


def _select_substitutions(jaxpr: Jaxpr) -> dict[int, Substitution]:
    return {
        index: (functools.partial(_evaluate_guarded, eqn), eqn.invars)
        for index, eqn in enumerate(jaxpr.eqns)
        if eqn.primitive.name in _SINGULAR_POINTS
        and to_shape_dtype(eqn.outvars[0].aval).dtype.kind == "f"
    }


def guard_gradient[T](fn: Callable[[], T]) -> T:
    """Call `fn` so that no derivative of a quotient, logarithm or exponential is infinite."""
    return call_rewritten(_select_substitutions, frozenset(_SINGULAR_POINTS), fn)


class _ExtendedInterval(constraints.interval):
    """An interval whose bounds may be infinite, element by element."""


class _ExtendedIntervalTransform(Transform):
    """NumPyro's bijection for the bounds that are finite: sigmoid, exponential or identity."""

    domain = constraints.real

    def __init__(self, low: Array, high: Array) -> None:
        self.low = low
        self.high = high

    @property
    def codomain(self) -> _ExtendedInterval:
        return _ExtendedInterval(self.low, self.high)

    def _get_finite_bounds(self) -> tuple[Array, Array]:
        low = jnp.where(jnp.isinf(self.low), 0.0, self.low)
        return low, jnp.where(jnp.isinf(self.high), low + 1, self.high)

    def _select_by_bounds(self, both: Array, lower: Array, upper: Array, neither: Array) -> Array:
        has_high = jnp.isfinite(self.high)
        with_low = jnp.where(has_high, both, lower)
        return jnp.where(jnp.isfinite(self.low), with_low, jnp.where(has_high, upper, neither))

    def __call__(self, x: Array) -> Array:
        low, high = self._get_finite_bounds()
        is_one_sided = jnp.isfinite(self.low) != jnp.isfinite(self.high)
        distance = jnp.exp(jnp.where(is_one_sided, x, 0))
        bounded = dist.transforms.SigmoidTransform()(x) * (high - low) + low
        return self._select_by_bounds(bounded, low + distance, high - distance, x)

    def _inverse(self, y: Array) -> Array:
        low, high = self._get_finite_bounds()
        log_above = jnp.log(jnp.where(jnp.isfinite(self.low), y - low, 1))
        log_below = jnp.log(jnp.where(jnp.isfinite(self.high), high - y, 1))
        return self._select_by_bounds(log_above - log_below, log_above, log_below, y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        low, high = self._get_finite_bounds()
        log_width = jnp.log(jnp.where(high > low, high - low, 1))
        bounded = log_width - jax.nn.softplus(x) - jax.nn.softplus(-x)
        return self._select_by_bounds(bounded, x, x, jnp.zeros_like(x))

    def tree_flatten(self) -> tuple:
        return (self.low, self.high), (("low", "high"), {})


@biject_to.register(_ExtendedInterval)
def _create_transform(constraint: _ExtendedInterval) -> Transform:
    return _ExtendedIntervalTransform(constraint.lower_bound, constraint.upper_bound)


def _get_interval_bounds(
    support: constraints.Constraint,
) -> tuple[ArrayLike | None, ArrayLike | None] | None:
    if not isinstance(
        support, constraints.interval | constraints.greater_than | constraints.less_than
    ):
        return None
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


def has_infinite_bound(support: constraints.Constraint) -> bool:
    """Return whether a continuous support has a bound that is infinite or traced."""
    bounds = _get_interval_bounds(getattr(support, "base_constraint", support)) or ()
    return any(is_traced(x) or np.isinf(np.asarray(x)).any() for x in bounds if x is not None)


def extend_support(support: constraints.Constraint) -> constraints.Constraint:
    """Convert a support to an equal constraint whose `biject_to` accepts infinite bounds."""
    if isinstance(support, constraints.independent):
        inner = extend_support(support.base_constraint)
        return constraints.independent(inner, support.reinterpreted_batch_ndims)
    low = getattr(support, "lower_bound", -np.inf)
    return _ExtendedInterval(low, getattr(support, "upper_bound", np.inf))


def extend_site_support(site: Site) -> Site:
    """Convert a latent site with an infinite bound to one that NumPyro can initialise."""
    if site["type"] != "sample" or site["is_observed"]:
        return site
    distribution = site["fn"]
    if not has_infinite_bound(distribution.support):
        return site
    shapes = distribution.batch_shape, distribution.event_shape
    return site | {"fn": dist.ImproperUniform(extend_support(distribution.support), *shapes)}
