"""The lazy elementwise operation, and its fusion with the steps below it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

from tilerank.pipelines.algebra.background import after, background
from tilerank.pipelines.algebra.blocks import block_shape, broadcast_part
from tilerank.pipelines.algebra.centring import with_offset
from tilerank.pipelines.algebra.epilogue import TilePlaceholder, epilogue
from tilerank.pipelines.algebra.fused import Fused
from tilerank.pipelines.algebra.program import Program
from tilerank.pipelines.algebra.steps import Step
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, names
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Target
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.node import Node, View, postorder
from tilerank.storage.core.view import Window
from tilerank.storage.sparse.mapped import SparseMap
from tilerank.storage.sparse.source import Sparse


class Elementwise(Operation):
    """One lazy elementwise step. Each side of an operand is as long as the result's, or is 1."""

    name = "a lazy elementwise matrix"

    def __init__(self, step: Step, operands: Sequence[Expression]) -> None:
        down, across = (
            next((n for n in axis if n != 1), 1)
            for axis in zip(*(o.shape for o in operands), strict=True)
        )
        unique = () if step.is_known else (id(step.function),)
        super().__init__((down, across), step.dtype, operands, step, *unique)
        self.step, self.seconds = step, step.seconds
        self.symmetric = down == across and all(o.is_symmetric or o.size == 1 for o in operands)
        self.height: int = 1 + max(map(height, operands))
        self.is_flipped = lies_transposed(max(operands, key=lambda each: each.size))
        self.background = after(step, operands, self.shape) if all(self.shape) else None
        self.is_sparse = bool(self.background and self.background.is_zero)
        self._names = [
            [found for o in operands if o.shape[axis] == length and (found := names(o, axis))]
            for axis, length in enumerate(self.shape)
        ]
        self.named = next(iter(self._names[0]), None), next(iter(self._names[1]), None)

    def identity(self) -> str | None:
        return super().identity() if self.step.is_known else None

    def needs(self, rows: slice, cols: slice) -> list[Expression]:
        return [broadcast_part(child, self.shape, rows, cols) for child in self.children]

    def nesting(self, child: Expression) -> int:
        """Steps fuse to any depth, but shifted windows of one matrix multiply at every level."""
        if not isinstance(child.base, Elementwise) or child.shape != self.shape:
            return super().nesting(child)
        return 0 if (child.rows, child.cols) == View.of(child.base).spans else 25

    def matched(self) -> Iterable[tuple[Expression, Expression]]:
        return [(found[0], other) for found in self._names for other in found[1:]]

    def read(self, view: Expression, planner: Planner) -> Window:
        own = view.T if self.is_flipped else view
        is_centred = self.background and self.background.is_centring and self.dtype.kind in "fc"
        if (self.is_sparse or is_centred) and planner.driver and view.size > 1:
            window = SparseRegion([own], planner).window()
        else:
            window = View.of(Region([own], planner).fused())
        return window.T if self.is_flipped else window

    def write(self, view: Expression, target: Target, planner: Planner) -> Window:
        """Steps on a product run as its tiles are finished, in their own memory."""
        if target.dtype != self.dtype or target.is_file or not view.size or self.is_sparse:
            return super().write(view, target, planner)
        region = Region([view], planner, {view.base, *planner.parents[view.base]})
        if not (heavy := region.sole_heavy_operand(view)):
            fused = Region([view.T], planner, region.users) if lies_transposed(view) else region
            window: Window = View.of(fused.fused())
            return planner.copy(window if fused is region else window.T, target)
        fused_in = region.fused(
            {heavy: View.of(placeholder := TilePlaceholder(heavy.shape, heavy.dtype))}
        )
        if found := planner.find(heavy):  # Another operand has needed it after all.
            return planner.copy(View.of(region.fused({heavy: found})), target)
        finishing = epilogue(fused_in, placeholder, target)
        return planner.write(heavy, replace(target, dtype=heavy.dtype, epilogue=finishing))


def height(view: Expression) -> int:
    """Return the length of the longest chain of elementwise steps that ends in this expression."""
    return view.base.height if isinstance(view.base, Elementwise) else 0


def lies_transposed(view: Expression) -> bool:
    """Tell whether the expression is read fastest down its columns."""
    return view.transposed != getattr(view.base, "is_flipped", False)


def operands_of(view: Expression) -> list[Expression]:
    """Return the parts of its operands that a window of an elementwise operation needs."""
    parts = view.base.needs(as_slice(view.rows), as_slice(view.cols))
    return [part.T if view.transposed else part for part in parts]


