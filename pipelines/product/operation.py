"""The lazy product, and its lowering: the order of a chain, and which operands to copy first."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product as cartesian_product

from tilerank.buffers import DType
from tilerank.cluster.budget import Resources
from tilerank.errors import ArgumentError
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, names
from tilerank.pipelines.engine.planner import DEEPEST, Planner, seconds
from tilerank.pipelines.engine.stage import Stage, Target
from tilerank.pipelines.product.arithmetic import carried_dtype, same_algebra
from tilerank.pipelines.product.chain import LONGEST, Chain, last_product, transposed
from tilerank.pipelines.product.cpu_tiling import CpuGemmTiler
from tilerank.pipelines.product.gpu_tiling import GpuGemmTiler
from tilerank.pipelines.product.in_place import plan_in_place
from tilerank.pipelines.product.metric import Metric
from tilerank.pipelines.product.source import ProductSource
from tilerank.pipelines.product.sparse_tiling import SparseTiler, terms
from tilerank.pipelines.product.summing import plan_sum
from tilerank.pipelines.product.tiling import plan_product
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.view import View, Window, is_in_memory
from tilerank.storage.sparse.mapped import sparse_part
from tilerank.storage.sparse.source import Sparse

ProductPlanner = Callable[[Window, Window, Target, Resources], Stage]
"""A function that plans a product.

