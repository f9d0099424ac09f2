"""Rows that are centred and scaled as their panels stream, and their norms."""

import threading
from typing import Protocol

import numpy as np

from tilerank.buffers import Array, DType, allocate, pieces
from tilerank.pipelines.engine.casting import does_not_fit
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window, cover, read

ROW_BYTES = 32
MEASURED = 2**20
"""Entries that are read at once to measure rows that are longer than a panel."""


def in_safe_range(squares: Array, dtype: DType) -> Array:
    """Tell which sums of squares have neither overflowed nor underflowed in that dtype."""
    limits = np.finfo(dtype)
    is_safe: Array = (squares > limits.tiny / limits.eps) & (squares < np.inf)
    return is_safe


def norms(rows: Array) -> tuple[Array, Array]:
    """Each row's sum of squares, and its norm, which is right even if the sum overflows."""
    squares = np.vecdot(rows, rows).astype(np.float64)
    found = np.sqrt(squares)
    if (risky := ~in_safe_range(squares, rows.dtype)).any():
        scaled = rows[risky].astype(np.float64)
        largest = np.abs(scaled).max(axis=1)
        scaled /= np.where(largest > 0, largest, 1)[:, None]
        found[risky] = largest * np.sqrt(np.vecdot(scaled, scaled))
    return squares, found


class Measured(Protocol):
    """Rows as they were given, as they are multiplied, and their norms and squared norms."""

    raw: Window
    norms: Array
    squares: Array

    @property
    def window(self) -> Window: ...


class DenseRows(Source):
    """A source of centred and scaled rows for one task.

    Once a row has been read its norm is known, and is NaN if the row is not finite.
    """

    def __init__(
        self, raw: Window, work: DType, centred: bool, scaled: bool, origin: Array | None = None
    ) -> None:
        """Each row has its mean subtracted if `centred`, or else `origin` if that is given.

        If `scaled`, it is then divided by its norm.
        """
        self.raw, self.centred, self.scaled, self.origin = raw, centred, scaled, origin
        self.shape, self.dtype, self.profile = raw.base.shape, work, raw.base.profile
        self.name, self.key = raw.base.name, object()
        self.norms, self.squares = np.zeros((2, raw.shape[0]))
        # A mean is held as an offset from the row's first value, which keeps its low digits.
        self._firsts, self._offsets = np.zeros((2, raw.shape[0] * centred))
        self._lock, self._is_measured = threading.Lock(), False

    @property
    def window(self) -> Window:
        return self.raw.over(self)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        self.raw.base.read_into(rows, cols, out, workspace)
        values, spans = (out.T, (cols, rows)) if self.raw.transposed else (out, (rows, cols))
        down, across = map(_within, spans, self.raw.spans)
        if across.step < 0:
            values, across = values[:, ::-1], across[::-1]
        with np.errstate(all="ignore"):
            if len(across) == self.raw.shape[1]:
                self._measure(values, down, across)
            else:
                self._measure_all(workspace)
            for i, j in pieces(values.shape):
                self._prepare(values[i, j], as_slice(down[i]), as_slice(across[j]))

    def identity(self) -> None:
        return None

    def _measure_all(self, workspace: Array) -> None:
        with self._lock:
            if self._is_measured:
                return
            raw, size = self.raw, min(MEASURED, self.raw.size)
            buffer, (height, width) = allocate(size * self.dtype.itemsize), map(range, raw.shape)
            for down, across in cover(raw, size):
                values = read(raw[down, across], self.dtype, buffer, workspace)
                self._measure(values, height[down], width[across])
            self._is_measured = True

    def _measure(self, values: Array, down: range, across: range) -> None:
        """Pieces of a row come from left to right, and are merged as by Chan, Golub and LeVeque."""
        for i, j in pieces(values.shape):
            rows, raw, before = as_slice(down[i]), values[i, j], across[j].start
            if self.centred:
                if not before:
                    self._firsts[rows], self._offsets[rows] = raw[:, 0], 0
                piece = np.subtract(raw, self._firsts[rows, None].astype(raw.dtype), order="C")
                piece -= (mean := piece.mean(axis=1))[:, None]
            elif self.origin is not None:
                piece = np.subtract(raw, self.origin[as_slice(across[j])], order="C")
            else:
                piece = np.ascontiguousarray(raw)
            squares, norm = norms(piece)
            if self.centred:
                step, share = mean - self._offsets[rows], raw.shape[1] / (before + raw.shape[1])
                self._offsets[rows] += step * share
                norm = np.hypot(norm, step * np.sqrt(before * share))
            if (odd := ~np.isfinite(norm)).any():
                was_finite = ~np.isnan(self.norms[rows][odd]) | (not before)
                norm[odd] = np.where(np.isfinite(raw[odd]).all(axis=1) & was_finite, np.inf, np.nan)
            self.norms[rows] = np.hypot(self.norms[rows], norm) if before else norm
            self.squares[rows] = self.squares[rows] + squares if before else squares
            if np.isinf(self.norms[rows]).any():
                raise does_not_fit(f"The spread of a row of {self.name}", self.dtype)

    def _prepare(self, values: Array, rows: slice, cols: slice) -> None:
        norm = self.norms[rows, None]
        if self.centred:
            first, offset = self._firsts[rows, None], self._offsets[rows, None]
            values -= (high := (first + offset).astype(values.dtype))
            values -= np.where(np.isnan(norm), np.nan, first - high + offset).astype(values.dtype)
        elif self.origin is not None:
            values -= self.origin[cols]
        if self.scaled:
            norm = norm if self.centred else np.where(norm == 0, 1, norm)
            limits = np.finfo(values.dtype)
            is_extreme = ((norm > limits.max) | (norm < limits.tiny)).any()
            values /= norm if is_extreme else norm.astype(values.dtype)


def _within(part: range, span: range) -> range:
    """Return the positions in `span` of the members of `part`."""
    start, step = span.index(part[0]), part.step // span.step if len(part) > 1 else 1
    return range(start, start + step * len(part), step)
