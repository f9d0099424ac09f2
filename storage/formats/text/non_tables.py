"""Layouts that are not tables, and would lose numbers if they were read as one."""

import re
from collections.abc import Sequence

from tilerank.decoding import decoded
from tilerank.errors import FormatError
from tilerank.storage.formats.text.numeric_header import step
from tilerank.storage.formats.text.sample import Row
from tilerank.storage.formats.text.words import kind

_FIELDS = 12
"""The number of fields that are examined in a line."""
_GROUP = re.compile(rb"[\[({]([^\[\](){}]*)[\])}]?")
_OPENING = re.compile(rb"\s*(\w+\s*=\s*)?([\w.]+\()?[\[{][-+.,;\deE\s\[{]*")
"""The first line of an array that goes on in the next."""
_BRACKET_TOKEN = re.compile(rb"[\[({] [-+.\deE ]+")
_SVMLIGHT = re.compile(rb"[-+.,\de]*(( |^)(qid|\d+):[-+]?([.\d][-+.\deE]*|nan|inf))*")
_CLOCK = re.compile(rb"\d\d?:[0-5]\d(\.\d+)?")
_ATTACHED = re.compile(
    rb"""[-+]?\.?\d[-+.,\deE]*[,;|]["'A-Za-z\x80-\xff].*|["']?\w*[^\W\d]\w*["']?[,;][-+]?[.\d]+"""
)
"""A number with a word before or after it, such as 3,checked."""


class SvmlightError(FormatError):
    """The text is not a table but svmlight, which has a reader of its own."""


class TriangleError(FormatError):
    pass


def check_lines(lines: Sequence[bytes], delimiter: bytes | None, name: str) -> None:
    """Refuse svmlight, and rows in brackets."""
    rows = [line for line in lines if re.search(rb"\d", line)]
    if delimiter != b":" and (pairs := _svmlight_pairs(rows)):
        raise (FormatError if all(map(_CLOCK.fullmatch, pairs)) else SvmlightError)(
            f"{name} has the index:value pairs of svmlight (libsvm). To read it so, give it the "
            "suffix .svm and no options for tables. If the pairs are clock times, leave them out "
            "with columns= (--columns)."
        )
    rows = rows[len(rows) // 4 :][:40]  # Titles come first.
    is_open = bool(lines) and _OPENING.fullmatch(lines[0]) and not _is_token(lines)
    marks = [row[:2] for row in rows if _BRACKET_TOKEN.fullmatch(row)]
    tokens = sum(marks.count(mark) == 1 for mark in marks)  # A vocabulary has each only once.
    if is_open or 2 * (sum(_is_bracketed(row, delimiter) for row in rows) - tokens) > len(rows):
        raise FormatError(
            f"{name} has its numbers in brackets, as JSON, MATLAB and printed arrays do. Remove "
            "the brackets and put each row on one line, or load the values (JSON with json.loads) "
            "and save them with np.save."
        )


def check_not_triangular(rows: Sequence[Row], name: str) -> None:
    """Refuse rows that grow or shrink by one number each, under any title, size or header."""
    counts = [row.count for row in rows]
    values = [row.count - [*row.kinds.values()].count("word") for row in rows]
    for top in range(min(4, len(rows) - 2)):
        if step(counts[top:]) == step(values[top:]) in (1, -1):
            raise TriangleError(
                f"{name} holds a triangle, as PHYLIP writes distances, which takes no options for "
                "tables. Omit them, or save the full square matrix."
            )


def check_text(rows: Sequence[Row], columns: Sequence[int], name: str) -> None:
    """Refuse a column that seems to be text only because a word is joined to its numbers."""
    for column in columns:
        cells = list(filter(_ATTACHED.fullmatch, (row.cells.get(column, b"") for row in rows)))
        if 2 * len(cells) > len(rows):
            names = " If it names the rows, pass index=True (--index)." * (column == 0)
            raise FormatError(
                f"{name} is separated by spaces, but column {column + 1} joins a number to a word "
                f"with another separator ({decoded(cells[0][:40])!r}). Put a space in its place, "
                f"or leave the column out with columns= (--columns).{names}"
            )


def _svmlight_pairs(rows: Sequence[bytes]) -> list[bytes]:
    leading = [b" ".join(row.split()[:_FIELDS]) for row in rows]
    if not all(map(_SVMLIGHT.fullmatch, leading[len(rows) // 4 :])):
        return []
    leading = list(filter(_SVMLIGHT.fullmatch, leading))
    pairs = [field for row in leading for field in row.split()[1:] if b":" in field]
    is_ragged = len({row.count(b":") for row in leading}) > 1
    are_counted = any(re.search(rb" [01]:\S+ [12]:", row) for row in leading)
    indices = [[int(index) for index in re.findall(rb"(\d{1,18}):", row)] for row in leading]
    is_padded = any(re.search(rb"\b0\d", pair) for pair in pairs)
    ascend = not is_padded and all(len(row) > 1 and row == sorted(set(row)) for row in indices)
    are_times = all(map(_CLOCK.fullmatch, pairs)) and not (is_ragged or are_counted or ascend)
    return [] if are_times else pairs


def _is_token(lines: Sequence[bytes]) -> bool:
    """Whether the first line's bracket is a word of a vocabulary, like those under it."""
    return len(lines) > 1 and all(re.match(rb"[^\s\d]+ [^\]]*\d *$", line) for line in lines[:2])


def _is_bracketed(line: bytes, delimiter: bytes | None) -> bool:
    """Whether brackets hold all of a line's numbers, or several that a separator would divide."""
    line = re.sub(rb'"[^"]*":?', b" ", line)
    for group in _GROUP.finditer(line):
        parts = re.findall(rb"[^\s,;]+", group[1])[:_FIELDS]
        numbers = sum(kind(part) == "number" for part in parts)
        is_divided = len(group[1].split(delimiter)) > 1 and len(parts) > 1
        is_alone = group[0].strip(b"[]") == line.strip(b"[], ") and kind(group[0]) != "number"
        if (is_divided and numbers > 1) or (is_alone and numbers):
            return True
    return False
