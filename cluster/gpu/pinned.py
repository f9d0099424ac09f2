"""Pinned host buffers, from which copies run while the host and the GPU do other work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import cupy

from tilerank.buffers import Array, allocate
from tilerank.units import MiB


@dataclass
class Slot:
    copied: Any
    """The event after the last copy to or from the buffer."""
    buffer: Array | None = None


class Ring:
    """Threads take the buffers in turn, so one is being filled while another is being copied.

    CuPy's pinned pool is not used: it has no limit, and rounds sizes up to powers of two.
    """

    def __init__(self, size: int, count: int) -> None:
        self.size = size
        # A thread that waits for a blocking event sleeps, and leaves its core to the others.
        self.slots = [Slot(cupy.cuda.Event(block=True, disable_timing=True)) for _ in range(count)]
        self.idle: SimpleQueue[Slot] = SimpleQueue()
        for slot in self.slots:
            self.idle.put(slot)

    @contextmanager
    def borrowed(self) -> Iterator[tuple[Array, Any]]:
        """Yield a buffer that no copy is using, and the event to record after the next copy."""
        assert self.slots
        slot = self.idle.get()
        try:
            if slot.buffer is None:
                buffer = allocate(max(MiB, self.size))  # Mapped, so it shares no page.
                cupy.cuda.runtime.hostRegister(buffer.ctypes.data, self.size, 0)
                slot.buffer = buffer[: self.size]
            slot.copied.synchronize()
            yield slot.buffer, slot.copied
        finally:
            self.idle.put(slot)

    def close(self) -> None:
        for slot in self.slots:
            if slot.buffer is not None:
                cupy.cuda.runtime.hostUnregister(slot.buffer.ctypes.data)
                slot.buffer = None
