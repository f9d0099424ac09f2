"""A matrix made ready to be factored: readable, in order, and with the grids that memory allows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from math import prod

from tilerank.cluster.budget import Resources
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.compression.factoring import Factor, NotFiniteEntryError
from tilerank.pipelines.compression.goal import Aim
from tilerank.pipelines.compression.ordering import reordered
from tilerank.pipelines.compression.packing import check_room_to_pack
from tilerank.pipelines.compression.request import CompressionRequest
from tilerank.pipelines.compression.tiling import plan_factoring, plan_sample
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Stage
from tilerank.storage.core.view import Window
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.units import MiB


@dataclass
class CompressionPlan:
    request: CompressionRequest
    job: JobContext
    window: Window
    symmetric: bool
    """Whether the matrix is taken to be symmetric, until a pair of blocks shows otherwise."""
    grids: tuple[BlockGrid, ...] = ()

    @staticmethod
    def plan(
        request: CompressionRequest, job: JobContext, destination: Place | None = None
    ) -> CompressionPlan:
        """Plan without reading any data, and refuse a memory limit under which no grid fits.

        Without a destination the plan is for an estimate, which tries tolerances beside the goal.
        """
        matrix, orders = request.ordered()

        def attempt(planner: Planner) -> CompressionPlan:
            window = planner.readable(matrix)
            if orders is not None:
                window = reordered(window, orders[0], planner.staged)
            plan = CompressionPlan(request, job, window, request.may_be_symmetric)
            stages = plan._fitting(destination is None)
            awkward = not stages or min(s.cost.read for s in stages) > 4 * request.nbytes
            if awkward and window.base.profile.grain != (1, 1):
                with suppress(NoRoomError):
                    plan.window = planner.staged(window)
                    stages = plan._fitting(destination is None)
            if not stages:
                raise NoRoomError
            plan.grids = tuple(s.kernel.grid for s in stages if isinstance(s.kernel, Factor))
            return plan

        advice = " Blocks of another size may need less." * (len(request.grids) == 1)
        return job.plan(attempt, destination, request.matrix.size * rates.COMPRESS_SECONDS, advice)

    @property
    def checked(self) -> bool:
        """Whether symmetry is only assumed, so that tasks must compare the two triangles."""
        return self.symmetric and not self.request.matrix.is_symmetric

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Run the stages that make the matrix readable."""
        self.job.run(self.window)
        try:
            yield
        except NotFiniteEntryError as error:
            raise error.for_the_user(self.request.orders) from None

    def kernel(self, grid: BlockGrid, aim: Aim | None, checked: bool) -> Factor:
        return Factor(grid, aim, self.symmetric, checked and self.symmetric)

    def free(self, grid: BlockGrid) -> Resources:
        """What tasks may use, while this process holds an offer for each block, and the orders."""
        self.job.planner.held = 8 * MiB + 8 * OFFER.itemsize * grid.blocks
        self.job.planner.held += 48 * sum(grid.shape) * (self.request.orders is not None)
        if self.job.planner.free(on_driver=True).budget < 0:
            raise NoRoomError
        return self.job.planner.free()

    def _fitting(self, for_tolerances: bool) -> list[Stage]:
        """Return the factoring stage of each grid on which all the stages would fit in memory."""
        request, stages = self.request, []
        kind = request.goal and request.goal.kind
        rank = request.goal.value if request.goal and kind == "rank" else 0
        aim = replace(request.aim, rank=int(rank) or None, narrower=kind == "ratio")
        for grid in request.grids:
            with suppress(NoRoomError):
                resources = self.free(grid)
                check_room_to_pack(request.nbytes, 32 * prod(grid.block), resources)
                if for_tolerances:
                    sample = self.kernel(grid, request.aim, False)
                    plan_sample(self.window, sample, [(0, 0)], resources)
                stages.append(
                    plan_factoring(self.window, self.kernel(grid, aim, self.checked), resources)
                )
        self.job.planner.held = 0
        return stages
