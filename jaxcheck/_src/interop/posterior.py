"""Import of posterior draws from NumPyro, BlackJAX, ArviZ or a dict."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.infer import MCMC
from numpyro.infer.svi import SVIRunResult

from jaxcheck._src.core.conversion import as_array
from jaxcheck._src.core.draws import Draws, as_chains
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Params, as_float, get_namespace, is_discrete, is_traced
from jaxcheck._src.interop.numpyro.svi import draw_from_guide
from jaxcheck._src.interop.unconstrained import constrain_draws
from jaxcheck._src.numerics.importance import pareto_smooth
from jaxcheck._src.numerics.mcmc_diagnostics import MAX_DIVERGENT_FRACTION
from jaxcheck._src.validation.mixing import MIN_CHAIN_LENGTH, is_draw_axis_first

# Weighted draws need this sample size, and are flagged below this effective sample size.
_MIN_SAMPLE_SIZE = 100
# Lets exactly `_MIN_SAMPLE_SIZE` equal weights pass despite rounding.
_SAMPLE_SIZE_TOLERANCE = 1.01
_MAX_PARETO_K = 0.7
# The Pareto shape matters only if the largest weight exceeds this multiple of the mean.
_MAX_WEIGHT_RATIO = 10
# An SMC state targets the posterior if its tempering parameter is this close to 1.
_TEMPERING_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Posterior:
    """Wrap posterior draws with their weights and the options for reading them.

    Pass an instance as `posterior=` wherever draws are accepted. Weighted draws are resampled
    to equal weights; there must be at least 100 of them.

    Args:
        draws: A dict of arrays shaped (draws, ...) or (chains, draws, ...), or any other source
            that `check` accepts as `posterior`.
        weights: One weight per draw, on any scale. Keep the draws of a chain in order.
        log_weights: The logarithms of the weights, as an alternative to `weights`.
        unconstrained: Whether the draws are on the unconstrained scale of a sampler, as are
            BlackJAX's positions for NumPyro's `initialize_model`. By default they are read as
            constrained, and rejected if validation finds that they are not.
        validate: Whether to test that the draws are from this model's posterior for these data.
            Pass False for draws that deliberately are not, such as those of a fit to training
            data.

    Examples:
        >>> import numpy as np
        >>> import jaxcheck
        >>> rates = np.linspace(0.1, 5.0, 200)
        >>> posterior = jaxcheck.Posterior({"rate": rates}, log_weights=3 * np.log(rates) - rates)
        >>> posterior.log_weights.shape
        (200,)
    """

    draws: Any
    weights: ArrayLike | None = None
    log_weights: ArrayLike | None = None
    unconstrained: bool | None = None
    validate: bool = True


class SamplerOutput(NamedTuple):
    """A sampler's output in a common format.

    Attributes:
        posterior: The draws, as a dict, and their options.
        is_divergent: Whether each transition diverged.
        num_leading_axes: The number of chain and draw axes, if the sampler states it.
    """

    posterior: Posterior
    is_divergent: ArrayLike = False
    num_leading_axes: int | None = None


def read_sampler_output(model: Model, posterior: object) -> SamplerOutput:
    """Extract the draws, their weights and their divergences from a sampler's output."""
    if isinstance(posterior, Posterior):
        output = read_sampler_output(model, posterior.draws)
        options = {
            name: value
            for name, value in vars(posterior).items()
            if name != "draws" and value is not None
        }
        options["validate"] = posterior.validate and output.posterior.validate
        return output._replace(posterior=dataclasses.replace(output.posterior, **options))
    if isinstance(posterior, MCMC):
        return _read_mcmc(posterior)
    if hasattr(posterior, "posterior") or hasattr(posterior, "data_vars"):
        return _read_arviz(posterior)
    if isinstance(posterior, Mapping):
        return SamplerOutput(Posterior(posterior))
    if hasattr(posterior, "sampler_state"):  # BlackJAX's SMC with a tuned inner kernel
        return read_sampler_output(model, posterior.sampler_state)
    if hasattr(posterior, "particles"):
        return _read_particles(posterior)
    if hasattr(posterior, "position"):
        return SamplerOutput(Posterior(posterior.position))
    if isinstance(posterior, SVIRunResult) or callable(posterior):
        raise TypeError("for SVI, pass the pair posterior=(guide, svi_result)")
    if type(posterior) is tuple and len(posterior) == 2:
        return _read_pair(model, posterior)
    raise TypeError(
        "posterior must be a NumPyro MCMC, a pair (guide, SVI result), a dict of draws, a "
        f"jaxcheck.Posterior, BlackJAX states or an ArviZ tree, not {type(posterior).__name__}"
    )