class Region:
    """The steps that one pass computes for results of one shape, each once, and their operands."""

    def __init__(
        self, results: Sequence[Expression], planner: Planner, users: Iterable[Node | None] = ()
    ) -> None:
        """`users` are the nodes that take the results from this pass, and need no other."""
        self.results, self.planner, self.shape = results, planner, results[0].shape
        self.users = set(users)
        self._find_steps()
        while planner.driver and (costly := self._worth_storing()):
            planner.store(costly, "several passes need it, and its steps cost more than reading it")
            self._find_steps()

    def _find_steps(self) -> None:
        self.steps: dict[Expression, list[Expression]] = {}

        def below(view: Expression) -> list[Expression]:
            is_step = isinstance(view.base, Elementwise) and view.shape == self.shape
            if not is_step or self.planner.find(view) or not self._takes(view):
                return []
            self.steps[view] = operands = operands_of(view)
            return sorted(operands, key=height, reverse=True)  # Then few values wait at a time.

        order = postorder(self.results, below)
        self.leaves = [view for view in order if view not in self.steps]
        self.steps = {view: self.steps[view] for view in order if view in self.steps}
        self.inside = {view.base for view in self.steps} | self.users

    def _takes(self, step: Expression) -> bool:
        """Tell whether to fuse a step.

        A sparse result is not fused, since it is cheaper to compute on its entries and to densify
        afterwards.
        """
        return not (step.base.is_sparse and self.planner.driver and step.size > 1)

    def _is_shared(self, view: Expression) -> bool:
        """Tell whether another pass needs this expression too."""
        parents = self.planner.parents[view.base]
        return view.base not in self.users and len(parents) > 1 and not parents <= self.inside

    def _worth_storing(self) -> Expression | None:
        lazy = (v for v in self.leaves if v.shape == self.shape and not self.planner.find(v))
        seconds = {view: view.base.seconds for view in lazy if isinstance(view.base, Operation)}
        found, so_far = None, sum(seconds.values())
        for view, operands in self.steps.items():
            assert isinstance(view.base, Elementwise)
            so_far += (own := view.base.seconds)
            seconds[view] = min(so_far, own + sum(seconds.get(each, 0) for each in operands))
            if seconds[view] > rates.STORE_SECONDS * view.dtype.itemsize and self._is_shared(view):
                found = view
        return found

    def sole_heavy_operand(self, result: Expression) -> Expression | None:
        """Find a product that nothing else needs, and whose tiles have room for the result."""
        if any(map(self._is_shared, self.steps)):
            return None
        bases = [leaf.base for leaf in self.leaves]
        for leaf in self.leaves:
            is_heavy = isinstance(leaf.base, Operation) and leaf.base.is_heavy
            is_free = is_heavy and not (self._is_shared(leaf) or self.planner.find(leaf))
            fits = leaf.shape == self.shape and leaf.dtype.itemsize >= result.dtype.itemsize
            # Storing a symmetric product is cheaper than computing both of its triangles.
            spoils = leaf.is_symmetric and not result.is_symmetric
            if is_free and fits and not spoils and bases.count(leaf.base) == 1:
                return leaf
        return None

    def fused(self, given: dict[Expression, Window] | None = None) -> Fused:
        children = [(given or {}).get(leaf) or self._readable(leaf) for leaf in self.leaves]
        if self.planner.driver and all(self.shape):
            block = block_shape(self.shape, children)[0]
            children = [self._in_blocks(child, block) for child in children]
        fused = Fused(self.shape, children, self.program())
        fused.symmetric = all(each.is_symmetric for each in self.results)
        return fused

    def program(self) -> Program:
        slots = {view: slot for slot, view in enumerate([*self.leaves, *self.steps])}
        steps = [
            (view.base.step, tuple(slots[each] for each in operands))
            for view, operands in self.steps.items()
            if isinstance(view.base, Elementwise)
        ]
        return Program(len(self.leaves), steps, [slots[each] for each in self.results])

    def _readable(self, leaf: Expression) -> Window:
        if leaf.shape != self.shape and isinstance(leaf.base, Operation) and all(self.shape):
            return self.planner.store(leaf, "it is a row or column that every tile needs")
        return self.planner.read(leaf)

    def _in_blocks(self, window: Window, block: tuple[int, int]) -> Window:
        """Return the window, or a stored copy if its chunks suit the blocks so badly that copying
        pays."""
        if (
            window.shape != self.shape
            or block == self.shape
            or isinstance(window.base, TilePlaceholder)
        ):
            return window
        seconds = costs.read_cost(window, (block[0],) * 2, (block[1],) * 2)[1]
        storing = rates.STORE_SECONDS * window.size * window.dtype.itemsize
        is_slow = seconds > 2 * (costs.read_once(window)[1] + storing)
        return self.planner.store(window) if is_slow and not window.base.is_sparse else window


class SparseRegion(Region):
    """The steps over sparse operands whose vectors all lie along one axis."""

    axis: int | None = None

    def _takes(self, step: Expression) -> bool:
        found = background(step)
        if not found or (found.is_zero and len({found.axis, self.axis} - {None}) > 1):
            return False
        self.axis = found.axis if self.axis is None else self.axis
        return True

    def _worth_storing(self) -> None:
        return None

    def window(self) -> Window:
        """Return a sparse result if the steps keep zeros, and otherwise a sparse one plus an
        offset."""
        (result,), program = self.results, self.program()
        children = [self._readable(leaf) for leaf in self.leaves]
        is_full = [child.shape == self.shape for child in children]
        is_mixed = len({c.shape for c in children if c.size > 1} - {self.shape}) > 1
        if is_mixed or not all(isinstance(c.base, Sparse) for c in compress(children, is_full)):
            return View.of(Fused(self.shape, children, program))  # An operand has been stored.
        children = [
            self.planner.by_rows(child) if full else child
            for child, full in zip(children, is_full, strict=True)
        ]
        if result.base.is_sparse:
            return View.of(SparseMap(self.shape, children, program, result.dtype))
        return with_offset(self.shape, children, program, result.dtype)
