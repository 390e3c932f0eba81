"""Transformation of draws from the unconstrained scale, on which BlackJAX returns them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxcheck._src.core.conversion import as_array
from jaxcheck._src.core.draws import Draws, as_chains
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.transforms import UnconstrainedSpace
from jaxcheck._src.core.types import Params, as_float
from jaxcheck._src.runtime.compilation import run_compiled


def constrain_draws(model: Model, draws: object) -> Params:
    """Map a dict of unconstrained draws to parameters shaped (chains, draws, ...)."""
    if not isinstance(draws, Mapping):
        raise TypeError(f"the draws must be a dict by parameter, not {type(draws).__name__}")
    unconstrained = {name: as_float(as_array(x, name)) for name, x in draws.items()}
    return run_compiled(_constrain_chains, model, unconstrained)


def _constrain_chains(model: Model, unconstrained: Params) -> Params:
    shapes = model.get_parameter_shapes() or model.require("shapes")
    example = {name: jnp.ones(shape) for name, shape in shapes.items()}
    omitted_names = [name for name in model.backend.redrawn if name not in unconstrained]
    omitted = {name: example.pop(name) for name in omitted_names}
    space = UnconstrainedSpace(model, example, fixed=omitted)

    def constrain_position(position: Array) -> Params:
        params, _ = space.constrain(position)
        return params

    chains = Draws(as_chains(model.replace(shapes=space.shapes), unconstrained, "posterior"))
    blocks = [chains.values[name].reshape(*chains.shape, -1) for name in space.shapes]
    return jax.vmap(jax.vmap(constrain_position))(jnp.concatenate(blocks, -1))
