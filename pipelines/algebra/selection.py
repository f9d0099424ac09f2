"""Lazy selections: rows by their indices, and the diagonal. Each moves below elementwise steps."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import xxhash

from tilerank.buffers import Array
from tilerank.pipelines.algebra.blocks import cell
from tilerank.pipelines.algebra.elementwise import Elementwise, lies_transposed, operands_of
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, labels, labels_memory, names
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.product.operation import Product, halves, lazy_product
from tilerank.storage.core.gathered import gathered
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.node import View
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import Window, cuts, read
from tilerank.storage.sparse.selected import ascend, selected
from tilerank.storage.sparse.source import Sparse

_PUSHED = 40
"""The most levels of operations below which a selection is moved."""


def take(view: Expression, indices: Array) -> Expression:
    """Select the rows at these indices, which must be in range and not negative."""
    first = int(indices[0]) if len(indices) else 0
    step = (int(indices[1]) - first if len(indices) > 1 else 0) or 1
    if np.array_equal(indices, first + step * np.arange(len(indices))):
        return view[as_slice(range(first, first + step * len(indices), step)), :]

    @cache
    def pushed(part: Expression, depth: int) -> Expression:
        base = part.base
        if part.shape[0] != view.shape[0]:
            return part  # It is broadcast.
        if isinstance(base, Take) and not part.transposed:
            operand = base.children[0][:, as_slice(part.cols)]
            return View.of(Take(operand, base.indices[as_slice(part.rows)][indices]))
        if depth and isinstance(base, Elementwise):
            return _rebuilt(part, lambda operand: pushed(operand, depth - 1))
        if depth and isinstance(base, Product) and len(indices) <= view.shape[0]:
            left, right = halves(part)
            kind = base.dtype, base.rounded, base.metric, base.labelled
            return View.of(Product(pushed(left, depth - 1), right, *kind))
        return View.of(Take(part, indices))

    return pushed(view, _PUSHED)


def diagonal(square: Expression) -> Expression:
    """Select the diagonal as a column. It has labels if the rows and the columns have the same."""

    @cache
    def pushed(part: Expression, depth: int) -> Expression:
        if part.shape != square.shape or part.size == 1:
            return part.T if part.shape[0] == 1 else part
        if depth and isinstance(part.base, Elementwise):
            return _rebuilt(part, lambda operand: pushed(operand, depth - 1))
        return View.of(Diagonal(part))

    found, (rows, cols) = pushed(square, _PUSHED), (labels(square, axis) for axis in (0, 1))
    if found.base is not square.base and isinstance(found.base, Operation) and square.size > 1:
        is_named = rows and cols and all(map(operator.eq, rows, cols))
        found.base.named = names(square, 0) if is_named else None, None
    return found


def _rebuilt(view: Expression, select: Callable[[Expression], Expression]) -> Expression:
    assert isinstance(view.base, Elementwise)
    return View.of(Elementwise(view.base.step, [*map(select, operands_of(view))]))


class Take(Operation):
    name = "a lazy selection"

    def __init__(self, operand: Expression, indices: Array) -> None:
        shape, content = (len(indices), operand.shape[1]), xxhash.xxh3_128_hexdigest(indices.data)
        super().__init__(shape, operand.dtype, [operand], content)
        self.indices, self.is_flipped = indices, lies_transposed(operand)
        self.named, self.is_sparse = (names(operand, 0), names(operand, 1)), operand.base.is_sparse
        self.is_flipped |= self.is_sparse and not ascend(indices)

    def names(self, axis: int) -> Expression | None:
        return self.named[1] if axis else self.named[0] and View.of(self)[:, :0]

    def labels(self, axis: int) -> Iterator[str]:
        wanted = np.zeros(self.indices.max() + 1, bool)
        wanted[self.indices] = True
        every = zip(wanted, labels(self.children[0], 0) or (), strict=False)
        found = [label for is_wanted, label in every if is_wanted]
        yield from map(found.__getitem__, (wanted.cumsum() - 1)[self.indices])

    def label_memory(self, axis: int) -> int:
        operand = self.children[0]
        return labels_memory(operand, 0) + 120 * len(self.indices) + 17 * operand.shape[0]

    def read(self, view: Expression, planner: Planner) -> Window:
        operand = self.children[0][:, as_slice(view.cols)]
        window, indices = planner.read(operand), self.indices[as_slice(view.rows)]
        if not (isinstance(window.base, Sparse) and planner.driver and view.size):
            return gathered(window, indices)
        if not window.transposed and not ascend(indices):  # Only columns can be put in any order.
            distinct, indices = np.unique(indices, return_inverse=True)
            window = planner.by_rows(selected(window, distinct).T).T
        return selected(window, indices)


class Diagonal(Operation):
    name = "a lazy diagonal"

    def __init__(self, square: Expression) -> None:
        super().__init__((square.shape[0], 1), square.dtype, [square])

    def read(self, view: Expression, planner: Planner) -> Window:
        square = self.children[0][as_slice(view.rows), as_slice(view.rows)]
        is_lazy = isinstance(square.base, Product) and not planner.find(square)
        window = View.of(lazy_product(square, planner)) if is_lazy else planner.read(square)
        return View.of(_DiagonalSource(window))[:, : len(view.cols)]


class _DiagonalSource(Source):
    """A source of a matrix's diagonal, which reads only the squares that lie along it."""

    def __init__(self, square: Window) -> None:
        self.children, self.dtype, self.name = (square,), square.dtype, square.base.name
        self.shape, self.key, own = (square.shape[0], 1), object(), square.base.profile
        self.side = int(np.clip(min(cell(square)), 64, 1024))
        self.buffer, more = self.side**2 * self.dtype.itemsize, max(self.side, *cell(square))
        self.profile = ReadProfile(
            grain=(self.side, 1),
            request=(self.side, 1),
            workspace=self.buffer + own.workspace,
            overhead=own.overhead,
            retained=own.retained,
            byte_seconds=more * (own.byte_seconds + own.compute_seconds),
            unit=own.unit,
            amplification=more * own.amplification,
        )

    def needs(self, rows: slice, cols: slice) -> list[Window]:
        square = self.children[0][rows, rows]
        return [square[part, part] for part in cuts(square.rows, self.side, self.side)]

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        top, buffers = 0, (workspace[: self.buffer], workspace[self.buffer :])
        for part in self.needs(as_slice(rows), as_slice(cols)):
            out[top : top + part.shape[0], 0] = read(part, self.dtype, *buffers).diagonal()
            top += part.shape[0]

    def identity(self) -> str:
        return "diagonal"
