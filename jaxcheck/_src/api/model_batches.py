"""The checks of several models of one structure, computed as a batch."""

import collections
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcheck._src.api.check_context import make_check_context
from jaxcheck._src.api.driver import (
    add_diagnosis,
    compute_result,
    fit_with_engine,
    has_failed_fit,
    needs_fit,
    run_batch_with_fallback,
)
from jaxcheck._src.core.draws import Diagnosis, Draws
from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Bundle, Discrepancy, Statistic
from jaxcheck._src.inference.base import WeightedDraws
from jaxcheck._src.inference.interface import Engine
from jaxcheck._src.inference.registry import DEFAULT_ENGINE
from jaxcheck._src.methods.base import CheckContext
from jaxcheck._src.methods.interface import Method
from jaxcheck._src.methods.options import CheckOptions
from jaxcheck._src.methods.registry import CheckGroup, group_checks
from jaxcheck._src.results.result import Result
from jaxcheck._src.results.table import Row
from jaxcheck._src.runtime.batching import BatchProgram
from jaxcheck._src.runtime.float64 import enable_float64
from jaxcheck._src.runtime.runner import BatchRunner

_MAX_BATCH_ELEMENTS = 2**27  # in the data and the draws of the models that are stored at once

_ASSUMED_PARAMETER_COUNT = 30  # for a model that does not state its shapes
_EXTRA_VALUES_PER_DRAW = 3  # stored with each draw's parameters, such as its weight


class ModelEntry(NamedTuple):
    """A named model, the user's draws and their diagnosis, and the precision that it needs."""

    name: Hashable
    model: Model
    draws: Draws | None
    diagnosis: Diagnosis
    is_float64: bool

    @property
    def arrays(self) -> list[Array]:
        """The leaves of the model and the draws."""
        return jax.tree.leaves((self.model, self.draws))

    @property
    def signature(self) -> Hashable:
        """A value that is equal for entries whose arrays can be stacked."""
        leaves, structure = jax.tree.flatten(self.draws)
        with jax.enable_x64(self.is_float64):
            return self.is_float64, self.model.signature, structure, *map(jax.typeof, leaves)


class _StackedModels(NamedTuple):
    """The arrays of a batch with a leading axis over the models, or one row of them."""

    name_hashes: np.ndarray
    leaves: list[np.ndarray]
    fit: WeightedDraws | None = None


