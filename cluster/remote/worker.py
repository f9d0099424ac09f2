"""What runs on a worker: its description, its offer to the scheduler, and a batch's tasks.

A worker offers its memory, cores and GPU as Dask resources, and each task claims its share. So
Dask itself keeps every worker within its limit, whenever it joined and whichever jobs it serves.
"""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from dask.system import CPU_COUNT

from tilerank.cluster.budget import Limits, Resources, addressable, default_limit, process_baseline
from tilerank.cluster.executor import Batch, Stamped, Visible
from tilerank.cluster.gpu import card
from tilerank.cluster.gpu.choice import runtime_memory, with_gpu
from tilerank.cluster.ulimits import affordable_cores, limits_explained
from tilerank.errors import ClusterError, TilerankError
from tilerank.units import MiB

MEMORY, CORES, GPU_MEMORY = "tilerank-memory", "tilerank-cores", "tilerank-gpu-memory"
CORE = 2**20
"""Units in a core. Whole numbers add up exactly."""
TOPIC = "tilerank"

_SHARE = 0.7
"""Workers spill at 70% of their limit, pause at 80% and are killed at 95%."""
IDLE, _STORE_CLIENT = 128 * MiB, 64 * MiB
_LOOKS = (0.5, 1, 2)
"""Seconds between looks for a path. A network file system may show a new folder late."""
_REPORT_SECONDS = 1.0

Process = tuple[str, int]

_held: dict[str, int] = {}
_compared: set[tuple[Process, str]] = set()


def host_and_pid() -> Process:
    return socket.gethostname(), os.getpid()


def dask_setup(worker: Any) -> None:
    """Make a local worker ignore Ctrl-C, which reaches the whole group but is for the driver."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


async def describe(limits: Limits, driver: Process, dask_worker: Any) -> tuple[Process, Resources]:
    """Return a worker's process and resources. CUDA starts on a thread, as it takes seconds."""
    resources = _resources(dask_worker, limits, driver)
    own = _own_gpu_limit(dask_worker)
    limits = replace(limits, gpu_memory=min(filter(None, [own, limits.gpu_memory]), default=None))
    return host_and_pid(), await asyncio.to_thread(with_gpu, resources, limits, CPU_COUNT)


def _resources(worker: Any, limits: Limits, driver: Process) -> Resources:
    own = _own_limit(worker)
    return Resources(
        limit=min(own, limits.memory or own),
        cores=worker.state.nthreads,
        # In the caller's own process, the limit is on what the call adds.
        baseline=0 if driver == host_and_pid() else _baseline(worker, limits.networked),
        share=_SHARE,
        remote=True,
        networked=limits.networked,
    )


def _baseline(worker: Any, networked: bool) -> int:
    """What the worker holds besides our tasks, as last seen while none was running."""
    state = worker.state
    if state.available_resources.get(MEMORY) == state.total_resources.get(MEMORY):
        _held[worker.id] = process_baseline(0)
    return max(IDLE + runtime_memory() + _STORE_CLIENT * networked, _held.get(worker.id, 0))


def _own_limit(worker: Any) -> int:
    return _first_limit(int(worker.memory_manager.memory_limit or 0), worker.state.nthreads)


@cache
def _first_limit(given: int, threads: int) -> int:
    """Return a worker's memory limit, cached because available memory varies between jobs."""
    affordable_cores()
    return addressable(given or default_limit(), threads, IDLE)


def _own_gpu_limit(worker: Any) -> int:
    return int(worker.state.total_resources.get("gpu_memory", 0))


@dataclass(frozen=True)
class Raised:
    """An error of tilerank's own, as a task's result. The driver handles or reports it, so the
    worker need not log it."""

    error: Exception


@dataclass
class Assignment:
    """A batch on one worker. It arrives once, however many of the tasks run there."""

    name: str
    batch: Batch
    limits: Limits
    driver: Process
    stamps: dict[Stamped, str]
    """The stamps of the batch's unchecked inputs, as the driver sees them."""
    stopped: bool = False

    async def begin(self, worker: Any) -> bool:
        """Check the files, offer the worker's resources, and return whether the offer is new.

        Every job makes the same offer, since a smaller one could starve another job's tasks.
        """
        self.worker = worker
        await asyncio.to_thread(self._check_files)
        offer = {CORES: worker.state.nthreads * CORE, MEMORY: int(_SHARE * _own_limit(worker))}
        if self.batch.gpu_memory and await self._has_gpu():
            offer[GPU_MEMORY] = _own_gpu_limit(worker) or card.describe_gpu().total
        if self.driver != host_and_pid():
            offer[MEMORY] = max(0, offer[MEMORY] - IDLE)
        if is_new := not offer.items() <= worker.state.total_resources.items():
            await worker.set_resources(**offer)
        return is_new

    def _check_files(self) -> None:
        _check_paths(self.worker.address, self.batch.paths)
        for source, theirs in self.stamps.items():
            if (self.driver, theirs) in _compared:
                continue
            if source.stamp() != theirs:
                raise ClusterError(
                    f"The Dask worker at {self.worker.address} sees other sizes or times in "
                    f"{source} than the driver: it is another copy, or has changed. Put it in an "
                    "object store, or on a file system that all share."
                )
            _compared.add((self.driver, theirs))

    async def _has_gpu(self) -> bool:
        _, found = await describe(replace(self.limits, device="auto"), self.driver, self.worker)
        return found.gpu is not None

    def run(self, position: int, *needs: Any) -> Any:
        unreported, due = 0.0, time.monotonic() + _REPORT_SECONDS

        def tick(fraction: float) -> None:
            nonlocal unreported, due
            if self.stopped:
                raise CancelledError
            unreported += fraction
            if unreported and time.monotonic() > due:
                news = {"batch": self.name, "position": position, "fraction": unreported}
                self.worker.log_event(TOPIC, news)
                unreported, due = 0.0, time.monotonic() + _REPORT_SECONDS

        try:
            with limits_explained():
                return self.batch.function(self.batch.items[position], tick, *needs)
        except CancelledError:
            return None  # Nobody is waiting, and a failure would only fill the log.
        except Exception as error:
            if type(error).__module__.startswith("tilerank."):
                return Raised(error)
            raise


def _check_paths(address: str, paths: Sequence[Visible]) -> None:
    """Raise if this worker cannot see a path, whose chunks would otherwise seem lost."""
    for pause in (*_LOOKS, None):
        try:
            unseen = next((path for path in paths if not path.exists()), None)
        except (TilerankError, OSError) as error:
            raise ClusterError(
                f"The Dask worker at {address} cannot reach a path. {error}"
            ) from None
        if unseen is None:
            return
        time.sleep(pause or 0)
    raise ClusterError(
        f"The Dask worker at {address} cannot see {unseen}. Put the inputs, the output and "
        "scratch= (--scratch) in an object store, or on a file system that every worker has at "
        "the same path."
    )
