"""Each row's best k, chosen on a GPU. It does what `Best` does, and downloads only the result.

Columns are taken in groups of neighbours. A row's best k lie in the k groups that have the best
single scores, so only those are sorted. All sorts are stable, which gives ties to the lower index.
"""

from math import isqrt

import numpy as np

from tilerank.buffers import Array, DType, pieces
from tilerank.cluster.device import Device, Resident

SORTING_BYTES = 64
"""The bytes of GPU memory for each candidate that is being sorted."""


def sorted_at_once(scores: int, cols: int, k: int) -> int:
    """Return how many candidates are sorted at once, for blocks of so many scores and columns."""
    return max(scores // 16, cols + k)


class GpuBest:
    def __init__(
        self, rows: int, others: range, k: int, record: DType, sign: int, device: Device
    ) -> None:
        """`others` are the indices that will be offered."""
        self.others, self.k, self.sign, self.device = others, k, sign, device
        self.keys = device.empty((rows, k), record["score"])
        self.indices = device.zeros((rows, k), np.dtype(np.int64))
        self.keys.fill(np.nan)

    def offer(self, top: int, left: int, scores: Resident) -> None:
        xp, k, (height, width) = self.device.xp, self.k, scores.shape
        group, extremes = isqrt(width // k), None
        if group > 1:
            groups = xp.ascontiguousarray(scores[:, : width // group * group])
            groups = groups.reshape(height, -1, group)
            extremes = groups.min(axis=2) if self.sign > 0 else -groups.max(axis=2)
            del groups
            extremes = None if xp.isnan(extremes).any() else extremes  # NaN would hide its group.
        each = width + k if extremes is None else max(width // group, (k + 1) * (group + 1))
        for band, _ in pieces((height, 1), max(1, sorted_at_once(scores.size, width, k) // each)):
            some = scores[band]
            columns = xp.zeros((len(some), 1), np.int64)
            columns = columns + xp.arange(0 if extremes is None else width // group * group, width)
            if extremes is not None:
                firsts = xp.sort(xp.argsort(extremes[band], axis=1)[:, :k], axis=1) * group
                members = (firsts[:, :, None] + xp.arange(group)).reshape(len(some), -1)
                columns = xp.concatenate([members, columns], axis=1)
            rows = slice(top + band.start, top + band.start + len(some))
            self._merge(rows, xp.take_along_axis(some, columns, 1) * self.sign, columns + left)

    def _merge(self, rows: slice, keys: Resident, indices: Resident) -> None:
        xp = self.device.xp
        keys = xp.concatenate([self.keys[rows], keys], axis=1)
        indices = xp.concatenate([self.indices[rows], indices], axis=1)
        order = xp.argsort(keys, axis=1)[:, : self.k]
        self.keys[rows] = xp.take_along_axis(keys, order, 1)
        self.indices[rows] = xp.take_along_axis(indices, order, 1)

    def write(self, records: Array) -> None:
        records["score"] = self.sign * self.device.download(self.keys)
        records["index"] = self.device.download(self.indices)
        # The first values were NaN too. A row with any left takes the lowest indices it has not.
        for row in np.flatnonzero(np.isnan(records["score"][:, -1])):
            indices, is_nan = records["index"][row], np.isnan(records["score"][row])
            indices[is_nan] = np.setdiff1d(self.others[: self.k], indices[~is_nan])[: is_nan.sum()]
