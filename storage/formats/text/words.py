"""One field at a time: what it is, and its value or its name."""

import math
import re
from typing import Literal

from tilerank.decoding import decoded

Kind = Literal["number", "missing", "odd", "word"]
"""An odd field is meant as a value, but is none: it must be reported, and never taken for text."""

ROW_NAMES = {"", "#", "id", "idx", "index", "rownames", "rowname", "row.names", "unnamed: 0"}
"""Headings of a first column that holds no data."""
SWAPPED = bytes.maketrans(b",.", b".,")

_LONGEST = 2000
_MISSING = {"", "na", "n/a", "#n/a", "#na", "#nv", "<na>", "null", "none", "missing"}
_SPECIAL = {"true": 1.0, "false": 0.0, "1.#inf": math.inf, "-1.#inf": -math.inf}
_SPECIAL |= dict.fromkeys(("1.#qnan", "-1.#qnan", "1.#ind", "-1.#ind", "-nan(ind)"), math.nan)
_UNSIGNED = r"(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[ed][-+]?\d+)?|inf(?:inity)?|nan)"
_REAL = re.compile(rf"[-+]?{_UNSIGNED}", re.A)
_COMPLEX = re.compile(
    rf"\(?([-+]?{_UNSIGNED}(?=[-+]))?(?:\+(?=-))?([-+]?{_UNSIGNED})[ij]\)?"
    rf"|\(([-+]?{_UNSIGNED}),([-+]?{_UNSIGNED})\)",
    re.A,
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, '’\xa0\u202f])\d{3}(\1\d{3})*(\.\d*)?", re.A)
_BARE_EXPONENT = re.compile(r"([-+]?\d?\.\d+)([-+]\d{3})", re.A)
"""Fortran drops the letter to make room for a third digit."""
_ODD = re.compile(
    r"[-+(]?[$€£¥]? ?[-+]?\d[\d.,]* ?[%$€£)]?|[-?.]{1,2}|[*#]+|#\S+[!?]|[(,)]|\d+\*[-+.\d]\S*"
)
_SEVERAL = re.compile(rf"[-+]?{_UNSIGNED}([ \t,;|]+[-+]?{_UNSIGNED})+[ ,;|]*", re.A)
_GLUED = re.compile(r"[-+]?\d*\.\d+([ed][-+]?\d+)?[-+]\d*\.\d[-+.\ded]*")
"""Fields of fixed width that touch."""
_DOTTED = re.compile(r"\d+\.\d\d?\.\d+(\.\d+)?")
"""A date, a version or an address."""
_DAMAGED = re.compile(r"\0|(?=.*\0)(?=.*\d)[-+.,\ded \0]+")
"""Matches a number that a zero byte has damaged."""
_FORMULA = re.compile(r"\s*[-=+@]|['\t\r]")


def value(field: bytes) -> int | float | complex | None:
    """Parse a field whose decimal mark is a point. Return NaN if missing, None if not a number."""
    if len(field) > _LONGEST:
        return None
    word = _tidied(field)
    if word in _MISSING or word in _SPECIAL:
        return _SPECIAL.get(word, math.nan)
    if grouped := _GROUPED.fullmatch(word):
        word = word.replace(grouped[1], "")
    elif bare := _BARE_EXPONENT.fullmatch(word):
        word = "e".join(bare.groups())
    if _REAL.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() else float(word.replace("d", "e"))
    if parts := _COMPLEX.fullmatch(re.sub(r" ?([-+,]) ?", r"\1", word)):
        pair = parts.group(1, 2) if parts[2] else parts.group(3, 4)
        return complex(*(float((part or "0").replace("d", "e")) for part in pair))
    return None


def kind(field: bytes) -> Kind:
    """Classify a field, accepting either decimal mark."""
    word = _tidied(field[: _LONGEST + 1])
    if word in _MISSING:
        return "missing"
    if _REAL.fullmatch(word) or value(field) is not None:
        return "number"
    if word[-1] != "," and value(field.translate(SWAPPED)) is not None:
        return "number"
    is_odd = _ODD.fullmatch(word) or _GLUED.fullmatch(word)
    is_odd = is_odd or _DAMAGED.fullmatch(word)
    is_odd = is_odd or _SEVERAL.fullmatch(word[:60].rstrip("e+-"))
    return "odd" if is_odd and not _DOTTED.fullmatch(word) else "word"


def _tidied(field: bytes) -> str:
    return decoded(field).strip(" \t\xa0\ufeff").lower().replace("−", "-")


def is_fraction(field: bytes) -> bool:
    """Whether a field seems to have a decimal comma, which would explain quotes around it."""
    return b"," in field and kind(field) != "word"


def is_quoted(field: bytes) -> bool:
    return len(field) > 1 and field[0] == field[-1] == ord('"')


def unquoted(field: bytes) -> bytes:
    return field[1:-1].replace(b'""', b'"') if is_quoted(field) else field


def label(field: bytes) -> str:
    """Return the label in a field, without the quotes and the escape that `written` adds."""
    text = decoded(unquoted(field))
    is_escaped = is_quoted(field) and text[:1] == "'"
    return text[1:] if is_escaped and _needs_escape(text[1:], True) else text


def written(text: str, heads_data: bool = False) -> bytes:
    """Quote a label. An apostrophe goes first if a spreadsheet would take it for a formula, or a
    reader for a number with a decimal comma or for the heading of row names."""
    text = "'" * _needs_escape(text, heads_data) + text.replace("\0", " ")
    return b'"' + text.replace('"', '""').encode(errors="replace") + b'"'


def _needs_escape(text: str, heads_data: bool) -> bool:
    is_misread = bool(_FORMULA.match(text)) or is_fraction(text.encode(errors="replace"))
    return is_misread or (heads_data and text.lower() in ROW_NAMES)
