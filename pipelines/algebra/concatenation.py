"""The lazy concatenation, which lines up its parts by the names along their other axis."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from tilerank.errors import ArgumentError
from tilerank.pipelines.algebra.elementwise import lies_transposed
from tilerank.pipelines.algebra.selection import take
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, labels, labels_memory, names
from tilerank.pipelines.engine.planner import Planner
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.node import View
from tilerank.storage.core.stacked import spread, stacked
from tilerank.storage.core.view import Window
from tilerank.storage.sparse.selected import SparseStack


def joined(views: Sequence[Expression], by_name: bool = True) -> Expression:
    """Stack parts of equal width, one below the other."""
    first = next((view for view in views if names(view, 1)), views[0])
    return View.of(Concatenation([_ordered_as(first, v) for v in views] if by_name else views))


def _ordered_as(first: Expression, view: Expression) -> Expression:
    """Reorder the columns of `view` to match `first`, if they have the same names in another
    order."""
    if names(view, 1) in (None, names(first, 1)):
        return view
    wanted, own = (list(labels(each, 1) or ()) for each in (first, view))
    if wanted == own or set(wanted) != set(own):
        return view
    positions = {name: position for position, name in enumerate(own)}
    if len(positions) < len(own):
        raise ArgumentError(
            "The parts have the same names in another order, but some are repeated, so they "
            "cannot be matched. Put each part in order with an array of indices."
        )
    return take(view.T, np.array([positions[name] for name in wanted])).T


class Concatenation(Operation):
    """A lazy matrix whose parts lie one below the other."""

    name = "a lazy concatenation"

    def __init__(self, parts: Sequence[Expression]) -> None:
        self.edges = [0, *accumulate(part.shape[0] for part in parts)]
        dtype = np.result_type(*{part.dtype for part in parts})
        super().__init__((self.edges[-1], parts[0].shape[1]), dtype, parts)
        self.is_sparse = all(part.base.is_sparse for part in parts)
        self.is_flipped = lies_transposed(max(parts, key=lambda p: p.size)) and not self.is_sparse
        self.has_row_labels = all(names(part, 0) for part in parts if part.shape[0])
        self.columns = [found for part in parts if (found := names(part, 1))]

    def names(self, axis: int) -> Expression | None:
        if axis:
            return next(iter(self.columns), None)
        return View.of(self)[:, :0] if self.has_row_labels else None

    def matched(self) -> Iterable[tuple[Expression, Expression]]:
        return [(self.columns[0], other) for other in self.columns[1:]]

    def labels(self, axis: int) -> Iterator[str]:
        return (label for part in _parts(View.of(self)) for label in labels(part, 0) or ())

    def label_memory(self, axis: int) -> int:
        return max((labels_memory(part, 0) for part in _parts(View.of(self))), default=0)

    def nesting(self, child: Expression) -> int:
        return 0 if _is_nested(child, self.dtype) else super().nesting(child)

    def read(self, view: Expression, planner: Planner) -> Window:
        forwards = slice(None, None, 1 if view.rows.step > 0 else -1), slice(None)
        parts = _parts(view[forwards]) or [self.children[0][:0, as_slice(view.cols)]]
        windows = [*map(planner.read, parts)]
        if self.is_sparse and planner.driver and view.size:
            return View.of(SparseStack([*map(planner.by_rows, windows)], self.dtype))[forwards]
        return stacked(windows, self.dtype)[forwards]


def _is_nested(view: Expression, dtype: object) -> bool:
    is_alike = isinstance(view.base, Concatenation) and view.dtype == dtype
    return is_alike and not view.transposed and view.rows.step > 0


def _parts(view: Expression) -> list[Expression]:
    """Return the parts of a window from top to bottom, with nested concatenations flattened."""
    found, pending = [], [view]
    while pending:
        base = (part := pending.pop()).base
        if isinstance(base, Concatenation) and _is_nested(part, view.dtype):
            touched, cols = [*spread(part.rows, base.edges)][::-1], as_slice(part.cols)
            pending += [base.children[number][inside, cols] for number, inside, _ in touched]
        else:
            found.append(part)
    return found
