"""The work that the datasets of a calibration run share.

The sampling density p(t | θ) does not depend on the observed data, so one estimate serves every
dataset. It must be accurate over the joint distribution of t and θ in the run, so it is fitted to
datasets from the run's generator and to draws from their posteriors.
"""

import functools
from collections.abc import Callable

import jax
from jax import Array

from jaxcheck._src.core.draws import get_first_draw
from jaxcheck._src.core.quantities import Discrepancy
from jaxcheck._src.core.types import Data, Params
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.partial.density.base import SharedDensity
from jaxcheck._src.methods.partial.density.binned import fit_binned_density
from jaxcheck._src.methods.partial.density.discrepancy import fit_simulated_density
from jaxcheck._src.methods.partial.density.likelihood import SamplingModel
from jaxcheck._src.methods.partial.multimodality import has_competing_mode
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.random import RandomStream

# The datasets that determine the range of a statistic: their total size, and their number.
_TOTAL_ELEMENTS = 2**24
_MIN_DATASETS = 2**14
_MAX_DATASETS = 2**17

_NUM_DISCREPANCY_DRAWS = 2**13  # values of θ at which a discrepancy is simulated
_DISCREPANCY_SIMULATION_FACTOR = 4  # its replicates, as a multiple of the number of datasets
_NUM_PILOT_FIT_DRAWS = 200

_NUM_SEARCHED_DATASETS = 32
_NUM_SEARCH_DRAWS = 64  # posterior draws of each searched dataset


def fit_shared_density(context: CheckContext, draw_data: Callable[[Array], Data]) -> SharedDensity:
    """Fit the density of the test quantity for the datasets `draw_data(key)`."""
    draw_posterior = functools.partial(_draw_pilot_posterior, context)
    example_key = context.make_keys(RandomStream.STARTS, 1)[0]
    example_params = get_first_draw(draw_posterior(example_key, context.model.y, 2))
    sampling_model = SamplingModel(context.model, context.quantity, example_params)
    simulator = ReplicateSimulator(context, example_params)
    sampling_model.validate_size()
    num_datasets = min(max(_TOTAL_ELEMENTS // context.model.size, _MIN_DATASETS), _MAX_DATASETS)
    if not isinstance(context.quantity, Discrepancy):
        keys = context.make_keys(RandomStream.DENSITY, num_datasets + 1)
        return fit_binned_density(
            keys, sampling_model, simulator.map_memory_intensive, draw_data, draw_posterior
        )

    def draw_theta(key: Array) -> Array:
        data_key, fit_key = jax.random.split(key)
        params = get_first_draw(draw_posterior(fit_key, draw_data(data_key), 1))
        return sampling_model.space.unconstrain(params)[sampling_model.theta_indices]

    keys = context.make_keys(RandomStream.DENSITY, _NUM_DISCREPANCY_DRAWS + 1)
    theta = simulator.map_memory_intensive(draw_theta, keys[1:])
    num_repeats = _DISCREPANCY_SIMULATION_FACTOR * num_datasets // _NUM_DISCREPANCY_DRAWS
    return fit_simulated_density(keys[0], sampling_model, simulator.map, theta, num_repeats)


def has_competing_mode_in_run(context: CheckContext, draw_data: Callable[[Array], Data]) -> Array:
    """Return whether the statistic suppresses a mode in any of a few datasets `draw_data(key)`.

    A search costs more than a p-value, so the result for these datasets applies to the whole run.
    """

    def search_dataset(key: Array) -> Array:
        data_key, fit_key, search_key = jax.random.split(key, 3)
        y = draw_data(data_key)
        dataset_context = context.for_model(search_key, context.model.with_data(y))
        draws = _draw_pilot_posterior(context, fit_key, y, _NUM_SEARCH_DRAWS)
        sampling_model = SamplingModel(
            dataset_context.model, dataset_context.quantity, get_first_draw(draws)
        )
        simulator = ReplicateSimulator(dataset_context, get_first_draw(draws))
        points = jax.vmap(sampling_model.space.unconstrain)(draws)
        return has_competing_mode(dataset_context, simulator, sampling_model, points)

    keys = context.make_keys(RandomStream.DIAGNOSTICS, _NUM_SEARCHED_DATASETS)
    return jax.lax.map(search_dataset, keys).any()


def _draw_pilot_posterior(context: CheckContext, key: Array, y: Data, num_draws: int) -> Params:
    """Draw from an approximate posterior of `y`.

    The draws only select design points, so the fastest engine is used and its diagnostics are
    ignored.
    """
    pilot_context = context.for_model(
        key, context.model.with_data(y), num_draws=_NUM_PILOT_FIT_DRAWS, engines=context.engines[:1]
    )
    pilot_context = pilot_context.with_posterior(skips_search=True)
    return pilot_context.complete_draws(pilot_context.select_draws(num_draws))
