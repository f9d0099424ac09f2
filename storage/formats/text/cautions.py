"""Warnings about what is read as data, and may not be meant so. Each names its remedy."""

import re
from collections.abc import Iterator, Sequence

from tilerank.storage.formats.reading import listed
from tilerank.storage.formats.text.heading import Heading
from tilerank.storage.formats.text.numeric_header import integers

_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?id|id[ _.-].*)|.*[a-z]I[dD]")
_TOTAL = re.compile(
    rb'[\s,;|"*]*((?i:(?:grand )?totals?|sum|summe|gesamt)|All)\b'
    rb'(?: \([^)]*\))?[ :"*]*(?:[,;|\t]|(?<= )[-+.\d])'
)


def about_columns(heading: Heading, columns: Sequence[int], index: int | None) -> Iterator[str]:
    """Warn of identifiers, and of an empty first column, among those that were not asked for."""
    names = {column: name for column, name in heading.names.items() if column in columns}
    if heading.reading.index is False:
        names.pop(heading.margin, None)
    elif index is None and heading.margin in names and heading.is_empty(heading.margin):
        yield (
            f"The column {names[heading.margin]!r} begins empty, and is read as missing values. "
            "If it is for row names, pass index=True (--index)."
        )
    found = [
        name
        for c, name in names.items()
        if _IDENTIFIER.fullmatch(name) and _is_distinct(heading, c)
    ]
    if found:
        remedy = "name the other columns in columns= (--columns)"
        if index is None and len(found) == 1:
            remedy = f"pass index={found[0]!r} (--index-column), or {remedy}"
        yield (
            f"The distinct integers in {listed(found, 5)} may be identifiers, and are read as "
            f"data. To leave them out, {remedy}."
        )


def about_total(last: bytes, is_vocabulary: bool) -> Iterator[str]:
    """Warn of a last row that is named like a total. A vocabulary may end in such a word."""
    if (found := _TOTAL.match(last)) and not (is_vocabulary and found[1].islower()):
        yield (
            f"The last row is named {found[1].decode()!r}, and is read as data. To leave it out, "
            "pass skip_footer=1 (--skip-footer 1)."
        )


def about_thousands(column: int, delimiter: bytes | None, has_fractions: bool) -> str:
    """`has_fractions` says that other columns do use the point as their decimal mark."""
    remedy = "pass decimal=',' (--decimal ,)"
    if has_fractions:
        remedy = (
            "remove them, since other columns have fractions and decimal= (--decimal) is for all"
        )
    elif delimiter == b",":
        remedy += " and delimiter=',' (--delimiter ,)"
    return (
        f"Column {column + 1} has whole numbers beside ones like 1.200, which are read as "
        f"fractions. If the points mark thousands, {remedy}."
    )


def _is_distinct(heading: Heading, column: int) -> bool:
    """Whether a column's first rows are distinct integers."""
    cells = [row.cells.get(column, b"") for row in heading.rows]
    numbers = integers(list(filter(None, cells)))
    return len(set(numbers)) == len(numbers) > 1
