"""Operands are matched by position. Where their labels disagree with that, the user is told."""

import re
from collections.abc import Iterator

from tilerank.pipelines.engine.expression import Expression, Product, bases, halves
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window
from tilerank.storage.stores.labels import label_memory, labels_of

_NUMBERED = re.compile(r"[VX]?(\d{1,18})")
"""What pandas and R call the rows and columns that have no names."""


def comparing_memory(expression: Expression) -> int:
    pairs = _matched(expression)
    return max((label_memory(left, 1) + label_memory(right, 0) for left, right in pairs), default=0)


def disagreements(expression: Expression) -> Iterator[str]:
    """A warning for each product whose operands name its inner dimension differently."""
    for left, right in _matched(expression):
        pairs = zip(labels_of(left, 1) or (), labels_of(right, 0) or (), strict=False)
        if found := _first_difference(pairs):
            position, ours, theirs = found
            yield (
                f"The labels disagree: at position {position + 1:,}, {left.base.name} has "
                f"{ours[:60]!r} and {right.base.name} has {theirs[:60]!r}. Values are matched by "
                "position, not by name, so reorder one operand if the names matter."
            )


def _matched(expression: Expression) -> list[tuple[Window, Window]]:
    """The windows whose columns and rows meet in a product, where both have labels."""
    products = (base for base in bases(expression) if isinstance(base, Product))
    pairs = {(_outer(product.left, 1), _outer(product.right, 0)): None for product in products}
    return [
        (left, right)
        for left, right in pairs
        if left[:0, :] != right.T[:0, :]
        and labels_of(left, 1) is not None
        and labels_of(right, 0) is not None
    ]


def _outer(expression: Expression, axis: int) -> Window:
    """The factor that gives a product its rows, or its columns."""
    while not isinstance(base := expression.base, Source):
        expression = halves(expression)[axis]
    return expression.over(base)


def _first_difference(pairs: Iterator[tuple[str, str]]) -> tuple[int, str, str] | None:
    """Labels that only count are no names, so they disagree only with other numbers."""
    found, counts = None, [True, True]
    for position, pair in enumerate(pairs):
        for side in (0, 1):
            number = counts[side] and _NUMBERED.fullmatch(pair[side])
            counts[side] = bool(number and int(number[1]) - position in (0, 1))
        if found is None and pair[0] != pair[1]:
            found = position, *pair
        if found and not any(counts):
            return found
    is_shuffled = found and not all(counts) and all(map(_NUMBERED.fullmatch, found[1:]))
    return found if is_shuffled else None
