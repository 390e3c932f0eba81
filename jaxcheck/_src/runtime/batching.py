"""Execution of one dataset's program for many datasets, in bounded memory and on every device.

The work is divided at three levels:

- A block is consecutive datasets that share one key, so their common random numbers are generated
  once. Each p-value keeps its distribution, and different blocks are independent.
- A step is the blocks that run under one `vmap`.
- A call is the steps that each device runs before it returns results to the host.

Keys derive from global dataset indices, so no draw depends on the devices, steps or calls.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled

from jaxcheck._src.compat.jax import set_thread_float64
from jaxcheck._src.compat.jaxpr import get_max_array_size
from jaxcheck._src.core.device_config import get_batch_size, get_device_config, materialize
from jaxcheck._src.core.jax_options import with_jax_options
from jaxcheck._src.core.types import PyTree
from jaxcheck._src.rewrites.reductions import fuse_reductions
from jaxcheck._src.runtime.compilation import Program, ProgramInputs
from jaxcheck._src.runtime.distributed import gather_arrays, get_local_devices, get_process_position

Indices = range | np.ndarray

# Limits on the largest array of a block. The draws depend on the block size, so these limits are
# the same on every device, and are not in `DeviceConfig`.
_MAX_BLOCK_ELEMENTS = 2**24
_MAX_FIT_BLOCK_ELEMENTS = 2**22  # beyond this, common random numbers save little of a fit's time

_BLOCK_SIZES = (256, 64, 16, 4)
_MIN_BLOCK_COUNT = 64  # standard errors are estimated from the variance between blocks
_MIN_STEP_COUNT = 4  # in a run, if it has that many blocks

_MAX_STEPS_PER_CALL = 32
_MAX_DATASETS_PER_CALL = 2**16  # unless one step has more
_TARGET_CALLS_PER_DEVICE = 16  # a short run takes fewer steps per call to approach this


class _BatchPlan(NamedTuple):
    """How the datasets are grouped, and whether `fuse_reductions` is applied."""

    block_size: int
    blocks_per_step: int
    max_steps_per_call: int
    is_fused: bool

    @property
    def datasets_per_step(self) -> int:
        return self.block_size * self.blocks_per_step


class BatchProgram:
    """A program that computes `fn(block_key, dataset_key, *args)` for many datasets.

    Args:
        fn: Computes the outputs of one dataset.
        key: Random key from which the block keys and the dataset keys derive.
        args: Arguments that all datasets share.
        num_datasets: Total number of datasets.
        uses_common_random_numbers: Whether consecutive datasets form blocks. If not, any can run
            together.
        fit_batch_size: If `fn` fits a model, the largest number of blocks in one step on a CPU.
        rows: Arrays with one row for each dataset, which `fn` receives as its last argument.
        fused: Whether to apply `fuse_reductions`, which helps only for many datasets on a CPU.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        key: Array,
        args: tuple[PyTree, ...],
        num_datasets: int,
        *,
        uses_common_random_numbers: bool = True,
        fit_batch_size: int | None = None,
        rows: PyTree = None,
        fused: bool = True,
    ) -> None:
        row_args = [] if rows is None else [jax.tree.map(lambda x: x[0], rows)]
        self.program = Program(fn, key, key, *args, *row_args)
        self._num_datasets = num_datasets
        self._row_arrays = jax.tree.leaves(rows)
        constants, flat_args = self.program.inputs
        num_shared_args = len(flat_args) - len(self._row_arrays)
        self._shared_inputs = ProgramInputs(constants, flat_args[:num_shared_args])

        array_size = get_max_array_size(self.program.jaxpr)
        self.block_size = 1
        if uses_common_random_numbers:
            max_elements = _MAX_FIT_BLOCK_ELEMENTS if fit_batch_size else _MAX_BLOCK_ELEMENTS
            max_block_size = min(num_datasets // _MIN_BLOCK_COUNT, max_elements // array_size)
            self.block_size = next((size for size in _BLOCK_SIZES if size <= max_block_size), 1)
        blocks_per_step = get_batch_size(
            array_size * self.block_size,
            fit_batch_size,
            num_datasets // self.block_size // _MIN_STEP_COUNT,
        )
        max_steps = 1
        if rows is None:
            max_steps = max(_MAX_DATASETS_PER_CALL // (blocks_per_step * self.block_size), 1)
            max_steps = min(max_steps, _MAX_STEPS_PER_CALL)
        is_fused = fused and get_device_config().fuses_reductions
        self._plan = _BatchPlan(self.block_size, blocks_per_step, max_steps, is_fused)

    def run_traceable(self) -> PyTree:
        """Compute the stacked outputs of all datasets in one traceable loop on one device."""
        datasets_per_step = self._plan.datasets_per_step

        def run_step(step_index: Array) -> list[Array]:
            indices = step_index * datasets_per_step + jnp.arange(datasets_per_step)
            return _run_step(self.program, self._plan, self._shared_inputs, [indices])

        num_steps = math.ceil(self._num_datasets / datasets_per_step)
        outputs = jax.lax.map(run_step, jnp.arange(num_steps))
        outputs = [_merge_leading_axes(x, 2)[: self._num_datasets] for x in outputs]
        return jax.tree.unflatten(self.program.output_tree, outputs)

    def run_datasets(
        self, indices: Indices, devices: Sequence[jax.Device]
    ) -> Iterator[tuple[Indices, list[np.ndarray]]]:
        """Yield consecutive chunks of `indices`, each with its flattened outputs.

        If `devices` span several processes, each computes its part of a chunk, and all receive
        every result.
        """
        plan = self._plan
        local_devices = get_local_devices(devices)
        process_index, process_count = get_process_position(devices)
        steps_per_device = len(indices) / plan.datasets_per_step / len(devices)
        steps_per_call = math.ceil(steps_per_device / _TARGET_CALLS_PER_DEVICE)
        steps_per_call = min(plan.max_steps_per_call, steps_per_call)
        datasets_per_process = steps_per_call * plan.datasets_per_step * len(local_devices)
        chunk_size = datasets_per_process * process_count

        mesh = Mesh(np.array(local_devices), ("datasets",), axis_types=(AxisType.Auto,))
        inputs = jax.device_put(self._shared_inputs, NamedSharding(mesh, PartitionSpec()))
        make_arguments = functools.partial(
            self._make_call_arguments, indices, len(local_devices), steps_per_call
        )
        example_args = (inputs, *make_arguments(0))
        build = functools.partial(_compile_call, self.program, plan, mesh, example_args)
        executable = self.program.get_executable(build, (*plan, mesh))

        @with_jax_options
        def run_call(chunk_start: int) -> list[np.ndarray]:
            start = chunk_start + process_index * datasets_per_process
            outputs = executable(inputs, *make_arguments(start))
            return [_merge_leading_axes(np.asarray(x)[:, :steps_per_call], 3) for x in outputs]

        chunk_starts = range(0, len(indices), chunk_size)
        pool = _create_thread_pool(local_devices)
        try:
            for start, outputs in zip(chunk_starts, pool.map(run_call, chunk_starts), strict=True):
                chunk = indices[start : start + chunk_size]
                yield chunk, [x[: len(chunk)] for x in gather_arrays(outputs, devices)]
        finally:
            pool.shutdown(cancel_futures=True)

    def _make_call_arguments(
        self, indices: Indices, num_devices: int, steps_per_call: int, start: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Distribute `indices[start:]` over the local devices for one call.

        Returns:
            The dataset indices followed by the datasets' rows, each with leading shape
            `(num_devices, max_steps_per_call, datasets_per_step)`, and the number of steps that
            each device runs. The fixed shape lets every call use the same executable.
        """
        datasets_per_step = self._plan.datasets_per_step
        device_starts = start + steps_per_call * datasets_per_step * np.arange(num_devices)
        offsets = np.arange(self._plan.max_steps_per_call * datasets_per_step)
        positions = (device_starts[:, None] + offsets).clip(max=len(indices) - 1)
        positions = positions.reshape(num_devices, -1, datasets_per_step)
        dataset_indices = (
            indices.start + positions if isinstance(indices, range) else indices[positions]
        )
        remaining_steps = np.ceil((len(indices) - device_starts) / datasets_per_step)
        step_counts = remaining_steps.clip(0, steps_per_call).astype(np.int32)
        rows = [dataset_indices.astype(np.int32), *(x[dataset_indices] for x in self._row_arrays)]
        return rows, step_counts


def _run_step(
    program: Program, plan: _BatchPlan, inputs: ProgramInputs, rows: list[Array]
) -> list[Array]:
    """Compute the outputs of one step. `rows` is its dataset indices, followed by their rows."""
    key, _, *shared_args = inputs.args
    base_block_key, base_dataset_key = jax.random.split(key)

    def run_block(indices: Array, *block_rows: Array) -> list[Array]:
        block_key = jax.random.fold_in(base_block_key, indices[0] // plan.block_size)

        def run_dataset(index: Array, *row: Array) -> list[Array]:
            dataset_key = jax.random.fold_in(base_dataset_key, index)
            return program(inputs.constants, [block_key, dataset_key, *shared_args, *row])

        return _map_rows(run_dataset, indices, *block_rows)

    def run_blocks(*rows: Array) -> list[Array]:
        blocks = (x.reshape(plan.blocks_per_step, plan.block_size, *x.shape[1:]) for x in rows)
        return [_merge_leading_axes(x, 2) for x in _map_rows(run_block, *blocks)]

    return fuse_reductions(run_blocks, *rows) if plan.is_fused else run_blocks(*rows)


def _map_rows(fn: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
    """Apply `vmap`, except to a single row: under `vmap`, both branches of a `cond` would run."""
    if len(arrays[0]) > 1:
        return jax.vmap(fn)(*arrays)
    outputs = fn(*(array[0] for array in arrays))
    return [jnp.asarray(output)[None] for output in outputs]


def _merge_leading_axes[T: (Array, np.ndarray)](array: T, num_axes: int) -> T:
    return array.reshape(math.prod(array.shape[:num_axes]), *array.shape[num_axes:])


def _compile_call(
    program: Program, plan: _BatchPlan, mesh: Mesh, example_args: tuple[PyTree, ...]
) -> Compiled:
    """Compile a function that runs the first `step_counts[d]` steps of `rows` on each device d."""

    def run_steps(inputs: ProgramInputs, rows: list[Array], step_counts: Array) -> list[Array]:
        # Under `shard_map`, the leading device axis has length 1.
        def store_step(step_index: Array, buffers: list[Array]) -> list[Array]:
            outputs = _run_step(program, plan, inputs, [x[0, step_index] for x in rows])
            outputs = materialize(outputs)
            return [
                buffer.at[0, step_index].set(output)
                for buffer, output in zip(buffers, outputs, strict=True)
            ]

        buffers = [jnp.zeros(rows[0].shape + x.shape, x.dtype) for x in program.outputs]
        return jax.lax.fori_loop(0, step_counts[0], store_step, buffers)

    sharded = PartitionSpec("datasets")
    replicated = PartitionSpec()
    run_on_mesh = jax.shard_map(
        run_steps,
        mesh=mesh,
        in_specs=(replicated, sharded, sharded),
        out_specs=sharded,
        check_vma=False,
    )
    config = get_device_config(mesh.devices[0].platform)
    options = config.fused_compiler_options if plan.is_fused else config.default_compiler_options
    return jax.jit(run_on_mesh).lower(*example_args).compile(dict(options))


def _create_thread_pool(local_devices: Sequence[jax.Device]) -> ThreadPoolExecutor:
    """Create the threads that issue calls, with the calling thread's floating-point precision."""
    thread_count = get_device_config(local_devices[0].platform).thread_count
    if thread_count is None:
        thread_count = max(_count_cpu_cores() // len(local_devices), 1)
    # `jax.enable_x64` is thread-local, so each worker has to set it.
    is_float64 = jax.config.jax_enable_x64
    return ThreadPoolExecutor(thread_count, initializer=set_thread_float64, initargs=(is_float64,))


def _count_cpu_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
