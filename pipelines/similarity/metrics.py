"""Each metric as steps around a product: how rows are prepared, and how scores are finished."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, pieces
from tilerank.cluster.device import Device, Resident
from tilerank.errors import ArgumentError
from tilerank.pipelines.engine.casting import does_not_fit
from tilerank.pipelines.product.metric import Finish
from tilerank.pipelines.similarity import distances
from tilerank.pipelines.similarity.rows import MEASURED, ROW_BYTES, DenseRows, Measured
from tilerank.pipelines.similarity.sparse_rows import SparseRows
from tilerank.storage.core.view import Window
from tilerank.storage.sparse.source import Sparse
from tilerank.units import MiB


@dataclass(frozen=True)
class RowMetric:
    name: str
    centred: bool = False
    scaled: bool = False
    is_distance: bool = False

    def around(self, left: Window, right: Window, work: DType) -> tuple[Window, Window, Finish]:
        is_dense = not any(isinstance(side.base, Sparse) for side in (left, right))
        origin = self.origin(right.T, work) if is_dense else None
        y = self.prepared(right.T, work, origin)
        x = y if left == right.T else self.prepared(left, work, origin)
        return x.window, y.window.T, self.finish(x, y)

    def origin(self, y: Window, work: DType) -> Array | None:
        return distances.central_point(y, work) if self.is_distance else None

    def prepared(self, rows: Window, work: DType, origin: Array | None) -> Measured:
        if isinstance(rows.base, Sparse):
            return SparseRows(rows, work, self.centred, self.scaled)
        return DenseRows(rows, work, self.centred, self.scaled, origin)

    def finish(self, x: Measured, y: Measured) -> Finish:
        return partial(self._to_scores, x, y)

    def memory(self, lines: Any, inner: int, work: DType, threads: int) -> Any:
        held = lines * ROW_BYTES + np.minimum(MEASURED, lines * float(inner)) * work.itemsize
        if self.is_distance:
            held = held + inner * work.itemsize + threads * distances.MEMORY
        return held + threads * 2 * MiB

    def _to_scores(
        self,
        x: Measured,
        y: Measured,
        values: Resident,
        rows: slice,
        cols: slice,
        diagonal: bool,
        device: Device,
    ) -> None:
        if self.is_distance:
            distances.to_distances(x, y, values, rows, cols, diagonal, device)
        elif self.scaled:
            values.clip(-1, 1, out=values)
            if diagonal:  # Rounding must not change a row's cosine with itself.
                places = np.flatnonzero(x.norms[rows] > 0)
                values[(device.upload(places),) * 2] = 1
        else:
            _check_overflow(values, x.norms[rows], y.norms[cols], device)
            values /= x.raw.shape[1] - 1


METRICS = {
    "dot": None,
    "cosine": RowMetric("cosine", scaled=True),
    "correlation": RowMetric("correlation", centred=True, scaled=True),
    "covariance": RowMetric("covariance", centred=True),
    "euclidean": RowMetric("euclidean", is_distance=True),
}


def metric_name(metric: object, known: Collection[str] = METRICS) -> str:
    if not isinstance(metric, str) or metric.lower() not in known:
        raise ArgumentError(f"metric={metric!r} is unknown here. Use {', '.join(known)}.")
    return metric.lower()


def _check_overflow(values: Resident, left: Array, right: Array, device: Device) -> None:
    """Raise if finite rows, whose norms are `left` and `right`, gave a product that is not."""
    if np.fmax.reduce(left) * np.fmax.reduce(right) > np.finfo(values.dtype).max / 2:
        for i, j in pieces(values.shape):
            is_known = np.isfinite(device.download(values[i, j]))
            if (~is_known & ~np.isnan(left[i, None] + right[j])).any():
                raise does_not_fit("A sum of products", values.dtype)
