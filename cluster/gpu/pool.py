"""A limited pool of GPU memory that outlives its stage for as long as any of its arrays does.

CuPy never frees the block of an array that outlives its pool. That happens to the factors that
`apply` keeps, and to the arrays in the traceback of a task that failed.
"""

import time
import weakref
from contextlib import suppress
from typing import Any

import cupy


class _Owner:
    """An object that lives as long as the arrays of one allocation.

    It is needed because CuPy's pointers take no weak references.
    """


class Pool:
    def __init__(self, limit: int) -> None:
        assert limit > 0, "to CuPy, a limit of zero is none"
        self.blocks = cupy.cuda.MemoryPool()
        self.blocks.set_limit(size=limit)
        self.in_use: dict[int, Any] = {}
        self.closed = False

    def malloc(self, size: int) -> Any:
        pointer, owner = self._malloc_with_retries(size), _Owner()
        self.in_use[id(owner)] = pointer
        weakref.finalize(owner, self._free, id(owner)).atexit = False
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer.ptr, size, owner, 0), 0)

    def close(self) -> None:
        """Give back what is unused now, and the rest when the last array is dropped."""
        self.blocks.free_all_blocks()
        self.closed = True
        self._release()

    def _malloc_with_retries(self, size: int) -> Any:
        """Allocate with retries, since a worker's profiler may briefly hold finished arrays."""
        for pause in (0.01, 0.1, 0.5):
            with suppress(cupy.cuda.memory.OutOfMemoryError):
                return self.blocks.malloc(size)
            time.sleep(pause)
        return self.blocks.malloc(size)

    def _free(self, key: int) -> None:
        del self.in_use[key]
        self._release()

    def _release(self) -> None:
        if self.closed and not self.in_use:
            with cupy.cuda.Device(0):
                self.blocks.free_all_blocks()
