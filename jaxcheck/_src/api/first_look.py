"""`first_look`: default calibrated checks, selected for the model."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np
from jax import Array

from jaxcheck._src.api.driver import run_checks, warn_unreliable
from jaxcheck._src.api.response_specs import VariablesLike, describe_responses
from jaxcheck._src.core.conversion import as_count, as_fraction, as_key
from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.core.model import Model, require_model
from jaxcheck._src.core.status import MIN_ESS, Status
from jaxcheck._src.core.types import is_traced, is_tracing
from jaxcheck._src.evidence.multiple_testing import validate_adjustment
from jaxcheck._src.inference.abc import ABC
from jaxcheck._src.inference.registry import resolve_engines
from jaxcheck._src.methods.base import FitFunction
from jaxcheck._src.methods.options import MAX_DRAWS, CheckOptions
from jaxcheck._src.results.coverage import UNINFORMATIVE_STATUS
from jaxcheck._src.results.look import Look
from jaxcheck._src.results.result import Result
from jaxcheck._src.runtime.float64 import enable_float64
from jaxcheck._src.stats.default_checks import select_default_checks
from jaxcheck._src.validation.precision import promote

_Results = dict[tuple[str, str], Result]  # by response and check name

_MIN_DEFAULT_DRAWS = 16_000
_MAX_DEFAULT_DRAWS = 200_000

# Replicates in a tail whose two-sided p-value only just survives the adjustment.
_TARGET_TAIL_COUNT = 15
_MIN_FRACTION_OF_TARGET = 0.75


@with_jax_options
def first_look(
    key: Array,
    model: Model,
    posterior: object = None,
    *,
    covariates: VariablesLike = (),
    groups: VariablesLike = (),
    ordered: bool | None = None,
    kind: str | Mapping[str, str] | None = None,
    level: float = 0.05,
    adjust: str = "holm",
    num_draws: int | None = None,
    fit: FitFunction | None = None,
    engine: str | ABC = CheckOptions.engine,
) -> Look:
    """Run the default checks for each kind of response, and report the departures.

    The method is `"score"`, or `"sampled"` if the model has no differentiable likelihood. It is
    `"posterior"` if the prior conflicts with the data, and in place of `"sampled"` with ABC.

    Args:
        key: A JAX random key.
        model: The model and its observed data.
        posterior: As in `check`.
        covariates: Variables to test the residuals against, in addition to the array arguments
            that the model reads: a dict of arrays by name, or names of arguments or their columns.
        groups: Grouping variables, in the same forms.
        ordered: Whether the order of the rows is meaningful. By default only in a time series.
        kind: `"continuous"`, `"count"`, `"binary"` or `"categorical"`, or a dict of them by
            response. By default it follows from the response's distribution.
        level: A check is a departure if its adjusted p-value is at most this.
        adjust: The adjustment for multiple testing; see `evidence.adjust`.
        num_draws: Number of replicates that the checks share. By default at least 16,000.
        fit: As in `check`.
        engine: As in `check`.

    Returns:
        A `Look` with the departures and the result of each check.

    Raises:
        TypeError: If an argument has the wrong type, or the call is under `jit` or `vmap`.
        ValueError: If an option is invalid, a variable aligns with no response, `num_draws` is
            too small for `level`, or no default check applies.

    Examples:
        >>> import jax, jaxcheck, numpyro, numpyro.distributions as dist
        >>> def normal_mean(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 10))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> y = 2 * jax.random.normal(jax.random.key(1), (50,))  # twice the model's scale
        >>> look = jaxcheck.first_look(jax.random.key(0), jaxcheck.from_numpyro(normal_mean, (y,)))
        >>> any(row.p_adjusted <= 0.05 for row in look.table)
        True
    """
    key = as_key(key)
    model = require_model(model)
    level = as_fraction(level, "level")
    if is_traced((key, model)) or is_tracing():
        raise TypeError("first_look cannot run under jit or vmap; use pure_check with a dict")
    validate_adjustment(adjust)
    model.require_available("data")
    with enable_float64(model.needs_float64):
        exact_model = promote(model) if model.needs_float64 else model
        specs = list(describe_responses(exact_model, covariates, groups, ordered, kind))
    checks = {
        (spec.response, check.name): check
        for spec in specs
        for check in select_default_checks(spec)
    }
    quantities = {name: check.quantity for name, check in checks.items()}
    num_draws = _choose_num_draws(num_draws, len(checks), level)
    options = CheckOptions(num_draws=num_draws, fit=fit, engine=engine)
    run_method = functools.partial(
        run_checks,
        key,
        model,
        quantities,
        posterior,
        options=options,
        includes_posterior_result=False,
    )
    results, has_prior_conflict = _run_preferred_method(run_method, model, engine)
    look = Look(model, specs, checks, results, level, adjust, has_prior_conflict)
    if not look.reliable:
        warn_unreliable(look.problems[0])
    return look


def _choose_num_draws(num_draws: int | None, check_count: int, level: float) -> int:
    """Return the default number of replicates, or validate the user's against `level`."""
    target_count = 2 * _TARGET_TAIL_COUNT * check_count / level
    if num_draws is None:
        num_draws = int(np.clip(target_count, _MIN_DEFAULT_DRAWS, _MAX_DEFAULT_DRAWS))
    num_draws = as_count(num_draws, "num_draws", MIN_ESS, MAX_DRAWS)
    if level * num_draws < _MIN_FRACTION_OF_TARGET * 2 * _TARGET_TAIL_COUNT * check_count:
        raise ValueError(
            f"among {check_count} checks, {num_draws:,} replicates could not show a departure at "
            f"level {level:g}; pass num_draws={math.ceil(target_count)}"
        )
    return num_draws


def _run_preferred_method(
    run_method: Callable[[str], _Results], model: Model, engine: str | ABC
) -> tuple[_Results, bool]:
    """Return the results of the best applicable method, and whether the prior is in conflict."""
    uses_likelihood = any(candidate.uses_likelihood for candidate in resolve_engines(engine))
    gradient_free_method = "sampled" if uses_likelihood else "posterior"
    results = run_method(gradient_free_method if model.log_likelihood is None else "score")
    if _has_sole_problem(results, Status.PRIOR_CONFLICT):
        return run_method("posterior"), True
    if _has_sole_problem(results, Status.NO_GRADIENT):
        return run_method(gradient_free_method), False
    return results, False


def _has_sole_problem(results: _Results, bit: Status) -> bool:
    """Return whether `bit` is the only problem of some check. A failed fit can set any bit."""
    return any(result.status & ~int(UNINFORMATIVE_STATUS) == bit for result in results.values())
