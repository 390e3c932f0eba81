"""The estimator of log p(t | θ) for a statistic over a whole calibration run.

p(t | θ) depends on no observed dataset, so it is fitted once. The range of T is split into 40 bins
at quantiles of its distribution in the run. In each bin, level-set chains start from simulated
datasets, and a `ScoreRegression` is fitted to their scores, linear in t within the bin. Each
chain's θ follows a Laplace approximation of the partial posterior of its initial dataset.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from jaxcheck._src.core.status import Status, flag_status
from jaxcheck._src.core.types import Data, Params
from jaxcheck._src.methods.partial.density.base import (
    EXTRAPOLATION_PENALTY,
    FittedDensity,
    MapFunction,
)
from jaxcheck._src.methods.partial.density.diagnostics import get_tie_tolerance, inspect_pilot
from jaxcheck._src.methods.partial.density.level_set_mcmc import (
    LevelSetChains,
    ScoreSums,
    StatisticBin,
    are_chains_stuck,
    run_level_set_chains,
)
from jaxcheck._src.methods.partial.density.likelihood import Dataset, SamplingModel
from jaxcheck._src.methods.partial.density.score_regression import (
    ScoreRegression,
    fit_score_regression,
)
from jaxcheck._src.numerics.control_flow import zeros_like_output
from jaxcheck._src.numerics.optimize import matvec, maximize_newton
from jaxcheck._src.numerics.random import draw_keys_and_uniforms

# Maps a key, the responses and a count to that many posterior draws.
type PosteriorSampler = Callable[[Array, Data, int], Params]

# The quantile levels of the edges between bins. They are closer together in the tails.
_EDGE_PROBABILITIES = ndtr(np.linspace(-3.6, 3.6, 39))

_MAX_OFFSET = 2  # half-widths from the center of a bin, up to which its regression applies
_NUM_CHAINS = 1024  # in each bin
_NUM_GROUPS = 4  # of chains, for the sampling error of the regression
_NUM_PILOT_DRAWS = 8  # posterior draws and replicates for each chain
_WINDOW_SD_FRACTION = 0.25  # a chain's half-window is at most this fraction of sd(T | θ)
_SWEEPS_BY_ROUND = np.array([2, 2, 2, 2, 24])
_MAX_BURN_IN = 16
_MAX_CORRELATION = 0.7  # of the residuals in the two halves of the sweeps
_NEWTON_TOLERANCE = 0.5

# A chain's θ lies at 2.2 U^0.7, for a uniform U, on the line that has a posterior draw at 0 and a
# partial posterior draw at 1.
_MAX_LINE_POSITION = 2.2
_LINE_POSITION_EXPONENT = 0.7


class _DatasetDensity(NamedTuple):
    """The `FittedDensity` at one dataset's value of the statistic."""

    regression: ScoreRegression
    tau: Array
    reference_theta: Array  # near the dataset's posterior
    status: Array

    def compute_log_density(self, t: Array, theta: Array) -> Array:
        """Compute the log density, raised where it is extrapolated so that the target falls."""
        extrapolation = self.regression.compute_extrapolation(theta, self.reference_theta)
        penalty = EXTRAPOLATION_PENALTY * extrapolation
        return self.regression.compute_log_density(theta, self.tau) + penalty

    def compute_errors(self, t: Array, theta: Array) -> Array:
        return self.regression.compute_errors(theta, self.tau, self.reference_theta)

    def is_extrapolated(self, t: Array, theta: Array) -> Array:
        return self.regression.compute_extrapolation(theta, self.reference_theta) > 0


class _BinFit(NamedTuple):
    statistic_bin: StatisticBin
    regression: ScoreRegression
    status: Array


class BinnedDensity(NamedTuple):
    """The `SharedDensity` of a statistic. Bin k ends at `edges[k]`, and has row k of `fits`."""

    edges: Array
    fits: _BinFit

    def select_density(self, t: Array, reference_theta: Array) -> FittedDensity:
        """Select the fit of the bin of `t`, flagged if `t` is far from the simulated values."""
        index = (t > self.edges).sum()
        statistic_bin, regression, status = jax.tree.map(lambda x: x[index], self.fits)
        tau = statistic_bin.compute_offset(t).astype(reference_theta.dtype)
        distance = jnp.abs(t - statistic_bin.center)
        max_distance = _MAX_OFFSET * statistic_bin.half_width + get_tie_tolerance(t)
        status |= flag_status(distance > max_distance, Status.FEW_SIMULATIONS)
        return _DatasetDensity(regression, tau, reference_theta, status)


