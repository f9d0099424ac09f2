"""Matrices, factors, plans and reports as compact HTML. Nothing here reads a matrix's values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tilerank.buffers import Shape
from tilerank.cards import markup
from tilerank.units import count, format_flops, format_shape, format_size

Plan: TypeAlias = Any
Report: TypeAlias = Any
Table: TypeAlias = tuple[Sequence[str], Iterable[Sequence[object]]]
"""Headings and rows."""

_STAGES = 8


def matrix_card(
    origin: str,
    facts: Mapping[str, object],
    shape: Shape,
    chunks: Shape,
    plan: Plan | None,
    report: Report | None,
) -> str:
    """With a plan, it shows the last stage's tiles in place of the chunks."""
    rows, tile, triangle = dict(facts), chunks, False
    if plan:
        stage = plan._stages[-1]
        tile, triangle = stage.tile, stage.triangle
        rows["tiles"] = f"{len(stage.tiling):,} of {format_shape(tile)}, if saved from here"
        rows |= {"memory": _memory(plan), "work": plan.flops and format_flops(plan.flops)}
    drawing = markup.tiles(shape, tile, triangle)
    return markup.card(
        f"Matrix, {origin}", markup.beside(drawing, markup.facts(rows | _made(report)))
    )


def table_card(title: str, table: Table) -> str:
    return markup.card(title, markup.table(*table))


def factors_card(window: Any, report: Report | None) -> str:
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


def report_card(report: Report, results: Mapping[str, object], layers: Table | None = None) -> str:
    more = (
        [markup.folded(count(len(report.layers), "layer"), markup.table(*layers))] if layers else []
    )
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


def _stage(number: int, stage: Any) -> str:
    tasks = f"{count(len(stage.tiling), 'task')}, {stage.schedule.tasks} at once"
    rows = {f"{number}. {stage.name}": tasks, "tiles": format_shape(stage.tile)}
    drawing = markup.tiles(stage.shape, stage.tile, stage.triangle)
    return markup.beside(drawing, markup.facts(rows), markup.notes(stage.notes))


def _memory(plan: Plan) -> str:
    return markup.Markup(markup.meter(plan.peak_memory, plan.memory_limit) + ", as planned")


def _made(report: Report | None) -> dict[str, object]:
    return {"memory": _memory(report.plan), "made in": f"{report.seconds:.2f} s"} if report else {}