class BatchChecker(NamedTuple):
    """The settings that all checks of one `check_many` call share."""

    key: Array
    quantities: Mapping[Hashable, Statistic | Discrepancy]
    methods: Mapping[Hashable, Method]
    devices: Sequence[jax.Device]
    progress: bool

    def compute_rows(
        self,
        entries: list[ModelEntry],
        statistic_names: Collection[Hashable],
        options: CheckOptions,
    ) -> list[Row]:
        """Compute a row for each named statistic of each model, in batches of bounded memory.

        Args:
            entries: Models with equal signatures.
            statistic_names: Keys of `quantities`.
            options: The options, with `num_draws` set.
        """
        assert options.num_draws is not None
        batch_size = max(_MAX_BATCH_ELEMENTS // _count_elements(entries[0], options.num_draws), 1)
        rows: list[Row] = []
        with enable_float64(entries[0].is_float64):
            for start in range(0, len(entries), batch_size):
                batch = _ModelBatch(self, entries[start : start + batch_size], options)
                rows.extend(batch.compute_rows(statistic_names))
        return rows


class _ModelBatch:
    """Stacked models, whose one fit serves all their statistics."""

    def __init__(
        self, checker: BatchChecker, entries: list[ModelEntry], options: CheckOptions
    ) -> None:
        self._checker = checker
        self._entries = entries
        self._options = options
        self._model = entries[0].model
        self._draws = entries[0].draws
        self._structure = jax.tree.structure((self._model, self._draws))
        columns = zip(*(entry.arrays for entry in entries), strict=True)
        self._stack = _StackedModels(
            name_hashes=np.stack([_hash_name(entry.name) for entry in entries]),
            leaves=[np.stack(column) for column in columns],
        )
        self._fit_key, self._check_key = jax.random.split(checker.key)
        self._fit: WeightedDraws | None = None

    def compute_rows(self, statistic_names: Collection[Hashable]) -> Iterator[Row]:
        """Yield a row for each named statistic of each model. An exception gives error rows."""
        quantities = self._checker.quantities
        methods = {name: self._checker.methods[name] for name in statistic_names}
        pending = collections.deque(group_checks(methods, quantities))
        while pending:
            group = pending.popleft()
            try:
                yield from self._check_group(group)
            except Exception as error:  # whatever the user's own code raises
                method, names, _ = group
                if len(names) > 1:  # retry each statistic alone, to isolate the error
                    pending.extend(CheckGroup(method, [name], quantities[name]) for name in names)
                else:
                    for entry in self._entries:
                        yield Row(entry.name, names[0], method.name).with_error(error)

    def _check_group(self, group: CheckGroup[Hashable]) -> list[Row]:
        method = group.method
        context = make_check_context(
            self._checker.key,
            self._model,
            group.quantity,
            [method],
            self._options,
            has_draws=self._draws is not None,
        )
        fit = self._fit_once(context) if needs_fit(method, context, self._draws) else None
        key = self._check_key
        if not method.supports_bundles:
            key = _fold_in_hash(key, _hash_name(group.names[0]))
        results = self._run_with_fallback(
            functools.partial(self._check_model, method, context),
            key,
            self._stack._replace(fit=fit),
            context.engines if context.has_inner_fits else (),
            functools.partial(_get_retry_status, None if context.refits is None else fit),
            batch_size=method.cpu_batch_size,
        )
        # `results.notes` starts with the first model's notes; each row gets its own model's.
        shared_notes = results.notes[len(self._model.backend.notes) :]
        rows = []
        for index, entry in enumerate(self._entries):
            result = jax.tree.map(operator.itemgetter(index), results)
            result = replace(result, notes=entry.model.backend.notes + shared_notes)
            for name, member in zip(group.names, result.split_members(), strict=True):
                member = add_diagnosis(member.to_host(), entry.diagnosis, context)
                rows.append(Row(entry.name, name, method.name).with_result(member))
        return rows

    def _fit_once(self, context: CheckContext) -> WeightedDraws:
        """Fit the models once. Label switching is allowed only if every quantity is invariant."""
        if self._fit is None:
            context = replace(context, quantity=Bundle(tuple(self._checker.quantities.values())))
            self._fit = self._run_with_fallback(
                functools.partial(self._fit_model, context),
                self._fit_key,
                self._stack,
                context.engines,
                operator.attrgetter("status"),
            )
        return self._fit

    def _fit_model(
        self, context: CheckContext, engines: tuple[Engine, ...], key: Array, row: _StackedModels
    ) -> WeightedDraws:
        model, _ = jax.tree.unflatten(self._structure, row.leaves)
        key = _fold_in_hash(key, row.name_hashes)
        return fit_with_engine(engines[-1], context, key, model, row.fit)

    def _check_model(
        self,
        method: Method,
        context: CheckContext,
        engines: tuple[Engine, ...],
        key: Array,
        row: _StackedModels,
    ) -> Result:
        key = _fold_in_hash(key, row.name_hashes)
        model, draws = jax.tree.unflatten(self._structure, row.leaves)
        draws = method.select_latents(draws, model)
        # Without inner fits there is no fallback, but the notes still describe the engines.
        context = replace(context, engines=engines or context.engines)
        return _drop_plot_data(compute_result(method, context, key, model, draws, row.fit))

    def _run_with_fallback[T](
        self,
        compute_row: Callable[[tuple[Engine, ...], Array, _StackedModels], T],
        key: Array,
        stack: _StackedModels,
        engines: tuple[Engine, ...],
        get_status: Callable[[T], np.ndarray],
        *,
        batch_size: int | None = None,
    ) -> T:
        """Call `compute_row(engines[:1], key, row)` on each row, and add engines where it fails.

        If `compute_row` returns a fit, a retry receives the failed one as `row.fit`.
        """
        model_count = len(self._entries)

        def build_batch(engines: tuple[Engine, ...], rows: _StackedModels) -> BatchProgram:
            return BatchProgram(
                lambda _shared_key, _row_key, key, row: compute_row(engines, key, row),
                key,
                (key,),
                model_count,
                rows=rows,
                uses_common_random_numbers=False,
                fused=False,
                fit_batch_size=batch_size
                or (engines[-1] if engines else DEFAULT_ENGINE).cpu_batch_size,
            )

        def build_retry(engines: tuple[Engine, ...]) -> BatchProgram:
            if isinstance(runner.results, WeightedDraws):
                return build_batch(engines, stack._replace(fit=runner.results))
            return build_batch(engines, stack)

        first_batch = build_batch(engines[:1], stack)
        progress = self._checker.progress and model_count > 1
        runner: BatchRunner = BatchRunner(
            first_batch.program, model_count, self._checker.devices, progress=progress
        )
        return run_batch_with_fallback(runner, first_batch, engines, build_retry, get_status)


def _count_elements(entry: ModelEntry, num_draws: int) -> int:
    """Estimate the array elements that one model's inputs and fit occupy."""
    parameter_count = _ASSUMED_PARAMETER_COUNT
    if entry.model.shapes:
        parameter_count = sum(math.prod(shape) for shape in entry.model.shapes.values())
    fit_elements = 2 * num_draws * (parameter_count + _EXTRA_VALUES_PER_DRAW)
    return sum(np.size(x) for x in entry.arrays) + fit_elements


def _drop_plot_data(result: Result) -> Result:
    posterior = None if result.posterior is None else _drop_plot_data(result.posterior)
    return replace(result, draws=None, reference=None, posterior=posterior)


def _get_retry_status(source_fit: WeightedDraws | None, results: Result) -> np.ndarray:
    """Combine each model's statuses; 0 if the fit that its replicates came from has failed."""
    status = np.bitwise_or.reduce(results.status.reshape(len(results.status), -1), axis=1)
    if source_fit is None:
        return status
    return np.where(has_failed_fit(source_fit.status), 0, status)


def _hash_name(name: Hashable) -> np.ndarray:
    """Hash `str(name)` to two 32-bit integers, without the per-process salt of `hash`."""
    return np.frombuffer(hashlib.sha256(ascii(str(name)).encode()).digest()[:8], "<u4")


def _fold_in_hash(key: Array, name_hash: np.ndarray) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, name_hash[0]), name_hash[1])
