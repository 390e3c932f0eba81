"""One tool's first and repeated call of one cell."""

import importlib
import statistics
import time
import warnings

from benchmarks.measure import get_peak_memory

_TIME_BUDGET_SECONDS = 1.5  # for the repeated calls
_MAX_REPEATS = 15


def measure_cell(target, *args):
    """Time the call that `target`, given as "module:function", prepares from `args`."""
    warnings.simplefilter("ignore")
    module, name = target.split(":")
    prepare = getattr(importlib.import_module(f"benchmarks.matrix.{module}"), name)
    call, factor = prepare(*args)
    seconds = []
    while len(seconds) < 2 or (
        sum(seconds[1:]) < _TIME_BUDGET_SECONDS and len(seconds) <= _MAX_REPEATS
    ):
        start_time = time.perf_counter()
        value = call(len(seconds))
        seconds.append(time.perf_counter() - start_time)
    repeat_seconds = statistics.median(seconds[1:])
    first_seconds = seconds[0] + (factor - 1) * repeat_seconds
    value = None if value is None else float(value)
    return {
        "first": first_seconds,
        "again": factor * repeat_seconds,
        "scaled_by": factor,
        "value": value,
    } | get_peak_memory()
