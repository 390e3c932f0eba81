r"""The partial posterior predictive p-value (Bayarri and Berger 2000).

The partial posterior removes the information in the observed value t = T(y) from the posterior:

    π(θ | y \ t) ∝ π(θ) p(y | θ) / p(t | θ),    p = ∫ P(T ≥ t | θ) π(θ | y \ t) dθ.

For a statistic, p is asymptotically uniform under the model. It is estimated by the fraction of
replicates in the tail, simulated at draws from the partial posterior. That distribution can lie
many posterior standard deviations from the posterior, so posterior draws only initialise the
sampler.
"""

from jax import Array

from jaxcheck._src.core.draws import get_first_draw
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Params
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.partial.adaptive_hmc import compute_learned_tails
from jaxcheck._src.methods.partial.importance import compute_weighted_tails
from jaxcheck._src.methods.partial.pilot import simulate_posterior_replicates
from jaxcheck._src.methods.simulator import ReplicateSimulator
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import Reference, Tails


def compute_partial_tails(context: CheckContext) -> Tails:
    """Compute the tail probabilities of the test quantity under the partial posterior."""
    if context.is_batched:
        return compute_weighted_tails(context)
    pilot = simulate_posterior_replicates(context)
    simulator = ReplicateSimulator(context, get_first_draw(pilot.draws))
    if context.quantity.log_density is not None:
        tails = compute_weighted_tails(context)
    else:
        tails = compute_learned_tails(context, simulator, pilot)
        tails = simulator.finalize_tails(tails, pilot.observed)
        # The posterior draws only initialise the chains, so their divergences matter only if the
        # result is a bound computed from those draws.
        ignored_status = flag_status(~tails.is_bound, Status.DIVERGENT)
        tails = tails.with_status(context.get_posterior_status() & ~ignored_status)
    is_constant = (simulator.compare(pilot.replicated, pilot.observed) == 0).all()
    tails = tails.with_status(flag_status(is_constant, Status.ALL_TIED))
    assert tails.draws is not None
    return tails._replace(
        rho=pilot.estimate_rho(), reference=_simulate_reference(context, simulator, tails.draws)
    )


def _simulate_reference(
    context: CheckContext, simulator: ReplicateSimulator, draws: Params
) -> Reference:
    """Simulate one replicate at each partial posterior draw. NaN draws give NaN replicates."""

    def simulate_pair(key: Array, params: Params) -> Reference:
        return Reference(simulator.evaluate_observed(params), simulator.draw_replicate(key, params))

    num_draws = len(next(iter(draws.values())))
    keys = context.make_keys(RandomStream.REFERENCE, num_draws)
    return simulator.map(simulate_pair, keys, draws).thin()
