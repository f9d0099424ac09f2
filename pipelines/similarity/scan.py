"""Tasks that pass over a tile of scores, block by block, and keep only what is asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tilerank.buffers import Array, DType, allocate, carve, pieces
from tilerank.cluster.device import Resident
from tilerank.pipelines.engine.stage import Task, Tile
from tilerank.pipelines.product.kernel import Accumulation, Multiply
from tilerank.pipelines.product.source import ProductSource
from tilerank.pipelines.similarity.best import Best, positions
from tilerank.pipelines.similarity.gpu_best import GpuBest
from tilerank.pipelines.similarity.held import HeldRows
from tilerank.storage.commit.parts import Part
from tilerank.storage.commit.records import part_of, unstored
from tilerank.storage.core.grid import as_slice, cut

_PIECE_SIDE = 1024


@dataclass(frozen=True)
class Scan:
    product: Multiply
    """The product's kernel. Its panels give the shape of a block, and the size of a piece."""
    triangle: bool
    """Whether X meets itself, and pieces under the diagonal are left out."""
    room: int = field(default=0, repr=False)
    """Bytes of the device for rows that a task will use again."""

    def __call__(self, task: Task, visit: Callable[[Tile, Resident], None]) -> None:
        """Call `visit` with each piece of the tile's scores.

        Each row meets its columns in ascending order, and each column its rows. On a GPU the scores
        stay there, and a block is one piece.
        """
        source, tile = task.operands[0].base, task.tile
        assert isinstance(source, ProductSource)
        work = sum(block.work for block in self._blocks(tile))
        is_whole = source.left.shape[1] <= self.product.panels.depth and not source.has_entries
        is_reused = len(tile.rows) > self.product.panels.rows
        summing = HeldRows(self.room * is_reused) if is_whole else Accumulation.summed
        for block in self._blocks(tile):
            rows, cols, share = block.rows, block.cols, block.work / work
            operands, tick = source.needs(as_slice(rows), as_slice(cols)), task.share(share)
            given = Task(operands, block, task.device, tick)
            if task.device.xp is not np:
                own = self.product.begin(given)
                visit(block, own.finished_on_gpu(summing(own, False), given.diagonal))
                continue
            lend = self.product(given, summing)
            assert callable(lend)
            for piece in self._pieces(block):
                with lend(piece) as scores:
                    place = rows[as_slice(piece.rows)], cols[as_slice(piece.cols)]
                    visit(Tile(*place, symmetry=piece.symmetry), scores)
            del lend, scores  # The next block needs their memory.

    def _blocks(self, tile: Tile) -> Iterator[Tile]:
        for rows in cut(tile.rows, self.product.panels.rows):
            cols = tile.cols
            if self.triangle and cols.start <= rows.start:
                yield Tile(rows, rows, symmetry="diagonal")
                cols = range(rows.stop, cols.stop)
            yield from (Tile(rows, some) for some in cut(cols, self.product.panels.cols))

    def _pieces(self, block: Tile) -> Iterator[Tile]:
        size, is_diagonal = self.product.panels.piece, block.symmetry == "diagonal"
        height = min(len(block.rows), _PIECE_SIDE, int(size**0.5))
        for rows in cut(range(len(block.rows)), height):
            if is_diagonal:
                yield Tile(rows, rows, symmetry="diagonal")
            cols = range(rows.stop if is_diagonal else 0, len(block.cols))
            yield from (Tile(rows, some) for some in cut(cols, size // height))


@dataclass(frozen=True)
class KeepBest:
    """A kernel that keeps the best k of each row of its tile, and of each column if it is
    mirrored."""

    scan: Scan
    k: int
    record: DType
    sign: int
    returns: bool = field(default=False, repr=False)
    """Whether the records are the part's summary, for a result too small to need scratch."""

    def __call__(self, task: Task) -> Part:
        tile = task.tile

        def best(own: range, others: range) -> Best | GpuBest:
            given = min(self.k, len(others)), self.record, self.sign
            if task.device.xp is np:
                return Best(len(own), *given)
            return GpuBest(len(own), others, *given, task.device)

        sides = [best(tile.rows, tile.cols)]
        sides += [best(tile.cols, tile.rows)] if tile.symmetry == "mirrored" else []

        def visit(piece: Tile, scores: Array) -> None:
            top, left = piece.rows.start, piece.cols.start
            sides[0].offer(top - tile.rows.start, left, scores)
            if self.scan.triangle and piece.symmetry != "diagonal":
                sides[-1].offer(left - tile.cols.start, top, scores.T)

        self.scan(task, visit)
        sizes = [len(side.keys) * side.k for side in sides]
        records = carve(allocate(sum(sizes) * self.record.itemsize), (sum(sizes),), self.record)
        for side, own in zip(sides, np.split(records, sizes[:1]), strict=False):
            side.write(own.reshape(-1, side.k))
        return Part(records.tobytes()) if self.returns else part_of(records)


class _TooManyError(Exception):
    pass


@dataclass(frozen=True)
class KeepPairs:
    """A kernel that keeps its tile's pairs in row-major order, or only estimates their number if
    they exceed `capacity`."""

    scan: Scan
    threshold: float
    """The threshold, which the scores' dtype represents exactly."""
    record: DType
    sign: int
    capacity: int

    def __call__(self, task: Task) -> Part:
        tile = task.tile
        room = min(self.capacity, len(tile.rows) * len(tile.cols))
        records = carve(allocate(room * self.record.itemsize), (room,), self.record)
        count = seen = 0

        def visit(piece: Tile, scores: Resident) -> None:
            nonlocal count, seen
            device, is_gpu = task.device, task.device.xp is not np
            hits = scores <= self.threshold if self.sign > 0 else scores >= self.threshold
            hits = device.xp.triu(hits, 1) if piece.symmetry == "diagonal" else hits
            seen, start = seen + hits.size, count
            if (count := count + int(hits.sum() if is_gpu else np.count_nonzero(hits))) > room:
                raise _TooManyError
            size = hits.size if count - start < 2**16 or is_gpu else 2**16
            for i, j in pieces(hits.shape, size) if count > start else ():
                places = (device.xp.nonzero if is_gpu else positions)(hits[i, j])
                down, across, values = map(device.download, (*places, scores[i, j][places]))
                found, start = records[start : start + len(down)], start + len(down)
                found["row"], found["score"] = down + piece.rows[i.start], values
                found["column"] = across + piece.cols[j.start]

        try:
            self.scan(task, visit)
        except _TooManyError:
            return unstored(max(count, count * len(tile.rows) * len(tile.cols) // seen))
        return part_of(by_row(records[:count]))


def by_row(records: Array) -> Array:
    return np.take(records, np.argsort(records["row"], kind="stable"))
