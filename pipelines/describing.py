"""What a notebook shows of a matrix. Nothing here reads its values."""

from itertools import islice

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
from tilerank.units import format_shape, format_size

_LABELS, _LABEL_LENGTH = 3, 30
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
    return matrix_card(origin, rows, expression.shape, chunks, plan, report)


def _labels(expression: Expression, axis: int) -> str:
    named = names(expression, axis)
    if not named or max(named.spans[0][:_LABELS], default=0) > _REACH:
        return ""
    found = list(islice(labels(expression, axis) or (), _LABELS))
    shown = [name if len(name) <= _LABEL_LENGTH else f"{name[:_LABEL_LENGTH]}…" for name in found]
    return ", ".join(shown + ["…"] * (0 < len(found) < expression.shape[axis]))