class _PosteriorSummary(NamedTuple):
    """One unconstrained posterior draw of a dataset, and the posterior standard deviations."""

    point: Array
    scale: Array


class _RoundState(NamedTuple):
    key: Array
    chains: LevelSetChains
    regression: ScoreRegression


def fit_binned_density(
    keys: Array,
    sampling_model: SamplingModel,
    map_fn: MapFunction,
    draw_data: Callable[[Array], Data],
    draw_posterior: PosteriorSampler,
) -> BinnedDensity:
    """Fit the density of a statistic over the datasets of a run.

    Args:
        keys: One key for the chains, and then one for each simulated dataset.
        sampling_model: The family of distributions, with the statistic.
        map_fn: Maps a function over datasets.
        draw_data: Maps a key to the responses of one dataset.
        draw_posterior: Draws from the posterior of a dataset.
    """
    key = keys[0]
    data_keys = keys[1:]
    t = map_fn(
        lambda key: sampling_model.evaluate_statistic(Dataset(draw_data(key), {})), data_keys
    )
    order = jnp.argsort(t)
    sorted_t = t[order]
    num_finite = jnp.isfinite(t).sum()
    edges = sorted_t[(_EDGE_PROBABILITIES * num_finite).astype(int)]
    edges += get_tie_tolerance(edges)
    boundaries = jnp.searchsorted(sorted_t, edges, side="right")
    starts = jnp.append(0, boundaries)
    stops = jnp.append(boundaries, num_finite)

    @jax.jit
    def fit_range(key: Array, start: Array, stop: Array) -> _BinFit:
        rows = start + (jnp.arange(_NUM_CHAINS) * ((stop - start) / _NUM_CHAINS)).astype(int)
        low = sorted_t[start]
        high = sorted_t[stop - 1]
        half_width = jnp.where(high - low > get_tie_tolerance(high), (high - low) / 2, 0)
        statistic_bin = StatisticBin((low + high) / 2, half_width)
        data = map_fn(draw_data, data_keys[order[rows]])
        return _fit_bin(key, sampling_model, map_fn, statistic_bin, data, draw_posterior)

    empty_fit = zeros_like_output(fit_range, key, starts[0], stops[0])
    empty_fit = empty_fit._replace(status=jnp.uint32(int(Status.FEW_SIMULATIONS)))

    def fit_unless_empty(inputs: tuple[Array, Array, Array]) -> _BinFit:
        key, start, stop = inputs
        return jax.lax.cond(stop > start, lambda: fit_range(key, start, stop), lambda: empty_fit)

    bin_keys = jax.random.split(key, len(stops))
    return BinnedDensity(edges, jax.lax.map(fit_unless_empty, (bin_keys, starts, stops)))


def _fit_bin(
    key: Array,
    sampling_model: SamplingModel,
    map_fn: MapFunction,
    statistic_bin: StatisticBin,
    data: Data,
    draw_posterior: PosteriorSampler,
) -> _BinFit:
    """Fit one bin, with one chain for each of the datasets `data`."""
    (keys,) = draw_keys_and_uniforms(key, (_NUM_PILOT_DRAWS + 2) * _NUM_CHAINS + 1)
    round_key = keys[0]
    chain_keys = keys[1:].reshape(_NUM_CHAINS, -1)
    initialize = functools.partial(_initialize_chain, sampling_model, statistic_bin, draw_posterior)
    initial, posteriors = map_fn(initialize, chain_keys, data)
    blocks, _, status = inspect_pilot(sampling_model, initial.theta, chain_keys[:, 1], map_fn)

    def run_round(index: Array, state: _RoundState) -> _RoundState:
        uniforms_shape = (_NUM_CHAINS, sampling_model.space.size + 1)
        keys, uniforms = draw_keys_and_uniforms(state.key, 1, uniforms_shape)
        draw_theta = functools.partial(
            _draw_theta, sampling_model, _BinFit(statistic_bin, state.regression, status)
        )
        theta = jax.lax.cond(
            index == 0,
            lambda: initial.theta,
            lambda: map_fn(draw_theta, uniforms, data, initial.t, posteriors),
        )
        theta = jnp.where(jnp.isfinite(theta), theta, initial.theta)
        key, chains, score_sums, _ = run_level_set_chains(
            keys[0],
            sampling_model,
            blocks,
            statistic_bin,
            state.chains._replace(theta=theta, initial_fraction=initial.initial_fraction),
            ScoreSums.make_zeros(theta),
            map_fn,
            max_burn_in=_MAX_BURN_IN,
            num_sweeps=jnp.asarray(_SWEEPS_BY_ROUND)[index],
        )
        return _RoundState(key, chains, _fit_regression(theta, score_sums))

    zeros = zeros_like_output(_fit_regression, initial.theta, ScoreSums.make_zeros(initial.theta))
    state = _RoundState(round_key, initial, zeros)
    state = jax.lax.fori_loop(0, len(_SWEEPS_BY_ROUND), run_round, state)
    status |= flag_status(are_chains_stuck(state.chains), Status.FEW_SIMULATIONS)
    is_misfit = state.regression.is_autocorrelated(correlation=_MAX_CORRELATION, covariance=0)
    is_misfit |= ~jnp.isfinite(state.regression.coefficients).all()
    status |= flag_status(is_misfit, Status.DENSITY_MISFIT)
    return _BinFit(statistic_bin, state.regression, status)


