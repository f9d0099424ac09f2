"""Matrices, factors, plans and reports as compact HTML. Nothing here reads a matrix's values."""

from collections.abc import Mapping
from itertools import islice

from tilerank.cluster.budget import Limits
from tilerank.cluster.local import LocalExecutor
from tilerank.errors import TilerankError
from tilerank.pipelines.display import markup
from tilerank.pipelines.expression import Expression, Product, halves, labels
from tilerank.pipelines.fitting import make_plan
from tilerank.pipelines.plan import Plan
from tilerank.pipelines.report import Report
from tilerank.pipelines.stage import PartStage, Stage, Target, Tiling
from tilerank.storage.bllr.source import FactorSource
from tilerank.storage.chunked import ChunkedSource
from tilerank.storage.view import Window
from tilerank.units import count, format_flops, format_shape, format_size

_LABELS, _LABEL_LENGTH, _STAGES = 3, 30, 8
_REACH = 10_000
"""Labels are read from the first on, so those further down are not shown."""


def matrix_card(expression: Expression, ndim: int, origin: str, report: Report | None) -> str:
    """A product shows the tiles that this machine's CPU would take under the default limit."""
    base, tile, triangle = expression.base, expression.shape, False
    rows: dict[str, object] = {
        "shape": f"{format_shape(expression.shape[:ndim])}, {expression.dtype}",
        "size": format_size(expression.size * expression.dtype.itemsize),
    }
    try:
        rows |= {
            name: _labels(expression, axis) for axis, name in enumerate(("rows", "columns")[:ndim])
        }
        if isinstance(base, Product):
            here = LocalExecutor().resources(Limits())
            plan = make_plan(expression, Target(expression.dtype, ndim=max(1, ndim)), here, here)
            stage = plan._stages[-1]
            tile, triangle = stage.tile, _is_triangle(stage)
            rows["tiles"] = f"{len(stage.tiling):,} of {format_shape(tile)}, if saved from here"
            rows |= {"memory": _memory(plan), "work": format_flops(plan.flops)}
    except TilerankError as error:
        rows["problem"] = str(error)
    if isinstance(base, ChunkedSource):
        tile = expression.orient(base.chunks)
        rows["chunks"] = format_shape(tile[:ndim])
    drawing = markup.tiles(expression.shape, tile, triangle)
    return markup.card(
        f"Matrix, {origin}", markup.beside(drawing, markup.facts(rows | _made(report)))
    )


def factors_card(window: Window, report: Report | None) -> str:
    assert isinstance(window.base, FactorSource)
    store, size = window.base.store, window.size * window.dtype.itemsize
    ranks, dense = (
        grid.T if window.transposed else grid for grid in (store.ranks, store.all_dense)
    )
    rows = {
        "shape": f"{format_shape(window.shape)}, {window.dtype}",
        "size": markup.meter(store.nbytes, size),
        "error": f"{store.header.error:.3g}",
        "blocks": f"{format_shape(ranks.shape)} of {format_shape(window.orient(store.grid.block))}"
        + ", one triangle stored" * store.symmetric,
        "ranks": store.census,
    }
    drawing = markup.ranks(window.shape, ranks, dense)
    title = f"Block low-rank factors, from {window.base.name}"
    return markup.card(title, markup.beside(drawing, markup.facts(rows | _made(report))))


def plan_card(plan: Plan) -> str:
    gpu = plan.peak_gpu_memory and plan._resources.gpu
    totals = {
        "memory": _memory(plan),
        "GPU memory": gpu and markup.meter(plan.peak_gpu_memory, gpu.limit),
        "read": format_size(plan.bytes_read),
        "written": format_size(plan.bytes_written),
        "work": plan.flops and format_flops(plan.flops),
    }
    stages = [_stage(number, stage) for number, stage in enumerate(plan._stages, 1)]
    if len(stages) > _STAGES:
        stages = [markup.folded(count(len(stages), "stage"), markup.Markup("".join(stages)))]
    notes = markup.notes(filter(None, [plan._resources.note]))
    return markup.card(plan._title, markup.facts(totals), *stages, notes)


def report_card(report: Report, results: Mapping[str, object], *more: str) -> str:
    tasks = count(report.tasks_run, "task") + f" on the {report.device.upper()}"
    rows = {
        **results,
        "time": f"{report.seconds:.2f} s{report._rate}",
        "tasks": tasks + f", {report.tasks_resumed:,} more resumed" * bool(report.tasks_resumed),
        "memory": _memory(report.plan),
    }
    plan = markup.folded("plan", markup.Markup(plan_card(report.plan)))
    parts = markup.facts(rows), markup.notes(report.notes), *more, plan
    return markup.card(f"Wrote {report.path}", *parts)


def _stage(number: int, stage: Stage | PartStage) -> str:
    shape = stage.tiling.shape if isinstance(stage, Stage) else stage.window.shape
    tasks = f"{count(len(stage.tiling), 'task')}, {stage.schedule.tasks} at once"
    rows = {f"{number}. {stage.name}": tasks, "tiles": format_shape(stage.tile)}
    drawing = markup.tiles(shape, stage.tile, _is_triangle(stage))
    return markup.beside(drawing, markup.facts(rows), markup.notes(stage.notes))


def _is_triangle(stage: Stage | PartStage) -> bool:
    return isinstance(stage.tiling, Tiling) and stage.tiling.triangle


def _memory(plan: Plan) -> str:
    return markup.Markup(markup.meter(plan.peak_memory, plan.memory_limit) + ", as planned")


def _made(report: Report | None) -> dict[str, object]:
    return {"memory": _memory(report.plan), "made in": f"{report.seconds:.2f} s"} if report else {}


def _labels(expression: Expression, axis: int) -> str:
    while isinstance(expression.base, Product) and expression.base.labelled:
        expression = halves(expression)[axis]
    if max(expression.spans[axis][:_LABELS], default=0) > _REACH:
        return ""
    found = list(islice(labels(expression, axis) or (), _LABELS))
    shown = [name if len(name) <= _LABEL_LENGTH else f"{name[:_LABEL_LENGTH]}…" for name in found]
    return ", ".join(shown + ["…"] * (0 < len(found) < expression.shape[axis]))
