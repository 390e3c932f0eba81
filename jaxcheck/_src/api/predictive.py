"""Posterior draws and whole replicated datasets: directly, as residuals, and for ArviZ."""

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcheck._src.api.check_context import make_check_context
from jaxcheck._src.api.driver import POSTERIOR_METHOD, fit_with_fallback, warn_unreliable
from jaxcheck._src.api.input_validation import validate_check_inputs
from jaxcheck._src.core.conversion import as_count, as_key
from jaxcheck._src.core.device_config import get_chunk_size
from jaxcheck._src.core.draws import Draws
from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.core.model import Model, require_model
from jaxcheck._src.core.quantities import Statistic
from jaxcheck._src.core.status import MIN_ESS, Status, explain_status
from jaxcheck._src.core.types import Data, Params, is_traced, is_tracing
from jaxcheck._src.inference.abc import ABC
from jaxcheck._src.inference.base import WeightedDraws
from jaxcheck._src.interop.arviz import build_tree, import_arviz
from jaxcheck._src.methods.base import CheckContext, FitFunction, PyTree
from jaxcheck._src.methods.options import CheckOptions
from jaxcheck._src.numerics.control_flow import map_draws
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.residuals import compute_quantile_residuals
from jaxcheck._src.results.look import Look
from jaxcheck._src.results.residuals import Residuals
from jaxcheck._src.results.result import Result
from jaxcheck._src.results.sample import PosteriorSample
from jaxcheck._src.results.table import Row, Table
from jaxcheck._src.runtime.compilation import run_compiled
from jaxcheck._src.simulation.replicates import simulate
from jaxcheck._src.validation.captures import clear_stale_traces
from jaxcheck._src.validation.precision import compute_in_sufficient_precision

_MAX_REPLICATE_ELEMENTS = 250_000_000  # in all the replicates together

_MIN_FIT_DRAWS = 4000  # of the fit from which the replicates' draws are resampled

_PLACEHOLDER_STATISTIC = Statistic(jnp.size)  # a context needs a quantity


class _Prediction(NamedTuple):
    """Posterior draws and a replicate at each, with leading axes (chains, draws)."""

    draws: Params
    replicates: Data
    is_valid: Array
    status: Array


@with_jax_options
def draw_posterior(
    key: Array, model: Model, num_draws: int = 1000, *, engine: str | ABC = CheckOptions.engine
) -> PosteriorSample:
    """Fit the model with jaxcheck's own engines, and return equally weighted draws.

    A failed fit issues an `UnreliableWarning`; under `jit` it only sets `status`.

    Args:
        key: A JAX random key.
        model: The model and its observed data.
        num_draws: Number of draws.
        engine: As in `check`.

    Returns:
        The pair `(draws, status)`: arrays by parameter with a leading axis of length
        `num_draws`, and the fit's `Status` bits.

    Raises:
        ValueError: If an option is invalid, or the engine cannot fit the model.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxcheck, numpyro, numpyro.distributions as dist
        >>> def normal_mean(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 1))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> model = jaxcheck.from_numpyro(normal_mean, (jnp.array([0.5, 1.2, 2.3]),))
        >>> draws, status = jaxcheck.draw_posterior(jax.random.key(0), model, 4000)
        >>> round(float(draws["mu"].mean()), 1), int(status)
        (1.0, 0)
    """
    key = as_key(key)
    options = CheckOptions(num_draws=num_draws, engine=engine)
    sample = _call_with_model(functools.partial(_sample_posterior, key, options), model, key)
    if not is_traced(sample.status):
        _warn_of_status(sample.status, "draws")
    return sample


