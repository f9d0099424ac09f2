"""Stages that need the model, and so run in the calling process, one step at a time."""

from collections.abc import Callable, Mapping, Sequence

from tilerank.buffers import Array
from tilerank.cluster.executor import Tick
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Cost, Kernel, Schedule, Stage, Tile
from tilerank.pipelines.models.bundles import bundle
from tilerank.storage.core.view import Window

DriverStep = Callable[[Tick], Mapping[str, Array]]
"""The work of one task. It reports its progress, and returns arrays by name."""


def steps_kernel(steps: Sequence[DriverStep], first: int = 0) -> Kernel:
    """Make a kernel that runs one step for each tile. The tiles are numbered from `first`."""
    return lambda task: bundle(steps[task.tile.rows.start - first](task.tick))


def plan_on_driver(
    numbers: range,
    window: Window,
    memory: int,
    planner: Planner,
    name: str,
    kernel: Kernel,
    signature: object,
) -> Stage:
    """Plan a stage with one tile for each of the numbers, each of which gets all the cores."""
    tiles = tuple(Tile(range(k, k + 1), range(1)) for k in numbers)
    schedule = Schedule(1, planner.free(on_driver=True).cores, on_driver=True)
    cost = Cost(memory, max(memory, 1), 0.0)
    return Stage.of_parts(name, kernel, window, tiles, (1, 1), schedule, cost, signature)
