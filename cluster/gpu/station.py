"""What the tasks of a stage share in one process: the pool, the pinned buffers and the turn.

It is set up by the first task and given back by the last, so an idle process holds no GPU memory.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import LifoQueue
from typing import Any

import cupy
import cupyx

from tilerank.cluster.gpu.lane import Lane
from tilerank.cluster.gpu.pinned import Ring
from tilerank.cluster.gpu.processor import Gpu
from tilerank.errors import DeviceError, MemoryLimitError
from tilerank.units import format_size

_GRAIN = 512
"""The pool rounds every size up to a multiple of this."""


class Station:
    def __init__(self, share: Gpu) -> None:
        assert share.limit > 0, "to CuPy, a limit of zero is none"
        self.pool, self.ring = cupy.cuda.MemoryPool(), Ring(share.piece, share.buffers)
        self.pool.set_limit(size=share.limit)
        self.lanes: LifoQueue[Lane] = LifoQueue()
        turn = threading.Lock()
        for _ in range(share.tasks):
            self.lanes.put(Lane(self.ring, turn, share.tf32))

    @contextmanager
    def lane(self, memory: int) -> Iterator[Lane]:
        lane = self.lanes.get()
        try:
            with (
                lane.arithmetic,
                cupy.cuda.using_allocator(self._malloc),
                cupyx.errstate(linalg="raise"),
            ):
                # The pool keeps this block for the stream, and cuts the task's arrays from it.
                # Blocks of the sizes that earlier tasks needed would add up instead.
                self._malloc(memory - memory % _GRAIN)
                try:
                    yield lane
                finally:
                    lane.finish()
        finally:
            self.lanes.put(lane)

    def _malloc(self, size: int) -> Any:
        """A worker's profiler may hold a finished frame, and so its arrays, for a moment."""
        for pause in (0.01, 0.1, 0.5):
            with suppress(cupy.cuda.memory.OutOfMemoryError):
                return self.pool.malloc(size)
            time.sleep(pause)
        return self.pool.malloc(size)

    def close(self) -> None:
        self.ring.close()
        self.pool.free_all_blocks()


_lock = threading.Lock()
_stations: dict[Gpu, Station] = {}
_users: Counter[Gpu] = Counter()


@contextmanager
def occupied(share: Gpu) -> Iterator[Lane]:
    with _explained(share), cupy.cuda.Device(0):
        with _lock:
            station = _stations[share] = _stations.get(share) or Station(share)
            _users[share] += 1
        try:
            with station.lane(share.memory) as lane:
                yield lane
        finally:
            with _lock:
                _users[share] -= 1
                if not _users[share]:
                    del _users[share]
                    _stations.pop(share).close()


@contextmanager
def _explained(share: Gpu) -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise MemoryLimitError(
            f"The GPU ran out of memory under a limit of {format_size(share.limit)} ({error}). If "
            "another program has taken some, pass a lower gpu_memory= (--gpu-memory)."
        ) from None
    except RuntimeError as error:
        if not type(error).__module__.startswith("cupy"):
            raise
        raise DeviceError(
            f"The GPU failed: {error}. Run `tilerank doctor`, or use device='cpu' (--device cpu)."
        ) from error
