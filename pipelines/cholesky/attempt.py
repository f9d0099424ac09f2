"""One run of all the steps, with one allowance for the error of each block."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from tilerank.buffers import Array
from tilerank.pipelines.cholesky.step import ColumnStep, StoppedError, TaskStatus
from tilerank.pipelines.cholesky.tiling import plan_tasks, tiles_of, work_of
from tilerank.pipelines.cholesky.updates import FinishedBlocks
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.stage import Stage, Tile
from tilerank.pipelines.kernels.skeletons import Clusters, Skeletons
from tilerank.pipelines.linalg.job import LinalgJob
from tilerank.storage.commit.parts import Corner, Parts
from tilerank.storage.core.view import View, Window
from tilerank.storage.stores.bllr.grid import BlockGrid


@dataclass
class Attempt:
    """One pass over all the block columns, with the blocks and totals that it has made so far.

    Values are those of K times 2 to the power `exponent`, and in the order of the blocks.
    """

    job: LinalgJob
    window: Window
    grid: BlockGrid
    slots: int
    """The number of tasks that run at once."""
    clusters: Clusters | None
    exponent: int
    nugget: Array
    allowance: float

    def __post_init__(self) -> None:
        self.offers = np.zeros(self.grid.counts, OFFER)
        self.dtype = np.result_type(self.window.dtype, np.float64)
        self.parts: dict[Corner, Parts] = {}
        self.skeletons: Skeletons | None = None
        self.first_stage, self.logdet, self.least = len(self.job.planner.stages), 0.0, np.inf
        """`least` is the smallest eigenvalue of any diagonal block, after its updates."""

    @property
    def error(self) -> float:
        """‖K − L Lᴴ‖ in the Frobenius norm."""
        return sqrt(self.offers["error"].sum())

    @property
    def norm(self) -> float:
        """‖K‖ in the Frobenius norm."""
        return sqrt(self.offers["norm"].sum())

    def run(self, name: str) -> None:
        job, count = self.job, self.grid.counts[0]
        if self.clusters:
            accuracy = np.ldexp(self.allowance / self.grid.block[0] / 8, -self.exponent)
            self.skeletons = Skeletons.make(self.clusters, float(accuracy), job)
        works = [work_of(self._is_far(step)).sum() for step in range(count)]
        history = digest(self.allowance, self.exponent, self.grid, self.clusters is None)
        with job.phase(name, sum(works), " blocks") as advance:
            for step, work in enumerate(works):
                # What a step makes depends on the very bytes that the earlier ones made.
                history = digest(history, self._step(step, history).checksums)
                advance(work)

    def release(self) -> None:
        """Delete from scratch all that this attempt has stored."""
        stages = self.job.planner.stages[self.first_stage :]
        self.job.release(*(View.of(stage.outputs[0]) for stage in stages))

    def _is_far(self, step: int) -> Array:
        if self.skeletons and step:
            return self.skeletons.far(step - 1)[step:]
        return np.zeros(self.grid.counts[0] - step if step else 1, bool)

    def _step(self, step: int, history: str) -> Parts:
        """Run one step. If a task's records grow too large, repeat it with a task per block."""
        usual = tiles_of(step, self._is_far(step), self.slots)
        singles = tuple(Tile(range(i, i + 1), tile.cols) for tile in usual for i in tile.rows)
        for tiles in (usual, singles):
            summaries = list(parts := self.job.keep(self._stage(step, history, tiles)))
            statuses = [np.frombuffer(summary[-32:]).tolist() for summary in summaries]
            if all(status[0] != TaskStatus.TOO_LARGE for status in statuses):
                break
        for summary, (kind, *facts) in zip(summaries, statuses, strict=True):
            if kind != TaskStatus.DONE:
                raise StoppedError(kind, *facts)
            offers = np.frombuffer(summary[:-32], OFFER)
            self.offers.ravel()[offers["block"]] = offers
            self.least, self.logdet = min(self.least, facts[0]), self.logdet + facts[1]
        self.parts.update(dict.fromkeys(parts.checksums, parts))
        return parts

    def _stage(self, step: int, history: str, tiles: tuple[Tile, ...]) -> Stage:
        grid, first, resources = self.grid, max(0, step - 1), self.job.planner.free()
        best, capacity = plan_tasks(self.window, grid.block[0], self.dtype, resources)
        finished = FinishedBlocks(grid, self.dtype, self.offers[:step, first:], first, self.parts)
        nugget = self.nugget[grid.row_edges[step] : grid.row_edges[step + 1]]
        kernel = ColumnStep(
            finished, self.allowance, self.exponent, nugget, self.skeletons, capacity
        )
        name = f"column {step + 1} of {grid.counts[0]}"
        extent = max(len(tile.rows) for tile in tiles) * grid.block[0], grid.block[0]
        signature = history, digest(nugget.tobytes())
        schedule = best.placed(resources)
        return Stage.of_parts(
            name, kernel, self.window, tiles, extent, schedule, best.cost, signature
        )
