"""Time one implementation of the study. A process for each isolates its memory use."""

import functools
import importlib
import multiprocessing
import platform
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxcheck
from benchmarks.numpy_peer import get_core_count
from benchmarks.study import METHODS

_NUM_SCORED_DATASETS = 10_000  # datasets, spread over the run, that are compared with quadrature


def get_devices():
    return jax.default_backend(), [device_stats.device_kind for device_stats in jax.local_devices()]


def run_in_subprocess(fn, *args):
    """Run `fn(*args)` in a new process, which releases any accelerator when it exits."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def get_processor_name():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def describe_machine(peers):
    """Return the hardware, and the versions of the core packages and of `peers`."""
    backend, device_kinds = run_in_subprocess(get_devices)
    packages = ["jax", "jaxlib", "numpyro", "numpy", "scipy", *peers]
    core_versions = {"python": platform.python_version(), "jaxcheck": jaxcheck.__version__}
    return {
        "hardware": {
            "cpu": get_processor_name(),
            "cores": get_core_count(),
            "backend": backend,
            "devices": device_kinds,
        },
        "versions": core_versions | {name: version(name) for name in packages},
    }


def get_peak_memory(uses_jax=True):
    """Return the peak host and device memory of this process, in megabytes."""
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    device_stats = jax.local_devices()[0].memory_stats() if uses_jax else None
    return {
        "peak_host_mb": max_rss * bytes_per_unit / 1e6,
        "peak_device_mb": device_stats["peak_bytes_in_use"] / 1e6 if device_stats else None,
    }


def run_jaxcheck(study, num_datasets, num_draws, seed, keep_data=False):
    """Run the public calls, from wrapping the NumPyro model to the p-values on the host."""
    model = jaxcheck.from_numpyro(study.model, model_args=(np.zeros(study.n),))
    run = jaxcheck.calibrate(
        jax.random.key(seed), model, study.discrepancy(), METHODS, num_datasets, study.fit,
        num_draws=num_draws, keep_data=keep_data, progress=False,
    )  # fmt: skip
    return run.data, np.stack([run.p_upper[method] for method in METHODS], -1)


def run_under_jit(study, num_datasets, num_draws, seed, keep_data=False):
    """Run `pure_calibrate` under the caller's `jit`, which does not trace again."""
    return jax.device_get(
        _make_jitted_study(study, num_datasets, num_draws, keep_data)(jax.random.key(seed))
    )


@functools.cache
def _make_jitted_study(study, num_datasets, num_draws, keep_data):
    model = jaxcheck.from_numpyro(study.model, model_args=(np.zeros(study.n),))

    @jax.jit
    def compute_p_values(key):
        run = jaxcheck.pure_calibrate(
            key, model, study.discrepancy(), METHODS, num_datasets, study.fit,
            num_draws=num_draws, keep_data=keep_data,
        )  # fmt: skip
        return run.data, jnp.stack([run.p_upper[method] for method in METHODS], -1)

    return compute_p_values


def measure_study(target, study, num_datasets, num_draws, repeats):
    """Measure the speed, memory and accuracy of `target`, given as "module:function"."""
    module, name = target.split(":")
    run = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    seconds = []
    for seed in range(repeats + 1):
        datasets = p = None  # free the previous results, so that they do not add to the peak memory
        start_time = time.perf_counter()
        datasets, p = run(study, num_datasets, num_draws, seed)
        seconds.append(time.perf_counter() - start_time)
    memory = get_peak_memory(uses_jax=module in ("measure", "numpyro_peer"))

    if datasets is None:
        datasets, p = run(study, num_datasets, num_draws, seed, keep_data=True)
    rows = slice(None, None, max(num_datasets // _NUM_SCORED_DATASETS, 1))
    expected = np.stack([study.exact(datasets[rows], method) for method in METHODS], -1)
    errors = p[rows] - expected
    median = statistics.median(seconds[1:])
    return {
        "datasets": num_datasets,
        "seconds": median,
        "all_seconds": seconds[1:],
        "datasets_per_second": num_datasets / median,
        "compile_seconds": max(seconds[0] - median, 0),
        **memory,
        "rms_error": dict(zip(METHODS, np.sqrt((errors**2).mean(0)).tolist(), strict=True)),
        "ks_distance": {
            method: float(stats.ks_1samp(x, lambda u: u, method="asymp").statistic)
            for method, x in zip(METHODS, p.T, strict=True)
        },
    }
