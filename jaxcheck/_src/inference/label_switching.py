"""Selection of the chains that label a mixture's components consistently."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.core.draws import Draws
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Quantity, is_permutation_invariant
from jaxcheck._src.core.types import Params, is_traced
from jaxcheck._src.numerics.control_flow import map_draws
from jaxcheck._src.numerics.mcmc_diagnostics import MAX_RHAT, split_rhat
from jaxcheck._src.runtime.compilation import run_compiled

_MAX_LIKELIHOOD_TERMS = 32  # whose R-hat is computed, in addition to that of the sum
_CHUNK_SIZE = 256  # draws


def select_consistent_chains(draws: Draws, model: Model, quantity: Quantity) -> Draws:
    """Select the chains that order a mixture's components as the first chain does.

    Chains with different orders appear unmixed, although they agree on the pointwise log
    likelihood. `draws` is returned unchanged unless all chains agree on it and `quantity` is
    invariant to the order.
    """
    if not is_permutation_invariant(model, quantity) or model.log_likelihood is None:
        return draws
    if is_traced((draws, model)) or draws.shape[0] == 1:
        return draws
    matches_first, is_likelihood_mixed = run_compiled(_compare_chains, model, draws)
    if is_traced(matches_first) or matches_first.all() or not is_likelihood_mixed:
        return draws
    chain_mask = np.asarray(matches_first)
    return draws._replace(values={name: x[chain_mask] for name, x in draws.values.items()})


def _compare_chains(model: Model, draws: Draws) -> tuple[Array, Array]:
    """Return which chains have mixed with the first, and whether all have in log likelihood."""

    def compute_log_likelihood_terms(params: Params) -> Array:
        pointwise = model.pointwise_log_likelihood(model.y, params)
        terms = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(pointwise)])
        thinning = math.ceil(len(terms) / _MAX_LIKELIHOOD_TERMS)
        return jnp.append(terms[::thinning], terms.sum())

    values = model.drop_discrete_latents(draws.values)
    pooled_values = draws._replace(values=values).pool_chains()
    terms = map_draws(compute_log_likelihood_terms, pooled_values, chunk_size=_CHUNK_SIZE)

    def matches_first_chain(chain: Params) -> Array:
        rhats = [split_rhat(jnp.stack([values[name][0], x])) for name, x in chain.items()]
        return ~jnp.stack([(rhat > MAX_RHAT).any() for rhat in rhats]).any()

    is_likelihood_mixed = ~(split_rhat(terms.reshape(*draws.shape, -1)) > MAX_RHAT).any()
    return jax.vmap(matches_first_chain)(values).at[0].set(True), is_likelihood_mixed
