"""`tilerank.similar_pairs`: all pairs of rows whose score reaches a threshold."""

import sys
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Unpack

import numpy as np

from tilerank.cluster.budget import Resources
from tilerank.errors import ArgumentError
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.stage import Tile
from tilerank.pipelines.product.source import ProductSource
from tilerank.pipelines.similarity.job import NeighbourJob, Scheme
from tilerank.pipelines.similarity.matches import Pairs, record_dtype
from tilerank.pipelines.similarity.matrix import opened_similarity
from tilerank.pipelines.similarity.scan import KeepPairs
from tilerank.pipelines.similarity.tiling import (
    Blocks,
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
"""Of a strip at one try. Its first blocks may be far denser than the rest."""


def similar_pairs(
    X: Any,
    Y: Any = None,
    *,
    threshold: float,
    metric: str = "cosine",
    dest: Location | None = None,
    overwrite: bool = False,
    **options: Unpack[RunOptions],
) -> Any:
    """The scores of at least `threshold`, or for "euclidean" at most, as a SciPy `csr_array`.

    If Y is X, as by default, each pair appears once, above the diagonal. A score of zero is a
    stored entry. With `dest`, a Zarr group or a table such as .csv is written instead, and its
    report returned.
    """
    parsed = Options.parse(**options)
    if (
        isinstance(threshold, bool)
        or not isinstance(threshold, Real)
        or not abs(threshold) <= _LARGEST
    ):
        raise ArgumentError(f"threshold={threshold!r} cannot be used. Give a finite number.")
    search = _Threshold(*opened_similarity(X, Y, metric, parsed), parsed, float(threshold))
    if dest is not None:
        return search.save(dest, overwrite)
    rows, columns, scores = (array.ravel() for array in search.compute())
    from scipy.sparse import csr_array

    starts = rows.searchsorted(np.arange(search.scores.shape[0] + 1))
    return csr_array((scores, columns, starts), search.scores.shape)


@dataclass
class _Threshold(NeighbourJob):
    threshold: float

    @property
    def about(self) -> dict[str, Any]:
        return {
            "kind": "pairs",
            "metric": self.metric,
            "threshold": self.threshold,
            "self_left_out": self.meets_itself,
        }

    def plan(self, source: ProductSource, resources: Resources) -> Scheme:
        record = record_dtype(["row", "column"], source.shape, source.dtype)
        with np.errstate(over="ignore"):
            bar = source.dtype.type(self.threshold)
            if self.sign * (float(bar) - self.threshold) > 0:  # Rounding would let more through.
                bar = np.nextafter(bar, -self.sign * np.inf)
        blocks, kernel, strips = plan_pairs(source, float(bar), record, self.sign, resources)
        sorting = sorting_memory(kernel) * any(len(strip) > 1 for strip in strips)
        stage = pairs_stage(blocks, kernel, strips)
        assert stage is not None
        largest = Pairs((min(self.scores.size, kernel.capacity), 1), record, sorting)
        return Scheme(stage, largest, partial(self._run, blocks, kernel, strips, sorting))

    def _run(self, blocks: Blocks, kernel: KeepPairs, waiting: list[Strip], sorting: int) -> Pairs:
        """No plan knows how many pairs there are, so a strip with too many is divided."""
        finished = []
        while waiting:
            strips = waiting
            while not (fitting := pairs_stage(blocks, kernel, strips)):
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
            (Tile(some, range(some.start if self.meets_itself else 0, cols.stop)),)
            for some in cut(rows, ceil_div(len(rows), pieces))
        ]
