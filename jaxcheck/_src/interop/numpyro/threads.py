"""Thread-safe access to NumPyro's process-wide handler stack and validation flag."""

import contextlib
import threading
from collections.abc import Iterator

from jaxcheck._src.compat.numpyro import get_validation_flag, set_validation_flag

# Acquired while a model runs under handlers, because all threads push them on one stack.
HANDLER_LOCK = threading.RLock()


class _DisabledInThread:
    """A validation flag that is False in the thread that created it and `default` in others."""

    def __init__(self, default: object) -> None:
        self._default = default
        self._thread_id = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() != self._thread_id and bool(self._default)


@contextlib.contextmanager
def disable_validation() -> Iterator[None]:
    """Disable NumPyro's validation in the calling thread only, and acquire `HANDLER_LOCK`.

    `numpyro.validation_enabled(False)` would also change the densities that other threads trace.
    """
    with HANDLER_LOCK:
        previous_flag = get_validation_flag()
        flag = _DisabledInThread(previous_flag)
        set_validation_flag(flag)
        try:
            yield
        finally:
            if get_validation_flag() is flag:  # otherwise the user has set it in the meantime
                set_validation_flag(previous_flag)
