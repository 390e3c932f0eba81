"""NumPyro's NUTS on a log density, as a pure function."""

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.hmc import HMCState, hmc

from jaxcheck._src.numerics.optimize import LogDensity

MAX_DENSE_DIMENSION = 100  # up to this, the warm-up can estimate a full covariance matrix

_NUM_NUTS_CHAINS = 4


def sample_nuts(
    key: Array,
    log_density: LogDensity,
    points: Array,
    *,
    num_draws: int,
    target_acceptance: float = 0.9,
    num_warmup: int = 750,
    max_tree_depth: int = 10,
) -> tuple[Array, Array]:
    """Run four NUTS chains in sequence.

    Args:
        key: Random key.
        log_density: Log density of one point.
        points: Candidate initial points, which also set each coordinate's scale. The chains start
            from mutually distant rows, so that R-hat detects separate modes.
        num_draws: Total number of draws over all chains.
        target_acceptance: Acceptance probability to which the step size is adapted.
        num_warmup: Number of warm-up transitions of each chain.
        max_tree_depth: Base-2 logarithm of the largest number of leapfrog steps.

    Returns:
        Draws of shape `(4, num_draws // 4, dimension)`, and the fraction of divergent transitions.
    """
    scale = points.std(0)
    scale = jnp.where(scale > 0, scale, 1)

    def compute_potential(scaled_point: Array) -> Array:
        return -log_density(scaled_point * scale).astype(scaled_point.dtype)

    def run_chain(key_and_start: tuple[Array, Array]) -> tuple[Array, Array]:
        chain_key, start = key_and_start
        init_kernel, sample_kernel = hmc(compute_potential)
        initial_state = init_kernel(
            start,
            num_warmup,
            dense_mass=len(scale) <= MAX_DENSE_DIMENSION,
            target_accept_prob=target_acceptance,
            max_tree_depth=max_tree_depth,
            rng_key=chain_key,
        )

        def take_step(state: HMCState, _: None) -> tuple[HMCState, tuple[Array, Array]]:
            state = sample_kernel(state)
            return state, (state.z * scale, state.diverging)

        num_steps = num_warmup + num_draws // _NUM_NUTS_CHAINS
        _, (draws, is_divergent) = jax.lax.scan(take_step, initial_state, length=num_steps)
        return draws[num_warmup:], is_divergent[num_warmup:]

    chain_keys = jax.random.split(key, _NUM_NUTS_CHAINS)
    starts = _select_distant_points(points / scale)
    draws, is_divergent = jax.lax.map(run_chain, (chain_keys, starts))
    return draws, is_divergent.mean()


def _select_distant_points(points: Array) -> Array:
    """Select one row for each chain by farthest-point sampling."""
    selected_points = [points[0]]
    min_squared_distances = jnp.full(len(points), jnp.inf, points.dtype)
    while len(selected_points) < _NUM_NUTS_CHAINS:
        squared_distances = ((points - selected_points[-1]) ** 2).sum(1)
        min_squared_distances = jnp.minimum(min_squared_distances, squared_distances)
        selected_points.append(points[min_squared_distances.argmax()])
    return jnp.stack(selected_points)
