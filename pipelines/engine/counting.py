"""A sparse matrix's entries by their position in row-major order, once a pass has counted them.

No plan knows how unevenly they lie. By position, every task gets as many as its memory holds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.cluster.budget import Resources
from tilerank.errors import MemoryLimitError
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.outputs import StoredParts
from tilerank.pipelines.engine.stage import Schedule, Stage, Task, Tile
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import View, Window
from tilerank.storage.sparse import band
from tilerank.storage.sparse.band import Band
from tilerank.storage.sparse.listed import Listed, Triplets
from tilerank.storage.sparse.source import bands, most_entries, sparse
from tilerank.units import MiB, ceil_div


def plan_count(window: Window, resources: Resources) -> tuple[Stage, "Counted"]:
    """For a sparse window by rows."""
    profile, slots = window.base.profile, resources.cores * resources.workers
    seconds = most_entries(window) * sparse(window).entry_seconds
    wanted = int(np.clip(seconds / 0.05, 1, max(4 * slots, seconds / 20)))
    spans = cut(range(window.shape[0]), max(1, ceil_div(window.shape[0], wanted)))
    held, read = profile.memory + 2 * MiB + costs.request_memory(resources), costs.read_once(window)

    def priced(schedule: Schedule) -> costs.Price:
        time, shared = seconds / schedule.tasks, profile.library * resources.remote
        return costs.Price(len(spans), 0, held, time, read[0], 0, profile.retained, shared=shared)

    best = costs.choose(resources, costs.single_threaded(resources), priced)
    tiles = tuple(Tile(span, range(1)) for span in spans)
    extent = len(spans[0]) if spans else 0, window.shape[1]
    stage = Stage.of_parts("count", _Count(), window, tiles, extent, best.schedule, best.cost, "")
    stage = replace(stage, takes_entries=True)
    return stage, Counted(window, View.of(stage.outputs[0]))


@dataclass(frozen=True)
class _Count:
    """Its summary has rows at which reading may begin, each with the task's entries before it."""

    def __call__(self, task: Task) -> Part:
        rows, total, marks = task.tile.rows, 0, []
        for each in bands(task.operands[0][as_slice(rows), :]):
            if each.stop - each.top > 1:
                marks.append((rows.start + each.stop - 1, total + each.indptr[-2]))
            total += len(each.data)
            task.tick(0)
        return Part(np.array([*marks, (rows.stop, total)], "<i8").tobytes())


class Counted(Listed):
    def __init__(self, window: Window, counts: Window) -> None:
        self.children, self.shape, self.dtype = (window, counts), window.shape, window.dtype
        self.name, self.key = window.base.name, object()
        most = most_entries(window)
        self.describe(
            ceil_div(most, band.SIZE) or 1, min(most, band.SIZE), window.base.profile.memory
        )

    def identity(self) -> str:
        return "counted"

    @cached_property
    def marks(self) -> Array:
        """Rows in ascending order, each beside the number of entries before it."""
        counts, marks = self.children[1].base, [np.zeros((1, 2), np.int64)]
        assert isinstance(counts, StoredParts)
        for summary in counts.summaries.values():
            marks.append(np.frombuffer(summary, "<i8").reshape(-1, 2) + marks[-1][-1] * [0, 1])
        return np.concatenate(marks)

    def following(self, mark: int) -> Iterator[tuple[int, Band]]:
        """The bands from that mark on, each with the position of its first entry."""
        top, position = self.marks[mark].tolist()
        for each in bands(self.children[0][top:, :]):
            yield position, replace(each, top=each.top + top)
            position += len(each.data)

    def between(self, start: int, stop: int) -> Iterator[Triplets]:
        for position, each in self.following(
            int(self.marks[:, 1].searchsorted(start, "right")) - 1
        ):
            wanted = slice(max(0, start - position), stop - position)
            yield each.rows[wanted], each.indices[wanted].astype(np.int64), each.data[wanted]
            if position + len(each.data) >= stop:
                return

    def batch(self, number: int) -> Triplets:
        size = ceil_div(int(self.marks[-1, 1]), self.batches)
        if size > band.SIZE:
            raise MemoryLimitError(
                "A sparse result has far more entries than expected, as when 0 / 0 fills rows, so "
                "sorting it would pass the memory limit. Store it first, with sparse=True."
            )
        nothing: list[Triplets] = [(none := np.empty(0, np.int64), none, np.empty(0, self.dtype))]
        found = [*nothing, *self.between(number * size, (number + 1) * size)]
        i, j, values = map(np.concatenate, zip(*found, strict=True))
        return i, j, values
