"""The size of a model, from shapes alone, for `Method.validate_limits`.

The module that has a limit also tests it while tracing, because a plain `Model` need not state
the shapes of its parameters.
"""

import math

import jax
import jax.numpy as jnp

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.transforms import UnconstrainedSpace


def get_unconstrained_sizes(model: Model) -> dict[str, int]:
    """Return each parameter's number of unconstrained coordinates; empty if they are unknown."""
    shapes = model.get_parameter_shapes() or {}
    sizes: dict[str, int] = {}

    def record_sizes() -> None:
        space = UnconstrainedSpace(model, {name: jnp.ones(shape) for name, shape in shapes.items()})
        sizes.update({name: math.prod(shape) for name, shape in space.shapes.items()})

    try:
        jax.eval_shape(record_sizes)
    except ValueError:  # no continuous parameters or no supports: the method reports that itself
        return {}
    return sizes


def get_unconstrained_dimension(model: Model) -> int:
    """Return the total number of unconstrained coordinates; 0 if it is unknown."""
    return sum(get_unconstrained_sizes(model).values())
