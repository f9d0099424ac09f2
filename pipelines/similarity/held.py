"""Panels of whole rows, which a task prepares once and keeps for as long as it has room."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilerank.buffers import PIECE, Array, allocate, carve, pieces
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.product.kernel import Accumulation
from tilerank.pipelines.product.panels import lent
from tilerank.pipelines.similarity.metrics import METRICS, RowMetric
from tilerank.pipelines.similarity.rows import Measured, in_safe_range
from tilerank.storage.core.view import Window, cover, read_into

_CACHED = 2**20
"""Entries that are measured and multiplied while they are in the cache."""
_FEW = 4
"""Up to this many queries, reading the rows takes longer than multiplying them."""


@dataclass
class _UnitRows:
    """Rows that have been scaled to length 1."""

    raw: Window

    def __post_init__(self) -> None:
        self.window = self.raw
        self.norms = self.squares = np.ones(self.raw.shape[0])


class _Panel(NamedTuple):
    rows: Window
    values: Resident
    measured: Measured | None
    lengths: Array | None = None
    """What the scores must still be divided by."""


class HeldRows:
    """A replacement for `Accumulation.summed` that reuses prepared rows among one task's blocks."""

    def __init__(self, room: int) -> None:
        """`room` is the bytes for panels of Y that a later block will use again."""
        self.room, self.kept = room, dict[Window, _Panel]()
        self.buffers: dict[str, Resident] = {}
        self.x: _Panel | None = None

    def __call__(self, task: Accumulation, diagonal: bool) -> Resident:
        device, metric, left, right = task.device, task.kernel.metric, task.left, task.right.T
        assert metric is None or isinstance(metric, RowMetric)
        if not self.x:
            self.task, self.metric, self.work = task, metric, task.kernel.arithmetic.work
            self.origin = metric.origin(right, self.work) if metric else None
            self.workspace = allocate(max(side.base.profile.workspace for side in (left, right)))
        if not (self.x and self.x.rows == left):
            self.x = self.kept.get(left) or self._panel(left, "x")
        total = self._buffer("scores", (left.shape[0], right.shape[0]))
        y = self.x if left == right else self._multiply_unscaled(right, total)
        if y and y.lengths is not None:
            total /= y.lengths
        else:
            y = y or self.kept.get(right) or self._panel(right, "y")
            if diagonal:
                total.fill(0)
                device.syrk(y.values.T, total)
            else:
                device.gemm(self.x.values, y.values.T, total, adds=False)
        if metric and self.x.measured and y.measured:
            task.finish = metric.finish(self.x.measured, y.measured)
        task.tick(1)
        return total

    def _multiply_unscaled(self, rows: Window, total: Resident) -> _Panel | None:
        """Multiply rows in memory without normalising them, or return None if that does not apply.

        With fewer queries than columns, it is less work to scale the scores than the rows.
        """
        assert self.x
        is_worth = self.metric == METRICS["cosine"] and len(total) < rows.shape[1]
        if not (is_worth and self.task.device.xp is np):
            return None
        if (values := lent(rows, self.work)) is None or rows.transposed:
            return None
        squares = np.empty(len(values), self.work)
        size = max(_CACHED, values.shape[1]) if len(total) <= _FEW else values.size
        for band, _ in pieces(values.shape, size):
            self.task.device.gemm(self.x.values, values[band].T, total[:, band], adds=False)
            np.vecdot(values[band], values[band], out=squares[band])
        return (
            _Panel(rows, values, _UnitRows(rows), np.sqrt(squares)) if _are_safe(squares) else None
        )

    def _panel(self, rows: Window, name: str) -> _Panel:
        device, metric, size = self.task.device, self.metric, rows.size * self.work.itemsize
        given = lent(rows, self.work) if device.xp is np else None
        if given is not None and not metric:
            return _Panel(rows, given, None)
        stored, is_kept = rows.T if rows.transposed else rows, name == "y" and size <= self.room
        self.room -= size * is_kept
        array = (
            device.empty(stored.shape, self.work) if is_kept else self._buffer(name, stored.shape)
        )
        values, measured = array.T if rows.transposed else array, None
        if metric == METRICS["cosine"]:
            if given is None:
                self._fill(stored, array)
            if _normalise(values if given is None else given, values, device):
                measured = _UnitRows(rows)
        if not measured:
            own = metric.prepared(rows, self.work, self.origin) if metric else None
            self._fill(stored.over(own.window.base) if own else stored, array)
        panel = _Panel(rows, values, measured or own)
        self.kept |= {rows: panel} if is_kept else {}
        return panel

    def _fill(self, window: Window, array: Resident) -> None:
        device, piece = self.task.device, self.task.kernel.panels.piece
        device.fence()
        for place in cover(window, window.size if device.xp is np else piece):
            with device.filling(array[place]) as host:
                read_into(window[place], host, self.workspace)
        device.fence()

    def _buffer(self, name: str, shape: tuple[int, int]) -> Resident:
        size = shape[0] * shape[1] * self.work.itemsize
        if len(self.buffers.get(name, ())) < size:
            self.buffers.pop(name, None)
            self.buffers[name] = self.task.device.allocate(size)
        return carve(self.buffers[name], shape, self.work)


def _normalise(rows: Resident, out: Resident, device: Device) -> bool:
    """Scale the rows to length 1 into `out`. Return False if one is zero, not finite or extreme."""
    if rows.strides[1] == rows.itemsize:
        squares = np.vecdot(rows, rows) if device.xp is np else _squares(rows, device)
    else:  # CuPy copies rows that are transposed.
        bands = pieces(rows.shape, max(PIECE, rows.shape[1]))
        squares = device.xp.concatenate([_squares(rows[band], device) for band, _ in bands])
    if is_safe := _are_safe(squares):
        np.divide(rows, np.sqrt(squares)[:, None], out=out)
    return is_safe


def _squares(rows: Resident, device: Device) -> Resident:
    return device.xp.einsum("ij,ij->i", rows, rows)


def _are_safe(squares: Resident) -> bool:
    return bool(in_safe_range(squares, squares.dtype).all())
