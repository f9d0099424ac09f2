"""A few rows of a sparse matrix in memory, in canonical CSR form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.errors import DoesNotFitError

SIZE = 2**17
"""The most rows in a band, and about the most entries."""


@dataclass(frozen=True)
class Band:
    """Consecutive rows from `top` on, whose columns ascend within each row.

    The arrays may be a user's, so none is ever changed.
    """

    top: int
    indptr: Array
    indices: Array
    data: Array

    @property
    def stop(self) -> int:
        return self.top + len(self.indptr) - 1

    @property
    def rows(self) -> Array:
        """The row of each entry."""
        return np.repeat(np.arange(self.top, self.stop), np.diff(self.indptr))

    def where(self, keep: Array) -> Band:
        if keep.all():
            return self
        kept = np.flatnonzero(keep)
        return Band(self.top, kept.searchsorted(self.indptr), self.indices[kept], self.data[kept])

    def part(self, first: int, last: int) -> Band:
        """Return the rows from `first` up to `last`, counted from the band's own top."""
        indptr = self.indptr[first : last + 1]
        entries = slice(indptr[0], indptr[-1])
        return Band(self.top + first, indptr - indptr[0], self.indices[entries], self.data[entries])

    def matrix(self, width: int, dtype: DType | None = None) -> Any:
        """Return the band as a `csr_array`, whose first row is the band's."""
        from scipy.sparse import csr_array

        data = self.data if dtype is None else self.data.astype(dtype, copy=False)
        arrays = data, self.indices, self.indptr.astype(self.indices.dtype)
        return csr_array(arrays, (self.stop - self.top, width))


def from_sorted(rows: Array, cols: Array, data: Array) -> Iterator[Band]:
    """Group distinct entries that are in row-major order into bands."""
    start = 0
    while start < len(rows):
        top = int(rows[start])
        entries = slice(start, start := int(rows.searchsorted(top + SIZE)))
        indptr = np.append(0, np.bincount(rows[entries] - top).cumsum())
        yield Band(top, indptr, cols[entries], data[entries])


def row_groups(indptr: Array, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows that each hold from one to `size` entries, or are one longer row."""
    last = 0
    while (first := int(indptr.searchsorted(indptr[last], "right")) - 1) < len(indptr) - 1:
        last = max(first + 1, int(indptr.searchsorted(indptr[first] + size, "right")) - 1)
        yield first, last


def summed(keys: Array, data: Array, name: str, kind: Any = None) -> tuple[Array, Array]:
    """Sort entries by key with the algorithm `kind`, and add up those that share a key."""
    if (keys[1:] < keys[:-1]).any():
        order = np.argsort(keys, kind=kind)
        keys, data = keys[order], data[order]
    if (is_new := keys[1:] != keys[:-1]).all():
        return keys, data
    starts = np.append(0, np.flatnonzero(is_new) + 1)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(data, starts, dtype=data.dtype)
        if data.dtype.kind in "iu":  # What has wrapped is off by a multiple of the whole range.
            error = np.add.reduceat(data, starts, dtype=float) - sums
            overflows = np.abs(error) > 2.0 ** (8 * data.itemsize - 2)
        else:
            overflows = ~np.isfinite(sums) & np.logical_and.reduceat(np.isfinite(data), starts)
    if overflows.any():
        raise overflow(name, data.dtype)
    return keys[starts], sums


def overflow(name: str, dtype: DType) -> DoesNotFitError:
    remedy = "Store it as real numbers" if dtype.kind in "iu" else "Rescale the matrix"
    return DoesNotFitError(
        f"An entry of {name}, or a sum of repeated ones, does not fit {dtype}. {remedy}."
    )


def cropped(band: Band, rows: range, cols: range, width: int) -> Iterator[Band]:
    """Yield the entries in the ascending `rows` and `cols`, renumbered by position in those.

    The band must lie between the first and the last of the rows.
    """
    if len(cols) < width:
        band = band.where(within(band.indices, cols))
        indices = band.indices - cols.start
        band = Band(band.top, band.indptr, indices // cols.step, band.data)
    if rows.step > 1:
        band = band.where(within(band.rows, rows))
        yield from from_sorted((band.rows - rows.start) // rows.step, band.indices, band.data)
    elif len(band.data):
        yield Band(band.top - rows.start, band.indptr, band.indices, band.data)


def within(indices: Array, span: range) -> Array:
    """Which of the indices lie in a range, which may descend."""
    low, high = sorted((span[0], span[-1]))
    inside: Array = (indices >= low) & (indices <= high)
    return inside if abs(span.step) == 1 else inside & ((indices - low) % abs(span.step) == 0)


def whole_rows(bands: Iterable[Band]) -> Iterator[Band]:
    """Regroup bands so that no row is divided. A band may then be longer by one row."""
    held = None
    for band in bands:
        if held and band.top < held.stop:
            last = band.top - held.top
            held, rest = held.part(0, last), held.part(last, last + 1)
            indptr = np.append(0, band.indptr[1:] + len(rest.data))
            indices, data = np.append(rest.indices, band.indices), np.append(rest.data, band.data)
            band = Band(band.top, indptr, indices, data)
        if held and len(held.data):
            yield held
        held = band
    if held:
        yield held
