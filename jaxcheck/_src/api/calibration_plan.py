"""The validated settings of a calibration run, and the programs that compute it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxcheck._src.api.check_context import make_check_context
from jaxcheck._src.api.data_sources import DataSourceLike, make_data_source
from jaxcheck._src.api.driver import StatisticLike
from jaxcheck._src.core.conversion import as_count, as_key
from jaxcheck._src.core.device_config import materialize
from jaxcheck._src.core.model import Model, require_model
from jaxcheck._src.core.outcomes import FAILED_OUTCOME
from jaxcheck._src.core.quantities import as_quantity
from jaxcheck._src.core.status import Status
from jaxcheck._src.core.types import Data, Params
from jaxcheck._src.inference.base import WeightedDraws
from jaxcheck._src.inference.interface import Engine
from jaxcheck._src.inference.registry import get_custom_codes
from jaxcheck._src.methods.base import CheckContext, PyTree
from jaxcheck._src.methods.options import CheckOptions
from jaxcheck._src.methods.registry import resolve_method, validate_options
from jaxcheck._src.numerics.random import RandomStream
from jaxcheck._src.numerics.tail_probability import Tails
from jaxcheck._src.results.calibration import LOG_LIKELIHOOD, RESULT_COLUMNS, Calibration
from jaxcheck._src.runtime.batching import BatchProgram
from jaxcheck._src.runtime.compilation import Program, execute_program
from jaxcheck._src.runtime.runner import BatchRunner

_MAX_DATASETS = 10**8
_MAX_STORED_ELEMENTS = 10**9  # in all the datasets, with `keep_data`
_MAX_RANK_ELEMENTS = 10**8  # above this, only the log likelihood is ranked

_PREPARATION_STREAM = 2  # of the run's key; `BatchProgram` uses the streams 0 and 1


class CalibrationPlan:
    """A calibration run, ready to execute.

    Construction validates the arguments, which are those of `calibrate`, and runs each method's
    `prepare_run`.

    Attributes:
        num_datasets: Number of datasets.
        context: The context that is copied for each dataset.
    """

    def __init__(
        self,
        key: Array,
        model: Model,
        statistic: StatisticLike,
        method_names: str | Sequence[str],
        num_datasets: int,
        options: CheckOptions,
        *,
        data_from: DataSourceLike,
        keep_data: bool,
    ) -> None:
        key = as_key(key)
        quantity = as_quantity(statistic)
        require_model(model).require_available("new_data")
        self.num_datasets = as_count(num_datasets, "num_datasets", 1, _MAX_DATASETS)
        if keep_data and self.num_datasets * model.size > _MAX_STORED_ELEMENTS:
            raise ValueError(
                f"keep_data holds up to {_MAX_STORED_ELEMENTS:,} numbers, not "
                f"{self.num_datasets * model.size:,}; reduce num_datasets"
            )
        names = [method_names] if isinstance(method_names, str) else method_names
        methods = [resolve_method(name, quantity) for name in names]
        if not methods:
            raise ValueError("methods is empty; pass at least one method name")
        self._methods = {method.name: method for method in methods}
        self._source = make_data_source(model, data_from)
        self._keeps_data = keep_data
        self._is_from_prior = data_from is None and not model.backend.has_data_dependent_prior
        if options.params is None and isinstance(data_from, Mapping):
            options = replace(options, params=data_from)
        validate_options(methods, options)
        self.context = make_check_context(
            key, model, quantity, self._methods.values(), options, is_batched=True
        )
        program = Program(self._prepare_methods, key, model, self._source)
        if program.outputs:
            self._preparations = execute_program(program)
        else:  # no method has arrays to prepare, so nothing is compiled
            self._preparations = jax.tree.unflatten(program.output_tree, [])

    def _prepare_methods(self, key: Array, model: Model, source: Partial) -> dict[str, PyTree]:
        context = self.context.for_model(jax.random.fold_in(key, _PREPARATION_STREAM), model)

        def draw_dataset(key: Array) -> Data:
            return source(key).y

        return {
            name: method.prepare_run(context, draw_dataset)
            for name, method in self._methods.items()
        }

    def build_batch(
        self, engines: tuple[Engine, ...], retry_state: dict[str, Array] | None = None
    ) -> BatchProgram:
        """Build the program that fits each dataset with `engines` and computes its p-values."""
        context = self.context
        is_retry = retry_state is not None
        batch_size = None
        runs_in_lockstep = True
        if engines:
            main_engine = engines[-1] if is_retry else engines[0]  # does most of the work
            batch_size = main_engine.cpu_batch_size
            runs_in_lockstep = main_engine.is_vectorizable
        return BatchProgram(
            functools.partial(self._check_dataset, engines),
            context.key,
            (context.model, self._source, context.params, self._preparations),
            self.num_datasets,
            fit_batch_size=batch_size,
            # Retried datasets are not consecutive, so they cannot share random numbers.
            uses_common_random_numbers=runs_in_lockstep and not is_retry,
            # A dataset's own refits already fill the vector registers.
            fused=runs_in_lockstep and context.refits is None,
            rows=retry_state,
        )

    def build_retry(self, runner: BatchRunner, engines: tuple[Engine, ...]) -> BatchProgram:
        """Build the program for the last of `engines`, given the modes that the others found."""
        if self.context.folds is not None:  # the folds' fits are not stored, so they are repeated
            return self.build_batch(engines, runner.results["retry_state"])
        return self.build_batch(engines[-1:], runner.results.get("retry_state", {}))

    def run_traceable(self) -> Calibration:
        """Run all datasets in one traceable program, which includes the engine fallback."""
        batch = self.build_batch(self.context.engines)
        return Calibration.from_arrays(batch.run_traceable(), self.get_settings(batch))

    def get_settings(self, batch: BatchProgram) -> dict[str, PyTree]:
        """Return the settings that a `Calibration` and a checkpoint record."""
        settings: dict[str, PyTree] = {
            "methods": list(self._methods),
            "num_datasets": self.num_datasets,
            "num_draws": self.context.num_draws,
            "block_size": batch.block_size,
            "engines": [engine.name for engine in self.context.engines],
            "notes": list(self.context.notes),
        }
        if custom_codes := get_custom_codes(self.context.engines):
            settings["engine_codes"] = custom_codes  # for a reader that lacks the registration
        return settings

    def compute_fingerprint(self, batch: BatchProgram) -> str:
        """Digest the program and its inputs.

        The preparations are omitted: they follow from the rest, up to a device's rounding.
        """
        context = self.context
        return batch.program.fingerprint(context.key, context.model, self._source, context.params)

    def _check_dataset(
        self,
        engines: tuple[Engine, ...],
        shared_key: Array,
        dataset_key: Array,
        model: Model,
        source: Partial,
        params: Params | None,
        preparations: dict[str, PyTree],
        retry_state: dict[str, Array] | None = None,
    ) -> dict[str, PyTree]:
        """Simulate and fit one dataset, and return its row of the run's results."""
        retry_state = retry_state or {}
        if "key" in retry_state:
            implementation = jax.random.key_impl(dataset_key)
            shared_key = jax.random.wrap_key_data(retry_state["key"], impl=implementation)
        data_key, dataset_key = jax.random.split(dataset_key)
        dataset = materialize(source(data_key))  # drawn once, read often
        context = replace(
            self.context,
            key=shared_key,
            dataset_key=dataset_key,
            model=model.with_data(dataset.y),
            params=params,
            engines=engines,
        )
        if any(method.needs_posterior(model) for method in self._methods.values()):
            context = context.with_posterior(retry_state.get("known_modes"))
        fit = context.weighted_draws

        row: dict[str, PyTree] = {column: {} for column in RESULT_COLUMNS}
        if context.folds is not None:
            row["retry_state"] = {"key": jax.random.key_data(shared_key)}
        elif fit is not None and len(self.context.engines) > 1:
            row["retry_state"] = {"known_modes": fit.known_modes}
        for name, method in self._methods.items():
            tails = method.compute_prepared_p_value(context, preparations[name])
            for column, value in zip(
                RESULT_COLUMNS, _mask_tails(tails, dataset.is_valid), strict=True
            ):
                row[column][name] = value
        if fit is not None:
            row["fit_outcome"] = jnp.where(dataset.is_valid, fit.outcome, jnp.uint8(FAILED_OUTCOME))
            if self._is_from_prior and (ranks := self._compute_ranks(context, fit, dataset.params)):
                row["ranks"] = ranks
        if self._keeps_data:
            row["data"] = dataset.y
        return row

    def _compute_ranks(
        self, context: CheckContext, fit: WeightedDraws, true_params: Params
    ) -> dict[str, Array]:
        """Rank the true values in the posterior (Talts et al. 2018; Modrák et al. 2025)."""
        tie_breaker = jax.random.uniform(
            jax.random.fold_in(context.dataset_key, RandomStream.RANKS)
        )
        pairs = {name: (draws, true_params[name]) for name, draws in fit.values.items()}
        true_params = context.model.drop_discrete_latents(true_params)
        element_count = self.num_datasets * sum(x.size for x in true_params.values())
        if context.allows_label_switching or element_count > _MAX_RANK_ELEMENTS:
            pairs = {}
        if context.has_likelihood_engine:
            name = f"{LOG_LIKELIHOOD}_" if LOG_LIKELIHOOD in pairs else LOG_LIKELIHOOD
            pairs[name] = (fit.log_likelihood, context.model.total_log_likelihood(true_params))
        return {name: fit.rank(draws, truth, tie_breaker) for name, (draws, truth) in pairs.items()}


def _mask_tails(tails: Tails, is_valid: Array | bool) -> tuple[Array, ...]:
    """Return the `RESULT_COLUMNS`. Invalid data get only `BAD_DATA`, so they are not retried."""
    return (
        jnp.where(is_valid, tails.upper, jnp.nan),
        jnp.where(is_valid, tails.lower, jnp.nan),
        jnp.where(is_valid, tails.mcse, jnp.nan),
        tails.is_bound & is_valid,
        jnp.where(is_valid, tails.status, jnp.uint32(int(Status.BAD_DATA))),
    )
