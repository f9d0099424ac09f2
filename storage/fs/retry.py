"""Trying again after a storage error that may pass."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from tilerank.errors import StorageError

Result = TypeVar("Result")

DEADLINE = 25.0
"""Seconds from a call's first failure, after which a further failure is final."""
_PASSING = {
    *(errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}
_jitter = random.SystemRandom()  # The user's seed is not ours to advance.


def retried(
    call: Callable[[], Result],
    may_pass: Callable[[Exception], bool],
    sleep: Callable[[float], None] = time.sleep,
) -> Result:
    """Repeat `call` until it succeeds, fails for good, or has been failing for `DEADLINE`.

    The pauses vary, so that workers which failed together do not return together.
    """
    first_failure: float | None = None
    pause = wait_exponential(DEADLINE / 250, max=DEADLINE / 8)

    def is_late(state: RetryCallState) -> bool:
        nonlocal first_failure
        first_failure = first_failure or time.monotonic()
        return time.monotonic() - first_failure >= DEADLINE

    return Retrying(
        sleep=sleep,
        stop=is_late,
        wait=lambda state: pause(state) * _jitter.uniform(0.5, 1.5),
        retry=retry_if_exception(lambda error: isinstance(error, Exception) and may_pass(error)),
        reraise=True,
    )(call)


def file_system_stumbled(error: Exception) -> bool:
    """As network file systems do. An object store's errors have been retried already."""
    return isinstance(error, StorageError) and error.errno in _PASSING
