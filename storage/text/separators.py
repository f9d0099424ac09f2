"""Which character separates the fields, from the first lines."""

import re
from collections.abc import Sequence

from tilerank.errors import FormatError
from tilerank.storage.text.words import kind, unquoted

_CANDIDATES = b"\t", b";", b"|", b","
_FIELDS = 12
"""Of a line, at either end."""


def sniffed(lines: Sequence[bytes], decimal: str | None, name: str) -> bytes | None:
    """The one that leaves the most digits as numbers. None, for spaces, is the last resort."""
    rows = [line for line in lines if re.search(rb"(?<!\w)\d", line)] or list(lines)
    rows = [row for row in rows if row.count(b'"') % 2 == 0] or rows  # Not halves of a field.
    rows = rows[len(rows) // 4 :][:40]  # Titles come first.
    scores = {}
    for mark in _CANDIDATES:
        if mark == b"," and decimal == "," and not any(b'"' in row for row in rows):
            continue
        found = [_score(row, mark) for row in rows]
        if 2 * sum(score > 0 for score in found) >= len(rows):
            scores[mark] = sum(found)
    best = max(scores, key=scores.__getitem__, default=None)
    if best == b"," and decimal is None:
        _check_not_decimal(lines, name)
    return best


def _score(row: bytes, mark: bytes) -> int:
    escaped = re.escape(mark)
    fields = re.findall(rb'(?:^|%s)( *"[^"]*" *(?=%s|$)|[^%s]*)' % ((escaped,) * 3), row)
    fields = row.split(mark) if b'"' not in row else fields
    if len(fields) < 2:
        return 0
    fields = [unquoted(field.strip()) for field in fields[:_FIELDS] + fields[_FIELDS:][-_FIELDS:]]
    for field in fields:
        parts = field.split(maxsplit=2)[:2]
        are_several = len(parts) == 2 and all(kind(part) == "number" for part in parts)
        if are_several and not (kind(field) == "number" and (mark == b";" or b"i" in field)):
            return 0
    kinds = list(map(kind, fields))
    numbers = sum(len(f) for f, found in zip(fields, kinds, strict=True) if found == "number")
    return numbers or int({*kinds[1:]} == {"missing"})


def _check_not_decimal(lines: Sequence[bytes], name: str) -> None:
    """Pairs of integers are two columns, unless something is odd about them as integers."""
    is_number = [bool(re.fullmatch(rb"\s*-?\d+(,\d+([eE][-+]?\d+)?)?\s*", x)) for x in lines]
    if not all(is_number[1:]) or (b"," in lines[0] and not is_number[0]):
        return
    if any(re.search(rb",0\d|-0,|,\d+[eE]", line) or b"," not in line for line in lines):
        raise FormatError(
            f"{name} may be one column with decimal commas, or two columns. Pass decimal=',' "
            "(--decimal ,) or delimiter=',' (--delimiter ,)."
        )
