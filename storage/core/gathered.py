"""Rows or columns of a source, chosen by their indices."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import xxhash

from tilerank.buffers import Array, pieces
from tilerank.storage.core.node import Node
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import View, Window, cuts, read
from tilerank.units import MiB, ceil_div, round_up

_PIECE = 2**18
_BATCH = 2**18
"""The most indices that are sorted together."""
_READ_SECONDS = 30e-6
"""The cost of one more call to the source, however little it reads."""


def in_c_order(source: Source, shape: tuple[int, ...]) -> Window:
    """Flatten a Fortran-ordered array to its first axis by the rest, with the rest in C order.

    `source` is the transpose of the flattened array, and `shape` is the array's own.
    """
    order = np.arange(source.shape[0]).reshape(shape[1:], order="F").ravel()
    return View.of(_Reordered(source, order)).T


def gathered(window: Window, indices: Array) -> Window:
    """Return the rows of the window that have the given indices."""
    found: Window = View.of(_Gathered(window, indices))
    return found.T if window.transposed else found


def _bands(indices: Array, height: int) -> tuple[int, int]:
    """Count the bands of `height` rows that hold an index, and the times the indices enter one."""
    if height == 1:
        return len(indices), len(indices)
    is_touched, visits = np.zeros(indices.max(initial=0) // height + 1, bool), 1
    for start in range(0, len(indices), _BATCH):
        is_touched[bands := indices[start : start + _BATCH + 1] // height] = True
        visits += int(np.count_nonzero(np.diff(bands)))
    return int(is_touched.sum()), visits


class _Gathered(Source):
    """Chosen rows of a window, in the same orientation as the window's source.

    One call reads each cell of that source at most once.
    """

    def __init__(self, window: Window, indices: Array) -> None:
        self.children, self.indices, self.dtype = (window,), indices, window.dtype
        self.shape, self.name = window.orient((len(indices), window.shape[1])), window.base.name
        self.key, own = object(), window.base.profile
        down, across = (
            max(1, min(side // abs(span.step), len(span)))
            for side, span in zip(window.orient(own.grain), window.spans, strict=True)
        )
        # A run of rows that lie side by side in the source is best read whole.
        wide = min(512 if window.transposed else 4096, _PIECE // down) // across
        width = max(1, min(window.shape[1], across * max(1, wide)))
        self.piece = max(1, min(window.shape[0], down * max(1, _PIECE // (down * width)))), width
        self.grain, size = (down, across), self.piece[0] * width * self.dtype.itemsize
        self.buffer = round_up(size, 64)
        row_seconds = own.byte_seconds * size / self.piece[0]
        self.gap = max(down, int(_READ_SECONDS / (row_seconds + 1e-9)))
        cell = max(down, min(self.gap, self.piece[0]) if window.transposed else 1)
        touched, visits = _bands(indices, cell)
        more = min(touched * cell, window.shape[0]) / max(1, len(indices))
        # Out of order, any few rows may touch every cell.
        height = (
            1 if cell == 1 else ceil_div(len(indices), max(1, visits * (visits <= 2 * touched)))
        )
        self.profile = ReadProfile(
            grain=window.orient((max(1, height), across)),
            request=window.orient((max(1, height), width)),
            workspace=self.buffer + own.workspace,
            overhead=own.overhead + 48 * min(len(indices), _BATCH) + 2 * MiB,
            retained=own.retained,
            request_seconds=_READ_SECONDS,
            byte_seconds=more * own.byte_seconds,
            unit=own.unit,
            library=own.library + indices.nbytes,
            amplification=more * own.amplification,
            compute_seconds=more * own.compute_seconds + 0.2e-9 / self.dtype.itemsize,
        )

    def needs(self, rows: slice, cols: slice) -> Iterable[View[Node]]:
        (window,) = self.children
        rows, cols = (cols, rows) if window.transposed else (rows, cols)
        wanted = self.indices[rows]
        return [window[wanted.min() : wanted.max() + 1, cols]] if len(wanted) else []

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        if self.children[0].transposed:
            rows, cols, out = cols, rows, out.T
        wanted = self.indices[rows.start : rows.stop : rows.step]
        for top in range(0, len(wanted), _BATCH):
            self._fill(wanted[top : top + _BATCH], cols, out[top : top + _BATCH], workspace)

    def _fill(self, wanted: Array, cols: range, out: Array, workspace: Array) -> None:
        (window,), buffers = self.children, (workspace[: self.buffer], workspace[self.buffer :])
        order = np.argsort(wanted, kind="stable")
        wanted, window = wanted[order], window[:, cols.start : cols.stop : cols.step]
        bands = (wanted + window.spans[0].start % self.grain[0]) // self.piece[0]
        breaks = 1 + np.flatnonzero((np.diff(wanted) > self.gap) | (np.diff(bands) > 0))
        for across in cuts(window.spans[1], self.piece[1], self.grain[1]):
            for first, last in pairwise([0, *breaks.tolist(), len(wanted)]):
                low, high = wanted.item(first), wanted.item(last - 1)
                values = read(window[low : high + 1, across], self.dtype, *buffers)
                places, chosen = order[first:last], wanted[first:last] - low
                for some, _ in pieces((len(places), len(values.T)), max(2**16, len(values.T))):
                    out[places[some], across] = values[chosen[some]]

    def identity(self) -> str:
        return f"rows {xxhash.xxh3_128_hexdigest(np.ascontiguousarray(self.indices).data)}"


class _Reordered(_Gathered):
    """A source with its rows permuted, which keeps the paths and the note of the original."""

    def __init__(self, source: Source, order: Array) -> None:
        super().__init__(View.of(source), order)
        self.paths, self.read_once, self.note = source.paths, source.read_once, source.note
        self.own = source

    def identity(self) -> str:
        return (found := self.own.identity() or "") and f"{found}:{super().identity()}"
