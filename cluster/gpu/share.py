"""The part of a GPU that a plan gives to one stage."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuShare:
    memory: int
    """Bytes of GPU memory for each task."""
    limit: int
    """Bytes in the pool that all the stage's tasks in one process share."""
    tasks: int = 1
    """How many tasks run at once."""
    piece: int = 0
    """Bytes in each pinned buffer: the most that `filling` and `reading` move at once."""
    buffers: int = 0
    """How many pinned buffers the tasks share."""
    tf32: bool = False
    calls_libraries: bool = True
    """Whether the tasks call cuBLAS or cuSOLVER."""
