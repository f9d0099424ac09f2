"""A compression from start to commit: sample, factor, allocate, pack."""

from dataclasses import dataclass, field
from functools import partial
from math import isfinite

import numpy as np

from tilerank.errors import UnreachableError
from tilerank.pipelines.compression.allocation import Outcome, Tables
from tilerank.pipelines.compression.factoring import AsymmetricError
from tilerank.pipelines.compression.goal import Aim, Goal
from tilerank.pipelines.compression.ledger import OFFER
from tilerank.pipelines.compression.packing import Packed, pack
from tilerank.pipelines.compression.search import Search
from tilerank.pipelines.compression.setting import Setting
from tilerank.pipelines.compression.survey import Survey
from tilerank.pipelines.compression.tiling import plan_factoring
from tilerank.storage.bllr.grid import BlockGrid
from tilerank.storage.bllr.header import Header
from tilerank.storage.bllr.records import COLUMNS
from tilerank.storage.bllr.writing import finish
from tilerank.storage.parts import Parts
from tilerank.storage.paths import Place
from tilerank.units import format_shape, format_size


@dataclass
class Compression:
    setting: Setting
    goal: Goal
    passes: dict[Aim, Parts] = field(default_factory=dict)

    def produce(self) -> Place:
        """Returns the finished store, still inside the workspace."""
        setting, request, goal = self.setting, self.setting.request, self.goal
        with setting.prepared():
            survey = Survey(setting)
            size = survey.best_size(goal)
            grid = setting.grids[size]
            guess = survey.predict(size, goal).error if goal.kind == "ratio" else 0
            search = Search(
                partial(self._factor, grid), request.aim, request.matrix.size, survey.magnitude
            )
            outcome, aim = search.meet(goal, request.budget(grid), guess)
        self._check(outcome, grid)
        return self._pack(outcome, grid, self.passes[aim])

    def _factor(self, grid: BlockGrid, aim: Aim) -> Tables:
        setting = self.setting
        while aim not in self.passes:
            kernel = setting.kernel(grid, aim, setting.checked)
            stage = plan_factoring(setting.window, kernel, setting.free(grid))
            setting.planner.include(stage)
            setting.work.add([stage])
            try:
                self.passes[aim] = setting.work.runner.keep(stage)
            except AsymmetricError:
                setting.symmetric = False
                setting.work.notes.append(
                    "The matrix is nearly symmetric but not exactly, so both triangles are stored."
                )
        return lambda: (np.frombuffer(summary, OFFER) for summary in self.passes[aim])

    def _check(self, outcome: Outcome, grid: BlockGrid) -> None:
        goal, request = self.goal, self.setting.request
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

    def _pack(self, outcome: Outcome, grid: BlockGrid, parts: Parts) -> Place:
        setting, request = self.setting, self.setting.request
        taken = outcome.taken
        packed = Packed(taken, parts)
        folder, factors = pack(packed, setting.free(grid), setting.planner, setting.work)
        index = np.zeros((grid.blocks, COLUMNS), np.int16)
        index[taken["block"]] = taken["entry"]
        magnitude = round(outcome.magnitude) if isfinite(outcome.magnitude) else 0
        goal: dict[str, float] = {self.goal.kind: self.goal.value}
        header = Header(
            grid, request.matrix.dtype, setting.symmetric, outcome.error, magnitude, goal, {}
        )
        finish(folder, header.fields(), factors, index, request.orders)
        return folder.path
