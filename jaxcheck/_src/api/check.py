"""`check` and `pure_check`: p-values for one model and its data."""

import math
from collections.abc import Mapping
from typing import Any, Unpack, overload

from jax import Array

from jaxcheck._src.api.driver import StatisticLike, run_checks, warn_unreliable
from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.split import Split
from jaxcheck._src.core.status import FATAL, explain_status
from jaxcheck._src.core.types import is_traced
from jaxcheck._src.inference.abc import ABC
from jaxcheck._src.methods.base import FitFunction
from jaxcheck._src.methods.options import (
    CheckKeywords,
    CheckOptions,
    GivenLike,
    ParamsLike,
    RegionLike,
)
from jaxcheck._src.results.result import Result


@overload
def check[Name](
    key: Array,
    model: Model,
    statistic: Mapping[Name, StatisticLike],
    posterior: object = None,
    method: str = "auto",
    **options: Unpack[CheckKeywords],
) -> dict[Name, Result]: ...


@overload
def check(
    key: Array,
    model: Model,
    statistic: StatisticLike,
    posterior: object = None,
    method: str = "auto",
    **options: Unpack[CheckKeywords],
) -> Result: ...


@with_jax_options
def check(
    key: Array,
    model: Model,
    statistic: StatisticLike | Mapping[Any, StatisticLike],
    posterior: object = None,
    method: str = "auto",
    *,
    fit: FitFunction | None = None,
    params: ParamsLike | None = None,
    num_draws: int | None = None,
    ties: str = CheckOptions.ties,
    sampler: str = CheckOptions.sampler,
    precision: float | None = None,
    given: GivenLike | None = None,
    region: RegionLike | None = None,
    beta: float | None = None,
    engine: str | ABC = CheckOptions.engine,
    split: Split | None = None,
    num_refits: int | None = None,
    refit_draws: int | None = None,
    refit_from: str | None = None,
) -> Result | dict[Any, Result]:
    """Compute the p-value of a statistic of the observed data under the model.

    A failed diagnostic issues an `UnreliableWarning` and sets the result's `reliable` to False.

    Args:
        key: A JAX random key.
        model: The model and its observed data.
        statistic: A function of the data, a `Statistic` or a `Discrepancy`; or a dict of them,
            which share their replicates where the method allows.
        posterior: A fitted NumPyro `MCMC`, a pair (guide, SVI result), a dict of draws, a
            `Posterior`, BlackJAX states or an ArviZ tree. By default jaxcheck fits the model.
        method: `"classic"`, `"prior"`, `"plugin"`, `"supremum"`, `"posterior"`, `"sampled"`,
            `"partial"`, `"score"`, `"conditional"`, `"holdout"` or `"calibrated"`. `"auto"` is
            `"partial"` for a statistic and `"calibrated"` for a discrepancy.
        fit: In place of `posterior`, a function `(key, y, num_draws)` that returns a dict of
            exact, independent posterior draws.
        params: The parameters for `"classic"`, or the initial point of the likelihood
            maximisation for `"plugin"` and `"supremum"`.
        num_draws: Number of replicates, rounded up to a multiple of the posterior draws. By
            default 40,000, falling to 4,000 for large datasets.
        ties: How a replicate that equals the data counts: fully in both tails (`"include"`),
            half in each (`"mid"`), or as a uniformly random fraction (`"random"`).
        sampler: For `"partial"` with a `log_density`, `"importance"` or `"nuts"`. `"auto"` tries
            them in that order.
        precision: The largest acceptable `mcse`. The check adds simulations until it is reached,
            or else is marked unreliable.
        given: For `"conditional"`, the function of the data to condition on.
        region: For `"supremum"`, a dict with a pair (low, high) for each parameter. By default
            the likelihood-ratio confidence set.
        beta: For `"supremum"`, the probability that the region excludes the true parameters. By
            default 0.001, or 0 with `region`.
        engine: For jaxcheck's own fits, `"laplace"`, `"hmc"`, `"long_hmc"` or `"nuts"`. `"auto"`
            tries them in that order. An `ABC` needs no likelihood. `register_engine` adds names.
        split: For `"holdout"`, a `Split`. By default a random half of the rows is held out.
        num_refits: For `"calibrated"`, the number of replicates to refit. By default 2,000,
            falling to 500 for large datasets.
        refit_draws: For `"calibrated"`, the number of draws of each refit. By default 400, and
            more if the refits are too noisy.
        refit_from: For `"calibrated"`, whether the replicates come from the `"posterior"`
            predictive, the default, or the `"prior"` predictive.

    Returns:
        A `Result`, or for a dict of statistics a dict of results with the same keys.

    Raises:
        TypeError: If an argument has the wrong type, or JAX cannot trace the statistic.
        ValueError: If an option is invalid for the method or the model, the draws are not from
            the model's posterior, or no p-value exists, as when the statistic is not finite.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (3,))
        >>> model = jaxcheck.Model(jnp.array([-0.5, 0.2, 1.8]), simulate)
        >>> key = jax.random.key(0)
        >>> result = jaxcheck.check(key, model, jnp.mean, method="classic", params={"mu": 0.5})
        >>> round(result.p_upper, 1), result.reliable
        (0.5, True)
    """
    options = CheckOptions(
        fit=fit,
        params=params,
        num_draws=num_draws,
        ties=ties,
        sampler=sampler,
        precision=precision,
        given=given,
        region=region,
        beta=beta,
        engine=engine,
        split=split,
        num_refits=num_refits,
        refit_draws=refit_draws,
        refit_from=refit_from,
    )
    is_mapping = isinstance(statistic, Mapping)
    results = run_checks(key, model, _as_mapping(statistic), posterior, method, options)
    if not is_traced(list(results.values())):
        for name, result in results.items():
            _report_status(result, prefix=f"{name!r}: " if is_mapping else "")
    return results if is_mapping else results[None]


