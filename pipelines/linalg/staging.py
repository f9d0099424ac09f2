"""Whether a job that passes over its operand many times should first copy it to scratch."""

from tilerank.buffers import Shape
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.expression import Expression, sources
from tilerank.pipelines.engine.planner import Planner
from tilerank.storage.core.node import nodes
from tilerank.storage.core.view import Window
from tilerank.storage.sparse.mapped import sparse_part
from tilerank.storage.sparse.source import Sparse

_PANEL = 1024
_STORED_SECONDS = 0.25e-9
"""The nominal seconds to read a byte of scratch."""


def for_passes(expression: Expression, planner: Planner, passes: int) -> Window:
    """Prepare an operand for so many passes along its longer side, by copying it if that pays.

    Sparse and compressed matrices keep their form.
    """
    for source in sources(expression):
        if source.is_sparse and source.shape[0] * source.shape[1] <= 2 * expression.size:
            for vector in source.children:
                in_blocks(vector, planner, vector.shape, passes)
    window = planner.readable(expression)
    if sparse_part(window) or any(hasattr(part, "plan_product") for part in nodes([window])):
        return window
    rows, cols = window.shape
    return in_blocks(window, planner, (_PANEL, cols) if rows >= cols else (rows, _PANEL), passes)


def in_panels(expression: Expression, planner: Planner) -> Window:
    """Prepare an operand for one pass in panels of whole rows, by copying it if that pays."""
    window = planner.read(expression)
    if isinstance(window.base, Sparse) and window.size:
        return planner.by_rows(window)
    return in_blocks(window, planner, (_PANEL, window.shape[1]))


def in_blocks(window: Window, planner: Planner, block: Shape, passes: int = 1) -> Window:
    return planner.store(window) if window.size and _pays(window, block, passes) else window


def _pays(window: Window, block: Shape, passes: int) -> bool:
    """Tell whether a copy saves time, with a margin since it also takes disk space."""
    grain, size = window.orient(window.base.profile.grain), window.size * window.dtype.itemsize
    rows, cols = (
        max(1, side, min(cell, 4 * side)) for side, cell in zip(block, grain, strict=True)
    )
    seconds = costs.read_cost(window, (rows, rows), (cols, cols))[1]
    copying = costs.read_once(window)[1] + size * (rates.STORE_SECONDS + passes * _STORED_SECONDS)
    return bool(passes * seconds > 1.5 * copying + rates.STAGE_SECONDS)
