"""Each row's best k of the scores that stream past it. Arrays in, arrays out.

Inside, lower keys are better and NaN is worst. A row's candidates must arrive in ascending order
of index, and are kept in that order, so that a stable sort gives ties to the lower one.
"""

import numpy as np

from tilerank.buffers import Array, DType, empty, is_column_major, pieces
from tilerank.units import MiB

_BAND = 2**16
_MOST_HITS = 2**17


def room_for(k: int) -> int:
    """Return the number of candidates held for a row.

    The spare ones make selections less frequent.
    """
    return 2 * k + 16


def selecting_memory(k: int, piece: int) -> int:
    """Return the bytes of temporaries that selecting from blocks of `piece` scores needs."""
    return 3 * piece + 48 * room_for(k) + 10 * MiB


class Best:
    def __init__(self, rows: int, k: int, record: DType, sign: int) -> None:
        """`record` has an index and a score. `sign` is 1 if low scores are best, or else −1."""
        self.k, self.sign, self.is_better = k, sign, np.less if sign > 0 else np.greater
        self.keys, self.indices = (
            empty((rows, room_for(k)), record[n]) for n in ("score", "index")
        )
        self.keys.fill(np.nan)
        self.filled = np.zeros(rows, np.intp)
        self.bounds = np.full(rows, np.nan, record["score"])
        """The key that a further candidate must beat. NaN admits all."""

    def offer(self, top: int, left: int, scores: Array) -> None:
        """Take in a block of scores whose first row is `top` and whose first candidate is
        `left`."""
        bounds, spare = self.bounds[top : top + len(scores)], room_for(self.k) - self.k
        hits = self.is_better(scores, self.sign * bounds[:, None])
        hits[np.isnan(bounds)] = True
        if np.count_nonzero(hits) > spare * len(hits):
            self._keep_best_hits(scores, hits, bounds, np.arange(len(hits)))
        if np.count_nonzero(hits) <= _MOST_HITS:
            self._admit(top, left, scores, hits)
            return
        for band, _ in pieces(hits.shape, max(_MOST_HITS, hits.shape[1])):
            self._admit(top + band.start, left, scores[band], hits[band])

    def write(self, records: Array) -> None:
        """Fill each row of records with the best, best first."""
        for band, _ in pieces(self.keys.shape, max(_BAND, self.keys.shape[1])):
            order = np.argsort(self.keys[band], axis=1, kind="stable")[:, : self.k]
            records["index"][band] = np.take_along_axis(self.indices[band], order, 1)
            records["score"][band] = self.sign * np.take_along_axis(self.keys[band], order, 1)

    def _admit(self, top: int, left: int, scores: Array, hits: Array) -> None:
        rows, room = slice(top, top + len(hits)), room_for(self.k)
        down, across = positions(hits)
        counts = np.bincount(down, minlength=len(hits))
        if len(crowded := np.flatnonzero(counts > room - self.k)):
            self._keep_best_hits(scores, hits, self.bounds[rows], crowded)
            down, across = down[kept := hits[down, across]], across[kept]
            counts = np.bincount(down, minlength=len(hits))
        self._compact(top + np.flatnonzero(self.filled[rows] + counts > room))
        self.filled[rows] += counts
        places = (self.filled[rows] - counts.cumsum())[down] + np.arange(len(down))
        self.keys[rows][down, places] = self.sign * scores[down, across]
        self.indices[rows][down, places] = left + across

    def _keep_best_hits(self, scores: Array, hits: Array, bounds: Array, rows: Array) -> None:
        """In those rows, leave no hits but the block's own best k."""
        for band, _ in pieces((len(rows), hits.shape[1]), max(_BAND, hits.shape[1])):
            some = rows[band]
            chosen, last = _lowest(np.multiply(scores[some], self.sign, order="C"), self.k)
            hits[some] &= chosen
            bounds[some] = np.fmin(bounds[some], last)

    def _compact(self, rows: Array) -> None:
        k, room = self.k, room_for(self.k)
        for band, _ in pieces((len(rows), room), max(_BAND, room)):
            some = rows[band]
            chosen, last = _lowest(keys := self.keys[some], k)
            self.keys[some, :k], self.keys[some, k:] = keys[chosen].reshape(-1, k), np.nan
            self.indices[some, :k] = self.indices[some][chosen].reshape(-1, k)
            self.bounds[some], self.filled[some] = np.fmin(self.bounds[some], last), k


def positions(hits: Array) -> tuple[Array, Array]:
    """Return what `np.nonzero` does, ten times as fast if few entries are true."""
    if not is_column_major(hits):
        return np.divmod(np.flatnonzero(hits), hits.shape[1])
    across, down = np.divmod(np.flatnonzero(hits.T), len(hits))
    order = np.argsort(down.astype(np.min_scalar_type(len(hits))), kind="stable")
    return down[order], across[order]


def _lowest(keys: Array, k: int) -> tuple[Array, Array]:
    """Return a mask of the k lowest keys in each row, and each row's k-th lowest key."""
    last = np.partition(keys, k - 1, axis=1)[:, k - 1]
    chosen = keys <= last[:, None]
    if np.count_nonzero(chosen) != k * len(keys) or np.isnan(last).any():
        tied = np.flatnonzero(np.count_nonzero(chosen, axis=1) != k)
        chosen[tied] = False
        chosen[tied[:, None], np.argsort(keys[tied], axis=1, kind="stable")[:, :k]] = True
    return chosen, last
