"""`tilerank.estimate_compression`: what to expect, from a sample of the blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from numpy.typing import DTypeLike

from tilerank.buffers import Shape
from tilerank.cards.pages import table_card
from tilerank.findings import Findings
from tilerank.pipelines.compression.block_sample import BlockSample
from tilerank.pipelines.compression.goal import Goal
from tilerank.pipelines.compression.plan import CompressionPlan
from tilerank.pipelines.compression.request import CompressionRequest, opened_points
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.signatures import runs
from tilerank.pipelines.opening import operand
from tilerank.storage.stores.bllr.writing import overhead
from tilerank.units import format_shape, format_size, format_table

_TOLERANCES = (1e-2, 1e-4, 1e-6)
_HEADINGS = ["goal", "block", "error", "size", "ratio", ""]


@dataclass(frozen=True)
class Prediction:
    block_shape: Shape
    goal: dict[str, float]
    error: float
    bytes_after: int
    ratio: float
    chosen: bool
    """Whether this is what `compress` would do with the same arguments."""


@dataclass(frozen=True, repr=False)
class Estimate(Findings):
    bytes_before: int
    symmetric: bool
    """As far as the sample shows."""
    predictions: tuple[Prediction, ...]

    @property
    def _title(self) -> str:
        kind = "symmetric matrix" if self.symmetric else "matrix"
        return f"Estimated from a sample of a {kind} of {format_size(self.bytes_before)}"

    def __repr__(self) -> str:
        lines = format_table([_HEADINGS, *map(_row, self.predictions)])
        return "\n  ".join([self._title, *lines])

    def _repr_html_(self) -> str:
        return table_card(self._title, (_HEADINGS, map(_row, self.predictions)))


def _row(row: Prediction) -> list[str]:
    goal = "".join(f"{kind}={value:g}" for kind, value in row.goal.items())
    figures = f"{row.error:.2g}", format_size(row.bytes_after), f"{row.ratio:,.1f}"
    return [goal, format_shape(row.block_shape), *figures, "chosen" * row.chosen]


@runs
def estimate_compression(
    source: Any,
    *,
    tol: float | None = None,
    rank: int | None = None,
    ratio: float | None = None,
    block: int | Sequence[int] | None = None,
    blocks: int | Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    points: Any = None,
    symmetry: bool = True,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Estimate:
    """Predict what `compress` would reach, from a sample of the blocks.

    Parameters
    ----------
    source, tol, rank, ratio, block, blocks, dtype, points, symmetry, seed
        As for `compress`, except that a goal is optional.
    **options
        `memory` and the other options of `Matrix.compute`.

    Returns
    -------
    Estimate
        It prints as a table. Its `predictions` give the size and the error for several block sizes
        and tolerances, and for the goal.

    Examples
    --------
    >>> K = tr.kernel_matrix(np.linspace(0, 1, 1000), "gaussian", length_scale=0.1)
    >>> predictions = tr.estimate_compression(K, tol=1e-6).predictions
    >>> [row.ratio > 20 for row in predictions if row.chosen]
    [True]
    """
    goal, parsed = Goal.parse(tol, rank, ratio), Options.parse(**options)
    matrix = operand(source, parsed)
    request = CompressionRequest.parse(
        matrix, goal, block, blocks, dtype, opened_points(points, parsed), symmetry, seed
    )
    return estimated(request, _TOLERANCES, parsed)


def estimated(
    request: CompressionRequest, tolerances: Sequence[float], options: Options
) -> Estimate:
    job, goal = JobContext(options, request.matrix), request.goal
    plan, predictions = CompressionPlan.plan(request, job), []
    goals = dict.fromkeys(filter(None, [goal, *(Goal("tol", value) for value in tolerances)]))
    with job.temporary(), plan.prepared():
        chosen = BlockSample(plan).best_size(goal) if goal else None
        sample = BlockSample(plan, effort=2)
        near = range(sample.start - 1, sample.start + 2)
        for asked in goals:
            for size in (k for k in range(len(plan.grids)) if k in near or k == chosen):
                outcome, grid = sample.predict(size, asked), plan.grids[size]
                after = int(outcome.size) + overhead(grid, request.orders, int(outcome.size))
                figures = outcome.error, after, request.nbytes / after
                is_chosen = asked == goal and size == chosen
                predictions.append(
                    Prediction(grid.block, {asked.kind: asked.value}, *figures, is_chosen)
                )
    return Estimate(request.nbytes, plan.symmetric, tuple(predictions))
