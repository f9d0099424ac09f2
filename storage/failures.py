"""From the operating system's errors to one that names the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from errno import EDQUOT, EFBIG, EMFILE, ENOMEM, ENOSPC

from tilerank.errors import StorageError, TilerankError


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
        elif error.errno in (ENOMEM, EFBIG, EMFILE):
            remedy = "Raise the process's limits (see ulimit -a), or for memory lower --memory."
        else:
            remedy = "Check the path and its permissions, then run the same command again."
        failure = StorageError(f"Cannot {action}: {error.strerror or error}. {remedy}")
        failure.errno = error.errno
        raise failure from error
