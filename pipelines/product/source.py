"""A product that is computed as it is read, for one that is too large to be worth storing."""

from dataclasses import replace

from tilerank.buffers import Array, DType, copy_into
from tilerank.cluster.cpu import CPU
from tilerank.cluster.executor import ignore_ticks
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.stage import Task, Tile
from tilerank.pipelines.product.arithmetic import Arithmetic
from tilerank.pipelines.product.kernel import Multiply
from tilerank.pipelines.product.metric import Metric
from tilerank.pipelines.product.panels import Panels
from tilerank.pipelines.product.sparse_kernel import SparseMultiply
from tilerank.pipelines.product.sparse_tiling import panel_memory, term_seconds, terms
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import Window
from tilerank.storage.sparse.mapped import sparse_part
from tilerank.units import MiB

_SIDE = 1024


class ProductSource(Source):
    terms: float
    """The work for one entry, in multiply-adds of a dense product."""

    def __init__(self, left: Window, right: Window, dtype: DType, metric: Metric | None) -> None:
        self.children, self.dtype = (left, right), dtype
        self.shape, inner = (left.shape[0], right.shape[1]), left.shape[1]
        self.name, self.key = "the product", object()
        self.symmetric = left == right.T
        arithmetic = Arithmetic.of(left.dtype, right.dtype, dtype, inner)
        depth = max(1, min(inner, _SIDE))
        self.kernel = Multiply(arithmetic, Panels(_SIDE, depth, _SIDE, read_ahead=False), metric)
        self.has_entries, self.terms = bool(sparse_part(left) or sparse_part(right)), float(inner)
        if self.has_entries:
            self.kernel = SparseMultiply(arithmetic, self.kernel.panels, metric)
            slowness = term_seconds(left, right, arithmetic) * rates.CORE_FLOPS / 2
            self.terms = terms(left, right) * slowness
        rows, cols = (min(_SIDE, length) for length in self.shape)
        held = rows * cols * arithmetic.entry_bytes + self.panel_memory(rows, depth, cols)
        held += self.kernel.memory(rows + cols, inner, 1)
        reading = left.base.profile.memory + right.base.profile.memory
        self.profile = ReadProfile(
            grain=(1, 1),
            request=(_SIDE, _SIDE),
            overhead=held + reading + 6 * MiB,
            retained=6 * MiB,
            request_seconds=4e-3,
            byte_seconds=self.terms * 5e-12,
            amplification=(rows + cols) * inner / max(1, rows * cols),
        )

    @property
    def left(self) -> Window:
        return self.children[0]

    @property
    def right(self) -> Window:
        return self.children[1]

    def panel_memory(self, rows: int, depth: int, cols: int) -> int:
        arithmetic = self.kernel.arithmetic
        if self.has_entries:
            return int(panel_memory(self.left, self.right, rows, depth, cols, arithmetic))
        return (rows + cols) * depth * arithmetic.work.itemsize

    def needs(self, rows: slice, cols: slice) -> tuple[Window, Window]:
        return self.left[rows, :], self.right[:, cols]

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        for down in map(as_slice, cut(range(len(rows)), _SIDE)):
            for across in map(as_slice, cut(range(len(cols)), _SIDE)):
                tile = Tile(rows[down], cols[across])
                if self.symmetric and tile.rows == tile.cols:
                    tile = replace(tile, symmetry="diagonal")
                operands = self.needs(as_slice(tile.rows), as_slice(tile.cols))
                values = self.kernel(Task(operands, tile, CPU, ignore_ticks))
                assert not callable(values)
                copy_into(out[down, across], values)

    def identity(self) -> str:
        return ascii(("product", self.dtype, self.kernel.metric and self.kernel.metric.name))
