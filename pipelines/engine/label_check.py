"""Operands are matched by position. Where their labels disagree with that, the user is told."""

import re
from collections.abc import Iterator, Sequence
from itertools import starmap

from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import operations
from tilerank.storage.stores.labels import label_memory, labels_of

_NUMBERED = re.compile(r"[VX]?(\d{1,18})")
"""What pandas and R call the rows and columns that have no names."""


def comparing_memory(*expressions: Expression) -> int:
    pairs = _matched(expressions)
    return max((label_memory(left, 0) + label_memory(right, 0) for left, right in pairs), default=0)


def disagreements(*expressions: Expression) -> Iterator[str]:
    """A warning for each pair of operands that name the same positions differently."""
    return filter(None, starmap(disagreement, _matched(expressions)))


def disagreement(left: Expression, right: Expression) -> str:
    """The warning for the labels of these two's rows, if they deserve one."""
    pairs = zip(labels_of(left, 0) or (), labels_of(right, 0) or (), strict=False)
    if not (found := _first_difference(pairs)):
        return ""
    position, ours, theirs = found
    return (
        f"The labels disagree: at position {position + 1:,}, {left.base.name} has "
        f"{ours[:60]!r} and {right.base.name} has {theirs[:60]!r}. Values are matched by "
        "position, not by name, so reorder one operand if the names matter."
    )


def _matched(expressions: Sequence[Expression]) -> list[tuple[Expression, Expression]]:
    pairs = {pair: None for operation in operations(*expressions) for pair in operation.matched()}
    return [(left, right) for left, right in pairs if left and right and left != right]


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
