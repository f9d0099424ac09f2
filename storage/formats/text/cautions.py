"""Warnings about what is read as data, and may not be meant so. Each names its remedy."""

import re
from collections.abc import Iterator, Sequence

from tilerank.storage.formats.reading import listed
from tilerank.storage.formats.text.heading import Heading
from tilerank.storage.formats.text.numeric_header import integers
from tilerank.storage.formats.text.sample import Row
from tilerank.storage.formats.text.words import kind

IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?id|id[ _.-].*)|.*[a-z]I[dD]")
_TOTAL = re.compile(
    rb'[\s,;|"*]*((?i:(?:grand )?totals?|sum|summe|gesamt)|All)\b'
    rb'(?: \([^)]*\))?[ :"*]*(?:[,;|\t]|(?<= )[-+.\d])'
)


def about_columns(heading: Heading, columns: Sequence[int], index: int | None) -> Iterator[str]:
    """Warn of identifiers, and of columns that begin empty, among those that were not asked for."""
    names = {column: name for column, name in heading.names.items() if column in columns}
    if heading.reading.index is False:
        names.pop(heading.margin, None)
    elif index is None and heading.margin in names and heading.is_empty(heading.margin):
        yield (
            f"The column {names[heading.margin]!r} begins empty, and is read as missing values. "
            "If it is for row names, pass index=True (--index)."
        )
    if blank := [heading.names[c] for c in sorted(heading.blank) if c != index]:
        yield (
            f"A column that begins empty and is headed like text is left out: {listed(blank, 5)}. "
            "If it has numbers further down, name it with the others in columns= (--columns)."
        )
    found = [n for c, n in names.items() if IDENTIFIER.fullmatch(n) and _is_distinct(heading, c)]
    if found:
        yield about_identifiers(found, index is not None)


def about_identifiers(names: Sequence[str], has_index: bool) -> str:
    remedy = "name the other columns in columns= (--columns)"
    if not has_index and len(names) == 1:
        remedy = f"pass index={names[0]!r} (--index-column), or {remedy}"
    return (
        f"The integers in {listed(names, 5)} may be identifiers, and are read as data. To leave "
        f"them out, {remedy}."
    )


def about_comments(line: int, total: int) -> str:
    others = f", like {total - 1:,} more," * (total > 1)
    return (
        f"Line {line}{others} is passed over as a comment, but may be a name and a row of missing "
        "values. If it is a row, write NA in its cells; if not, remove the separators after it."
    )


def about_spaces(rows: Sequence[Row]) -> Iterator[str]:
    """Warn of rows like 1 200,3, unless every number has a decimal comma."""
    lines = [b" ".join(row.cells.values()).split(b",") for row in rows]
    if len({len(fields) for fields in lines}) > 1 or len(lines[0]) == 1:
        return
    is_bare = any(b"," not in cell for row in rows for cell in row.cells.values())
    if is_bare and all(kind(field) == "number" for fields in lines for field in fields):
        yield (
            "Its spaces are read as separators and its commas as decimal marks, but in rows like "
            "1 200,3 the space may group thousands. Pass delimiter=',' (--delimiter ,) for "
            "thousands, or delimiter='space' (--delimiter space) for columns."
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
