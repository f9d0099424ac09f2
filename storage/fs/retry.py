"""Trying again after a storage error that may pass."""

import errno
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, wait_exponential

from tilerank.errors import StorageError

Result = TypeVar("Result")

DEADLINE = 25.0
"""Seconds from a call's first failure, after which a further failure is final."""
_PASSING = {
    *(errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}
_jitter = random.SystemRandom()  # The user's seed is not ours to advance.


@dataclass
class _Attempts:
    """One call, and the decisions about repeating it."""

    call: Callable[[], Any]
    may_pass: Callable[[Exception], bool]
    sleep: Callable[[float], None]
    first_failure: float | None = None

    def is_worth_repeating(self, state: RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        return isinstance(error, Exception) and self.may_pass(error)

    def is_late(self) -> bool:
        self.first_failure = self.first_failure or time.monotonic()
        return time.monotonic() - self.first_failure >= DEADLINE

    def pause(self, state: RetryCallState) -> None:
        """The pauses vary, so that workers which failed together do not return together."""
        seconds = wait_exponential(DEADLINE / 250, max=DEADLINE / 8)(state)
        self.sleep(seconds * _jitter.uniform(0.5, 1.5))


# One object serves all calls, since each holds a `threading.local`. Python 3.11.7 deadlocks if it
# collects one of those inside `sys._current_frames`, which a Dask worker's profiler keeps calling.
_retrying = Retrying(
    retry=lambda state: state.args[0].is_worth_repeating(state),
    stop=lambda state: state.args[0].is_late(),
    before_sleep=lambda state: state.args[0].pause(state),
    reraise=True,
)


def retried(
    call: Callable[[], Result],
    may_pass: Callable[[Exception], bool],
    sleep: Callable[[float], None] = time.sleep,
) -> Result:
    """Repeat `call` until it succeeds, fails for good, or has been failing for `DEADLINE`."""
    result: Result = _retrying(lambda attempts: attempts.call(), _Attempts(call, may_pass, sleep))
    return result


def file_system_stumbled(error: Exception) -> bool:
    """As network file systems do. An object store's errors have been retried already."""
    return isinstance(error, StorageError) and error.errno in _PASSING
