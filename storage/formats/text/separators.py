"""Which character separates the fields, from the first lines."""

import re
from collections.abc import Sequence
from itertools import chain

from tilerank.decoding import decoded
from tilerank.errors import FormatError
from tilerank.storage.formats.text.words import kind, unquoted

_CANDIDATES = b"\t", b";", b"|", b","
_FIELDS = 12
"""How many fields are examined at each end of a line."""


def sniffed(lines: Sequence[bytes], decimal: str | None, name: str) -> bytes | None:
    """Choose the separator that leaves the most digits in numbers, or else None for spaces."""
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
    if best in (b"\t", b",") and _are_spaced(lines, rows, best, name):
        return None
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
    kinds = list(map(kind, fields))
    if any(_are_several(field) and kind(field) != "number" for field in fields):
        return 0
    numbers = sum(len(f) for f, found in zip(fields, kinds, strict=True) if found == "number")
    return numbers or int({*kinds[1:]} == {"missing"})


def _are_several(field: bytes) -> bool:
    """Whether spaces would divide the field into numbers."""
    parts = field.split(maxsplit=2)[:2]
    is_complex = b"i" in field and kind(field) == "number"
    return len(parts) == 2 and all(kind(part) == "number" for part in parts) and not is_complex


def _are_spaced(lines: Sequence[bytes], rows: Sequence[bytes], mark: bytes, name: str) -> bool:
    """Whether the spaces in fields like 1 200 separate columns, and do not group thousands."""
    rows = [row.strip() for row in rows]
    leading = [row.split(mark)[:_FIELDS] for row in rows]
    several = [list(filter(_are_several, fields)) for fields in leading]
    if 2 * sum(map(bool, several)) <= len(rows):
        return False
    shapes = set(map(_counts, leading))
    for line in lines:  # A header may fit the separator and not the spaces.
        count, spaced = _counts(names := line.split(mark)[:_FIELDS])
        fits = count > 1 and all(count == n and spaced != m for n, m in shapes)
        if fits and b", " not in line and kind(names[-1].strip()) == "word":
            return False
    if mark == b",":  # It may be the decimal mark.
        parts = (part for row in rows for part in row.split()[:_FIELDS] if mark in part)
        return all(kind(part) == "number" for part in parts)
    if any(mark not in row for row in rows) or any(kind(f) != "number" for f in chain(*several)):
        return True
    if len(shapes) > 1:
        return False
    raise FormatError(
        f"{name} has fields like {decoded(several[0][0].strip())!r} between tabs, where the space "
        "may group thousands or separate two columns. Pass delimiter='tab' (--delimiter tab) for "
        "thousands, or delimiter='space' (--delimiter space) for columns."
    )


def _counts(fields: Sequence[bytes]) -> tuple[int, int]:
    """The number of fields, and the number that there would be if spaces separated them too."""
    return len(fields), len(b" ".join(fields).split())


def _check_not_decimal(lines: Sequence[bytes], name: str) -> None:
    """Refuse lines like 1,05, which may be one column with a decimal comma or two columns."""
    is_number = [bool(re.fullmatch(rb"\s*-?\d+(,\d+([eE][-+]?\d+)?)?\s*", x)) for x in lines]
    if not all(is_number[1:]) or (b"," in lines[0] and not is_number[0]):
        return
    if any(re.search(rb",0\d|-0,|,\d+[eE]", line) or b"," not in line for line in lines):
        raise FormatError(
            f"{name} may be one column with decimal commas, or two columns. Pass decimal=',' "
            "(--decimal ,) or delimiter=',' (--delimiter ,)."
        )
