"""Quotes and comments. They are masked, so that the later steps see only lines and separators."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array
from tilerank.storage.formats.text.words import kind, unquoted

QUOTE = 0x7F
"""The byte that replaces a quotation mark which opens or closes a field."""

_MARK = re.compile(rb'["#%]')
_LINE_END = re.compile(rb"[\r\n]")
_VALUE = re.compile(rb"#(N/?[AV]\b|[A-Z/0\x80-\xff]+[!?]|#+[,;\t][-\d]|INF|IND|[QS]NAN)")
"""A spreadsheet's #N/A or #DIV/0!, and the 1.#INF of old C libraries."""
_NUMBERED = re.compile(rb"[#%]\d+ *")
"""A row's name such as #3, unlike a remark that a spreadsheet has padded with empty cells."""
_REMARK = re.compile(rb"[#%][^\r\n]*")
_FENCE = re.compile(rb"(?<![^\r\n]) *```+ ?(?:[A-Za-z]\S*)? *(?=[\r\n])")
_BEHIND = 200
"""The bytes before a mark that decide what it means."""


@dataclass(frozen=True)
class Syntax:
    delimiter: bytes | None = None
    """The separator of fields, or None for any run of spaces and tabs."""
    decimal: bytes | None = None
    """The decimal mark, or None until the numbers have shown it."""
    named: int = 0
    """How many numbers follow the name in a row. A line with as many is never a comment."""
    hollow: int = 0
    """A line of bare separators is a row if it has at least this many. With 0, it never is."""


def masked(data: bytes, syntax: Syntax) -> tuple[Array, int | None]:
    """Mask comments as spaces and quoted text as letters. Also return any open quote's offset."""
    if b"`" in data and b"```" in data:  # Markdown's fences count as comments.
        data = _FENCE.sub(lambda fence: b" " * len(fence[0]), data)
    data = data.replace(b"\0", b"x") if b"\0" in data else data  # It must not pass for a space.
    plain = np.frombuffer(data, np.uint8)
    if b"#" in data or b"%" in data:
        return _mark_by_mark(data, syntax)
    if b'"' not in data:
        return plain, None
    found = _by_parity(plain, syntax)
    return _mark_by_mark(data, syntax) if found is None else (found, None)


def _by_parity(plain: Array, syntax: Syntax) -> Array | None:
    """Mask quoted text quickly if quotes alternately open and close fields, or return None."""
    quotes = np.flatnonzero(is_quote := plain == ord('"'))
    borders = list(b'"\r\n' + (syntax.delimiter or b" \t"))
    around = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
    if len(quotes) % 2 or not np.isin(plain[around], borders).all():
        return None
    inside = np.logical_xor.accumulate(is_quote)
    if (inside & (plain < ord(" "))).any():
        return None
    found = np.where(inside, np.uint8(ord("x")), plain)
    found[quotes] = QUOTE
    return found


def _mark_by_mark(data: bytes, syntax: Syntax) -> tuple[Array, int | None]:
    separators = syntax.delimiter or b" \t"
    text = {None: rb'[^"\r\n]*+'}.get(syntax.delimiter, rb'[^"]*+')  # type: ignore[arg-type]
    quoted = re.compile(
        rb'"%s(?:""%s)*+(?:(")(?= *[%s\r\n])|\Z)' % (text, text, re.escape(separators))
    )
    found, position, unclosed = bytearray(data), 0, None
    while mark := _MARK.search(data, position):
        start, position = mark.span()
        before = bytes(found[max(0, start - _BEHIND) : start])
        before = before[max(before.rfind(b"\n"), before.rfind(b"\r")) + 1 :]
        if mark[0] != b'"':
            if end := _comment_end(data, start, before, syntax):
                found[start:end], position = b" " * (end - start), end
            continue
        last = (before.rstrip(b" ") if syntax.delimiter else before)[-1:]
        if last not in separators or not (field := quoted.match(data, start)):
            continue
        if separators == b"\t" and b"\t" in field[0] and _LINE_END.search(field[0]):
            continue  # Between tabs, a stray quote is likelier, and would swallow rows.
        if field[1]:
            position = field.end()
            found[start:position] = b"%c%s%c" % (QUOTE, b"x" * (position - start - 2), QUOTE)
        else:
            unclosed = start
    return np.frombuffer(found, np.uint8), unclosed


def _comment_end(data: bytes, start: int, before: bytes, syntax: Syntax) -> int | None:
    """Return where a comment ends, or None if its mark is text, as in C#, 5% or #N/A."""
    following = data[start + 1 : start + 2]
    if _VALUE.match(data, start) or following == syntax.delimiter != b"\t":
        return None
    if before.strip():
        *others, last = before.split(syntax.delimiter)
        if not last.strip():  # It begins a field.
            is_comment = following.isspace() and any(others) and kind(others[-1]) != "word"
        else:
            is_comment = kind(last) != "word" and bool(others or before[-1:].isspace())
        if not is_comment or data[start] == ord("%"):
            return None
    end = next(_LINE_END.finditer(data, start)).start()
    is_row = syntax.named and not before.strip() and _is_row(data[start:end], syntax)
    return None if is_row else end


def doubtful_comments(data: bytes, plain: Array, syntax: Syntax) -> Iterator[int]:
    """Yield the offsets of lines that `plain` masks as comments, and that may be empty rows."""
    if syntax.named and syntax.delimiter and (b"#" in data or b"%" in data):
        for line in _REMARK.finditer(data):
            start = line.start()
            before = data[max(0, start - _BEHIND) : start].rstrip(b" ")
            is_comment = plain[start] == ord(" ") and before[-1:] in b"\r\n"
            if is_comment and _is_row(line[0], syntax) is None:
                yield start


def _is_row(line: bytes, syntax: Syntax) -> bool | None:
    """Whether a line that begins like a comment is a name and a full row, or None if unclear."""
    name, *fields = line.split(syntax.delimiter)
    kinds = [kind(unquoted(field)) for field in fields]
    values = [f for f, found in zip(fields, kinds, strict=True) if found in ("number", "missing")]
    if len(values) < syntax.named or ("word" in kinds and not syntax.delimiter):
        return False
    if not syntax.delimiter:
        return "number" in kinds or bool(re.match(rb"[#%]\w", name))
    return True if any(map(bytes.strip, values)) or _NUMBERED.fullmatch(name) else None
