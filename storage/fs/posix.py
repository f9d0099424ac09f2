"""System calls that the standard library lacks, or leaves half done."""

import ctypes
import fcntl
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from errno import EINVAL, ENOTSUP
from pathlib import Path

import psutil

from tilerank.buffers import Array

_libc = ctypes.CDLL(None, use_errno=True)
_LOCAL_LOCKS = {"localflock", "noflock", "nolock", "local_lock=flock", "local_lock=all", "nobrl"}
"""The mount options of Lustre, NFS and SMB under which other hosts do not see a lock."""


def read_at(descriptor: int, buffer: Array, offset: int) -> int:
    """Fill a byte buffer from an offset. Returns fewer bytes only at the end of the file."""
    done = 0
    while done < len(buffer):
        got = os.preadv(descriptor, [buffer[done:].data], offset + done)
        if not got:
            break
        done += got
    return done


def write_directly(descriptor: int, data: bytes | memoryview) -> int:
    """Write as many whole pages as can go straight to the disk. Returns their size, maybe 0."""
    flags, pages = fcntl.fcntl(descriptor, fcntl.F_GETFL), len(data) // mmap.PAGESIZE
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        return os.write(descriptor, data[: pages * mmap.PAGESIZE])
    except AttributeError:  # Not on this system.
        return 0
    except OSError as error:
        if error.errno != EINVAL:  # Not on this file system, or not from this address.
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def start_writeback(descriptor: int) -> None:
    """Hint that the file's data should go to the disk now. It promises nothing."""
    if hasattr(_libc, "sync_file_range"):
        whole, write = ctypes.c_int64(0), 2  # SYNC_FILE_RANGE_WRITE
        _libc.sync_file_range(descriptor, whole, whole, write)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There, fsync leaves everything in the drive's cache.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (EINVAL, ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step. False where the system or file system cannot."""
    one, other, swap = os.fsencode(first), os.fsencode(second), 2  # RENAME_EXCHANGE, RENAME_SWAP
    if sys.platform == "linux" and hasattr(_libc, "renameat2"):
        here = -100  # AT_FDCWD
        return bool(_libc.renameat2(here, one, here, other, swap) == 0)
    return hasattr(_libc, "renamex_np") and _libc.renamex_np(one, other, swap) == 0


def lock(path: Path) -> int | None:
    """Lock `path` until the returned descriptor is closed, or return None if another holds it."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # The last holder has just removed the folder.
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        # A holder unlinks the file before it lets go, and a lock on that file excludes nobody.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


def locks_are_local(path: Path) -> bool:
    """Tell whether `path` is on a shared file system whose locks other hosts do not see."""
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and not _LOCAL_LOCKS.isdisjoint(nearest.opts.split(","))


def files_under(path: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Every file at or below `path`, by relative name, in no particular order."""
    if not path.is_dir():
        with suppress(FileNotFoundError):
            yield "", path.stat()
        return
    for directory, _, names in os.walk(path, followlinks=True):
        prefix = os.path.relpath(directory, path)
        for name in names:
            with suppress(FileNotFoundError):
                yield f"{prefix}/{name}", os.stat(f"{directory}/{name}")


def size_on_disk(path: Path) -> int:
    return sum(status.st_size for _, status in files_under(path))