If its stage has several outputs, their sum is the product. A source that multiplies faster in its
own form offers one as its `plan_product`.
"""


class Product(Operation):
    is_heavy = True

    def __init__(
        self,
        left: Expression,
        right: Expression,
        dtype: DType,
        rounded: bool,
        metric: Metric | None = None,
        labelled: bool = False,
    ) -> None:
        """`rounded` says that the user named the dtype, so that no chain is reordered across it.

        If `labelled`, it takes the labels of the left operand's rows and the right one's columns.
        """
        parameters = rounded, metric and metric.name, labelled
        super().__init__((left.shape[0], right.shape[1]), dtype, (left, right), *parameters)
        self.left, self.right, self.rounded, self.metric = left, right, rounded, metric
        self.labelled, self.symmetric = labelled, left == right.T
        self.name = f"a lazy {metric.name} matrix" if metric else "a lazy product"
        self.seconds = 2 * left.shape[1] / rates.CORE_FLOPS
        if labelled:
            self.named = names(left, 0), names(right, 1)
        inside = (side.base.depth for side in (left, right) if isinstance(side.base, Product))
        self.depth: int = 1 + max(inside, default=0)
        if self.depth > DEEPEST:
            raise ArgumentError(
                f"Lazy products nest at most {DEEPEST} deep. Save or compute one of them."
            )

    def nesting(self, child: Expression) -> int:
        return 1 if isinstance(child.base, Product) else super().nesting(child)

    def matched(self) -> Iterable[tuple[Expression | None, Expression | None]]:
        return [(_outer_names(self.left, 1), _outer_names(self.right, 0))]

    def read(self, view: Expression, planner: Planner) -> Window:
        """A product that is much larger than its operands is computed as it is read."""
        inner = last_product(_factors(view, planner))[1][0].shape[0]
        is_costly = self.seconds > rates.STORE_SECONDS * self.dtype.itemsize
        if is_costly and len(planner.parents[self]) > 1:
            return planner.store(view, "several steps need it")
        if 4 * inner * sum(view.shape) <= view.size:
            return View.of(lazy_product(view, planner))
        return planner.store(
            view, "computing it in small blocks would read its operands many times"
        )

    def write(self, view: Expression, target: Target, planner: Planner) -> Window:
        if target.dtype != self.dtype or target.is_file:
            return planner.copy(planner.store(view), target)
        return _multiply(_factors(view, planner), target, self.metric, planner)


def halves(view: Expression) -> tuple[Expression, Expression]:
    """The operands of a window of a product, cut down to what that window needs."""
    left, right = view.base.children
    left, right = left[as_slice(view.rows), :], right[:, as_slice(view.cols)]
    return (right.T, left.T) if view.transposed else (left, right)


def lazy_product(view: Expression, planner: Planner) -> ProductSource:
    """Return a source that computes the product as it is read, from operands that tasks can
    read."""
    assert isinstance(view.base, Product)
    sides = last_product(_factors(view, planner))
    left, right = (_operand(side, view.dtype, planner) for side in sides)
    return ProductSource(left, right, view.dtype, view.base.metric)


def _outer_names(view: Expression, axis: int) -> Expression | None:
    """Return the names of the factor that gives a product its rows, or its columns."""
    while isinstance(view.base, Product):
        view = halves(view)[axis]
    return names(view, axis)


def _factors(view: Expression, planner: Planner) -> Chain:
    """The factors of a window of a product, as far as they may be multiplied in any order."""

    def is_free(factor: Expression) -> bool:
        base = factor.base
        is_plain = isinstance(base, Product) and not (base.rounded or planner.find(factor))
        return is_plain and same_algebra(base.dtype, view.dtype)

    chain: Chain = halves(view)
    while not (isinstance(view.base, Product) and view.base.metric):
        longer = tuple(each for f in chain for each in (halves(f) if is_free(f) else [f]))
        if not len(chain) < len(longer) <= LONGEST:
            break
        chain = longer
    return chain


def _operand(chain: Chain, result: DType, planner: Planner) -> Window:
    if len(chain) == 1:
        return (planner.store if isinstance(chain[0].base, Product) else planner.read)(chain[0])
    dtype, known = carried_dtype([factor.dtype for factor in chain], result), planner.known
    flipped: Window | None = known.get((transposed(chain), dtype))
    if not flipped and (chain, dtype) not in known:
        known[chain, dtype] = _multiply(chain, Target(dtype), None, planner)
    return flipped.T if flipped else known[chain, dtype]


def _multiply(chain: Chain, target: Target, metric: Metric | None, planner: Planner) -> Window:
    left, right = (_operand(side, target.dtype, planner) for side in last_product(chain))
    left, right = planner.find(left) or left, planner.find(right) or right
    if not metric and (stage := plan_in_place(left, right, target, planner.free())):
        return planner.add(stage)
    if (sparse_part(left) or sparse_part(right)) and (metric or not _own_planner(left, right)):
        staging, product = list[Stage](), _sparse_product(left, right, target, metric, planner)
    else:
        *staging, product = _cheapest_layouts(left, right, target, metric, planner)
    for stage in staging:
        planner.stored[stage.operands[0].window] = planner.add(stage)
    result = planner.add(product)
    if len(product.outputs) == 1:
        return result
    return planner.add(plan_sum([*map(View.of, product.outputs)], target, planner.free()))


def _own_planner(*sides: Window) -> ProductPlanner | None:
    return next(filter(None, (getattr(side.base, "plan_product", None) for side in sides)), None)


def _dense_planner(metric: Metric | None, planner: Planner) -> ProductPlanner:
    return partial(plan_product, GpuGemmTiler if planner.workers.gpu else CpuGemmTiler, metric)


def _sparse_product(
    left: Window, right: Window, target: Target, metric: Metric | None, planner: Planner
) -> Stage:
    """Plan the cheapest way to multiply a sparse operand: over its entries as they are stored,
    after sorting them by rows, or densified for BLAS."""

    def as_stored(planner: Planner) -> Stage:
        return plan_product(SparseTiler, metric, left, right, target, planner.free())

    def after_sorting(planner: Planner) -> Stage:
        a, b = (by_rows(side, planner) for side in (left, right.T))
        return plan_product(SparseTiler, metric, a, b.T, target, planner.free())

    def densified(planner: Planner) -> Stage:
        stage = _dense_planner(metric, planner)(left, right, target, planner.free())
        return replace(
            stage, notes=[*stage.notes, "so many entries are stored that BLAS is faster"]
        )

    ways = [as_stored, *[after_sorting] * bool(planner.driver)]
    ways += [densified] * (terms(left, right) > left.shape[1] / 400)
    priced = {}
    for way in ways:
        with suppress(costs.NoRoomError):
            last = way(trial := planner.fork())
            priced[way] = seconds([*trial.stages[len(planner.stages) :], last])
    if not priced:
        raise costs.NoRoomError
    return min(priced, key=priced.__getitem__)(planner)


def by_rows(window: Window, planner: Planner) -> Window:
    """Return a sparse window stored by rows, and any other window unchanged."""
    return planner.by_rows(window) if isinstance(window.base, Sparse) else window


def _cheapest_layouts(
    left: Window, right: Window, target: Target, metric: Metric | None, planner: Planner
) -> list[Stage]:
    """Return the stages that copy any operands whose layout is too slow, and then the product's."""
    sides = dict.fromkeys(side.T if side.transposed else side for side in (left, right))
    own = {} if metric else {side: _own_planner(side) for side in sides}
    plan = next(filter(None, own.values()), _dense_planner(metric, planner))

    def attempt(copies: dict[Window, Stage]) -> list[Stage] | None:
        def staged(window: Window) -> Window:
            if (stored := window.T if window.transposed else window) not in copies:
                return window
            copy: Window = View.of(copies[stored].outputs[0])
            return copy.T if window.transposed else copy

        resources = planner.free(False, *copies.values())
        with suppress(costs.NoRoomError):
            return [*copies.values(), plan(staged(left), staged(right), target, resources)]
        return None

    direct, once = attempt({}), sum(costs.read_once(side)[0] for side in (left, right))
    if direct and (planner.driver is None or direct[0].cost.read <= 1.1 * once):
        return direct
    copies: dict[Window, Stage] = {}
    for window in (side for side in sides if not (own.get(side) or is_in_memory(side))):
        with suppress(costs.NoRoomError):
            copy = planner.staging(window, *copies.values())
            if not direct or copy.cost.seconds < seconds(direct) / 2:
                copies[window] = copy
    options = [direct]
    for wanted in list(cartesian_product((False, True), repeat=len(copies)))[1:]:
        options.append(
            attempt({w: copies[w] for w, take in zip(copies, wanted, strict=True) if take})
        )
    if not any(options):
        raise costs.NoRoomError
    return min(filter(None, options), key=seconds)
