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
    """The steps around a product that make it a metric.

    They need whole inner products, so the inner dimension is never split among tasks.
    """

    @property
    def name(self) -> str: ...

    def __hash__(self) -> int: ...

    def around(self, left: Window, right: Window, work: DType) -> tuple[Window, Window, Finish]:
        """Return the operands to multiply for one tile, and the function that finishes their
        product."""

    def memory(self, lines: Any, inner: int, work: DType, threads: int) -> Any:
        """Return the bytes needed for a tile of `lines` rows plus columns that `threads` finish."""


def passes(metric: Metric | None, inner: int, depth: Any) -> Any:
    """Return the number of passes over a tile's operands.

    A metric takes a second one to measure rows that are longer than a panel.
    """
    return 1 + (metric is not None) * (depth < inner)
