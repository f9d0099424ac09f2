"""Trying again after a storage error that may pass."""

import errno
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from tilerank.errors import StorageError

Result = TypeVar("Result")

DEADLINE = 25.0
"""Seconds from a call's first failure, after which a further failure is final."""
_TRANSIENT = {
    *(errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}
_jitter = random.SystemRandom()  # The user's seed is not ours to advance.


@dataclass
class _Attempts:
    """One call, and the decisions about repeating it."""

    call: Callable[[], Any]
    is_transient: Callable[[Exception], bool]
    sleep: Callable[[float], None]
    first_failure: float

    def is_worth_repeating(self, state: Any) -> bool:
        error = state.outcome and state.outcome.exception()
        return isinstance(error, Exception) and self.is_transient(error)

    def is_late(self) -> bool:
        return time.monotonic() - self.first_failure >= DEADLINE

    def pause(self, failures: int) -> None:
        """Sleep for a random time, so that workers which failed together do not retry together."""
        seconds = min(DEADLINE / 250 * 2 ** min(failures - 1, 9), DEADLINE / 8)
        self.sleep(seconds * _jitter.uniform(0.5, 1.5))


@cache
def _retrying() -> Any:
    """Return the one `Retrying` object that all calls share.

    Each such object holds a `threading.local`. Python 3.11.7 deadlocks if it collects one of those
    inside `sys._current_frames`, which a Dask worker's profiler calls.
    """
    from tenacity import Retrying  # Imported late, because it loads asyncio.

    return Retrying(
        retry=lambda state: state.args[0].is_worth_repeating(state),
        stop=lambda state: state.args[0].is_late(),
        before_sleep=lambda state: state.args[0].pause(1 + state.attempt_number),
        reraise=True,
    )


def retried(
    call: Callable[[], Result],
    is_transient: Callable[[Exception], bool],
    sleep: Callable[[float], None] = time.sleep,
) -> Result:
    """Repeat `call` until it succeeds, fails for good, or has been failing for `DEADLINE`."""
    try:
        return call()
    except Exception as error:
        if not is_transient(error):
            raise
    (attempts := _Attempts(call, is_transient, sleep, time.monotonic())).pause(1)
    result: Result = _retrying()(lambda attempts: attempts.call(), attempts)
    return result


def is_transient_file_error(error: Exception) -> bool:
    """Tell whether an error is a transient one of a network file system.

    An object store's errors do not count, since they have been retried already.
    """
    return isinstance(error, StorageError) and error.errno in _TRANSIENT
