"""An array of any dimensions that another library reads by slices, as first axis by the rest."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from math import prod
from typing import Any

import numpy as np

from tilerank.buffers import Array, copy_into, kept_by_malloc
from tilerank.storage.core.chunked import ChunkedSource
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile, flattened, matrix_shape, numeric_dtype
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.stamp import stamp
from tilerank.units import MiB, ceil_div, format_shape

_BATCH = 2 * MiB
_MOST_CHUNKS = 128
"""The most chunks in one slice. Libraries keep kilobytes for each chunk that it touches."""


class Sliced(ChunkedSource):
    """An array that is read by slicing its first two axes.

    `opener` gives the library's array. Without a `path`, that is an object in this process.
    """

    def __init__(
        self,
        opener: Callable[[], AbstractContextManager[Any]],
        shape: tuple[int, ...],
        dtype: Any,
        chunks: tuple[int, ...] | None,
        name: str,
        path: Place | None = None,
    ) -> None:
        self.opener, self.ndim, self.name = opener, len(shape), name
        self.shape, self.inner = matrix_shape(flattened(shape), name), max(1, prod(shape[2:]))
        self.dtype = numeric_dtype(dtype, f"The dtype of {name}")
        self.paths, self.in_memory = (path,) if path else (), path is None
        self.stamp = stamp(path) if path else None
        self.key = (name, self.stamp) if path else object()
        down, across = (*(chunks or (1, 1)), 1)[:2]
        grain = max(1, down), max(1, across) * self.inner
        size = prod(grain) * self.dtype.itemsize
        cells = max(1, min(_BATCH // size, _MOST_CHUNKS if chunks else _BATCH))
        wide = max(1, min(cells, ceil_div(self.shape[1], grain[1])))
        self.chunks = grain[0] * (cells // wide), grain[1] * wide
        retained = 2 * kept_by_malloc(max(size, _BATCH))
        self.profile = ReadProfile(
            *(grain, self.chunks, 0, 5 * max(size, _BATCH) + retained + 8 * MiB, retained),
            request_seconds=500e-6,
            byte_seconds=2e-9,
            unit=f"a {format_shape(grain)} slab of {name}",
        )

    def fill(self, i: int, j: int, rows: range, cols: range, out: Array, workspace: Array) -> None:
        top, left = i * self.chunks[0], j * self.chunks[1] // self.inner
        first, last = cols[0] // self.inner, cols[-1] // self.inner
        spans = slice(top + rows[0], top + rows[-1] + 1), slice(left + first, left + last + 1)
        with self.opener() as array:
            values = np.asarray(array[spans[: self.ndim]]).reshape(rows[-1] - rows[0] + 1, -1)
        skipped = first * self.inner
        wanted = range(cols.start - skipped, cols.stop - skipped, cols.step)
        copy_into(out, values[:: rows.step, as_slice(wanted)])

    def identity(self) -> str | None:
        if self.paths and stamp(self.paths[0]) != self.stamp:
            raise self.changed()
        return self.stamp and f"{self.stamp}:{self.name!a}"
