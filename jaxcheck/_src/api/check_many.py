"""`check_many`: many models, datasets and statistics in one call."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import jax
import numpy as np
from jax import Array

from jaxcheck._src.api.driver import StatisticLike, select_methods, warn_unreliable
from jaxcheck._src.api.input_validation import (
    load_draws,
    validate_conditioning,
    validate_params,
    validate_quantities,
)
from jaxcheck._src.api.model_batches import BatchChecker, ModelEntry
from jaxcheck._src.core.conversion import as_count, as_key
from jaxcheck._src.core.draws import Diagnosis
from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.core.model import Model, require_model
from jaxcheck._src.core.quantities import Bundle, Discrepancy, Statistic, as_quantity
from jaxcheck._src.core.status import MIN_ESS
from jaxcheck._src.core.types import is_traced, is_tracing
from jaxcheck._src.evidence.multiple_testing import adjust, validate_adjustment
from jaxcheck._src.methods.options import (
    MAX_DRAWS,
    CheckManyKeywords,
    CheckOptions,
    get_default_num_draws,
)
from jaxcheck._src.results.table import Row, Table
from jaxcheck._src.runtime.distributed import require_agreement, select_devices, with_device_config
from jaxcheck._src.runtime.float64 import enable_float64
from jaxcheck._src.validation.captures import clear_stale_traces
from jaxcheck._src.validation.precision import (
    InsufficientPrecision,
    call_in_float32,
    call_in_sufficient_precision,
    promote,
)

ModelLike = Model | Callable[[], Model]

_RowsByName = dict[tuple[Hashable, Hashable], Row]  # by model name and statistic name

_MAX_CHECKS = 10**6

# With more models than this, each check starts with the reduced number of replicates.
_MAX_MODELS_AT_DEFAULT_DRAWS = 50
_REDUCED_NUM_DRAWS = 2000

# A bound survives the adjustment with this many replicates for each unit of its factor.
_DRAWS_PER_ADJUSTMENT_FACTOR = 200
_MAX_REFINEMENT_DRAWS = 2**19

_TINY_P_VALUE = 1e-9  # so small that no adjustment clips it at 1


@with_jax_options
@with_device_config
def check_many(
    key: Array,
    models: Mapping[Any, ModelLike] | Sequence[ModelLike],
    statistics: Mapping[Any, StatisticLike] | Sequence[StatisticLike],
    method: str = "auto",
    *,
    posteriors: Mapping[Any, object] | Sequence[object] | None = None,
    num_draws: int | None = None,
    adjust: str = "bh",
    devices: Sequence[jax.Device] | None = None,
    progress: bool = True,
    **options: Unpack[CheckManyKeywords],
) -> Table:
    """Check each statistic of each model, and adjust the p-values for multiple testing.

    Models that differ only in the values of their data and inputs are compiled once and batched.
    A check that fails or raises gives a row that states the reason, and an `UnreliableWarning`.
    A row's random numbers depend on the key and on its own names, not on the other rows.

    Args:
        key: A JAX random key.
        models: A dict by name, or a list, of `Model`s or of functions that each return one.
        statistics: A dict by name, or a list, of functions of the data, `Statistic`s or
            `Discrepancy`s.
        method: As in `check`.
        posteriors: Draws for any of the models, by name. jaxcheck fits the others.
        num_draws: Number of replicates of each check. By default as in `check` for up to 50
            models and 2,000 for more; a row that gets only a bound is then repeated with more
            replicates, if the adjustment requires it.
        adjust: `"bh"`, `"by"`, `"holm"` or `"storey"`; see `evidence.adjust`.
        devices: As in `calibrate`.
        progress: Whether to show a progress bar.
        **options: Any other option of `check`, for every row.

    Returns:
        A `Table` with a row for each model and statistic.

    Raises:
        TypeError: If `models` or `statistics` is empty or not a collection, an option is unknown,
            or the call is under `jit` or `vmap`.
        ValueError: If an option is invalid for every model, or `posteriors` has an unknown name.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (3,))
        >>> y = jnp.array([-0.5, 0.2, 1.8])
        >>> models = {"a": jaxcheck.Model(y, simulate), "b": jaxcheck.Model(y + 3, simulate)}
        >>> table = jaxcheck.check_many(
        ...     jax.random.key(0), models, [jnp.mean], "classic", params={"mu": 0.5}, progress=False
        ... )
        >>> [row.model for row in table if row.p_adjusted < 0.05]
        ['b']
    """
    key = as_key(key)
    named_models = _index_by_name(models, "models")
    named_posteriors = _index_by_name(posteriors, "posteriors") if posteriors else {}
    if is_traced(key) or is_tracing():
        raise TypeError("check_many cannot run under jit or vmap; use vmap of pure_check")
    named_statistics = _index_by_name(statistics, "statistics")
    quantities = {name: as_quantity(statistic) for name, statistic in named_statistics.items()}
    as_count(len(named_models) * len(quantities), "the number of checks", 1, _MAX_CHECKS)
    if num_draws is not None:
        as_count(num_draws, "num_draws", MIN_ESS, MAX_DRAWS)
    if unknown := [name for name in named_posteriors if name not in named_models]:
        raise ValueError(f"posteriors has the names {unknown}, but models has not")
    validate_adjustment(adjust)
    check_options = CheckOptions.from_keywords(options)
    methods = select_methods(method, quantities, check_options)
    checker = BatchChecker(key, quantities, methods, select_devices(devices), progress)
    method_names = {name: method.name for name, method in methods.items()}
    settings = (jax.random.key_data(key).tolist(), list(named_models), method_names, num_draws)
    require_agreement(repr(settings), checker.devices, "the key, the names and the settings")

    def get_initial_options(model: Model) -> CheckOptions:
        if num_draws is not None:
            return replace(check_options, num_draws=num_draws)
        if len(named_models) > _MAX_MODELS_AT_DEFAULT_DRAWS:
            return replace(check_options, num_draws=_REDUCED_NUM_DRAWS)
        return replace(check_options, num_draws=get_default_num_draws(model))

    groups, rows = _group_models(checker, named_models, named_posteriors)
    for group in groups:
        rows |= _check_group(checker, group, named_posteriors, get_initial_options(group[0].model))
    if num_draws is None:
        rows |= _refine_bounds(checker, groups, rows, adjust, get_initial_options)
    table = Table([rows[names] for names in itertools.product(named_models, quantities)], adjust)
    _warn_of_unreliable_rows(table)
    return table


def _index_by_name[T](items: Mapping[Any, T] | Sequence[T], argument: str) -> dict[Hashable, T]:
    if isinstance(items, list | tuple):
        items = dict(enumerate(items))
    if not isinstance(items, Mapping) or not items:
        raise TypeError(f"{argument} must be a dict by name or a list, and not empty")
    return dict(items)


def _index_rows(rows: Iterable[Row]) -> _RowsByName:
    return {(row.model, row.statistic): row for row in rows}


def _group_models(
    checker: BatchChecker,
    models: Mapping[Hashable, ModelLike],
    posteriors: Mapping[Hashable, object],
) -> tuple[list[list[ModelEntry]], _RowsByName]:
    """Load the models, and return the groups that can be batched and the rows of any failures."""
    bundle = Bundle(tuple(checker.quantities.values()))
    methods = {method.name: method for method in checker.methods.values()}
    groups = defaultdict(list)
    error_rows = []
    for name, model in models.items():
        try:
            entry = _load_entry(name, model, posteriors.get(name), bundle)
            signatures = [method.get_batch_signature(entry.model) for method in methods.values()]
            groups[entry.signature, *signatures].append(entry)
        except Exception as error:  # whatever the user's own code raises
            for statistic_name, method in checker.methods.items():
                error_rows.append(Row(name, statistic_name, method.name).with_error(error))
    return list(groups.values()), _index_rows(error_rows)


def _check_group(
    checker: BatchChecker,
    group: list[ModelEntry],
    posteriors: Mapping[Hashable, object],
    options: CheckOptions,
) -> _RowsByName:
    """Validate each statistic, and compute its rows for the models of `group`."""
    errors = _validate_group(group, checker.quantities, options.params, posteriors)
    rows = [
        Row(entry.name, name, checker.methods[name].name).with_error(error)
        for entry in group
        for name, error in errors.items()
    ]
    valid_names = [name for name in checker.quantities if name not in errors]
    return _index_rows(rows + checker.compute_rows(group, valid_names, options))


def _refine_bounds(
    checker: BatchChecker,
    groups: list[list[ModelEntry]],
    rows: _RowsByName,
    adjustment: str,
    get_initial_options: Callable[[Model], CheckOptions],
) -> _RowsByName:
    """Repeat the checks whose bound has too few replicates to survive the adjustment."""
    bounded = {names for names, row in rows.items() if row.reliable and row.is_bound}
    factor = _compute_adjustment_factor(len(rows), len(bounded), adjustment)
    required_count = min(_DRAWS_PER_ADJUSTMENT_FACTOR * factor, _MAX_REFINEMENT_DRAWS)
    refined_rows = []
    for group, (name, method) in itertools.product(groups, checker.methods.items()):
        entries = [entry for entry in group if (entry.name, name) in bounded]
        if not entries:
            continue
        model = group[0].model
        options = method.refine_bound(model, get_initial_options(model), required_count)
        if options is not None:
            refined_rows += checker.compute_rows(entries, [name], options)
    return _index_rows(refined_rows)


def _compute_adjustment_factor(check_count: int, bound_count: int, adjustment: str) -> int:
    """Compute the factor by which the adjustment multiplies `bound_count` tiny p-values."""
    p_values = np.where(np.arange(check_count) < bound_count, _TINY_P_VALUE, 1)
    return round(float(adjust(p_values, adjustment)[0]) / _TINY_P_VALUE)


def _warn_of_unreliable_rows(table: Table) -> None:
    if unreliable := [row for row in table if not row.reliable]:
        first = unreliable[0]
        warn_unreliable(
            f"{len(unreliable):,} of {len(table):,} checks have no reliable p-value. The first is "
            f"{first.statistic!r} of {first.model!r}: {first.reason}"
        )


def _load_entry(name: Hashable, model: ModelLike, posterior: object, bundle: Bundle) -> ModelEntry:
    """Build a model and validate its draws, in the precision that they need."""
    if callable(model):
        try:
            model = model()
        except TypeError as error:
            error.add_note("Wrap a NumPyro model in jaxcheck.from_numpyro(fn, model_args=...).")
            raise
    model = require_model(model)
    model.require_available("data")
    clear_stale_traces(model, bundle.members)
    make_entry = functools.partial(_make_entry, name, posterior=posterior, bundle=bundle)
    return call_in_sufficient_precision(make_entry, model)


def _make_entry(name: Hashable, model: Model, posterior: object, bundle: Bundle) -> ModelEntry:
    is_float64 = jax.config.jax_enable_x64
    if posterior is None:
        validate_conditioning(model)
        return ModelEntry(name, model, None, Diagnosis(), is_float64)
    draws, diagnosis = load_draws(model, posterior, bundle)
    return ModelEntry(name, model, draws, diagnosis, is_float64)


def _validate_group(
    group: list[ModelEntry],
    quantities: Mapping[Hashable, Statistic | Discrepancy],
    params: object,
    posteriors: Mapping[Hashable, object],
) -> dict[Hashable, Exception]:
    """Validate each statistic on the group's first model, and return the errors by name.

    If a statistic needs float64, the entries of `group` are replaced in place by promoted ones.
    """
    bundle = Bundle(tuple(quantities.values()))

    def validate_quantity(quantity: Statistic | Discrepancy, model: Model) -> None:
        if params is not None:
            validate_params(model, params, "params")
        validate_quantities(model, [quantity], group[0].draws)

    errors = {}
    for name, quantity in quantities.items():
        try:
            with enable_float64(group[0].is_float64):
                call_in_float32(functools.partial(validate_quantity, quantity), group[0].model)
        except InsufficientPrecision:
            with enable_float64():
                group[:] = [
                    _make_entry(
                        entry.name, promote(entry.model), posteriors.get(entry.name), bundle
                    )
                    for entry in group
                ]
        except Exception as error:  # whatever the user's own code raises
            errors[name] = error
    return errors
