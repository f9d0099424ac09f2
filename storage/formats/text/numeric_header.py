"""Whether a first row of numbers, such as 0,1,2 or name,2020,2021, is the header."""

import re
from collections.abc import Sequence
from itertools import pairwise

from tilerank.storage.formats.text.words import ROW_NAMES, label, unquoted

_USUAL_CORNERS = {"name", "sample", "gene", "label", "date", "time", "country", "wavelength"}


def is_header(
    cells: Sequence[bytes], below: Sequence[Sequence[bytes]], is_delimited: bool
) -> bool | None:
    """Whether the cells are the header of a table without row names, or None if unclear."""
    if (numbers := integers(cells)) != list(range(len(cells))):
        return False
    if len(cells) > 2 and are_fractions(below):
        return True
    is_mixed = len(cells) > 1 and any(b"." in cell for row in below for cell in row)
    is_open = are_fractions(below) or is_mixed or may_be_column_numbers(numbers, below[0])
    return None if is_delimited and is_open else False


def is_header_with_corner(
    corner: bytes,
    cells: Sequence[bytes],
    below: Sequence[Sequence[bytes]],
    is_named: bool,
    is_delimited: bool,
) -> bool | None:
    """Tell whether the cells are a header, or return None if that is unclear.

    `corner` is the row's first field, a word or empty. `is_named` says that text follows under it.
    """
    numbers, fractions, name = integers(cells), are_fractions(below), label(corner).lower()
    is_range, several = numbers == list(range(len(cells))), len(cells) > 1
    if not any(cells):
        return None
    if not unquoted(corner):
        if is_range or is_named:
            return True
        return None if _ascend(cells) or (numbers and fractions) else False
    if (name in ROW_NAMES and is_delimited) or (
        len(cells) > 2 - is_range and step(numbers) and fractions
    ):
        return True
    hints = (
        several and numbers and fractions,
        len(cells) > 2 - is_range and step(numbers) and not step(integers(below[0])),
        several and step(numbers) and 1800 < numbers[0] < 2200,
        len(cells) > 4 and _ascend(cells) and not _ascend(below[0]),
        is_delimited and name in _USUAL_CORNERS,
        [*cells] == [b"False", b"True"] and integers(below[0]),
    )
    return None if any(hints) else False


def may_be_column_numbers(first: Sequence[int], second: Sequence[bytes]) -> bool:
    """Whether integers might be the column numbers that pandas writes."""
    is_range = len(first) > 2 and list(first) == list(range(len(first)))
    return is_range and not step(integers(second))


def are_fractions(rows: Sequence[Sequence[bytes]]) -> bool:
    """Whether no number is written as an integer."""
    written = [cell for row in rows for cell in map(unquoted, row) if cell]
    return bool(written) and not any(re.fullmatch(rb"[-+]?\d+", cell) for cell in written)


def integers(cells: Sequence[bytes]) -> list[int]:
    """Return the cells as integers, or nothing unless all are integers without a plus sign."""
    bare = list(map(unquoted, cells))
    return list(map(int, bare)) if all(re.fullmatch(rb"-?\d{1,20}", x) for x in bare) else []


def step(numbers: Sequence[int]) -> int:
    """Return the difference between evenly spaced numbers, or 0 if they are uneven."""
    steps = {second - first for first, second in pairwise(numbers)}
    return steps.pop() if len(steps) == 1 else 0


def _ascend(cells: Sequence[bytes]) -> bool:
    try:
        numbers = [float(unquoted(cell).replace(b",", b".")) for cell in cells]
    except ValueError:
        return False
    return len(numbers) > 1 and all(first < second for first, second in pairwise(numbers))
