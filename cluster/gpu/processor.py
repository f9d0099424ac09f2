"""A stage's share of a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device


@dataclass(frozen=True)
class Gpu:
    memory: int
    """Of each task."""
    limit: int
    """Of the pool that all the stage's tasks in one process share."""
    tasks: int = 1
    """At once."""
    piece: int = 0
    """Bytes in each pinned buffer: the most that `filling` and `reading` move at once."""
    buffers: int = 0
    """How many of those the tasks share."""
    tf32: bool = False

    @contextmanager
    def task(self, threads: int) -> Iterator[Device]:
        from tilerank.cluster.gpu.context import task_device

        with CPU.task(threads), task_device(self) as device:
            yield device
