"""The system's limits on this process: address space, threads and open files.

OpenBLAS hangs or ends the process when it meets one, so they are checked before it is loaded.
This module therefore imports no NumPy.
"""

import ctypes
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from errno import EAGAIN, EMFILE, ENOMEM
from functools import cache
from pathlib import Path

import psutil

from tilerank.errors import ProcessLimitError, TilerankError
from tilerank.units import KiB, MiB, ceil_div, round_up

_LIBRARIES = {"numpy": 88 * MiB, "scipy.linalg": 104 * MiB}
"""The address space that each library takes with one BLAS thread."""
_START = 32 * MiB
"""The address space of the other modules that every command imports."""
_FIRST_CORE = 224 * MiB
"""The address space of one task's BLAS buffers, a format's library and the smallest tiles."""
_BLAS_PER_CORE = 128 * MiB
"""NumPy's and SciPy's OpenBLAS each map 32 MiB for every thread of theirs, and for every caller."""
THREADS_PER_CORE = 5
"""Each core runs a task, its reader, a writer, and a thread of each BLAS."""
_ARROW = 136 * MiB
_M_ARENA_MAX = -8


@dataclass(frozen=True)
class ProcessLimit:
    name: str
    """The name by which the user sets it, such as "ulimit -v"."""
    allowed: int
    used: int
    unit: int = 1
    """The size of one unit of the value that the user sets."""

    @property
    def free(self) -> int:
        return self.allowed - self.used

    def __str__(self) -> str:
        return f"{self.name} {self.allowed // self.unit}"

    def raised_by(self, amount: int) -> str:
        """The setting that allows that much more, with a margin, since use varies between runs."""
        step = 8
        if self.unit == KiB:  # More address space also puts more cores to work.
            step, each = 50_000, address_per_core()
            amount += each * min(max(1, (os.cpu_count() or 1) - 1), ceil_div(amount, each) + 1)
        return f"{self.name} {round_up((self.allowed + amount) // self.unit + step // 2, step)}"


def address_limits() -> list[ProcessLimit]:
    kinds = {"ulimit -v": (resource.RLIMIT_AS, "vms"), "ulimit -d": (resource.RLIMIT_DATA, "data")}
    return [
        ProcessLimit(name, allowed, getattr(psutil.Process().memory_info(), field, 0), KiB)
        for name, (kind, field) in kinds.items()
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]


def thread_limits() -> list[ProcessLimit]:
    """Return the limits on threads that are nearly reached. Linux counts threads as processes."""
    found, plenty = [], 64 * (os.cpu_count() or 1) + 256
    for group in control_groups("pids"):
        with suppress(OSError, ValueError):  # Absent, or "max".
            allowed, used = (int((group / f"pids.{n}").read_text()) for n in ("max", "current"))
            found.append(ProcessLimit("cgroup pids.max", allowed, used))
    allowed, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    with suppress(OSError):
        everyones = int(Path("/proc/loadavg").read_text().split()[3].split("/")[1])
        if user and 0 <= allowed < everyones + plenty:  # It does not bind root.
            each = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
            used = sum(p["num_threads"] or 0 for p in each if p["uids"] and p["uids"].real == user)
            found.append(ProcessLimit("ulimit -u", allowed, used))
    return [limit for limit in found if limit.free < plenty]


def file_limits() -> list[ProcessLimit]:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = psutil.Process().num_fds()
    except OSError:  # Counting them takes one.
        used = allowed
    return [] if allowed == resource.RLIM_INFINITY else [ProcessLimit("ulimit -n", allowed, used)]


def control_groups(
    controller: str,
    root: Path = Path("/sys/fs/cgroup"),
    membership: Path = Path("/proc/self/cgroup"),
) -> Iterator[Path]:
    """The folders of this process's control group and of every group above it."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, group = root / controller if controllers else root, Path(name.lstrip("/"))
                yield from (top / level for level in (group, *group.parents))


def require(purpose: str, limits: list[ProcessLimit], amount: int, later: int = 0) -> None:
    """Refuse `purpose` unless each limit has that much free. The advice allows `later` more."""
    if short := [limit for limit in limits if limit.free < amount]:
        raise _too_low(purpose, {limit: amount + later - limit.free for limit in short}, " and ")


def stacks_per_core() -> int:
    """The address space that the stacks of one core's threads take."""
    return THREADS_PER_CORE * max(2 * MiB, resource.getrlimit(resource.RLIMIT_STACK)[0])


def address_per_core() -> int:
    return _BLAS_PER_CORE + stacks_per_core()


@cache
def affordable_cores() -> int:
    """How many cores the limits can keep busy. The first call fits the libraries to the limits,
    or refuses limits that are too low, so it should come before NumPy and SciPy are imported."""
    addresses, threads = address_limits(), thread_limits()
    unloaded = sum(size for name, size in _LIBRARIES.items() if name not in sys.modules)
    least = unloaded + _FIRST_CORE + stacks_per_core()
    require("tilerank to start", addresses, unloaded + _START, later=least - unloaded)
    # Further cores get half of the address space that is left, and tiles the other half.
    counts = [1 + (limit.free - least) // (2 * address_per_core()) for limit in addresses]
    counts += [limit.free // THREADS_PER_CORE for limit in threads]
    cores = max(1, min(counts, default=sys.maxsize))
    if cores < (os.cpu_count() or 1):
        asked = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
        if not (asked.isdecimal() and 0 < int(asked) <= cores):
            os.environ["OPENBLAS_NUM_THREADS"] = str(cores)
    if addresses:  # Or malloc would reserve 64 MiB for each thread, and Arrow 1 GiB.
        sys.meta_path.insert(0, _ArrowGuard())
        os.environ.setdefault("MALLOC_ARENA_MAX", "1")
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        with suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    return cores


class _ArrowGuard:
    """Refuses to import Arrow where it would run out of address space, and abort the process."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pyarrow.lib":
            require("the Arrow library", address_limits(), _ARROW, later=_FIRST_CORE)


@contextmanager
def limits_explained() -> Iterator[None]:
    """Turn a failure that a limit has caused into an error that names the limit."""
    try:
        yield
    except TilerankError:
        raise
    except Exception as error:
        if explanation := explained(error):
            raise explanation from error
        raise


def explained(error: BaseException) -> ProcessLimitError | None:
    """An error that names the limits which may have caused this one, if any is set."""
    number, text = getattr(error, "errno", None), str(error)
    if number == EMFILE:
        purpose, limits = "the files that this job opens", file_limits()
    elif number == EAGAIN or "can't start new thread" in text:
        purpose, limits = "the threads that this job starts", thread_limits() + address_limits()
    elif number == ENOMEM or isinstance(error, MemoryError) or "failed to map segment" in text:
        purpose, limits = "the memory that this job maps", address_limits()
    else:
        cause = error.__cause__ or error.__context__
        return explained(cause) if cause else None
    more = {limit: limit.allowed if limit.unit == KiB else 256 for limit in limits}
    return _too_low(purpose, more, " or ") if limits else None


def _too_low(purpose: str, lacking: dict[ProcessLimit, int], joint: str) -> ProcessLimitError:
    wanted = " and ".join(limit.raised_by(amount) for limit, amount in lacking.items())
    return ProcessLimitError(
        f"The limit of {joint.join(map(str, lacking))} is too low for {purpose}. Raise it to "
        f"{wanted}, or more, and run the same command again."
    )
