"""P-values from replicates at given parameters, or at draws from the prior or the posterior."""

import math

import jax

from jaxcheck._src.core.draws import as_single_draw, get_first_draw
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.types import Params
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import Tails


class ClassicMethod(Method):
    """P(T(y_rep) >= T(y) | θ₀) at given parameters θ₀. It is uniform if θ₀ is true."""

    name = "classic"
    title = "Classical check at given parameters"
    accepts_params = True
    supports_bundles = True

    def needs_posterior(self, model: Model) -> bool:
        return False

    def compute_tails(self, context: CheckContext) -> Tails:
        try:
            params = as_single_draw(context.model, context.params or {}, "params")
            simulator = ReplicateSimulator(context, params)
        except KeyError as error:
            error.add_note("method='classic' takes the value of every parameter from params={...}.")
            raise
        return simulator.estimate_at_params(params)


class PriorMethod(Method):
    """The tail probability averaged over the prior.

    For a statistic it is uniform over the prior predictive distribution.
    """

    name = "prior"
    title = "Prior predictive check"
    supports_bundles = True

    def needs_posterior(self, model: Model) -> bool:
        return False

    def compute_tails(self, context: CheckContext) -> Tails:
        draw_prior = context.model.draw_prior
        example = draw_prior(context.make_keys(RandomStream.STARTS, 1)[0])
        return ReplicateSimulator(context, example).estimate_from_independent_draws(draw_prior)


class PosteriorMethod(Method):
    """The tail probability averaged over the posterior. It uses the data twice."""

    name = "posterior"
    title = "Posterior predictive check"
    is_conservative = True
    supports_bundles = True
    conditions_on_discrete_latents = True
    reports_posterior_result = False
    cpu_batch_size = None

    def compute_tails(self, context: CheckContext) -> Tails:
        return compute_posterior_tails(context)


class SampledMethod(Method):
    """The tail probability at one posterior draw. It is uniform over the prior predictive.

    The draw is part of the definition, so the standard error is conditional on it.
    """

    name = "sampled"
    title = "Sampled posterior check"
    supports_bundles = True
    supports_abc = False
    conditions_on_discrete_latents = True

    def compute_tails(self, context: CheckContext) -> Tails:
        params = _select_random_draw(context)
        tails = ReplicateSimulator(context, params).estimate_at_params(params)
        return tails.with_status(context.get_posterior_status())


def compute_posterior_tails(context: CheckContext) -> Tails:
    """Average the tail probabilities over whichever posterior the context has."""
    if context.weighted_draws is not None:
        simulator = ReplicateSimulator(context, get_first_draw(context.weighted_draws.values))
        return simulator.estimate_from_weighted_draws(context.weighted_draws)
    if context.posterior is not None:
        simulator = ReplicateSimulator(context, get_first_draw(context.posterior.pool_chains()))
        return simulator.estimate_from_chains(context.posterior)
    draws = context.draw_exact(context.key, context.num_draws)
    simulator = ReplicateSimulator(context, get_first_draw(draws))
    return simulator.estimate_from_independent_draws(lambda _key, params: params, draws)


def _select_random_draw(context: CheckContext) -> Params:
    key = jax.random.fold_in(context.dataset_key, RandomStream.PARAMETERS)
    if context.weighted_draws is not None:
        quantile = jax.random.uniform(key, (1,), context.weighted_draws.weights.dtype)
        return get_first_draw(context.weighted_draws.select_quantiles(quantile))
    if context.posterior is None:
        return get_first_draw(context.draw_exact(context.dataset_key, 1))
    index = jax.random.randint(key, (), 0, math.prod(context.posterior.shape))
    return {name: x[index] for name, x in context.posterior.pool_chains().items()}