def _initialize_chain(
    sampling_model: SamplingModel,
    statistic_bin: StatisticBin,
    draw_posterior: PosteriorSampler,
    keys: Array,
    y: Data,
) -> tuple[LevelSetChains, _PosteriorSummary]:
    """Start a chain at `y` and one of its posterior draws. `keys[1]` is left for the caller."""
    draws = draw_posterior(keys[0], y, _NUM_PILOT_DRAWS)
    points = jax.vmap(sampling_model.space.unconstrain)(draws)
    theta = points[0, sampling_model.theta_indices]
    dataset = sampling_model.make_dataset(y, {name: x[0] for name, x in draws.items()})
    replicates, replicated = jax.vmap(sampling_model.draw, (0, None))(keys[2:], theta)
    dataset = jax.tree.map(lambda x, replicate: x.astype(replicate.dtype), dataset, replicates)
    t = sampling_model.evaluate_statistic(dataset)
    half_width = jnp.fmin(_WINDOW_SD_FRACTION * replicated.std(), 2 * statistic_bin.half_width)
    half_width += get_tie_tolerance(t)
    chain = LevelSetChains(
        theta=theta,
        auxiliary_theta=theta,
        low=t - half_width,
        high=t + half_width,
        dataset=dataset,
        t=t,
        initial_fraction=jnp.ones_like(t),
    )
    return chain, _PosteriorSummary(points[0], points.std(0))


def _draw_theta(
    sampling_model: SamplingModel,
    fit: _BinFit,
    uniforms: Array,
    y: Data,
    t: Array,
    posterior: _PosteriorSummary,
) -> Array:
    """Draw θ on the line from a posterior draw of `y` through a draw of its partial posterior."""
    model = sampling_model.model.with_data(y)
    theta_indices = sampling_model.theta_indices
    theta = posterior.point[theta_indices]
    tau = fit.statistic_bin.compute_offset(t).astype(theta.dtype)
    density = _DatasetDensity(fit.regression, tau, theta, fit.status)

    def compute_log_target(point: Array) -> Array:
        params, log_jacobian = sampling_model.space.constrain(point)
        log_posterior = model.log_joint(params) + log_jacobian
        return log_posterior - density.compute_log_density(t, point[theta_indices])

    mode = maximize_newton(
        compute_log_target, posterior.point, posterior.scale, tolerance=_NEWTON_TOLERANCE
    )
    normals = 2**0.5 * jax.lax.erf_inv(2 * uniforms[1:].astype(theta.dtype) - 1)
    partial_theta = (mode.position + matvec(mode.factor, normals))[theta_indices]
    position = _MAX_LINE_POSITION * uniforms[0] ** _LINE_POSITION_EXPONENT
    return theta + position.astype(theta.dtype) * (partial_theta - theta)


@jax.jit
def _fit_regression(theta: Array, score_sums: ScoreSums) -> ScoreRegression:
    return fit_score_regression(theta, score_sums, num_groups=_NUM_GROUPS)
