"""Simulation of replicated datasets and of their test quantities."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.conversion import as_data
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Quantity
from jaxcheck._src.core.types import Data, Params, as_float, is_discrete
from jaxcheck._src.rewrites.samplers import simulate_with_validity, substitute_samplers
from jaxcheck._src.simulation.context import evaluate_members, stack_values


def simulate(
    key: Array, model: Model, params: Params, *, redraw: bool = True
) -> tuple[Data, Params, Array | bool]:
    """Simulate one dataset from the model at one draw of the parameters.

    Args:
        key: A random key.
        model: The model to simulate from.
        params: One value of each parameter.
        redraw: Whether to draw the sites in `from_numpyro(..., redraw=)` again from their prior.

    Returns:
        The dataset, the parameters including any redrawn sites, and whether the simulation is
        valid. It is invalid if a parameter is NaN or is found to be outside its domain, or if a
        count overflowed.

    Raises:
        ValueError: If the simulated dataset is not shaped like the observed data.

    Examples:
        >>> import jax
        >>> import jaxcheck
        >>> def simulate_data(key, params):
        ...     return params["mu"] + jax.random.normal(key, (3,))
        >>> model = jaxcheck.Model([0.1, -0.4, 1.2], simulate_data)
        >>> y, params, is_valid = jaxcheck.kernels.simulate(jax.random.key(0), model, {"mu": 1.0})
        >>> y.shape, bool(is_valid)
        ((3,), True)
    """

    def draw_dataset(key: Array) -> tuple[Data, Params]:
        y, used_params = model.backend.replicate(key, model, params, redraw=redraw)
        redrawn = {name: x for name, x in used_params.items() if x is not params.get(name)}
        return as_data(y, "simulate's result"), redrawn

    is_valid: Array | bool = True
    if model.backend.kinds:  # the backend validates the parameters of its distributions
        y, redrawn = substitute_samplers(draw_dataset, key)
    else:
        masks = jax.tree.leaves(model.mask)
        (y, redrawn), is_valid = simulate_with_validity(draw_dataset, key, masks)
    params = {**params, **redrawn}
    model.validate_shape(y, "simulate's result")
    is_valid &= model.backend.has_valid_parameters(y, params, *model.inputs)
    for value in params.values():  # a discrete sampler turns NaN into an ordinary integer
        is_valid &= ~jnp.isnan(value).any()
    for is_in_range in _check_count_ranges(model, y):
        is_valid &= is_in_range
    return y, params, is_valid


def _check_count_ranges(model: Model, y: Data) -> Iterator[Array]:
    """Yield whether no unmasked value overflowed, for each response that may contain counts.

    A discrete sampler that overflows returns the largest integer, which a model in plain JAX may
    have cast to a float.
    """
    for name, values in model.index_by_response(y).items():
        may_be_cast = not is_discrete(values) and not model.backend.kinds
        if may_be_cast or values.dtype in (jnp.int32, jnp.int64):
            integer_dtype = jnp.result_type(int) if may_be_cast else values.dtype
            mask = model.index_by_response(model.mask).get(name)
            unmasked_values = values if mask is None else jnp.where(mask, values, 0)
            yield as_float(unmasked_values).max() != float(jnp.iinfo(integer_dtype).max)


def replicate(key: Array, model: Model, quantity: Quantity, params: Params) -> Array:
    """Simulate one dataset and evaluate a test quantity on it.

    Args:
        key: A random key.
        model: The model to simulate from.
        quantity: A `Statistic` or a `Discrepancy`.
        params: One value of each parameter.

    Returns:
        The value of the quantity as a float scalar, or NaN if the simulation is invalid.

    Raises:
        TypeError: If JAX cannot trace the quantity.
        ValueError: If the simulated dataset has the wrong shape, or the quantity is not a scalar.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxcheck
        >>> def simulate_data(key, params):
        ...     return params["mu"] + 0.01 * jax.random.normal(key, (3,))
        >>> model = jaxcheck.Model([0.1, -0.4, 1.2], simulate_data)
        >>> mean = jaxcheck.Statistic(jnp.mean)
        >>> round(float(jaxcheck.kernels.replicate(jax.random.key(0), model, mean, {"mu": 5.0})), 1)
        5.0
    """
    _, _, value = simulate_and_evaluate(key, model, quantity, params)
    return value


def simulate_and_evaluate(
    key: Array, model: Model, quantity: Quantity, params: Params
) -> tuple[Data, list[Array], Array]:
    """Return a replicate, the value of each member of `quantity`, and the result of `replicate`."""
    y, params, is_valid = simulate(key, model, params)
    member_values = evaluate_members(quantity, model, y, params)
    value = jnp.where(is_valid, as_float(stack_values(quantity, member_values)), jnp.nan)
    return y, member_values, value