@with_jax_options
def residuals(
    key: Array,
    model: Model,
    posterior: object = None,
    *,
    num_draws: int = 1000,
    fit: FitFunction | None = None,
    engine: str | ABC = CheckOptions.engine,
) -> Residuals | dict[str, Residuals]:
    """Compute randomised quantile residuals from each observation's rank among its replicates.

    Args:
        key: A JAX random key.
        model: The model and its observed data.
        posterior: As in `check`.
        num_draws: Number of posterior predictive replicates.
        fit: As in `check`.
        engine: As in `check`.

    Returns:
        `Residuals` shaped like the data, with NaN where they are masked; for several responses,
        a dict of them.

    Raises:
        ValueError: If an option is invalid, the draws are not from the model's posterior, or a
            draw gives the model invalid parameters.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxcheck, numpyro, numpyro.distributions as dist
        >>> def normal_mean(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 1))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> model = jaxcheck.from_numpyro(normal_mean, (jnp.array([0.5, 1.2, 2.3]),))
        >>> values, _ = jaxcheck.residuals(jax.random.key(0), model)
        >>> values.argsort().tolist()
        [0, 1, 2]
    """
    residual_key, replicate_key = jax.random.split(as_key(key))
    options = CheckOptions(num_draws=num_draws, fit=fit, engine=engine)

    def compute_for_model(model: Model) -> Residuals | dict[str, Residuals]:
        prediction = _predict_data(replicate_key, model, posterior, options, repeats_draws=True)
        return _compute_residuals(residual_key, model, prediction.replicates)

    return _call_with_model(compute_for_model, model, replicate_key, posterior)


@with_jax_options
def to_arviz(
    key: Array,
    model: Model,
    posterior: object = None,
    results: Result | dict[Any, Result] | Table | Look | None = None,
    *,
    num_draws: int = 1000,
    fit: FitFunction | None = None,
    engine: str | ABC = CheckOptions.engine,
) -> Any:
    """Export the data, posterior draws and a replicate at each draw to ArviZ 1.x.

    Args:
        key: A JAX random key.
        model: The model and its observed data.
        posterior: As in `check`.
        results: A `Result`, a dict of them, a `Table` or a `Look`, for the group `checks`.
        num_draws: Approximate number of draws. No draw of `posterior` is exported twice, so the
            tree has fewer if `posterior` does.
        fit: As in `check`.
        engine: As in `check`.

    Returns:
        An `xarray.DataTree`. It includes the pointwise log likelihood if the model has one, is not
        a time series, and has no redrawn sites.

    Raises:
        ImportError: If ArviZ is not installed.
        TypeError: If `results` has another type.
        ValueError: As in `residuals`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxcheck, numpyro, numpyro.distributions as dist
        >>> def normal_mean(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 1))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> model = jaxcheck.from_numpyro(normal_mean, (jnp.array([0.5, 1.2, 2.3]),))
        >>> jaxcheck.to_arviz(jax.random.key(0), model)["posterior_predictive"]["y"].shape
        (1, 1000, 3)
    """
    arviz = import_arviz()
    rows = _convert_to_rows(results)
    options = CheckOptions(num_draws=num_draws, fit=fit, engine=engine)

    def export_model(model: Model) -> object:
        prediction = _predict_data(key, model, posterior, options, repeats_draws=False)
        log_likelihood = None
        # With redrawn sites or in a series, a replicate does not predict one observation alone.
        is_pointwise = not model.backend.redrawn and model.backend.time_axis is None
        if model.log_likelihood is not None and is_pointwise:
            log_likelihood = run_compiled(_compute_log_likelihoods, model, prediction.draws)
        return build_tree(
            arviz, model, prediction.draws, prediction.replicates, log_likelihood, rows
        )

    return _call_with_model(export_model, model, key, posterior)


def _call_with_model[T](fn: Callable[[Model], T], model: Model, *other_inputs: object) -> T:
    """Return `fn(model)` in sufficient precision; a promoted call gives NumPy arrays."""
    require_model(model).require_available("data")
    clear_stale_traces(model)
    return compute_in_sufficient_precision(fn, model, *other_inputs)


def _make_context(
    key: Array, model: Model, options: CheckOptions, *, has_draws: bool = False
) -> CheckContext:
    options.validate_values()
    return make_check_context(
        key, model, _PLACEHOLDER_STATISTIC, [POSTERIOR_METHOD], options, has_draws=has_draws
    )


def _sample_posterior(key: Array, options: CheckOptions, model: Model) -> PosteriorSample:
    context = _make_context(key, model, options)
    if is_traced((key, model)) or is_tracing():
        fit = context.for_model(key, model).with_posterior().weighted_draws
    else:
        fit, _ = fit_with_fallback(POSTERIOR_METHOD, context, None)
    assert fit is not None
    draws = run_compiled(lambda fit: fit.resample(context.num_draws), fit)
    return PosteriorSample(draws, fit.status)


