"""Several results from one job. Elementwise ones of the same shape come from one stage."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from tilerank.buffers import Array
from tilerank.pipelines.algebra.elementwise import Elementwise, Region
from tilerank.pipelines.algebra.fused import fields, record
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.results import allocated, stream
from tilerank.pipelines.engine.runner import Filling
from tilerank.storage.core.node import View
from tilerank.storage.core.view import Window

_MOST = 16


class _Records(Operation):
    """A matrix of records, with a field for each operand. It is only ever read whole."""

    name = "several results"

    def __init__(self, operands: Sequence[Expression]) -> None:
        super().__init__(operands[0].shape, record([each.dtype for each in operands]), operands)

    def read(self, view: Expression, planner: Planner) -> Window:
        return View.of(Region(self.children, planner, [self]).fused())


def computed_together(expressions: Sequence[Expression], options: Options) -> list[Array]:
    arrays, groups = [*map(allocated, expressions)], defaultdict[object, list[int]](list)
    for number, each in enumerate(expressions):
        key = (each.shape, number // _MOST) if isinstance(each.base, Elementwise) else number
        groups[key].append(number)

    def deliver(numbers: list[int], top: int, left: int, block: Array) -> None:
        for number, values in zip(numbers, fields(block), strict=True):
            Filling(arrays[number])(top, left, values)

    def joined(numbers: list[int]) -> Expression:
        parts = [expressions[number] for number in numbers]
        return View.of(_Records(parts)) if len(parts) > 1 else parts[0]

    stream([(joined(numbers), partial(deliver, numbers)) for numbers in groups.values()], options)
    return arrays