def _read_pair(model: Model, pair: tuple) -> SamplerOutput:
    """Read NumPyro's `(guide, svi_result)` or BlackJAX's `(states, infos)`."""
    if callable(pair[0]):
        guide, svi_result = pair
        guide_params = getattr(svi_result, "params", svi_result)
        values, log_weights = draw_from_guide(model, guide, guide_params)
        posterior = Posterior(values, log_weights=log_weights, unconstrained=False)
        return SamplerOutput(posterior, num_leading_axes=1)
    states, infos = pair
    is_divergent = getattr(infos, "is_divergent", False)
    return read_sampler_output(model, states)._replace(is_divergent=is_divergent)


def _read_mcmc(mcmc: MCMC) -> SamplerOutput:
    if mcmc.last_state is None:
        raise ValueError("posterior is an MCMC object with no draws; call its run method first")
    # Only a sampler that was given a model, not a potential function, constrains its draws.
    unconstrained = False if getattr(mcmc.sampler, "model", None) else None
    flags = _find_divergence_flags(mcmc.get_extra_fields())
    if not flags:
        # A Gibbs kernel nests the flag in its inner state, and collects it only on request.
        flags = _find_divergence_flags(mcmc.last_state)
    xp = get_namespace(flags)
    is_divergent = xp.any(xp.asarray(flags), 0)
    posterior = Posterior(mcmc.get_samples(group_by_chain=True), unconstrained=unconstrained)
    return SamplerOutput(posterior, is_divergent, num_leading_axes=2)


def _find_divergence_flags(state: object) -> list[Array]:
    leaves = jax.tree.leaves_with_path(state)
    return [leaf for path, leaf in leaves if "diverging" in jax.tree_util.keystr(path)]


def _read_arviz(tree: Any) -> SamplerOutput:
    """Read an ArviZ tree, or its posterior group."""
    group = getattr(tree, "posterior", tree)
    sample_dims = [name for name in ("chain", "draw", "sample") if name in group.dims]
    values = {
        name: variable.transpose(*sample_dims, ...).values
        for name, variable in group.data_vars.items()
    }
    is_divergent = getattr(getattr(tree, "sample_stats", None), "diverging", False)
    num_leading_axes = len(sample_dims) if sample_dims else None
    return SamplerOutput(Posterior(values), np.asarray(is_divergent), num_leading_axes)


def _read_particles(state: Any) -> SamplerOutput:
    """Read a BlackJAX SMC or SVGD state."""
    if hasattr(state.particles, "loglikelihood"):
        raise TypeError(
            "the live points of nested sampling are not posterior draws; pass the resampled "
            "positions, or jaxcheck.Posterior(positions, log_weights=...)"
        )
    # A traced value cannot raise here; `diagnose_posterior` then sets a status.
    for name in ("tempering_param", "lmbda", "data_mask"):
        progress = getattr(state, name, 1)
        if not is_traced(progress) and np.min(progress) < 1 - _TEMPERING_TOLERANCE:
            raise ValueError(
                f"the SMC state has not reached the posterior: {name} is {np.min(progress):.3g}, "
                "not 1; continue the sampler"
            )
    posterior = Posterior(state.particles, weights=getattr(state, "weights", None))
    return SamplerOutput(posterior, num_leading_axes=1)


def make_draws(model: Model, output: SamplerOutput) -> Draws:
    """Select the model's parameters, in equally weighted chains on the constrained scale."""
    posterior = output.posterior
    values = posterior.draws
    if posterior.unconstrained:
        values = constrain_draws(model, values)
    values = as_chains(model, values, "posterior", axes=output.num_leading_axes)
    values = {name: x if is_discrete(x) else x.astype(float) for name, x in values.items()}

    xp = get_namespace(values, output.is_divergent)
    has_excess_divergences = xp.mean(xp.asarray(output.is_divergent)) > MAX_DIVERGENT_FRACTION
    draws = Draws(values, xp.uint32(has_excess_divergences * int(Status.DIVERGENT)))
    for name, x in values.items():
        if not is_traced(x) and not np.isfinite(x).all():
            raise ValueError(f"the posterior draws of {name!r} contain NaN or infinity")

    is_weighted = posterior.weights is not None or posterior.log_weights is not None
    is_ambiguous = output.num_leading_axes is None and not is_weighted and min(draws.shape) > 0
    if is_ambiguous and draws.shape[0] > 1 and is_draw_axis_first(values):
        draws = draws._replace(values={name: xp.swapaxes(x, 0, 1) for name, x in values.items()})
    num_chains, num_draws = draws.shape
    if num_chains == 0 or num_draws < MIN_CHAIN_LENGTH:
        raise ValueError(
            f"posterior has too few draws: (chains, draws) is {draws.shape}; pass at least "
            f"one chain of {MIN_CHAIN_LENGTH} draws"
        )
    if is_weighted:
        return _resample_draws(draws, _read_log_weights(posterior, draws.shape))
    return draws


