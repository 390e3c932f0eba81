"""A cache of validation results, keyed by a trace so that a changed global is still seen."""

import functools
import hashlib
from collections.abc import Callable, Hashable

import jax

from jaxcheck._src.compat.jaxpr import describe_jaxpr, get_bytes
from jaxcheck._src.runtime.compilation import Program
from jaxcheck._src.validation.precision import can_promote

_MAX_ENTRIES = 2**15  # each holds a digest and a few short strings


def memoize[T](compute: Callable[[], T], label: Hashable, program: Program, arrays: object) -> T:
    """Return `compute()`, or its earlier result for the same label, trace and array values."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves((program.inputs, arrays)):
        digest.update(get_bytes(array))
    precision = jax.config.jax_enable_x64, can_promote()
    key = label, precision, hash(describe_jaxpr(program.jaxpr)), digest.digest()
    entry = _get_entry(key)
    if not entry:
        entry.append(compute())
    return entry[0]


@functools.lru_cache(maxsize=_MAX_ENTRIES)
def _get_entry(key: Hashable) -> list:
    return []