@overload
def pure_check[Name](
    key: Array,
    model: Model,
    statistic: Mapping[Name, StatisticLike],
    posterior: object = None,
    method: str = "auto",
    **options: Unpack[CheckKeywords],
) -> dict[Name, Result]: ...


@overload
def pure_check(
    key: Array,
    model: Model,
    statistic: StatisticLike,
    posterior: object = None,
    method: str = "auto",
    **options: Unpack[CheckKeywords],
) -> Result: ...


@with_jax_options
def pure_check(
    key: Array,
    model: Model,
    statistic: StatisticLike | Mapping[Any, StatisticLike],
    posterior: object = None,
    method: str = "auto",
    **options: Unpack[CheckKeywords],
) -> Result | dict[Any, Result]:
    """Compute `check` as a pure function, for use under `jit` and `vmap`.

    A numerical failure only sets `status`, so read `reliable`. A missing p-value is NaN.

    Args:
        key: A JAX random key.
        model: The model and its observed data.
        statistic: As in `check`.
        posterior: As in `check`.
        method: As in `check`.
        **options: The keyword-only options of `check`.

    Returns:
        A `Result` of arrays, or for a dict of statistics a dict of them.

    Raises:
        TypeError: While tracing, if an option is unknown or an argument has the wrong type.
        ValueError: While tracing, if a shape or an option is invalid.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (3,))
        >>> model = jaxcheck.Model(jnp.array([-0.5, 0.2, 1.8]), simulate)
        >>> @jax.jit
        ... def check_mean(key, mu):
        ...     return jaxcheck.pure_check(key, model, jnp.mean, None, "classic", params={"mu": mu})
        >>> round(float(check_mean(jax.random.key(0), 0.5).p_upper), 1)
        0.5
    """
    check_options = CheckOptions.from_keywords(options)
    results = run_checks(
        key, model, _as_mapping(statistic), posterior, method, check_options, is_pure=True
    )
    return results if isinstance(statistic, Mapping) else results[None]


def _as_mapping(
    statistic: StatisticLike | Mapping[Any, StatisticLike],
) -> Mapping[Any, StatisticLike]:
    return statistic if isinstance(statistic, Mapping) else {None: statistic}


def _report_status(result: Result, prefix: str) -> None:
    """Raise if there is no p-value, and warn if it is unreliable."""
    if result.status & FATAL:
        raise ValueError(prefix + explain_status(result.status & FATAL)[0])
    if math.isnan(result.p_upper):
        raise ValueError(f"{prefix}there is no {result.method} p-value: {result.problems[-1]}")
    if not result.reliable:
        problems = "; ".join(result.problems)
        warn_unreliable(f"{prefix}the {result.method} p-value is unreliable: {problems}")
