"""What a sparse matrix offers beyond dense windows: its entries, in row-major order."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilerank.buffers import Array
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import Window
from tilerank.storage.sparse import band
from tilerank.storage.sparse.band import Band
from tilerank.units import MiB

SCIPY_BYTES = 12 * MiB
"""The memory that importing `scipy.sparse` takes."""


class Sparse(Source):
    """A source that yields its entries by rows. A CSC matrix is the source of its transpose."""

    is_sparse = True
    entries: int
    """An upper bound on the number of stored entries."""
    entry_seconds: float
    """The nominal time to yield one entry."""

    @abstractmethod
    def bands(self, rows: range, cols: range) -> Iterator[Band]:
        """The entries in those rows and columns, in row-major order, at their positions there.

        Both ranges ascend and neither is empty. A row may go on in the next band.
        """

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        out[...] = 0
        for each in self.bands(rows, cols):
            out[each.rows, each.indices] = each.data

    def describe(self, entries: int, seconds: float, memory: int, profile: ReadProfile) -> None:
        """Set what reading costs, given the memory beyond `profile` and that profile's grain."""
        (height, width), itemsize = (max(1, side) for side in self.shape), self.dtype.itemsize
        self.entries, self.entry_seconds = min(entries, height * width), seconds
        per_byte, grain = self.entries / (height * width * itemsize), (profile.grain[0], width)
        self.profile = replace(
            profile,
            grain=grain,
            request=grain,
            workspace=0,
            overhead=profile.memory + memory,
            retained=profile.retained + min(memory, 16 * MiB),
            byte_seconds=per_byte * (seconds + 15e-9),
            compute_seconds=0.05e-9,
            amplification=per_byte * (itemsize + 4),
        )

    def describe_over(self, parts: Sequence[Window], entries: int, memory: int) -> None:
        """Set the profile of a source that reads and transforms these sparse windows in turn."""
        main = max((part.base.profile for part in parts), key=lambda profile: profile.memory)
        seconds = max(sparse(part).entry_seconds for part in parts)
        self.describe(entries, seconds + 3e-9, memory, main)


def sparse(window: Window) -> Sparse:
    assert isinstance(window.base, Sparse)
    return window.base


def is_by_rows(window: Window) -> bool:
    """Whether it yields its entries in its own row-major order."""
    is_forwards = window.rows.step > 0 and window.cols.step > 0
    return isinstance(window.base, Sparse) and is_forwards and not window.transposed


def most_entries(window: Window) -> int:
    return min(sparse(window).entries, window.size)


def likely_entries(window: Window) -> float:
    """Estimate the entries in a window as if they were spread evenly, only to rank plans."""
    base = sparse(window)
    return base.entries * window.size / max(1, base.shape[0] * base.shape[1])


def band_memory(entries: int, entry_bytes: int) -> int:
    """Return the memory of a step that holds `entry_bytes` for each entry of one band."""
    return min(entries, band.SIZE) * entry_bytes


def bands(window: Window) -> Iterator[Band]:
    """Yield the bands of a window that is not transposed, in no order if a step is negative."""
    assert not window.transposed
    (height, width), (down, across) = window.shape, (s.step // abs(s.step) for s in window.spans)
    if not window.size:
        return
    for each in sparse(window).bands(window.rows[::down], window.cols[::across]):
        if min(down, across) > 0:
            yield each
            continue
        rows = each.rows if down > 0 else height - 1 - each.rows
        cols = each.indices if across > 0 else width - 1 - each.indices.astype(np.int64)
        order = np.lexsort((cols, rows))
        yield from band.from_sorted(rows[order], cols[order], each.data[order])
