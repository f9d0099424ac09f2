"""Matrices, factors, plans and reports as compact HTML. Nothing here reads a matrix's values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tilerank.buffers import Shape
from tilerank.cards import markup
from tilerank.cards.markup import macros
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
    values: Sequence[Sequence[str]],
) -> str:
    """Show a matrix by its values, by its chunks, or by the tiles of its plan's last stage."""
    if values:
        title = f"Matrix, {origin}: {facts['shape']}"
        return str(macros().card(title, macros().values(values[0], values[1:])))
    rows, tile, triangle = dict(facts), chunks, False
    if plan:
        stage = plan._stages[-1]
        tile, triangle = stage.tile, stage.triangle
        rows["tiles"] = f"{len(stage.tiling):,} of {format_shape(tile)}, if saved from here"
        rows |= {"memory": _memory(plan), "work": plan.flops and format_flops(plan.flops)}
    return _illustrated(f"Matrix, {origin}", markup.tiles(shape, tile, triangle), rows, report)


def table_card(title: str, table: Table) -> str:
    return str(macros().card(title, macros().table(*table)))


def factors_card(window: Any, report: Report | None) -> str:
    store, size = window.base.store, window.size * window.dtype.itemsize
    ranks, dense = (
        grid.T if window.transposed else grid for grid in (store.ranks, store.all_dense)
    )
    rows = {
        "shape": f"{format_shape(window.shape)}, {window.dtype}",
        "size": macros().meter(store.nbytes, size),
        "error": f"{store.header.error:.3g}" + ", estimated" * store.header.estimated,
        "blocks": f"{format_shape(ranks.shape)} of {format_shape(window.orient(store.grid.block))}"
        + ", one triangle stored" * store.symmetric,
        "ranks": store.block_summary,
    }
    drawing = markup.ranks(window.shape, ranks, dense)
    kind = "Cholesky factor" if store.header.cholesky else "factors"
    return _illustrated(f"Block low-rank {kind}, from {window.base.name}", drawing, rows, report)


def plan_card(plan: Plan) -> str:
    return str(_plan(plan))


def report_card(report: Report, results: Mapping[str, object], layers: Table | None = None) -> str:
    html = macros()
    more = html.folded(count(len(report.layers), "layer"), html.table(*layers)) if layers else ""
    tasks = count(report.tasks_run, "task") + f" on the {report.device.upper()}"
    rows = {
        **results,
        "time": f"{report.seconds:.2f} s{report._rate}",
        "tasks": tasks + f", {report.tasks_resumed:,} more resumed" * bool(report.tasks_resumed),
        **_measured(report),
    }
    parts = html.facts(rows), html.notes(report.notes), more
    return str(html.card(report._title, *parts, html.folded("plan", _plan(report.plan))))


def _plan(plan: Plan) -> Any:
    html, gpu = macros(), plan.peak_gpu_memory and plan._resources.gpu
    totals = {
        "memory": _memory(plan),
        "GPU memory": gpu and html.meter(plan.peak_gpu_memory, gpu.limit),
        "read": format_size(plan.bytes_read),
        "written": format_size(plan.bytes_written),
        "work": plan.flops and format_flops(plan.flops),
    }
    stages = [_stage(number, stage, plan) for number, stage in enumerate(plan._stages, 1)]
    if len(stages) > _STAGES:
        stages = [html.folded(count(len(stages), "stage"), *stages)]
    notes = html.notes(filter(None, [plan._resources.note]))
    return html.card(plan._title, html.facts(totals), *stages, notes)


def _stage(number: int, stage: Any, plan: Plan) -> Any:
    tasks = f"{count(len(stage.tiling), 'task')}, {plan._at_once(stage)}"
    rows = {f"{number}. {stage.name}": tasks, "tiles": format_shape(stage.tile)}
    drawing = markup.tiles(stage.shape, stage.tile, stage.triangle)
    return macros().beside(drawing, macros().facts(rows), macros().notes(stage.notes))


def _measured(report: Report) -> dict[str, Any]:
    size = report.worker_peak_memory if report.plan._resources.remote else report.peak_memory
    bar = "" if size is None else macros().bar(size, report.plan.memory_limit)
    return {"peak memory": report._peak and bar + report._memory}


def _memory(plan: Plan) -> Any:
    return macros().meter(plan.peak_memory, plan.memory_limit) + ", as planned"


def _illustrated(title: str, drawing: Any, rows: dict[str, Any], report: Report | None) -> str:
    """Put a drawing beside its facts, and add the memory and time of the run in `report`."""
    made = {"made in": f"{report.seconds:.2f} s", **_measured(report)} if report else {}
    return str(macros().card(title, macros().beside(drawing, macros().facts(rows | made))))
