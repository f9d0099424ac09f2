"""`tilerank.top_k`: each row's best matches, without the matrix of all scores."""

from dataclasses import dataclass, replace
from typing import Any, Unpack, overload

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.budget import Resources
from tilerank.errors import ArgumentError
from tilerank.pipelines.engine.options import Options, SaveOptions
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.signatures import saves
from tilerank.pipelines.product.source import ProductSource
from tilerank.pipelines.similarity.job import NeighbourJob, SearchPlan
from tilerank.pipelines.similarity.matches import InMemoryRecords, Neighbours, record_dtype
from tilerank.pipelines.similarity.matrix import opened_similarity
from tilerank.pipelines.similarity.scan import KeepBest
from tilerank.pipelines.similarity.tiling import plan_best
from tilerank.storage.commit.records import Stored
from tilerank.storage.fs.paths import Location
from tilerank.units import ceil_div, count, whole_number

_RETURNED = 2**16
"""The most candidates that tasks may return directly, instead of leaving them in scratch."""


@overload
def top_k(
    X: Any,
    Y: Any = None,
    k: int = 10,
    metric: str = "cosine",
    *,
    include_self: bool = False,
    dest: None = None,
    **options: Unpack[SaveOptions],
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
    **options: Unpack[SaveOptions],
) -> Report: ...
@saves
def top_k(
    X: Any,
    Y: Any = None,
    k: int = 10,
    metric: str = "cosine",
    *,
    include_self: bool = False,
    dest: Location | None = None,
    overwrite: bool = False,
    **options: Unpack[SaveOptions],
) -> tuple[Array, Array] | Report:
    """Find the best k rows of Y for each row of X, exactly, without storing all the scores.

    The best are those with the highest scores, or for "euclidean" the nearest. Equal scores go to
    the lower index, and NaN comes last.

    Parameters
    ----------
    X, Y
        Anything that `open` takes, with a row for each item. By default Y is X.
    k
        How many to keep for each row.
    metric
        "cosine", "dot", "correlation", "covariance" or "euclidean".
    include_self
        Whether a row may be its own match when Y is X.
    dest, overwrite
        A Zarr group or a table such as .csv to write, and whether to replace what is there. The job
        then resumes if it is interrupted.
    **options
        `chunks`, `codec`, `memory` and the other options of `Matrix.save`.

    Returns
    -------
    indices, scores
        Arrays with k columns, best first. With `dest`, the job's `Report` is returned instead.

    Examples
    --------
    >>> X = [[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]]
    >>> indices, distances = tr.top_k(X, k=1, metric="euclidean")
    >>> indices.ravel(), distances.ravel().round(6)
    (array([1, 2, 1]), array([5., 1., 1.]))
    """
    parsed = Options.for_saving(dest is not None, **options)
    search = top_k_job(X, Y, k, metric, include_self, parsed)
    if dest is not None:
        return search.save(dest, overwrite)
    indices, scores = search.compute()
    return indices, scores


def top_k_job(
    X: Any, Y: Any, k: int, metric: str, include_self: bool, options: Options
) -> NeighbourJob:
    k = whole_number(k, "k")
    search = _TopKJob(*opened_similarity(X, Y, metric, options), options, k, bool(include_self))
    if k > (candidates := max(0, search.scores.shape[1] - search.leaves_out)):
        raise ArgumentError(
            f"k={k:,} is more than the {count(candidates, 'candidate')} that each row has"
            f"{', itself left out' * search.leaves_out}. Give a smaller k (--top-k)."
        )
    return search


@dataclass
class _TopKJob(NeighbourJob):
    k: int
    include_self: bool

    @property
    def leaves_out(self) -> bool:
        return self.is_self_search and not self.include_self

    @property
    def about(self) -> dict[str, Any]:
        return {
            "kind": "neighbours",
            "metric": self.metric,
            "k": self.k,
            "self_left_out": self.leaves_out,
        }

    def plan(self, source: ProductSource, resources: Resources) -> SearchPlan:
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
                held = (InMemoryRecords(np.frombuffer(data, record)) for data in found)
                return replace(empty, parts=dict(zip(corners, held, strict=True)))
            return replace(empty, parts=Stored.by_corner(self.scan(stage), record))

        return SearchPlan(stage, empty, run)
