"""`tilerank.top_k`: each row's best matches, without the matrix of all scores."""

from dataclasses import dataclass, replace
from typing import Any, Unpack, overload

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.budget import Resources
from tilerank.errors import ArgumentError
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.product.source import ProductSource
from tilerank.pipelines.similarity.job import NeighbourJob, Scheme
from tilerank.pipelines.similarity.matches import Neighbours, Returned, record_dtype
from tilerank.pipelines.similarity.matrix import opened_similarity
from tilerank.pipelines.similarity.scan import KeepBest
from tilerank.pipelines.similarity.tiling import plan_best
from tilerank.storage.commit.records import Stored
from tilerank.storage.fs.paths import Location
from tilerank.units import ceil_div, count, whole_number

_RETURNED = 2**16
"""Candidates that tasks may return, instead of leaving them in scratch."""


@overload
def top_k(
    X: Any,
    Y: Any = None,
    k: int = 10,
    metric: str = "cosine",
    *,
    include_self: bool = False,
    dest: None = None,
    **options: Unpack[RunOptions],
) -> tuple[Array, Array]: ...
@overload
def top_k(
    X: Any,
    Y: Any = None,
    k: int = 10,
    metric: str = "cosine",
    *,
    include_self: bool = False,
    dest: Location,
    overwrite: bool = False,
    **options: Unpack[RunOptions],
) -> Report: ...
def top_k(
    X: Any,
    Y: Any = None,
    k: int = 10,
    metric: str = "cosine",
    *,
    include_self: bool = False,
    dest: Location | None = None,
    overwrite: bool = False,
    **options: Unpack[RunOptions],
) -> tuple[Array, Array] | Report:
    """For each row of X, the indices and scores of the best k rows of Y, best first.

    The best are the highest, or for "euclidean" the nearest. Equal scores go to the lower index,
    and NaN comes last. If Y is X, as by default, a row is not its own match unless `include_self`.
    With `dest`, a Zarr group or a table such as .csv is written instead, and its report returned.
    """
    parsed, k = Options.parse(**options), whole_number(k, "k")
    search = _Nearest(*opened_similarity(X, Y, metric, parsed), parsed, k, bool(include_self))
    if k > (candidates := max(0, search.scores.shape[1] - search.leaves_out)):
        raise ArgumentError(
            f"k={k:,} is more than the {count(candidates, 'candidate')} that each row has"
            f"{', itself left out' * search.leaves_out}. Give a smaller k (--top-k)."
        )
    if dest is not None:
        return search.save(dest, overwrite)
    indices, scores = search.compute()
    return indices, scores


@dataclass
class _Nearest(NeighbourJob):
    k: int
    include_self: bool

    @property
    def leaves_out(self) -> bool:
        return self.meets_itself and not self.include_self

    @property
    def about(self) -> dict[str, Any]:
        return {
            "kind": "neighbours",
            "metric": self.metric,
            "k": self.k,
            "self_left_out": self.leaves_out,
        }

    def plan(self, source: ProductSource, resources: Resources) -> Scheme:
        (m, n), kept = source.shape, self.k + self.leaves_out
        record = record_dtype(["index"], source.shape, source.dtype)
        stage = plan_best(source, kept, record, self.sign, resources)
        tiling = stage.tiling
        empty = Neighbours((m, self.k), record, self.sign, kept, n, tiling.tile, tiling.triangle)

        def run() -> Neighbours:
            if not self.job.workspace and m * ceil_div(n, tiling.tile[1]) * kept <= _RETURNED:
                assert isinstance(stage.kernel, KeepBest)
                found = self.job.summarise(
                    replace(stage, kernel=replace(stage.kernel, returns=True))
                )
                corners = ((tile.rows.start, tile.cols.start) for tile in tiling)
                held = (Returned(np.frombuffer(data, record)) for data in found)
                return replace(empty, parts=dict(zip(corners, held, strict=True)))
            return replace(empty, parts=Stored.by_corner(self.scan(stage), record))

        return Scheme(stage, empty, run)
