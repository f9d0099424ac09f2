"""`tilerank.similar_pairs`: all pairs of rows whose score reaches a threshold."""

import sys
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Unpack

import numpy as np

from tilerank.cluster.budget import Resources
from tilerank.errors import ArgumentError
from tilerank.pipelines.engine.options import Options, SaveOptions
from tilerank.pipelines.engine.signatures import saves
from tilerank.pipelines.engine.stage import Tile
from tilerank.pipelines.product.source import ProductSource
from tilerank.pipelines.similarity.job import NeighbourJob, SearchPlan
from tilerank.pipelines.similarity.matches import Pairs, record_dtype
from tilerank.pipelines.similarity.matrix import opened_similarity
from tilerank.pipelines.similarity.scan import KeepPairs
from tilerank.pipelines.similarity.tiling import (
    ScanTiler,
    Strip,
    pairs_stage,
    plan_pairs,
    sorting_memory,
)
from tilerank.storage.commit.records import Stored
from tilerank.storage.core.grid import cut
from tilerank.storage.fs.paths import Location
from tilerank.units import ceil_div, count

_LARGEST: Any = sys.float_info.max
_MOST_PIECES = 16
"""The most pieces into which a strip is divided at once.

Its first blocks may be far denser than the rest.
"""


@saves
def similar_pairs(
    X: Any,
    Y: Any = None,
    *,
    threshold: float,
    metric: str = "cosine",
    dest: Location | None = None,
    overwrite: bool = False,
    **options: Unpack[SaveOptions],
) -> Any:
    """Find all pairs of a row of X and a row of Y whose score reaches a threshold.

    Parameters
    ----------
    X, Y
        Anything that `open` takes, with a row for each item. By default Y is X. Each pair then
        appears once, above the diagonal.
    threshold
        The least score, or for "euclidean" the greatest distance.
    metric
        "cosine", "dot", "correlation", "covariance" or "euclidean".
    dest, overwrite
        A Zarr group or a table such as .csv to write, and whether to replace what is there. The job
        then resumes if it is interrupted.
    **options
        `chunks`, `codec`, `memory` and the other options of `Matrix.save`.

    Returns
    -------
    scipy.sparse.csr_array
        The scores of those pairs, where a score of zero is a stored entry. With `dest`, the job's
        `Report` is returned instead.

    Examples
    --------
    >>> X = [[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]]
    >>> pairs = tr.similar_pairs(X, threshold=2, metric="euclidean").tocoo()
    >>> pairs.row.tolist(), pairs.col.tolist()
    ([1], [2])
    """
    search = pairs_job(X, Y, threshold, metric, Options.for_saving(dest is not None, **options))
    if dest is not None:
        return search.save(dest, overwrite)
    rows, columns, scores = (array.ravel() for array in search.compute())
    from scipy.sparse import csr_array

    starts = rows.searchsorted(np.arange(search.scores.shape[0] + 1))
    return csr_array((scores, columns, starts), search.scores.shape)


def pairs_job(X: Any, Y: Any, threshold: float, metric: str, options: Options) -> NeighbourJob:
    is_number = isinstance(threshold, Real) and not isinstance(threshold, bool)
    if not (is_number and abs(threshold) <= _LARGEST):
        raise ArgumentError(f"threshold={threshold!r} cannot be used. Give a finite number.")
    return _PairsJob(*opened_similarity(X, Y, metric, options), options, float(threshold))


@dataclass
class _PairsJob(NeighbourJob):
    threshold: float

    @property
    def about(self) -> dict[str, Any]:
        return {
            "kind": "pairs",
            "metric": self.metric,
            "threshold": self.threshold,
            "self_left_out": self.is_self_search,
        }

    def plan(self, source: ProductSource, resources: Resources) -> SearchPlan:
        record = record_dtype(["row", "column"], source.shape, source.dtype)
        with np.errstate(over="ignore"):
            bar = source.dtype.type(self.threshold)
            if self.sign * (float(bar) - self.threshold) > 0:  # Rounding would let more through.
                bar = np.nextafter(bar, -self.sign * np.inf)
        tiler, kernel, strips = plan_pairs(source, float(bar), record, self.sign, resources)
        sorting = sorting_memory(kernel) * any(len(strip) > 1 for strip in strips)
        stage = pairs_stage(tiler, kernel, strips)
        assert stage is not None
        largest = Pairs((min(self.scores.size, kernel.capacity), 1), record, sorting)
        return SearchPlan(stage, largest, partial(self._run, tiler, kernel, strips, sorting))

    def _run(
        self, tiler: ScanTiler, kernel: KeepPairs, waiting: list[Strip], sorting: int
    ) -> Pairs:
        """Scan the strips.

        The number of pairs cannot be planned, so a strip that has too many is divided and scanned
        again.
        """
        finished = []
        while waiting:
            strips = waiting
            while not (fitting := pairs_stage(tiler, kernel, strips)):
                strips = strips[: len(strips) // 2]
                assert strips, "one tile takes no more memory than the first try's"
            parts = Stored.by_corner(self.scan(fitting), kernel.record)
            waiting = waiting[len(strips) :]
            for strip in strips:
                found = [parts[tile.rows.start, tile.cols.start] for tile in strip]
                if (total := sum(map(len, found))) <= kernel.capacity:
                    finished.append(found)
                else:
                    waiting += self._divided(strip, ceil_div(3 * total // 2, kernel.capacity))
        finished.sort(key=lambda found: found[0].corner)
        total = sum(len(part) for found in finished for part in found)
        self.job.notes.append(f"Found {count(total, 'pair')}.")
        return Pairs((total, 1), kernel.record, sorting, finished)

    def _divided(self, strip: Strip, pieces: int) -> list[Strip]:
        rows, cols = strip[0].rows, range(strip[0].cols.start, strip[-1].cols.stop)
        pieces = min(pieces, _MOST_PIECES)
        if len(rows) == 1:
            return [(Tile(rows, some),) for some in cut(cols, ceil_div(len(cols), pieces))]
        return [
            (Tile(some, range(some.start if self.is_self_search else 0, cols.stop)),)
            for some in cut(rows, ceil_div(len(rows), pieces))
        ]
