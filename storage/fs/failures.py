"""Turning the operating system's errors into ones that name the remedy."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from errno import EDQUOT, EFBIG, EMFILE, ENOMEM, ENOSPC

from tilerank.errors import StorageError, TilerankError

_LIMITS = {
    EMFILE: {"-n": resource.RLIMIT_NOFILE},
    ENOMEM: {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA},
}


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    """Turn the operating system's errors into `StorageError`; `action` reads "write X"."""
    try:
        yield
    except TilerankError:
        raise
    except OSError as error:
        if error.errno in (ENOSPC, EDQUOT):
            remedy = "Free some space and run the same command again: it resumes."
        elif higher := _higher_limits(error.errno or 0):
            remedy = f"Raise the limit to {higher}, or more, and run the same command again."
        elif error.errno in (ENOMEM, EFBIG):
            remedy = "Raise the process's limits (see ulimit -a), or for memory lower --memory."
        else:
            remedy = "Check the path and its permissions, then run the same command again."
        failure = StorageError(f"Cannot {action}: {error.strerror or error}. {remedy}")
        failure.errno = error.errno
        raise failure from error


def _higher_limits(number: int) -> str:
    """Suggest higher `ulimit` settings for the limits that are set and can cause this error."""
    return " and ".join(
        f"ulimit {flag} {allowed + 256 if number == EMFILE else 2 * allowed // 1024}"
        for flag, kind in _LIMITS.get(number, {}).items()
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    )
