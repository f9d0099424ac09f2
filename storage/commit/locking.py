"""One writer at a time: the system's lock on a file, or an expiring lease where there is none."""

import errno
import json
import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from tilerank.errors import StorageError
from tilerank.storage.commit.lock_owner import is_dead, this_process
from tilerank.storage.fs import posix
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.remote.url import Url

BEAT = 2.0
"""Seconds between a running job's heartbeats."""
LEASE = 30.0
"""Seconds without a heartbeat after which a job counts as dead."""
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


class FileLock:
    """A lock that is freed when its process dies, or a lease where locks miss other hosts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.made = [parent for parent in path.parents[1:] if not parent.exists()]
        self.descriptor: int | None = None
        self.lease = _BaseLease(_LeaseFile(path))

    def acquire(self) -> bool:
        with storage_errors(f"create {self.path.parent}"):
            if not posix.locks_are_local(self.path):
                try:
                    self.descriptor = posix.lock(self.path)
                    return self.descriptor is not None
                except OSError as error:
                    if error.errno not in _NO_LOCKS:
                        raise
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return self.lease.acquire()

    def renew(self) -> bool:
        """Keep the lock. Return False if it is lost, as when someone has removed the file."""
        if self.descriptor is None:
            return self.lease.renew()
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.descriptor), self.path.stat())
        return False

    def release(self, tidy: bool) -> None:
        with suppress(OSError):
            if (tidy or self.descriptor is None) and self.renew():
                self.path.unlink()
                for folder in (self.path.parent, *self.made):  # As far as they are empty.
                    folder.rmdir()
        if self.descriptor is not None:
            os.close(self.descriptor)


class _LeaseFile:
    """A file with the two operations that a lease asks of an object."""

    def __init__(self, path: Path) -> None:
        self.path, self.written = path, b""

    def get(self, key: str) -> bytes | None:
        """Return the lease, or None for an empty file, which a failed `flock` may have left."""
        return LocalFolder(self.path).get(key) or None

    def put_if(self, data: bytes, expected: bytes | None) -> bool:
        """Write if the file holds `expected`, and wait a heartbeat to see whether a rival wrote."""
        if self.get("") != expected:
            return False
        with storage_errors(f"write {self.path}"):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
            with open(descriptor, "wb") as file:
                file.write(data)  # In place, which works on a full disk too.
                file.truncate()
        if expected is None or expected != self.written:
            time.sleep(BEAT)
        self.written = data
        return self.get("") == data


class _BaseLease:
    """An expiring lease. Every change is a conditional put, so of two contenders one wins."""

    def __init__(self, url: Url | _LeaseFile) -> None:
        self.url, self.mutex = url, threading.Lock()
        self.held: bytes | None = None
        self.attempted: list[bytes] = []

    def acquire(self) -> bool:
        """Take the lease once it is free or has expired. Return False if its owner renews it."""
        found = self.url.get("")
        if found is not None:
            deadline = time.monotonic() + _seconds_to_wait(found)
            while time.monotonic() < deadline:
                time.sleep(BEAT / 4)
                if (now := self.url.get("")) != found:
                    return now is None and self._swap(None)
        return self._swap(found)

    def renew(self) -> bool:
        with self.mutex:
            # A put whose answer was lost may have been carried out.
            if self.attempted and (found := self.url.get("")) in self.attempted:
                self.held = found
            return self.held is not None and self._swap(self.held)

    def _swap(self, expected: bytes | None) -> bool:
        terms = {**this_process(), "renewed": time.time(), "nonce": uuid.uuid4().hex}
        self.attempted.append(data := json.dumps(terms).encode())
        self.held = data if self.url.put_if(data, expected) else None
        self.attempted.clear()
        return self.held is not None


class Lease(_BaseLease):
    """The lease on an output in an object store."""

    url: Url

    def release(self, tidy: bool) -> None:
        with suppress(StorageError):  # Then it expires.
            if self.renew():
                self.url.delete([""])
                self.url.parents[0].remove_folders()


def _seconds_to_wait(lease: bytes) -> float:
    """Return how long to wait for a lease's renewal before taking it over.

    The owner's clock may shorten the wait, but never to less than a few heartbeats.
    """
    try:
        terms = dict(json.loads(lease))
        left = float(terms["renewed"]) + LEASE - time.time()
    except (ValueError, KeyError, TypeError):
        return LEASE
    return 0 if is_dead(terms) else min(LEASE, max(3 * BEAT, left))
