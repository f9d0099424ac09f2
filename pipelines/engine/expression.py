"""What a lazy matrix stands for: a view of a source, or of a product of two such expressions."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tilerank.buffers import DType, Shape
from tilerank.errors import ArgumentError
from tilerank.pipelines.product.metric import Metric
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View, Window
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.labels import label_memory, labels_of

Expression: TypeAlias = "View[Source | Product]"

_DEEPEST = 100


@dataclass(frozen=True, eq=False, repr=False)
class Product:
    left: Expression
    right: Expression
    dtype: DType
    rounded: bool
    """Whether the user named the dtype, so that a longer chain must not be reordered across it."""
    depth: int
    metric: Metric | None = None
    labelled: bool = False
    """Whether it takes the labels of the left operand's rows and the right one's columns."""

    @property
    def shape(self) -> Shape:
        return self.left.shape[0], self.right.shape[1]


def nesting(*operands: Expression) -> int:
    """The depth of their product."""
    depth = 1 + max(o.base.depth if isinstance(o.base, Product) else 0 for o in operands)
    if depth > _DEEPEST:
        raise ArgumentError(
            f"Lazy products nest at most {_DEEPEST} deep. Save or compute an intermediate result."
        )
    return depth


def halves(expression: Expression) -> tuple[Expression, Expression]:
    """The operands of a window of a product, cut down to what that window needs."""
    product = expression.base
    assert isinstance(product, Product)
    left, right = (
        product.left[as_slice(expression.rows), :],
        product.right[:, as_slice(expression.cols)],
    )
    return (right.T, left.T) if expression.transposed else (left, right)


def bases(expression: Expression) -> list[Source | Product]:
    """Every distinct source and product, each after its operands."""
    found: dict[Source | Product, None] = {}

    def visit(base: Source | Product) -> None:
        if base not in found:
            if isinstance(base, Product):
                visit(base.left.base)
                visit(base.right.base)
            found[base] = None

    visit(expression.base)
    return list(found)


def sources(expression: Expression) -> list[Source]:
    return [base for base in bases(expression) if isinstance(base, Source)]


def paths(expression: Expression) -> list[Place]:
    return [path for source in sources(expression) for path in source.paths + source.made_from]


def labels(expression: Expression, axis: int) -> Iterator[str] | None:
    window = _labelled(expression, axis)
    return labels_of(window, axis) if window else None


def labels_memory(expression: Expression, axis: int) -> int:
    window = _labelled(expression, axis)
    return label_memory(window, axis) if window else 0


def _labelled(expression: Expression, axis: int) -> Window | None:
    """The window of a source whose labels that axis has."""
    if isinstance(base := expression.base, Product):
        return _labelled(halves(expression)[axis], axis) if base.labelled else None
    return expression.over(base)


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def describe(view: Expression, names: Mapping[Source | Product, str | None]) -> tuple[object, ...]:
    return names[view.base], view.rows, view.cols, view.transposed


def fingerprint(expression: Expression, identities: Mapping[Source, str | None]) -> str | None:
    """Equal for two expressions only if they have the same value. None if that cannot be known."""
    if None in identities.values():
        return None
    names: dict[Source | Product, str | None] = {}
    for base in bases(expression):
        if isinstance(base, Product):
            operands = describe(base.left, names), describe(base.right, names)
            metric = [base.metric.name] if base.metric else []
            names[base] = digest(operands, base.dtype.name, base.rounded, *metric)
        else:
            names[base] = identities[base]
    return digest(describe(expression, names))
