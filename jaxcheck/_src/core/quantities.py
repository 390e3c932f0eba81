"""Test quantities: a statistic of the data, or a discrepancy between data and parameters."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import PyTree

_STATS_MODULE_PREFIX = "jaxcheck._src.stats."


@dataclass(frozen=True)
class Statistic:
    """A test statistic T(y): a scalar function of the data alone.

    Either function receives a `Context` if it has a parameter named `context`.

    Args:
        fn: `(y)` -> a scalar. JAX must be able to trace it.
        log_density: `(t, params)` -> the log density, or log mass, of the statistic at `t` given
            the parameters. It may omit only terms that depend on neither `t` nor `params`. If it
            is None, `method="partial"` estimates the density from simulations.

    Examples:
        The mean of four observations from Normal(mu, 1) has standard deviation 0.5.

        >>> import jax.numpy as jnp
        >>> from jax.scipy.stats import norm
        >>> import jaxcheck
        >>> mean = jaxcheck.Statistic(jnp.mean, lambda t, params: norm.logpdf(t, params["mu"], 0.5))
        >>> float(mean.fn(jnp.array([1.0, 2.0, 3.0, 6.0])))
        3.0
    """

    fn: Callable[..., PyTree]
    log_density: Callable[..., PyTree] | None = None


@dataclass(frozen=True)
class Discrepancy:
    """A discrepancy T(y, θ): a scalar function of the data and the parameters.

    Either function receives a `Context` if it has a parameter named `context`. The partial
    posterior depends on the scale on which a discrepancy is written; jaxcheck uses that of `fn`.

    Args:
        fn: `(y, params)` -> a scalar. JAX must be able to trace it.
        log_density: `(t, params)` -> the log density, or log mass, of the discrepancy at `t` given
            the parameters. It may omit only terms that depend on neither `t` nor `params`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxcheck
        >>> max_residual = jaxcheck.Discrepancy(lambda y, params: jnp.abs(y - params["mu"]).max())
        >>> float(max_residual.fn(jnp.array([1.0, 4.0]), {"mu": 2.0}))
        2.0
    """

    fn: Callable[..., PyTree]
    log_density: Callable[..., PyTree] | None = None


@dataclass(frozen=True)
class ResidualDiscrepancy(Discrepancy):
    """A discrepancy that depends on the parameters only through the response's distribution."""


@dataclass(frozen=True)
class Bundle:
    """Test quantities evaluated on the same replicates, with their values along a last axis."""

    members: tuple[Statistic | Discrepancy, ...]
    log_density: None = None


Quantity = Statistic | Discrepancy | Bundle


def get_members(quantity: Quantity) -> tuple[Statistic | Discrepancy, ...]:
    """Return the members of a bundle, or any other quantity as a tuple of one."""
    return quantity.members if isinstance(quantity, Bundle) else (quantity,)


def is_permutation_invariant(model: Model, quantity: Quantity) -> bool:
    """Return whether `model` is a mixture whose label switching cannot affect the check."""
    is_invariant = all(
        isinstance(member, Statistic | ResidualDiscrepancy) for member in get_members(quantity)
    )
    return is_invariant and model.backend.is_mixture and not model.backend.redrawn


def is_builtin_statistic(quantity: Statistic | Discrepancy) -> bool:
    """Return whether a factory of `jaxcheck.stats` created the quantity."""
    return _is_defined_in_stats(quantity.fn)


def as_quantity(statistic: object) -> Statistic | Discrepancy:
    """Wrap a bare function in a `Statistic`, and return a test quantity unchanged."""
    if isinstance(statistic, Statistic | Discrepancy):
        return statistic
    if inspect.isfunction(statistic) and _is_defined_in_stats(statistic):
        raise TypeError(
            f"statistic is the factory stats.{statistic.__name__}; "
            f"call it to create the statistic: stats.{statistic.__name__}()"
        )
    if not callable(statistic):
        raise TypeError(f"statistic must be a function of the data, not {statistic!r}")
    return Statistic(statistic)


def _is_defined_in_stats(fn: object) -> bool:
    return str(getattr(fn, "__module__", "")).startswith(_STATS_MODULE_PREFIX)
