"""Trying again after a storage error that may pass."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from tilerank.errors import StorageError

Result = TypeVar("Result")

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)
"""Seconds before each further attempt: 25 in all, on average."""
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
    """The pauses vary, so that workers which failed together do not return together."""
    for pause in PAUSES:
        try:
            return call()
        except Exception as error:
            if not may_pass(error):
                raise
        sleep(pause * _jitter.uniform(0.5, 1.5))
    return call()


def file_system_stumbled(error: Exception) -> bool:
    """As network file systems do. An object store's errors have been retried already."""
    return isinstance(error, StorageError) and error.errno in _PASSING
