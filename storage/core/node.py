"""Matrices that are made from windows of other matrices, and the one traversal of them."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, cast

from tilerank.buffers import DType, Shape


class Node(ABC):
    """A stored matrix, or one that is computed from its children."""

    shape: Shape
    dtype: DType
    name: str
    """The name that messages use for it."""
    key: Hashable
    """Equal for two nodes that are the same matrix, which reveals `A @ A.T`."""
    children: tuple[View[Node], ...] = ()
    symmetric: bool = False
    """Whether it equals its transpose by construction."""
    is_sparse: bool = False
    """Whether it can be read as a list of entries, with zeros everywhere else."""

    @abstractmethod
    def identity(self) -> str | None:
        """A string that changes when its content does for any reason but its children's.

        It is None if there can be none. Raises `InputChangedError` if this object no longer
        describes what is stored.
        """

    def with_children(self, children: Iterable[View[Node]]) -> Self:
        """Return a copy of this node that reads from other copies of the same children."""
        twin = copy.copy(self)
        twin.children = tuple(children)
        return twin

    def needs(self, rows: slice, cols: slice) -> Iterable[View[Node]]:
        """Return windows of the children that cover all that these rows and columns depend on."""
        return self.children

    def labels(self, axis: int) -> Iterator[str] | None:
        """The names of the rows or columns, if it has any. They are read as they are asked for."""
        return None

    def label_memory(self, axis: int) -> int:
        """Return the bytes of memory that reading the labels of an axis takes."""
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Base = TypeVar("Base", bound=Node, covariant=True)
Other = TypeVar("Other", bound=Node)
Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True)
class View(Generic[Base]):
    """`base[rows, cols]`, then transposed if `transposed`."""

    base: Base
    rows: range
    cols: range
    transposed: bool = False

    @staticmethod
    def of(base: Other) -> View[Other]:
        return View(base, range(base.shape[0]), range(base.shape[1]))

    @property
    def spans(self) -> tuple[range, range]:
        """The base's indices along this view's first and second axis."""
        return (self.cols, self.rows) if self.transposed else (self.rows, self.cols)

    @property
    def shape(self) -> Shape:
        return self.orient((len(self.rows), len(self.cols)))

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.cols)

    @property
    def is_symmetric(self) -> bool:
        return self.base.symmetric and self.rows == self.cols

    @property
    def T(self) -> View[Base]:
        return View(self.base, self.rows, self.cols, not self.transposed)

    def orient(self, pair: Shape) -> Shape:
        """Turn a pair along the base's axes into one along this view's, or back."""
        return (pair[1], pair[0]) if self.transposed else pair

    def over(self, base: Other) -> View[Other]:
        """The same window of another base of the same shape."""
        return View(base, self.rows, self.cols, self.transposed)

    def __getitem__(self, window: tuple[slice, slice]) -> View[Base]:
        rows, cols = window[::-1] if self.transposed else window
        return View(self.base, self.rows[rows], self.cols[cols], self.transposed)


def postorder(roots: Iterable[Item], below: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """List each distinct item after those below it. It does not recurse, so any depth will do."""
    found: dict[Item, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        item, is_ready = pending.pop()
        if is_ready:
            found[item] = None
        elif item not in found:
            pending += [(item, True), *[(child, False) for child in below(item)][::-1]]
    return list(found)


def nodes(views: Iterable[View[Node]], stop: type | None = None) -> list[Node]:
    """The nodes under the views, each after its children, and none below a node of type `stop`."""

    def below(node: Node) -> list[Node]:
        return [] if stop and isinstance(node, stop) else [child.base for child in node.children]

    return postorder((view.base for view in views), below)


def substituted(view: View[Other], others: Mapping[Other, Other]) -> View[Other]:
    """The view with `others` in place of the nodes that they stand for, at any depth."""
    done: dict[Any, Any] = {}
    for node in nodes([view]):
        children = [child.over(done[child.base]) for child in node.children]
        own = node.with_children(children) if children else node
        done[node] = others.get(cast(Other, node), own)
    return view.over(done[view.base])
