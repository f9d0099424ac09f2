"""What a user may say about a file, where its content does not say it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, TypedDict

from tilerank.errors import ArgumentError, DoesNotFitError, FormatError, ShapeError

Meter = Callable[[str, float, float, str], AbstractContextManager[Callable[[float], None]]]
"""Opens a progress bar from a name, a total, the part done and a unit, and gives its update."""

_DELIMITERS = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_IN_PYTHON = re.compile(r" In Python, that is an option of tr\.open: .* in place of the path\.")


class ReadOptions(TypedDict, total=False):
    """
    delimiter
        What separates the fields of a text: a character, "tab" or "space". This and the options
        below override what is detected.
    decimal
        The decimal mark of a text: "." or ",".
    header
        Whether a row names the columns.
    index
        Whether the first column names the rows, or the name of the column that does.
    columns
        The columns of a table to read: a list of names or of positions from 0, or a string such as
        "lat,5-7", whose numbers count from 1.
    skip
        The lines to pass over at the top of a text.
    skip_footer
        The rows to leave out at its end.
    empty_rows
        "keep" to read rows of empty cells as NaN, or "skip".
    encoding
        The encoding of a text that is neither UTF nor Windows-1252.
    decode
        False gives the values of netCDF and Zarr as they are stored, without their CF attributes.
    flatten
        Whether an array of more than two dimensions is read as its first axis by all the others.
    shape
        The shape of raw binary, which also needs `dtype`.
    order
        Its order: "C" for rows, which is the default, or "F" for columns.
    offset
        The byte at which it starts.
    """

    delimiter: str | None
    decimal: str | None
    header: bool | None
    index: bool | str | None
    columns: str | Sequence[str | int] | None
    skip: int | None
    skip_footer: int | None
    empty_rows: Literal["keep", "skip"] | None
    encoding: str | None
    decode: bool | None
    flatten: bool | None
    shape: Sequence[int] | None
    order: Literal["C", "F"] | None
    offset: int | None


@dataclass(frozen=True)
class Reading:
    """The checked options for reading a file. None leaves a choice to the file's content."""

    key: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    index: bool | str | None = None
    columns: str | tuple[str | int, ...] | None = None
    skip: int | None = None
    skip_footer: int | None = None
    empty_rows: str | None = None
    encoding: str | None = None
    decode: bool = True
    flatten: bool = False
    shape: tuple[int, ...] | None = None
    dtype: Any = None
    order: str | None = None
    offset: int | None = None
    meter: Meter = field(default=lambda *_: nullcontext(lambda amount: None), compare=False)

    @staticmethod
    def parse(key: str | None, dtype: Any, meter: Meter, options: ReadOptions) -> Reading:
        given: dict[str, Any] = {n: value for n, value in options.items() if value is not None}
        for name, value in given.items():
            if name not in _CHECKS:
                raise ArgumentError(f"There is no option {name!r}. Use {', '.join(_CHECKS)}.")
            if isinstance(value, str) and name == "delimiter":
                value = _DELIMITERS.get(value.lower(), value)
            elif isinstance(value, Iterable) and not isinstance(value, str):
                value = tuple(value)
            if not _CHECKS[name][0](value):
                raise ArgumentError(f"{name}={value!r} cannot be used. Give {_CHECKS[name][1]}.")
            given[name] = value
        is_raw = dtype is not None or given.keys() & {"shape", "order", "offset"}
        if is_raw and (dtype is None or "shape" not in given):
            raise ArgumentError(
                "Raw binary takes both shape= and dtype= (--shape, --dtype), and no other file "
                "takes them. To change a matrix's dtype, use convert."
            )
        return Reading(key, dtype=dtype, meter=meter, **given)

    def positions(self, names: Sequence[str], width: int, name: str) -> list[int] | None:
        """Return the positions of the columns that were asked for, or None if all are wanted.

        A string is a name, or a number or range that counts from 1. An integer counts from 0.
        """
        if (asked := self.columns) is None:
            return None
        if isinstance(asked, str):
            asked = (asked,) if asked in names else tuple(map(str.strip, asked.split(",")))
        places = {label: position for position, label in reversed(list(enumerate(names)))}
        found: list[int] = []
        for item in asked:
            span = range(0)
            if not isinstance(item, str):
                span = range(item + width * (item < 0), width + 1)[:1]
            elif item in places:
                span = range(places[item], places[item] + 1)
            elif len(item) < 20 and item.replace("-", "", 1).isdecimal():
                first, dash, last = item.partition("-")
                span = range(int(first or 1) - 1, int(last or (width if dash else first)))
            if not span or span[0] < 0 or span[-1] >= width:
                known = f"Its columns: {listed(names)}." if names else f"It has {width:,}."
                raise ArgumentError(
                    f"{name} has no column {item!r}. {known} Give names, or numbers and ranges "
                    "such as '2,5-7', which count from 1."
                )
            found += span
        return found


def with_advice_to_open(message: str) -> str:
    """If a message names an option for reading, add that in Python `tr.open` takes it."""
    named = re.search(rf"\b(key|{'|'.join(_CHECKS)})=.*\(--", message)
    if not named or _IN_PYTHON.search(message):
        return message
    return (
        f"{message.rstrip('.')}. In Python, that is an option of tr.open: use tr.open(path, "
        f"{named[1]}=...) in place of the path."
    )


def without_advice_to_open(message: str) -> str:
    return _IN_PYTHON.sub("", message)


@contextmanager
def advising_open() -> Iterator[None]:
    try:
        yield
    except (FormatError, ArgumentError, DoesNotFitError, ShapeError) as error:
        error.args = (with_advice_to_open(str(error)),)
        raise


def listed(names: Sequence[str], most: int = 20) -> str:
    shown = (name[:60] if name.isprintable() else ascii(name[:60]) for name in names[:most])
    return ", ".join(shown) + ", ..." * (len(names) > most) or "none"


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_encoding(value: Any) -> bool:
    try:
        return codecs.lookup(value)._is_text_encoding
    except (LookupError, TypeError, ValueError):
        return False


def _are_columns(value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,) * isinstance(value, str)
    return bool(items) and all(
        isinstance(x, str | Integral) and not isinstance(x, bool) for x in items
    )


_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "delimiter": (lambda v: v in list(" \t,;|:~^&@$/\\\x01\x1f"), "one character, such as ';'"),
    "decimal": (lambda v: v in (".", ","), "'.' or ','"),
    "header": (lambda v: isinstance(v, bool), "True or False, and skip= for lines above it"),
    "index": (lambda v: isinstance(v, bool | str), "True, False or a column's name"),
    "columns": (_are_columns, "a list of names or positions, or a string such as 'lat,5-7'"),
    "skip": (_is_count, "a number of lines"),
    "skip_footer": (_is_count, "a number of rows"),
    "empty_rows": (lambda v: v in ("keep", "skip"), "'keep' or 'skip'"),
    "encoding": (_is_encoding, "a name such as 'cp1251'"),
    "decode": (lambda v: isinstance(v, bool), "True or False"),
    "flatten": (lambda v: isinstance(v, bool), "True or False"),
    "shape": (lambda v: isinstance(v, tuple) and all(map(_is_count, v)), "(rows, columns)"),
    "order": (lambda v: v in ("C", "F"), "'C' or 'F'"),
    "offset": (_is_count, "a number of bytes"),
}
