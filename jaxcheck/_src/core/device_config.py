"""Tuning values that differ between a CPU and an accelerator.

They affect speed, memory use and rounding, but no random draw. `benchmarks/ablations.py` measures
the rewrites and the barriers on a CPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax

# Pairs of an XLA option's name and value.
CompilerOptions = tuple[tuple[str, int], ...]


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """The tuning values for one kind of device.

    Attributes:
        max_chunk_elements: Limit on an array computed for the draws of one dataset.
        max_batch_elements: Limit on an array computed for a batch of datasets or refits.
        max_batch_size: Limit on the number of jobs in one `vmap`.
        prefers_narrow_batches: Whether an engine's own, lower limit on the batch size applies.
        fuses_reductions: Whether `rewrites.reductions` applies to batches of datasets.
        rewrites_sorts: Whether `rewrites.sorting` applies to statistics.
        max_batch_last_elements: `rewrites.batch_last` applies to a density whose largest array
            has at most this many elements. 0 disables it.
        uses_barriers: Whether `materialize` inserts an optimization barrier.
        fused_compiler_options: For a program to which `rewrites.reductions` was applied.
        small_compiler_options: For a program without loops or large arrays.
        default_compiler_options: For every other program.
        thread_count: Number of host threads that issue calls, or None to divide the CPU's cores
            among the devices.
    """

    max_chunk_elements: int
    max_batch_elements: int
    max_batch_size: int
    prefers_narrow_batches: bool
    fuses_reductions: bool
    rewrites_sorts: bool
    max_batch_last_elements: int
    uses_barriers: bool
    fused_compiler_options: CompilerOptions = ()
    small_compiler_options: CompilerOptions = ()
    default_compiler_options: CompilerOptions = ()
    thread_count: int | None


_FULL_VECTOR_WIDTH = ("xla_cpu_prefer_vector_width", 512)  # XLA's default is half of AVX-512's
_OPTIMIZATION_LEVEL = "xla_backend_optimization_level"

CPU_CONFIG = DeviceConfig(
    # A CPU is fastest on arrays that fit its cache.
    max_chunk_elements=2**20,
    max_batch_elements=2**20,
    max_batch_size=1024,
    prefers_narrow_batches=True,
    fuses_reductions=True,
    rewrites_sorts=True,
    max_batch_last_elements=32,  # up to this size, a density's loops are too short to vectorize
    uses_barriers=True,
    fused_compiler_options=(_FULL_VECTOR_WIDTH,),
    # Optimizing a small program costs more than it saves.
    small_compiler_options=(_FULL_VECTOR_WIDTH, (_OPTIMIZATION_LEVEL, 0)),
    # Compilation dominates the time of a check. Level 1 still vectorizes, and compiles 25% faster.
    default_compiler_options=(_FULL_VECTOR_WIDTH, (_OPTIMIZATION_LEVEL, 1)),
    # XLA leaves cores idle on arrays this small, so each core gets its own stream of calls.
    thread_count=None,
)

ACCELERATOR_CONFIG = DeviceConfig(
    max_chunk_elements=2**24,
    max_batch_elements=2**28,
    max_batch_size=1024,
    prefers_narrow_batches=False,
    fuses_reductions=False,
    rewrites_sorts=False,
    max_batch_last_elements=0,
    uses_barriers=True,  # their effect on an accelerator has not been measured
    thread_count=2,
)

# The platform of the call's devices, or None for the default backend. Unlike a `ContextVar`, it is
# part of the key of every `jit` cache, so a trace that is tuned for one platform is not reused
# for another.
_platform_override = jax.make_user_context(None)


@contextmanager
def use_platform(platform: str) -> Iterator[None]:
    """Make `get_device_config` return the configuration of `platform`, in this thread."""
    # None keeps the traces that JAX has cached outside this context valid.
    with _platform_override(None if platform == jax.default_backend() else platform):
        yield


def get_device_config(platform: str | None = None) -> DeviceConfig:
    """Return the configuration of `platform`, by default that of the current call's devices."""
    platform = platform or _platform_override.value or jax.default_backend()
    return CPU_CONFIG if platform == "cpu" else ACCELERATOR_CONFIG


def materialize[T](arrays: T) -> T:
    """Return the pytree `arrays`, which XLA then stores and does not recompute at each use."""
    return jax.lax.optimization_barrier(arrays) if get_device_config().uses_barriers else arrays


def get_chunk_size(elements_per_draw: int) -> int:
    """Return the number of draws to process at once, given the largest array of one draw."""
    return max(get_device_config().max_chunk_elements // elements_per_draw, 1)


def get_batch_size(elements_per_job: int, max_cpu_batch_size: int | None, num_jobs: int) -> int:
    """Return the number of jobs to vectorize with `vmap`, which is a power of two.

    Args:
        elements_per_job: Number of elements in the largest array of one job.
        max_cpu_batch_size: If given, it replaces `DeviceConfig.max_batch_size` on a CPU.
        num_jobs: Total number of jobs.
    """
    config = get_device_config()
    max_batch_size = config.max_batch_size
    if config.prefers_narrow_batches and max_cpu_batch_size:
        max_batch_size = max_cpu_batch_size
    batch_size = min(config.max_batch_elements // elements_per_job, max_batch_size, num_jobs)
    return 1 << (max(batch_size, 1).bit_length() - 1)
