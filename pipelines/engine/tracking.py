"""How far a job has come, for its bars, for `status` and for the dashboard."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.cluster.executor import Snapshot
from tilerank.cluster.progress import Progress
from tilerank.pipelines.engine.stage import Stage, Tile, Tiling
from tilerank.units import count, format_flops, format_size

Advance = Callable[[float], None]

_CELLS = 48
"""The most along a side of the map of tiles."""
_LISTED = 7
"""The stages that a snapshot names."""
_RATES = {"FLOP": format_flops, "B": format_size}


@dataclass
class Meter:
    name: str
    total: float
    already: float
    """What earlier runs have done."""
    unit: str
    done: float = 0
    start: float = field(default_factory=time.monotonic)

    @property
    def share(self) -> float:
        return min(1, (self.already + self.done) / (self.total or 1))

    @property
    def seconds_left(self) -> float | None:
        left = max(0, self.total - self.already - self.done)
        return (time.monotonic() - self.start) * left / self.done if self.done else None

    def figures(self) -> Snapshot:
        spelled = _RATES.get(self.unit) if self.done else None
        rate = spelled and f"{spelled(self.done / (time.monotonic() - self.start))}/s"
        return {"name": self.name, "share": self.share, "rate": rate, "left": self.seconds_left}


@dataclass
class TileMap:
    tiling: Tiling
    running: Sequence[Tile]
    """The tiles that no earlier run has finished."""
    left: Sequence[float]
    """The share of each of those that remains, which its task keeps up to date."""

    def cells(self) -> Snapshot:
        """The edges of a grid, and the percentage done of each cell, or −1 where no tile is."""
        places, (rows, top, bottom), (cols, left, right) = self._layout
        sums = np.zeros((len(rows), len(cols), 2))
        values = np.column_stack([1 - np.append(self.left, 0)[places], np.ones(len(places))])
        for i, j, sign in (top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1):
            np.add.at(sums, (i, j), sign * values)
        done, tiles = np.moveaxis(sums.cumsum(0).cumsum(1)[:-1, :-1], 2, 0)
        percent = np.where(tiles, 100 * done / np.maximum(tiles, 1) + 1e-6, -1).astype(int)
        return {"rows": rows.tolist(), "cols": cols.tolist(), "done": percent.tolist()}

    @cached_property
    def _layout(self) -> tuple[Array, list[Array], list[Array]]:
        """Each rectangle's place in `left`; and for each axis, the edges and the cells it spans."""
        places = {tile: place for place, tile in enumerate(self.running)}
        table = np.array(
            [
                (places.get(tile, -1), down.start, down.stop, across.start, across.stop)
                for tile in self.tiling
                for down, across in [(tile.rows, tile.cols), (tile.cols, tile.rows)][
                    : 1 + (tile.symmetry == "mirrored")
                ]
            ]
        ).T
        return table[0], _spanned(*table[1:3]), _spanned(*table[3:])


def _spanned(starts: Array, stops: Array) -> list[Array]:
    edges = np.union1d(starts, stops)
    edges = edges[np.linspace(0, len(edges) - 1, min(len(edges), _CELLS + 1)).round().astype(int)]
    return [edges - edges[0], edges.searchsorted(starts, "right") - 1, edges.searchsorted(stops)]


@dataclass
class Tracker:
    """The job's threads write to it, and any other may read it."""

    output: str = ""
    limit: int = 0
    stages: Sequence[Stage] = ()
    stage: Stage | None = None
    is_planned: bool = False
    """Whether `stages` are all that the job will have."""
    doing: str = "planning"
    awaited: str = ""
    meter: Meter | None = None
    phase: Meter | None = None
    """Of a step that has many stages."""
    tiles: TileMap | None = None

    def begin(self, doing: str) -> None:
        self.doing, self.meter, self.tiles = doing, None, None

    @contextmanager
    def metering(self, meter: Meter, progress: Progress) -> Iterator[Advance]:
        """Show a bar, and yield a function that any thread may call with further work done."""
        name, lock = f"{PurePath(self.output).name}, {meter.name}", threading.Lock()
        figures = meter.total, meter.already, meter.unit
        with progress.stage(name if self.output else meter.name, *figures) as show:

            def advance(amount: float) -> None:
                with lock:
                    meter.done += amount
                show(amount)

            yield advance

    def step(self, meter: Meter, progress: Progress) -> AbstractContextManager[Advance]:
        """As `metering`, for what the job does next."""
        self.doing, self.meter, self.tiles = meter.name, meter, None
        return self.metering(meter, progress)

    def position(self) -> tuple[str, float | None, float | None]:
        """What the job is doing, how much of that is done, and the seconds left."""
        if self.awaited or not (meter := self.meter):
            return self.awaited or self.doing, None, None
        return meter.name, meter.share, meter.seconds_left

    def snapshot(self) -> Snapshot:
        stages, stage, meter, tiles = list(self.stages), self.stage, self.meter, self.tiles
        number, doing = stages.index(stage) + 1 if stage in stages else 0, self.position()[0]
        first = max(0, min(number - 1 - _LISTED // 2, len(stages) - _LISTED))
        among = f"Stage {number:,} of {len(stages):,}{' so far' * (not self.is_planned)}: "
        flops, phase = sum(each.cost.flops for each in stages), self.phase
        return {
            **{"output": self.output, "limit": self.limit, "number": number, "first": first + 1},
            "doing": among + doing if number else doing.capitalize(),
            "stages": [each.name for each in stages[first : first + _LISTED]],
            "summary": count(len(stages), "stage") + f", {format_flops(flops)}" * bool(flops),
            "meter": meter.figures() if meter and not self.awaited else None,
            "phase": phase.figures() if phase and phase.total else None,
            "tiles": tiles and tiles.cells(),
        }
