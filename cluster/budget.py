"""Work out what tasks may use, given a memory limit and a set of workers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from pathlib import Path

import psutil

from tilerank.cluster import ulimits
from tilerank.cluster.cpu import reserve_blas_buffers, trim_heap
from tilerank.cluster.streams import warn
from tilerank.errors import ArgumentError
from tilerank.units import MiB, format_size, round_up

_SMALLEST_DEFAULT = 256 * MiB
_LATER_IMPORTS = 32 * MiB
_owned: ContextVar[bool] = ContextVar("tilerank_owns_the_process", default=False)


@dataclass(frozen=True)
class Limits:
    """The limits that the caller sets. A size of None is chosen from what is available."""

    memory: int | None = None
    device: str = "cpu"
    gpu_memory: int | None = None
    tf32: bool = False
    networked: bool = False
    """Whether the job reads or writes an object store."""
    seconds: float = inf
    """The nominal time of the job's arithmetic on one core."""


def checked_device(device: str) -> str:
    if device not in ("auto", "cpu", "gpu"):
        raise ArgumentError(f"device={device!r} is unknown. Use 'auto', 'cpu' or 'gpu'.")
    return device


@dataclass(frozen=True)
class Accelerator:
    """The properties of a worker's GPU that planning needs."""

    name: str
    limit: int
    cores: int
    """The number of host cores that may move data to and from the GPU."""
    tf32: bool = False
    bus: str = ""
    free: int = 0
    """Free bytes. With `bus`, this serves to divide a GPU that several workers see."""


@dataclass(frozen=True)
class Resources:
    limit: int
    """Bytes for each worker process."""
    cores: int
    """The number of cores of each worker."""
    workers: int = 1
    baseline: int = 0
    """What the process holds without any task, if that counts towards the limit."""
    kept: int = 0
    """What BLAS and `malloc` still hold from earlier stages."""
    share: float = 1.0
    """The part of the limit that may be filled."""
    task_per_core: bool = False
    """Whether a scheduler runs one task on every core, whatever the plan would prefer."""
    remote: bool = False
    """Whether tasks run in other processes."""
    present: int = 0
    """The number of workers that have joined.

    `workers` also counts those that may join, and counts a large worker as several.
    """
    networked: bool = False
    strassen: bool = False
    """Whether the caller allows Strassen's method."""
    gpu: Accelerator | None = None
    note: str = ""
    """Why no GPU is used, where one might have been."""

    @property
    def budget(self) -> int:
        """Bytes for all the tasks of one worker."""
        # Inside a user's process, leave room for the libraries that a first call imports.
        headroom = 0 if self.baseline else min(64 * MiB, self.limit // 4)
        return int(self.limit * self.share) - self.baseline - self.kept - headroom


@contextmanager
def whole_process(owned: bool = True) -> Iterator[None]:
    """Within this context a limit bounds the process, not just what a call adds to it."""
    token = _owned.set(owned)
    try:
        yield
    finally:
        _owned.reset(token)


def owns_process() -> bool:
    return _owned.get()


def local_resources(
    limit: int | None, cores: int, runtime: int = 0, quiet: bool = True
) -> Resources:
    """Return this process's resources. `runtime` is the bytes that CUDA's libraries hold."""
    baseline = process_baseline(96 * MiB + runtime) if _owned.get() else 0
    wanted = 0 if quiet else limit or _SMALLEST_DEFAULT
    fitted = addressable(limit or _recent_limit(int(time.monotonic())), cores, baseline, wanted)
    return Resources(fitted, cores, baseline=baseline)


def addressable(memory: int, cores: int, baseline: int, wanted: int = 0) -> int:
    """A memory limit, lowered to what `ulimit -v` and `-d` leave for tasks on that many cores.

    There is a warning if that is less than `wanted`.
    """
    if not ulimits.address_limits():
        return memory
    reserve_blas_buffers(cores)
    tightest = min(ulimits.address_limits(), key=lambda limit: limit.free)
    reserve, step = cores * ulimits.stacks_per_core() + _LATER_IMPORTS, 16 * MiB
    ulimits.require("this job's tasks", [tightest], reserve + step)
    most = baseline + (tightest.free - reserve) // step * step
    if most < wanted:
        warn(
            f"The memory limit is lowered to {format_size(most)}, since {tightest} leaves no more. "
            f"For {format_size(wanted)}, raise that to {tightest.raised_by(wanted - most)}."
        )
    return min(memory, most)


def process_baseline(usual: int) -> int:
    """Return this process's resident memory, rounded up so that a rerun makes the same plan."""
    trim_heap()  # Scanning a text leaves several MiB with `malloc`.
    step = 16 * MiB
    return max(usual, round_up(psutil.Process().memory_info().rss, step))


def default_limit() -> int:
    """A power of two between an eighth and a quarter of the available memory."""
    available = int(min([psutil.virtual_memory().available, *_container_limits()]))
    return max(_SMALLEST_DEFAULT, 1 << (max(1, available // 4).bit_length() - 1))


@lru_cache(1)
def _recent_limit(second: int) -> int:
    """Cache the default limit for a second, since asking the system takes longer than a small
    job."""
    return default_limit()


def _container_limits(*where: Path) -> Iterator[int]:
    """The limits of this process's control group and of every group above it."""
    for group in ulimits.control_groups("memory", *where):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # Absent, or "max".
                yield int((group / name).read_text())
