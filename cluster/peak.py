"""Measure the peak memory of a job."""

import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tilerank.cluster.budget import owns_process

_INTERVAL = 0.02


@dataclass
class Peak:
    """What a job was measured to hold, in the sense in which the limit counts."""

    is_whole: bool
    """Whether `here` is all of this process, or only what the call added to it."""
    here: int = 0
    workers: int | None = None
    """The highest of any worker process, since that started."""


@contextmanager
def measuring() -> Iterator[Peak]:
    """Yield a `Peak` whose `here` is set when the context is left.

    The system keeps only a process's highest mark ever, so below that mark a thread samples.
    """
    if owns_process():
        yield (peak := Peak(is_whole=True))
        peak.here = peak_resident_memory()
        return
    process, mark, over = psutil.Process(), peak_resident_memory(), threading.Event()
    start = highest = process.memory_info().rss

    def sample() -> None:
        nonlocal highest
        with suppress(OSError):  # There may be no file descriptor to spare.
            while not over.wait(_INTERVAL):
                highest = max(highest, process.memory_info().rss)

    threading.Thread(target=sample, name="tilerank-memory", daemon=True).start()
    try:
        yield (peak := Peak(is_whole=False))
    finally:
        over.set()
    highest = max(highest, process.memory_info().rss)
    peak.here = (now if (now := peak_resident_memory()) > mark else highest) - start


def peak_resident_memory() -> int:
    """Return the peak resident memory of this process, in bytes."""
    with suppress(OSError):  # On Linux, `getrusage` may report the parent's peak instead.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
