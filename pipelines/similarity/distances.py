"""Euclidean distances from inner products, by ‖x − y‖² = ‖x‖² + ‖y‖² − 2 x·y.

That difference loses the digits that x and y share. So the rows are first shifted to a point among
them, and a pair that is still close is computed again: a cluster of such pairs by another product,
around one of their own rows, and the others from their differences.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np

from tilerank.buffers import Array, DType, Shape, pieces
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.engine.casting import does_not_fit
from tilerank.pipelines.similarity.rows import Measured, norms
from tilerank.pipelines.similarity.sparse_rows import touched_columns
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import View, Window, load
from tilerank.storage.sparse.selected import selected
from tilerank.storage.sparse.source import Sparse
from tilerank.units import MiB

MEMORY = 24 * MiB
GPU_MEMORY = 64 * MiB
"""The host memory that is needed if every pair of a block on a GPU is computed again."""
_SIDE = 512
"""The side of the blocks that are computed again, and of the slabs in which their rows are read."""
_GPU_SIDE = 1024
_CLOSE = 1 / 16
"""A squared distance above this fraction of ‖x‖² + ‖y‖² has lost at most about four bits."""
_LEAST_CLUSTER = 512
"""Fewer close pairs than this, or rows no wider than `_NARROW`, are not worth another product."""
_NARROW = 8
_SAMPLED = 9


def central_point(rows: Window, work: DType) -> Array:
    """Return the point to which rows are shifted: the medians of the source's first few rows.

    They are values of the data, so integers stay exact. They are the same for every tile, so equal
    rows round alike.
    """
    every = View.of(rows.base)
    rows = replace(rows, cols=every.cols) if rows.transposed else replace(rows, rows=every.rows)
    point = np.empty(rows.shape[1], work)
    for slab in map(as_slice, cut(range(len(point)), 2**15)):
        sample = np.sort(load(rows[:_SAMPLED, slab], work), axis=0)
        point[slab] = sample[(len(sample) - 1) // 2]
    return np.nan_to_num(point, copy=False, posinf=0, neginf=0)


def to_distances(
    x: Measured,
    y: Measured,
    values: Resident,
    rows: slice,
    cols: slice,
    diagonal: bool,
    device: Device,
) -> None:
    """Turn that part of a tile of products into distances, in place."""
    squares = x.squares[rows], y.squares[cols]
    finite = ~np.isnan(x.norms[rows]), ~np.isnan(y.norms[cols])
    reader, upload = _SlabReader(x.raw[rows, :], y.raw[cols, :], values.dtype), device.upload
    is_gpu = device.xp is not np
    for i, j in _blocks(values.shape, _GPU_SIDE if is_gpu else _SIDE):
        if diagonal and j.start < i.start and not is_gpu:  # The host mirrors it.
            continue
        doubtful = _from_products(block := values[i, j], squares[0][i], squares[1][j], device)
        if diagonal and i == j:
            doubtful = doubtful if is_gpu else np.triu(doubtful, 1)
            own = (upload(np.arange(len(block))),) * 2
            block[own] = upload(np.where(finite[0][i], 0, np.nan).astype(block.dtype))
            doubtful[own] = False
        if not doubtful.any():
            continue
        doubtful &= upload(finite[0][i, None]) & upload(finite[1][j])
        if not is_gpu:
            _recompute(block, doubtful, reader, i, j)
        elif len((places := device.xp.nonzero(doubtful))[0]):  # Only these go to the host and back.
            down, across = map(device.download, places)
            block[places] = upload(_recomputed_pairs(down + i.start, across + j.start, reader))


def _blocks(shape: Shape, side: int) -> Iterator[tuple[slice, ...]]:
    return product(*(map(as_slice, cut(range(length), side)) for length in shape))


def _recomputed_pairs(down: Array, across: Array, reader: "_SlabReader") -> Array:
    """Compute the distances of the pairs at these rows and columns again, on the host."""
    found, numbers = np.empty(len(down), reader.work), down // _SIDE << 32 | across // _SIDE
    for number in np.unique(numbers).tolist():
        own, (i, j) = numbers == number, (k * _SIDE for k in divmod(number, 2**32))
        rows, cols = slice(i, i + _SIDE), slice(j, j + _SIDE)
        places = down[own] - i, across[own] - j
        shape = reader.sides[0][rows, :].shape[0], reader.sides[1][cols, :].shape[0]
        distances, doubtful = np.zeros(shape, reader.work), np.zeros(shape, bool)
        doubtful[places] = True
        _recompute(distances, doubtful, reader, rows, cols)
        found[own] = distances[places]
    return found


def _from_products(products: Resident, left: Array, right: Array, device: Device = CPU) -> Resident:
    """Turn products into distances in place, given the rows' squared norms.

    Return a mask of those that have lost too many digits.
    """
    limits = np.finfo(products.dtype)
    left, right = (
        device.upload(np.where(squares < limits.max / 8, squares, np.nan).astype(products.dtype))
        for squares in (left, right)
    )
    products *= -2
    products += (sums := left[:, None] + right)
    sums *= _CLOSE
    doubtful: Array = ~(products > np.maximum(sums, limits.tiny / limits.eps, out=sums))
    np.sqrt(products, out=products)
    return doubtful


class _SlabReader:
    """A reader of the unshifted rows of both sides, which remembers the last slab of each."""

    def __init__(self, left: Window, right: Window, work: DType) -> None:
        self.sides, self.width, self.work = (left, right), left.shape[1], work
        self.loaders = lru_cache(1)(load), lru_cache(1)(load)

    def narrowed(self, rows: slice, cols: slice, doubtful: Array) -> "_SlabReader":
        """For sparse rows, return a reader of only the columns in which a doubtful row has an
        entry."""
        left, right = self.sides
        if not (isinstance(left.base, Sparse) and isinstance(right.base, Sparse)):
            return self
        down, across = (np.flatnonzero(doubtful.any(axis)) for axis in (1, 0))
        used = touched_columns([(left[rows, :], down), (right[cols, :], across)])
        return _SlabReader(selected(left.T, used).T, selected(right.T, used).T, self.work)

    def slabs(self, rows: slice, cols: slice) -> Iterator[tuple[Array, Array]]:
        (left, right), (first, second) = self.sides, self.loaders
        for slab in map(as_slice, cut(range(self.width), _SIDE)):
            yield first(left[rows, slab], self.work), second(right[cols, slab], self.work)


def _recompute(
    distances: Array, doubtful: Array, reader: _SlabReader, rows: slice, cols: slice
) -> None:
    if not doubtful.any():
        return
    reader = reader.narrowed(rows, cols, doubtful)
    while reader.width > _NARROW and np.count_nonzero(doubtful) >= _LEAST_CLUSTER:
        if _recompute_cluster(distances, doubtful, reader.slabs(rows, cols)) < _LEAST_CLUSTER:
            break
    down, across = np.nonzero(doubtful)
    found = np.zeros(len(down))
    for a, b in reader.slabs(rows, cols) if len(down) else ():
        for some, _ in pieces((len(down), a.shape[1])):
            differences = np.subtract(a[down[some]], b[across[some]], order="C")
            found[some] = np.hypot(found[some], norms(differences)[1])
    distances[down, across] = found
    if not np.isfinite(distances[down, across]).all():
        raise does_not_fit("A distance", distances.dtype)


def _recompute_cluster(
    distances: Array, doubtful: Array, slabs: Iterator[tuple[Array, Array]]
) -> int:
    """Multiply again around the row with the most doubtful pairs. Return how many that settles."""
    anchor = np.count_nonzero(doubtful, axis=1).argmax()
    across = np.flatnonzero(doubtful[anchor])
    down = np.flatnonzero(doubtful[:, across].any(axis=1))
    if np.count_nonzero(wanted := doubtful[cluster := np.ix_(down, across)]) < _LEAST_CLUSTER:
        return 0
    found = np.zeros(wanted.shape, distances.dtype)
    squares = [np.zeros(len(side)) for side in (down, across)]
    differs = [np.zeros(len(side), bool) for side in (down, across)]
    for a, b in slabs:
        shifted = [np.subtract(side, a[anchor], order="C") for side in (a[down], b[across])]
        CPU.gemm(shifted[0], shifted[1].T, found)
        for total, flags, side in zip(squares, differs, shifted, strict=True):
            total += np.vecdot(side, side)
            flags |= side.any(axis=1)
    settled = wanted & ~(
        _from_products(found, squares[0], squares[1]) & (differs[0][:, None] | differs[1])
    )
    distances[cluster], doubtful[cluster] = (
        np.where(settled, found, distances[cluster]),
        wanted ^ settled,
    )
    return int(np.count_nonzero(settled))
