"""Values for the redrawn sites that the user's draws leave out."""

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.hmc import hmc

from jaxcheck._src.core.device_config import get_chunk_size
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.transforms import UnconstrainedSpace
from jaxcheck._src.core.types import Params
from jaxcheck._src.numerics.control_flow import map_draws

_WARMUP_STEPS = 100

_SAMPLING_STEPS = 30

_LEAPFROG_STEPS = 8


def complete_from_prior(model: Model, draws: Params) -> Params:
    """Add a draw of each redrawn site from its distribution given the other parameters."""
    keys = _make_keys(draws)
    return jax.vmap(lambda key, x: model.backend.redraw(key, x, *model.inputs))(keys, draws)


def complete_from_posterior(model: Model, draws: Params) -> tuple[Params, Array]:
    """Add a draw of each redrawn site from its posterior given the other parameters, by HMC.

    Returns:
        The completed draws, and whether the chains' log density has stopped rising.
    """

    def run_chain(key: Array, params: Params) -> tuple[Params, Array]:
        start = {name: params.pop(name) for name in model.backend.redrawn}
        space = UnconstrainedSpace(model, start, fixed=params)
        initialize, transition = hmc(lambda x: -space.compute_log_posterior(x), algo="HMC")
        state = initialize(
            space.unconstrain(start),
            _WARMUP_STEPS,
            num_steps=_LEAPFROG_STEPS,
            trajectory_length=None,
            rng_key=key,
        )
        state, energies = jax.lax.scan(
            lambda state, _: (transition(state), state.potential_energy),
            state,
            length=_WARMUP_STEPS + _SAMPLING_STEPS,
        )
        return params | space.constrain(state.z)[0], energies[-2 * _SAMPLING_STEPS] - energies[-1]

    keys = jax.vmap(jax.random.fold_in, (0, None))(_make_keys(draws), 1)
    starts = complete_from_prior(model, draws)
    completed, gains = map_draws(run_chain, keys, starts, chunk_size=get_chunk_size(model.size))
    rising_fraction = jnp.mean(gains > 0)
    return completed, rising_fraction < 0.5 + 2 / len(gains) ** 0.5


def _make_keys(draws: Params) -> Array:
    return jax.random.split(jax.random.key(0), len(next(iter(draws.values()))))
