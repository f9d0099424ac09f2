"""What is shown of a matrix. Nothing here reads values that are not in memory already."""

from itertools import islice
from math import prod

from tilerank.cards.pages import matrix_card
from tilerank.cluster.budget import Limits
from tilerank.cluster.local import LocalExecutor
from tilerank.errors import TilerankError
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, labels, names
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.results import make_plan
from tilerank.pipelines.engine.stage import Target
from tilerank.storage.core.chunked import ChunkedSource
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import is_in_memory, load
from tilerank.units import format_shape, format_size

_LABELS, _LABEL_LENGTH = 3, 30
_ROWS, _COLUMNS = 20, 10
_SMALL = 2**20
"""The entries of a table or a sparse matrix that cost nothing to look into."""
_REACH = 10_000
"""Labels are read from the first on, so those further down are not shown."""


def described(expression: Expression, ndim: int, origin: str, report: Report | None) -> str:
    """A lazy matrix shows the tiles that this machine's CPU would take under the default limit."""
    base, chunks, plan = expression.base, expression.shape, None
    rows: dict[str, object] = {
        "shape": f"{format_shape(expression.shape[:ndim])}, {expression.dtype}",
        "size": format_size(expression.size * expression.dtype.itemsize),
    }
    try:
        for axis, name in enumerate(("rows", "columns")[:ndim]):
            rows[name] = _labels(expression, axis)
        if isinstance(base, Operation):
            here = LocalExecutor().resources(Limits())
            plan = make_plan(expression, Target(expression.dtype, ndim=max(1, ndim)), here, here)
    except TilerankError as error:
        rows["problem"] = str(error)
    if isinstance(base, ChunkedSource):
        chunks = expression.orient(base.chunks)
        rows["chunks"] = format_shape(chunks[:ndim])
    values = preview(expression, ndim)
    return matrix_card(origin, rows, expression.shape, chunks, plan, report, values)


def preview(expression: Expression, ndim: int) -> list[list[str]]:
    """A table of the first values and labels of a matrix in memory. For any other it is empty."""
    base = expression.base
    if not (isinstance(base, Source) and base.in_memory and expression.size):
        return []
    if base.paths or not (is_in_memory(expression.over(base)) or prod(base.shape) <= _SMALL):
        return []
    corner = expression.over(base)[:_ROWS, :_COLUMNS]
    try:
        values = load(corner)
    except TilerankError:
        return []
    down, across = (
        _first_labels(expression, axis, length) or [*map(str, range(length))]
        for axis, length in enumerate(corner.shape)
    )
    table = [["", *across]] if ndim == 2 else [["", ""]]
    table += [[name, *map(_spelled, row)] for name, row in zip(down, values.tolist(), strict=True)]
    table += [["⋮"] * len(table[0])] * (expression.shape[0] > _ROWS)
    return [[*row, *["…"] * (expression.shape[1] > _COLUMNS)] for row in table]


def _spelled(value: complex) -> str:
    """Six digits, or all of a whole number, which may be a date or an ID."""
    if isinstance(value, int):
        return str(value)
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return f"{value:.0f}" if is_whole else f"{value:.6g}"


def _labels(expression: Expression, axis: int) -> str:
    shown = _first_labels(expression, axis, _LABELS)
    return ", ".join(shown + ["…"] * (0 < len(shown) < expression.shape[axis]))


def _first_labels(expression: Expression, axis: int, most: int) -> list[str]:
    named = names(expression, axis)
    if not named or max(named.spans[0][:most], default=0) > _REACH:
        return []
    found = (" ".join(name.split()) for name in islice(labels(expression, axis) or (), most))
    return [name if len(name) <= _LABEL_LENGTH else f"{name[:_LABEL_LENGTH]}…" for name in found]
