"""What the tasks of a stage share in one process: the pool, the pinned buffers and the turn.

It is set up by the first task and given back by the last, so an idle process holds no GPU memory.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from queue import LifoQueue

import cupy
import cupyx

from tilerank.cluster.gpu.lane import Lane
from tilerank.cluster.gpu.pinned import Ring
from tilerank.cluster.gpu.pool import Pool
from tilerank.cluster.gpu.processor import Gpu
from tilerank.errors import DeviceError, MemoryLimitError
from tilerank.units import format_size

_GRAIN = 512
"""The pool rounds every size up to a multiple of this."""


class Station:
    def __init__(self, share: Gpu) -> None:
        self.pool, self.ring = Pool(share.limit), Ring(share.piece, share.buffers)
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
                cupy.cuda.using_allocator(self.pool.malloc),
                cupyx.errstate(linalg="raise"),
            ):
                # The pool keeps this block for the stream, and cuts the task's arrays from it.
                # Blocks of the sizes that earlier tasks needed would add up instead.
                self.pool.malloc(memory - memory % _GRAIN)
                try:
                    yield lane
                finally:
                    lane.finish()
        finally:
            self.lanes.put(lane)

    def close(self) -> None:
        self.ring.close()
        self.pool.close()


_lock = threading.Lock()
_stations: dict[Gpu, Station] = {}
_users: Counter[Gpu] = Counter()


def _forget_stations() -> None:
    """A forked child runs none of its parent's tasks, and must not wait for their lanes."""
    global _lock, _stations, _users
    _lock, _stations, _users = threading.Lock(), {}, Counter()


os.register_at_fork(after_in_child=_forget_stations)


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
