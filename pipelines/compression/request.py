"""The arguments of a compression, checked, and turned into grids and an order."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from math import log2, prod
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from tilerank.buffers import DType, Shape
from tilerank.errors import ArgumentError, DTypeError, ShapeError, UnreachableError
from tilerank.pipelines.compression.goal import Aim, Goal
from tilerank.pipelines.compression.ordering import cluster_order, even_sides
from tilerank.pipelines.engine.expression import Expression, digest
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.kernel_matrix import as_points
from tilerank.pipelines.kernels.source import KernelSource
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import operand
from tilerank.storage.core.grid import grid_shape
from tilerank.storage.core.source import numeric_dtype
from tilerank.storage.core.view import View
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.records import LARGEST_RANK
from tilerank.storage.stores.bllr.source import FactorSource
from tilerank.storage.stores.bllr.writing import Orders, overhead
from tilerank.units import format_shape, format_size, whole_number

_SIDES = (64, 128, 256, 512, 1024, 2048)
_MOST_BLOCKS = 10_000_000


@dataclass(frozen=True)
class CompressionRequest:
    matrix: Expression
    goal: Goal | None
    grids: tuple[BlockGrid, ...]
    """The grids to choose from. Each has blocks of twice the side of the one before."""
    aim: Aim
    symmetry: bool
    orders: Orders = None
    proxy: bool = False

    @staticmethod
    def parse(
        matrix: Matrix,
        goal: Goal | None = None,
        block: Any = None,
        blocks: Any = None,
        dtype: DTypeLike | None = None,
        points: Any = None,
        symmetry: bool = True,
        seed: int = 0,
        proxy: bool = False,
    ) -> CompressionRequest:
        if matrix.ndim != 2 or not prod(matrix.shape):
            raise ShapeError(
                f"Cannot compress shape {matrix.shape}. Give a matrix with rows and columns."
            )
        expression = matrix._expression
        aim = Aim(width=_width(dtype, matrix.dtype), seed=whole_number(seed, "seed", 0))
        grids = _grids(expression.shape, block, blocks)
        if proxy := bool(proxy):
            if not goal or goal.kind != "tol":
                raise ArgumentError("Proxy points work to a tolerance. Give tol= (--tol) too.")
            if block is None and blocks is None:
                sides = even_sides(max(expression.shape))[::-1]
                grids = tuple(_regular(expression.shape, (side, side)) for side in sides)
        request = CompressionRequest(
            expression,
            goal,
            grids,
            aim,
            bool(symmetry),
            _orders(expression, points, grids[0]),
            proxy,
        )
        return request._reachable()

    @property
    def nbytes(self) -> int:
        return self.matrix.size * self.matrix.dtype.itemsize

    @property
    def may_be_symmetric(self) -> bool:
        same_order = self.orders is None or np.array_equal(*self.orders)
        return self.symmetry and same_order and self.grids[0].is_square

    @property
    def fingerprint(self) -> str:
        orders = [xxhash.xxh3_128_hexdigest(order.data) for order in self.orders or ()]
        kind = "compress" + " by proxy points" * self.proxy
        return digest(kind, self.goal, self.grids, self.aim, self.symmetry, orders)

    def ordered(self) -> tuple[Expression, Orders]:
        """Return the reordered matrix if that takes no copy, or else the matrix and its order."""
        matrix, base = self.matrix, self.matrix.base
        if self.orders and (stored := _stored_orders(matrix)) and stored[0] is self.orders[0]:
            assert isinstance(base, FactorSource)
            return matrix.over(FactorSource(base.store, base.paths, reordered=False)), None
        if self.orders is None or not isinstance(base, KernelSource):
            return matrix, self.orders
        spans = zip(base.indices(matrix), self.orders, strict=True)
        down, across = (span[order] for span, order in spans)
        whole = View.of(base.selected(*((across, down) if matrix.transposed else (down, across))))
        return whole.T if matrix.transposed else whole, None

    def start(self, grids: tuple[BlockGrid, ...]) -> int:
        """Return the position of the grid to try first. For a smooth kernel, sides near 3√n win."""
        side = 3 * self.matrix.size**0.25
        if self.goal and self.goal.kind == "rank":
            side = max(side, 6 * self.goal.value)
        return int(np.argmin([abs(log2(max(grid.block) / side)) for grid in grids]))

    def budget(self, grid: BlockGrid) -> int:
        """The bytes of factors that the goal allows."""
        if not self.goal or self.goal.kind != "ratio":
            return 0
        total = int(self.nbytes / self.goal.value)
        return total - overhead(grid, self.orders, total)

    def _reachable(self) -> CompressionRequest:
        """Drop the grids on which the goal cannot be reached, and raise if none is left."""
        goal, grids, largest = self.goal, self.grids, self.grids[-1]
        if goal and goal.kind == "rank":
            grids = tuple(grid for grid in grids if min(grid.block) >= goal.value)
            problem = (
                f"blocks of {format_shape(largest.block)} have rank {min(largest.block):,} at "
                "most. Ask for a lower rank, or give larger blocks"
            )
        elif goal and goal.kind == "ratio":
            grids = tuple(grid for grid in grids if self.budget(grid) > 0)
            least = overhead(largest, self.orders, 0)
            problem = (
                f"the index and metadata alone take {format_size(least)}, and the matrix "
                f"{format_size(self.nbytes)}. Ask for a lower ratio, or for a tolerance"
            )
        if not grids:
            raise UnreachableError(f"{goal} cannot be reached: {problem}.")
        return replace(self, grids=grids)


def opened_points(points: Any, options: Options) -> Any:
    return operand(points, options) if isinstance(points, str | os.PathLike) else points


def _grids(shape: Shape, block: Any, blocks: Any) -> tuple[BlockGrid, ...]:
    if block is not None and blocks is not None:
        raise ArgumentError("Give the size of the blocks or their number, not both.")
    if block is None and blocks is None:
        sides = [side for side in _SIDES if side < 2 * max(shape) or side == _SIDES[0]]
        few = [
            side for side in sides if prod(grid_shape(shape, (side, side))) <= _MOST_BLOCKS // 20
        ]
        return tuple(_regular(shape, (side, side)) for side in few or sides[-1:])
    if blocks is None:
        grid = _regular(shape, _pair(block, "block"))
    else:
        counts = _pair(blocks, "blocks")
        if counts[0] > shape[0] or counts[1] > shape[1]:
            raise ArgumentError(
                f"A {format_shape(shape)} matrix cannot be cut into {format_shape(counts)} blocks. "
                "Ask for fewer."
            )
        grid = BlockGrid.even(shape, _few(counts))
    if min(grid.block) > LARGEST_RANK:
        raise ArgumentError(
            f"Blocks of {format_shape(grid.block)} are too large: the shorter side may be "
            f"{LARGEST_RANK:,} at most. Use smaller blocks."
        )
    return (grid,)


def _regular(shape: Shape, block: Shape) -> BlockGrid:
    _few(grid_shape(shape, block))
    return BlockGrid.regular(shape, block)


def _few(counts: Shape) -> Shape:
    if prod(counts) > _MOST_BLOCKS:
        raise ArgumentError(
            f"That would make {prod(counts):,} blocks; the limit is {_MOST_BLOCKS:,}. "
            "Give larger blocks."
        )
    return counts


def _pair(value: Any, name: str) -> Shape:
    sides = list(value) if isinstance(value, tuple | list) and len(value) in (1, 2) else [value]
    return whole_number(sides[0], name), whole_number(sides[-1], name)


def _width(dtype: DTypeLike | None, original: DType) -> int | None:
    if dtype is None:
        return None
    asked = numeric_dtype(dtype)
    if asked.kind != "f" and not asked.kind == original.kind == "c":
        raise DTypeError(
            f"The factors of a {original} matrix cannot be {asked}. "
            "Use float16, float32 or float64."
        )
    return int(np.finfo(asked).bits) // 8


def _orders(matrix: Expression, points: Any, finest: BlockGrid) -> Orders:
    if points is not None:
        down = across = as_points(points)
        if not len(down) == matrix.shape[0] == matrix.shape[1]:
            raise ShapeError(
                f"{len(down):,} points do not suit a {format_shape(matrix.shape)} matrix. Give a "
                "square matrix, and one point for each of its rows."
            )
    elif isinstance(matrix.base, KernelSource):
        down, across = (matrix.base.points[each] for each in matrix.base.indices(matrix))
    else:
        return _stored_orders(matrix)
    rows = cluster_order(down, finest.row_edges)
    alike = points is not None or (finest.is_square and np.array_equal(down, across))
    return rows, rows if alike else cluster_order(across, finest.col_edges)


def _stored_orders(matrix: Expression) -> Orders:
    """Return the orders of stored factors that are compressed again as a whole, or else None."""
    base = matrix.base
    if not isinstance(base, FactorSource) or View.of(base) not in (matrix, matrix.T):
        return None
    rows, cols = base.store.orders[:: -1 if matrix.transposed else 1]
    return None if rows is None or cols is None else (rows, cols)