def _read_log_weights(posterior: Posterior, shape: tuple[int, int]) -> Array:
    """Validate the weights, and return their flat logarithms with a maximum of 0."""
    if posterior.weights is not None and posterior.log_weights is not None:
        raise ValueError("pass weights or log_weights to Posterior, not both")
    is_log_scale = posterior.weights is None
    values = posterior.log_weights if is_log_scale else posterior.weights
    as_array(values, "the weights")  # raises unless they are numeric
    xp = get_namespace(values)  # NumPy's float64, because likelihoods underflow in float32
    with np.errstate(divide="ignore", invalid="ignore"):
        values = xp.asarray(values, float)
        log_weights = values if is_log_scale else xp.log(values)

    num_chains, num_draws = shape
    valid_shapes = [shape, (num_draws,)] if num_chains == 1 else [shape]
    if log_weights.shape not in valid_shapes or log_weights.size < _MIN_SAMPLE_SIZE:
        raise ValueError(
            f"there must be a weight for each of at least {_MIN_SAMPLE_SIZE} draws, but "
            f"(chains, draws) is {shape} and the weights have shape {log_weights.shape}"
        )
    if xp is np and not np.isfinite(log_weights.max()):
        raise ValueError("the weights must be finite and not negative, and one must be above 0")
    return jnp.asarray((log_weights - log_weights.max()).ravel())


@jax.jit
def _resample_draws(draws: Draws, log_weights: Array) -> Draws:
    """Resample systematically to the same number of equally weighted draws.

    Copies of a draw stay adjacent, so that they lower the chains' effective sample size.
    """
    num_draws = len(log_weights)
    pooled = draws.pool_chains()
    # Grid points are shuffled, because in order they resemble a chain that has not mixed.
    is_grid = _has_monotone_coordinate(pooled, num_draws) & _has_shared_axis(draws.values)
    permutation = np.random.default_rng(0).permutation(num_draws)
    order = jnp.where(is_grid, permutation, np.arange(num_draws))

    weights = jax.nn.softmax(log_weights[order])
    cumulative_weights = weights.cumsum()
    midpoints = (np.arange(num_draws) + 0.5) / num_draws * cumulative_weights[-1]
    indices = order[jnp.searchsorted(cumulative_weights, midpoints)]
    values = {name: x[indices].reshape(draws.values[name].shape) for name, x in pooled.items()}

    # The negated comparisons are also true for NaN.
    is_heavy_tailed = ~(pareto_smooth(log_weights).pareto_k <= _MAX_PARETO_K)
    has_large_weight = weights.max() * num_draws > _MAX_WEIGHT_RATIO
    is_degenerate = ~((weights**2).sum() * _MIN_SAMPLE_SIZE < _SAMPLE_SIZE_TOLERANCE)
    is_unreliable = (is_heavy_tailed & has_large_weight) | is_degenerate
    return Draws(values, draws.status | flag_status(is_unreliable, Status.POOR_DRAWS))


def _has_shared_axis(values: Params) -> Array:
    """Return whether a varying coordinate is equal in all chains, as in the rows of a mesh grid.

    This excludes chains that are each stuck at a value, which are monotone when pooled.
    """
    is_shared = [(x == x[:1]).all((0, 1)) & (x != x[:1, :1]).any((0, 1)) for x in values.values()]
    return jnp.concatenate([x.ravel() for x in is_shared]).any()


def _has_monotone_coordinate(pooled: Params, num_draws: int) -> Array:
    """Return whether any coordinate is monotone, and not constant, along the draws."""
    increments = [jnp.diff(as_float(x).reshape(num_draws, -1), axis=0) for x in pooled.values()]
    return jnp.concatenate([(x.min(0) * x.max(0) >= 0) & x.any(0) for x in increments]).any()
