"""Detection of changed values that JAX's own trace caches would keep stale.

jaxcheck traces the user's functions on every call. But `jit`, `odeint`, `scan` and other control
flow cache the trace of the helper that they are given, with the values that it captured.
"""

import functools
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType

import jax
import numpy as np

from jaxcheck._src.core.model import Model
from jaxcheck._src.core.quantities import Discrepancy, Statistic

_CACHING_NAMES = frozenset(
    {"odeint", "closure_convert", "scan", "fori_loop", "while_loop", "cond", "switch", "checkpoint"}
    | {"jit", "remat", "map", "diffeqsolve"}
)

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"jax", "numpyro", "numpy", "scipy"}

_MAX_CONTAINER_SIZE = 100


_snapshots: weakref.WeakKeyDictionary[FunctionType, int] = weakref.WeakKeyDictionary()


def clear_stale_traces(
    model: Model, quantities: Iterable[Statistic | Discrepancy] = (), *functions: object
) -> None:
    """Clear JAX's caches if a cached helper of these functions captures a changed value."""
    roots = [model.simulate, model.sample_prior, model.log_prior, model.log_likelihood, *functions]
    roots += [fn for quantity in quantities for fn in (quantity.fn, quantity.log_density)]
    clear_stale_traces_of(roots)


def clear_stale_traces_of(roots: Iterable[object]) -> None:
    """Apply `clear_stale_traces` to plain functions."""
    is_stale = False
    for function in _find_cached_helpers(roots):
        snapshot = hash(tuple(map(_describe, _get_captures(function))))
        is_stale |= _snapshots.get(function, snapshot) != snapshot
        _snapshots[function] = snapshot
    if is_stale:
        jax.clear_caches()


def _find_cached_helpers(roots: Iterable[object]) -> Iterator[FunctionType]:
    """Yield the user's functions that may be traced through one of JAX's caches."""
    pending = [(root, False) for root in roots]
    visited = set()
    while pending:
        value, is_cached = pending.pop()
        if not callable(value) or isinstance(value, type) or (id(value), is_cached) in visited:
            continue
        visited.add((id(value), is_cached))
        if isinstance(value, functools.partial):
            children = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType):
            children = [value.__func__, getattr(value.__self__, "fn", None)]
        elif not isinstance(value, FunctionType):  # a `jit` wrapper, or a NumPyro handler
            is_cached |= hasattr(value, "__wrapped__")
            children = [getattr(value, name, None) for name in ("__wrapped__", "fn")]
        elif str(value.__module__).partition(".")[0] in _LIBRARIES | {"jaxcheck"}:
            children = []
        else:
            if is_cached:
                yield value
            is_cached |= not _CACHING_NAMES.isdisjoint(_get_names(value.__code__))
            children = _get_captures(value)
        pending += [(child, is_cached) for child in children]


def _get_names(code: CodeType) -> list[str]:
    """Return the global and attribute names in a code object and those nested in it."""
    nested = (_get_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return [*code.co_names, *(name for names in nested for name in names)]


def _get_captures(function: FunctionType) -> list[object]:
    values = [function.__globals__.get(name) for name in _get_names(function.__code__)]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the variable is not assigned yet
            values.append(None)
    return [*values, *(function.__defaults__ or ())]


def _describe(value: object, depth: int = 0) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.tobytes())
    if isinstance(value, int | float | np.number):
        return repr(value)
    if isinstance(value, dict | list | tuple) and len(value) <= _MAX_CONTAINER_SIZE and depth < 2:
        items = value.values() if isinstance(value, dict) else value
        return tuple(_describe(item, depth + 1) for item in items)
    return id(value) if isinstance(value, jax.Array | FunctionType) else None
