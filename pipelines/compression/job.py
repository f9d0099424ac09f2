"""A compression from start to commit: sample, factor, allocate, pack."""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from math import isfinite

import numpy as np

from tilerank.errors import UnreachableError
from tilerank.pipelines.compression.allocation import Allocation, Tables
from tilerank.pipelines.compression.block_sample import BlockSample
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.compression.factoring import AsymmetricError
from tilerank.pipelines.compression.goal import Aim, Goal
from tilerank.pipelines.compression.packing import Packed, pack
from tilerank.pipelines.compression.plan import CompressionPlan
from tilerank.pipelines.compression.tiling import plan_by_proxy, plan_factoring
from tilerank.pipelines.compression.tolerance_search import ToleranceSearch
from tilerank.pipelines.kernels.skeletons import Clusters, Skeletons, has_skeletons
from tilerank.storage.commit.parts import Parts
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.header import Header
from tilerank.storage.stores.bllr.records import COLUMNS
from tilerank.storage.stores.bllr.writing import finish
from tilerank.units import format_shape, format_size


@dataclass
class Compression:
    plan: CompressionPlan
    goal: Goal
    passes: dict[Aim, Parts] = field(default_factory=dict)
    estimated: set[Aim] = field(default_factory=set)
    """The passes that took far blocks from skeletons."""

    def produce(self) -> Place:
        """Compress the matrix, and return the finished store, which is still in the workspace."""
        plan, request, goal = self.plan, self.plan.request, self.goal
        with plan.prepared():
            found = plan.job.remember(("sample", plan.grids), self._sample)
            size, guess, magnitude, plan.symmetric = json.loads(found)
            grid = plan.grids[size]
            search = ToleranceSearch(
                partial(self._factor, grid), request.aim, request.matrix.size, magnitude
            )
            outcome, aim = search.meet(goal, request.budget(grid), guess)
        self._check(outcome, grid)
        return self._pack(outcome, grid, aim)

    def _sample(self) -> bytes:
        """Find the block size, a first guess of the error, the magnitude and symmetry, as JSON."""
        sample, goal = BlockSample(self.plan), self.goal
        size = len(self.plan.grids) - 1 if self.plan.request.proxy else sample.best_size(goal)
        guess = sample.predict(size, goal).error if goal.kind == "ratio" else 0
        return json.dumps([size, guess, sample.magnitude, self.plan.symmetric]).encode()

    def _factor(self, grid: BlockGrid, aim: Aim) -> Tables:
        plan = self.plan
        while aim not in self.passes:
            kernel = plan.kernel(grid, aim, plan.checked)
            if skeletons := self._skeletons(grid, aim):
                kernel = replace(kernel, skeletons=skeletons)
                self.estimated.add(aim)
            stage = (plan_by_proxy if skeletons else plan_factoring)(
                plan.window, kernel, plan.free(grid)
            )
            try:
                self.passes[aim] = plan.job.keep(stage)
            except AsymmetricError:
                plan.symmetric = False
                plan.job.notes.append(
                    "The matrix is nearly symmetric but not exactly, so both triangles are stored."
                )
        return lambda: (np.frombuffer(summary, OFFER) for summary in self.passes[aim])

    def _skeletons(self, grid: BlockGrid, aim: Aim) -> Skeletons | None:
        plan = self.plan
        if not (plan.request.proxy and has_skeletons(plan.window)) or plan.checked:
            return None
        edges = (grid.row_edges, grid.col_edges)[: 2 - plan.symmetric]
        return Skeletons.make(Clusters.of(plan.window, *edges), 2**aim.level / 8, plan.job)

    def _check(self, outcome: Allocation, grid: BlockGrid) -> None:
        goal, request = self.goal, self.plan.request
        width = request.aim.width
        if goal.kind == "tol" and outcome.bound > goal.value:
            raise UnreachableError(
                f"{goal} cannot be reached with factors of float{8 * (width or 8)}, whose rounding "
                f"alone leaves an error of {outcome.bound:.2g}. Ask for a wider dtype or none, "
                "or for a larger tolerance."
            )
        if goal.kind == "ratio" and outcome.error and not outcome.size:
            raise UnreachableError(
                f"{goal} cannot be reached: it leaves {format_size(request.budget(grid))} for "
                f"factors, too little for rank 1 in one block of {format_shape(grid.block)}. Ask "
                "for a lower ratio."
            )

    def _pack(self, outcome: Allocation, grid: BlockGrid, aim: Aim) -> Place:
        plan, request = self.plan, self.plan.request
        taken = outcome.taken
        packed = Packed(taken, self.passes[aim])
        folder, factors = pack(packed, plan.free(grid), plan.job)
        index = np.zeros((grid.blocks, COLUMNS), np.int16)
        index[taken["block"]] = taken["entry"]
        magnitude = round(outcome.magnitude) if isfinite(outcome.magnitude) else 0
        goal: dict[str, float] = {self.goal.kind: self.goal.value}
        header = Header(
            grid, request.matrix.dtype, plan.symmetric, outcome.error, magnitude, goal, {}
        )
        header = replace(header, estimated=aim in self.estimated)
        if request.proxy and not header.estimated:
            plan.job.notes.append(
                "Every entry was evaluated: proxy points serve only the far blocks of a built-in "
                "kernel of float64, in up to three dimensions, for errors well above rounding."
            )
        finish(folder, header.fields(), factors, index, request.orders)
        return folder.path
