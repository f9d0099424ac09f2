"""What turns a product into a metric of A's rows with B's columns: a step before, one after."""

from typing import Any, Protocol

from tilerank.buffers import DType
from tilerank.cluster.device import Device, Resident
from tilerank.storage.core.view import Window


class Finish(Protocol):
    def __call__(
        self, values: Resident, rows: slice, cols: slice, diagonal: bool, device: Device
    ) -> None:
        """Turn that part of a tile of products into scores, in place, on that device.

        On the CPU, any thread may call it.
        """


class Metric(Protocol):
    """It needs whole inner products, so their dimension is never split among tasks."""

    @property
    def name(self) -> str: ...

    def __hash__(self) -> int: ...

    def around(self, left: Window, right: Window, work: DType) -> tuple[Window, Window, Finish]:
        """For one tile: the operands to multiply instead, and what to do with their product."""

    def memory(self, lines: Any, inner: int, work: DType, threads: int) -> Any:
        """What that holds, for a tile of so many rows and columns that so many threads finish."""


def passes(metric: Metric | None, inner: int, depth: Any) -> Any:
    """Over a tile's operands. A row that is longer than a panel is measured in one of its own."""
    return 1 + (metric is not None) * (depth < inner)
