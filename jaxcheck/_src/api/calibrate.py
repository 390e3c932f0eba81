"""`calibrate` and `pure_calibrate`: the distribution of p-values over simulated datasets."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Unpack

import jax
import numpy as np
from jax import Array

from jaxcheck._src.api.calibration_plan import CalibrationPlan
from jaxcheck._src.api.data_sources import DataSourceLike
from jaxcheck._src.api.driver import StatisticLike, run_batch_with_fallback, warn_unreliable
from jaxcheck._src.api.input_validation import (
    validate_conditioning,
    validate_params,
    validate_quantities,
)
from jaxcheck._src.compat.jax import CALLBACK_PRIMITIVES
from jaxcheck._src.compat.jaxpr import collect_primitives
from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.core.model import Model, require_model
from jaxcheck._src.core.quantities import as_quantity
from jaxcheck._src.core.split import Split
from jaxcheck._src.core.status import FATAL
from jaxcheck._src.core.types import is_traced
from jaxcheck._src.inference.abc import ABC
from jaxcheck._src.methods.base import FitFunction, PyTree
from jaxcheck._src.methods.options import (
    CheckOptions,
    CommonKeywords,
    GivenLike,
    ParamsLike,
    RegionLike,
)
from jaxcheck._src.results.calibration import Calibration
from jaxcheck._src.results.calibration_report import describe_failures, describe_ranks
from jaxcheck._src.runtime.checkpoint import Checkpoint
from jaxcheck._src.runtime.distributed import (
    get_process_position,
    require_agreement,
    select_devices,
    with_device_config,
)
from jaxcheck._src.runtime.runner import BatchRunner
from jaxcheck._src.validation.captures import clear_stale_traces
from jaxcheck._src.validation.precision import call_in_sufficient_precision, promote

DEFAULT_NUM_DRAWS = 800  # gives an RMS error near 0.015 in each p-value


@with_jax_options
@with_device_config
def calibrate(
    key: Array,
    model: Model,
    statistic: StatisticLike,
    methods: str | Sequence[str] = ("posterior", "partial"),
    num_datasets: int = 1_000_000,
    fit: FitFunction | None = None,
    *,
    data_from: DataSourceLike = None,
    params: ParamsLike | None = None,
    num_draws: int = DEFAULT_NUM_DRAWS,
    ties: str = CheckOptions.ties,
    keep_data: bool = False,
    given: GivenLike | None = None,
    region: RegionLike | None = None,
    beta: float | None = None,
    engine: str | ABC = CheckOptions.engine,
    split: Split | None = None,
    num_refits: int | None = None,
    refit_draws: int | None = None,
    refit_from: str | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: float = 60,
    devices: Sequence[jax.Device] | None = None,
    progress: bool = True,
) -> Calibration:
    """Simulate datasets shaped like the model's, and compute each method's p-value for each.

    Datasets whose diagnostics fail are marked and counted, and cause an `UnreliableWarning`.

    Args:
        key: A JAX random key.
        model: The model. Its data supply only their shape and mask.
        statistic: A function of the data, a `Statistic` or a `Discrepancy`.
        methods: One or more of the method names of `check`.
        num_datasets: Number of datasets to simulate.
        fit: A function `(key, y, num_draws)` that returns a dict of exact, independent posterior
            draws. By default jaxcheck fits each dataset, and retries failures with other engines.
        data_from: A dict of fixed parameters, another `Model` (its prior predictive), or a
            function `key -> y`. By default the prior predictive of `model`.
        params: The parameters for `"classic"`. By default those in `data_from`.
        num_draws: Number of replicates for each p-value.
        ties: As in `check`.
        keep_data: Whether to return the simulated datasets too, as `data`.
        given: As in `check`.
        region: As in `check`.
        beta: As in `check`.
        engine: As in `check`.
        split: As in `check`.
        num_refits: As in `check`, but 200 by default.
        refit_draws: As in `check`, but never increased.
        refit_from: As in `check`.
        checkpoint: A file to save the run in, and to resume it from if it exists.
        checkpoint_every: Seconds between saves.
        devices: The devices to run on, by default every local one. `jax.devices()` adds those of
            other processes. The choice changes no p-value.
        progress: Whether to show a progress bar.

    Returns:
        A `Calibration` with each method's p-value for each dataset.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an option is invalid, the checkpoint belongs to another run, or a method
            gives a p-value for no dataset.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (3,))
        >>> model = jaxcheck.Model(jnp.array([-0.5, 0.2, 1.8]), simulate)
        >>> key = jax.random.key(0)
        >>> run = jaxcheck.calibrate(
        ...     key, model, jnp.mean, "classic", 1000, data_from={"mu": 0.0}, progress=False
        ... )
        >>> round(float(run.p_upper["classic"].mean()), 1)
        0.5
    """
    options = CheckOptions(
        fit=fit,
        params=params,
        num_draws=num_draws,
        ties=ties,
        given=given,
        region=region,
        beta=beta,
        engine=engine,
        split=split,
        num_refits=num_refits,
        refit_draws=refit_draws,
        refit_from=refit_from,
    )
    quantity = as_quantity(statistic)
    clear_stale_traces(require_model(model), [quantity], fit, data_from)

    def run_calibration(model: Model) -> Calibration:
        validate_quantities(model, [quantity], is_observed=False)
        for name, values in {"params": params, "data_from": data_from}.items():
            if isinstance(values, Mapping):
                validate_params(model, values, name)
        if fit is None:
            validate_conditioning(model)
        source = data_from
        if isinstance(source, Model) and jax.config.jax_enable_x64:
            source = promote(source)
        plan = CalibrationPlan(
            key,
            model,
            quantity,
            methods,
            num_datasets,
            options,
            data_from=source,
            keep_data=keep_data,
        )
        return _run_plan(plan, checkpoint, checkpoint_every, select_devices(devices), progress)

    calibration = call_in_sufficient_precision(run_calibration, model, key, params, data_from)
    if not is_traced(calibration):
        _report_failures(calibration)
    return calibration


@with_jax_options
def pure_calibrate(
    key: Array,
    model: Model,
    statistic: StatisticLike,
    methods: str | Sequence[str] = ("posterior", "partial"),
    num_datasets: int = 1_000_000,
    fit: FitFunction | None = None,
    *,
    data_from: DataSourceLike = None,
    num_draws: int = DEFAULT_NUM_DRAWS,
    keep_data: bool = False,
    **options: Unpack[CommonKeywords],
) -> Calibration:
    """Compute `calibrate` as a pure function, for use under `jit` and `vmap`.

    It runs on one device, writes no checkpoint and issues no warning.

    Args:
        key: A JAX random key.
        model: The model. Its data supply only their shape and mask.
        statistic: As in `calibrate`.
        methods: As in `calibrate`.
        num_datasets: As in `calibrate`.
        fit: As in `calibrate`.
        data_from: As in `calibrate`.
        num_draws: As in `calibrate`.
        keep_data: As in `calibrate`.
        **options: The other keyword-only options of `check`, except `precision`.

    Returns:
        A `Calibration` of JAX arrays.

    Raises:
        TypeError: If an option is unknown or an argument has the wrong type.
        ValueError: If a shape or an option is invalid.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxcheck
        >>> def simulate(key, params):
        ...     return params["mu"] + jax.random.normal(key, (3,))
        >>> model = jaxcheck.Model(jnp.array([-0.5, 0.2, 1.8]), simulate)
        >>> @jax.jit
        ... def calibrate_mean(key, truth):
        ...     return jaxcheck.pure_calibrate(key, model, jnp.mean, "classic", 10, data_from=truth)
        >>> calibrate_mean(jax.random.key(0), {"mu": 0.0}).p_upper["classic"].shape
        (10,)
    """
    if "precision" in options:
        raise TypeError(
            "unknown option 'precision': a calibration run has a fixed number of replicates; "
            "pass num_draws="
        )
    check_options = CheckOptions.from_keywords({**options, "fit": fit, "num_draws": num_draws})
    plan = CalibrationPlan(
        key,
        model,
        statistic,
        methods,
        num_datasets,
        check_options,
        data_from=data_from,
        keep_data=keep_data,
    )
    return plan.run_traceable()


def _run_plan(
    plan: CalibrationPlan,
    checkpoint: str | os.PathLike | None,
    checkpoint_every: float,
    devices: Sequence[jax.Device],
    progress: bool,
) -> Calibration:
    """Run the datasets in batches on `devices`, with engine fallback on the host."""
    engines = plan.context.engines
    batch = plan.build_batch(engines[:1])
    if batch.program.is_traced:
        if checkpoint is not None:
            raise ValueError("checkpoint= cannot be used under jit or vmap")
        return plan.run_traceable()
    settings = plan.get_settings(batch)
    runner = BatchRunner(batch.program, plan.num_datasets, devices, progress=progress)
    _, process_count = get_process_position(devices)
    if checkpoint is not None or process_count > 1:
        header = {"settings": settings, "fingerprint": plan.compute_fingerprint(batch)}
        require_agreement(header, devices, "the model, the key and the settings")
        if checkpoint is not None:
            if collect_primitives(batch.program.jaxpr) & CALLBACK_PRIMITIVES:
                raise ValueError(
                    "a checkpoint cannot tell whether a callback has changed; "
                    "write the function in JAX, or omit checkpoint="
                )
            runner.attach_checkpoint(Checkpoint(checkpoint, header, checkpoint_every))
    build_retry = functools.partial(plan.build_retry, runner)
    results = run_batch_with_fallback(runner, batch, engines, build_retry, _combine_statuses)
    return Calibration.from_arrays(results, settings)


def _combine_statuses(results: dict[str, PyTree]) -> np.ndarray:
    return functools.reduce(np.bitwise_or, results["status"].values())


def _report_failures(calibration: Calibration) -> None:
    """Raise if a method has no p-value at all, and warn of failed diagnostics."""
    for method, status in calibration.status.items():
        if np.isnan(calibration.p_upper[method]).all():
            fatal_bits = status & int(FATAL)
            raise ValueError(describe_failures(method, fatal_bits if fatal_bits.all() else status))
        if status.any():
            warn_unreliable(describe_failures(method, status))
    if calibration.ranks is not None and not calibration.ranks_are_uniform:
        warn_unreliable(describe_ranks(calibration))