def _warn_of_status(
    status: Array | np.integer | int, subject: str, details: Iterable[tuple[int, str]] = ()
) -> None:
    if status:
        problems = "; ".join(explain_status(int(status), details))
        warn_unreliable(f"the {subject} are unreliable: {problems}")


def _compute_residuals(
    key: Array, model: Model, replicates: Data
) -> Residuals | dict[str, Residuals]:
    masks = model.index_by_response(model.mask)
    replicates_by_response = model.index_by_response(replicates)
    by_response = {}
    for index, (name, y) in enumerate(model.index_by_response(model.y).items()):
        simulated = replicates_by_response[name].reshape(-1, *y.shape)
        values = compute_quantile_residuals(jax.random.fold_in(key, index), y, simulated)
        is_observed = True if model.mask is None else masks[name]
        by_response[name] = Residuals(
            np.where(is_observed, values, np.nan), np.where(is_observed, simulated.mean(0), np.nan)
        )
    return by_response if isinstance(model.y, dict) else next(iter(by_response.values()))


def _convert_to_rows(results: Result | dict[Hashable, Result] | Table | Look | None) -> list[Row]:
    if isinstance(results, Look):
        return list(results.table)
    if isinstance(results, Table):
        return list(results)
    named = {"statistic": results} if isinstance(results, Result) else results or {}
    if not isinstance(named, dict) or not all(isinstance(x, Result) for x in named.values()):
        raise TypeError("results must be a Result, a dict of them, a Table or a Look")
    return [Row("", name, result.method).with_result(result) for name, result in named.items()]


def _map_chains[T](fn: Callable[..., T], model: Model, *xs: PyTree) -> T:
    """Map `fn` over leading axes (chains, draws), in bounded memory."""
    chunk_size = get_chunk_size(model.size)
    return jax.lax.map(lambda chain: map_draws(fn, *chain, chunk_size=chunk_size), xs)


def _compute_log_likelihoods(model: Model, draws: Params) -> PyTree:
    return _map_chains(functools.partial(model.pointwise_log_likelihood, model.y), model, draws)


def _predict_data(
    key: Array, model: Model, posterior: object, options: CheckOptions, *, repeats_draws: bool
) -> _Prediction:
    """Simulate about `options.num_draws` posterior predictive replicates, and warn of problems.

    With `repeats_draws`, the user's draws are used several times if they are fewer than that.
    """
    key = as_key(key)
    max_count = max(_MAX_REPLICATE_ELEMENTS // model.size, MIN_ESS)
    count = as_count(options.num_draws, "num_draws", MIN_ESS, max_count)
    options = replace(options, num_draws=max(count, _MIN_FIT_DRAWS))
    context = _make_context(key, model, options, has_draws=posterior is not None)
    user_draws, diagnosis = validate_check_inputs(context, (), posterior)
    fit, _ = fit_with_fallback(POSTERIOR_METHOD, context, user_draws)

    chain_count = 1 if user_draws is None else user_draws.shape[0]
    chain_length = max(count // chain_count, 1)
    if user_draws is not None and not repeats_draws:
        chain_length = min(chain_length, user_draws.shape[1])
    simulate_chains = functools.partial(_simulate_chains, context, (chain_count, chain_length))
    prediction = run_compiled(simulate_chains, key, model, user_draws, fit)
    if not prediction.is_valid:
        raise ValueError(explain_status(Status.BAD_REPLICATE)[0])
    _warn_of_status(prediction.status | diagnosis.status, "replicates", diagnosis.details)
    return prediction


def _simulate_chains(
    context: CheckContext,
    shape: tuple[int, int],
    key: Array,
    model: Model,
    user_draws: Draws | None,
    fit: WeightedDraws | None,
) -> _Prediction:
    """Select posterior draws with leading axes `shape`, and simulate a replicate at each."""
    context = context.for_model(key, model, posterior=user_draws, weighted_draws=fit)
    count = shape[0] * shape[1]
    draws = context.select_draws(count)
    draws = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), draws)
    keys = context.make_keys(RandomStream.REPLICATES, count)
    keys = keys.reshape(*shape, *keys.shape[1:])
    replicates, _, is_valid = _map_chains(
        lambda key, params: simulate(key, model, params), model, keys, draws
    )
    status = context.get_posterior_status() | (0 if fit is None else fit.status)
    return _Prediction(draws, replicates, jnp.all(is_valid), status)
