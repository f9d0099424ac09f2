"""The base of every lazy operation. A new one subclasses it, and changes nothing in the engine."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from weakref import WeakValueDictionary

from tilerank.buffers import DType, Shape
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Target
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.node import Node, nodes
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window
from tilerank.storage.stores.labels import label_memory, labels_of


class _Key:
    """Equal operations share one, so comparing them never descends into their children."""


_KEYS: WeakValueDictionary[tuple[object, ...], _Key] = WeakValueDictionary()


class Operation(Node):
    """A subclass overrides `read` if it can be computed as it is read, and otherwise `write`."""

    is_heavy = False
    """Whether it has enough arithmetic to be worth starting a GPU."""
    seconds = 0.0
    """Nominal, for its own arithmetic on one entry."""
    named: tuple[Expression | None, Expression | None] = None, None
    """For each axis, what `names` gives for the operand whose labels it keeps."""

    def __init__(
        self, shape: Shape, dtype: DType, children: Sequence[Expression], *parameters: object
    ) -> None:
        """The `parameters` are all else that decides its values, as their `repr` shows."""
        self.shape, self.dtype, self.children = shape, dtype, tuple(children)
        self.parameters = ascii((type(self).__name__, dtype.name, parameters))
        self.key = _KEYS.setdefault((self.parameters, self.children), _Key())

    @property
    def heavy_seconds(self) -> float:
        """Nominal, for all of one that `is_heavy`. By default, to decompose its operands."""
        flops = sum(child.size * min(child.shape) for child in self.children)
        return self.seconds * prod(self.shape) or flops / rates.CORE_FLOPS

    def identity(self) -> str | None:
        return self.parameters

    def read(self, view: Expression, planner: Planner) -> Window:
        """A window that tasks can read, for a view of this operation that is not transposed."""
        return planner.store(view)

    def write(self, view: Expression, target: Target, planner: Planner) -> Window:
        """Add the stages that put a view of this operation into a target."""
        return planner.copy(planner.read(view), target)

    def nesting(self, child: Expression) -> int:
        """How much deeper planning recurses for a child. A product within a product counts 1."""
        return 6

    def names(self, axis: int) -> Expression | None:
        return self.named[axis]

    def matched(self) -> Iterable[tuple[Expression | None, Expression | None]]:
        """The `names` of operands' axes whose positions it pairs up."""
        return ()


def names(view: Expression, axis: int) -> Expression | None:
    """A window without columns whose rows have the labels of that axis, if it has any."""
    base, view = view.base, view.T if axis else view
    if not isinstance(base, Operation):
        return None if labels_of(view, 0) is None else view[:, :0]
    found = base.names(view.transposed)
    return found[as_slice(view.spans[0]), :] if found and view.shape[0] else None


def labels(view: Expression, axis: int) -> Iterator[str] | None:
    return labels_of(found, 0) if (found := names(view, axis)) else None


def labels_memory(view: Expression, axis: int) -> int:
    return label_memory(found, 0) if (found := names(view, axis)) else 0


def operations(*expressions: Expression) -> list[Operation]:
    return [node for node in nodes(expressions, Source) if isinstance(node, Operation)]
