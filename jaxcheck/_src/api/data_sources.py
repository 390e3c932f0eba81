"""The sources of a calibration run's datasets."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from jax import Array
from jax.tree_util import Partial

from jaxcheck._src.core.conversion import as_data
from jaxcheck._src.core.draws import as_single_draw
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import Data, Params
from jaxcheck._src.methods.options import ParamsLike
from jaxcheck._src.simulation.replicates import simulate

DataSourceLike = Model | ParamsLike | Callable[[Array], object] | None


class SimulatedDataset(NamedTuple):
    """A dataset, whether its parameters were valid, and those parameters if they are known."""

    y: Data
    is_valid: Array | bool
    params: Params


def make_data_source(model: Model, data_from: DataSourceLike) -> Partial:
    """Convert the option `data_from` to a pytree function from a key to a `SimulatedDataset`."""
    if data_from is None:
        return Partial(_simulate_from_model, model, None)
    if isinstance(data_from, Model):
        return Partial(_simulate_from_model, data_from, None)
    if isinstance(data_from, Mapping):
        params = as_single_draw(model, data_from, "data_from")
        redrawn = model.backend.redrawn
        if 0 < len(params.keys() & redrawn) < len(redrawn):
            raise ValueError(f"data_from must give all of the redrawn sites {redrawn}, or none")
        return Partial(_simulate_from_model, model, params)
    if not callable(data_from):
        raise TypeError(
            "data_from must be a dict of parameters, a Model or a function key -> y, "
            f"not {type(data_from).__name__}"
        )
    draw_data = data_from if isinstance(data_from, Partial) else Partial(data_from)
    return Partial(_simulate_from_function, draw_data)


def _simulate_from_function(draw_data: Callable[[Array], object], key: Array) -> SimulatedDataset:
    return SimulatedDataset(as_data(draw_data(key), "data_from's result"), True, {})


def _simulate_from_model(model: Model, params: Params | None, key: Array) -> SimulatedDataset:
    if params is None:
        prior_key, key = jax.random.split(key)
        params = model.draw_prior(prior_key)
    # Redrawn sites that the user gave stay fixed, and a prior draw already has new values of them.
    lacks_redrawn_sites = not params.keys() >= set(model.backend.redrawn)
    y, params, is_valid = simulate(key, model, params, redraw=lacks_redrawn_sites)
    return SimulatedDataset(y, is_valid, params)
