"""A stream in segments of whole lines, and the lines of a segment that hold something."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from tilerank.buffers import Array
from tilerank.decoding import decoded
from tilerank.errors import DamagedError, FormatError
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.text.syntax import Syntax, masked
from tilerank.units import MiB, format_size

LONGEST_LINE = 64 * MiB
_LONGEST_QUOTE = MiB
"""The most bytes that quoted text with line breaks may take."""
_LONG_LINE = 1000
_BOM = b"\xef\xbb\xbf"


class Lines:
    """The `starts` and `ends` of the lines that hold data. `breaks` has the ends of all lines."""

    def __init__(self, data: bytes, syntax: Syntax) -> None:
        self.data = data = data if data.endswith((b"\n", b"\r")) else data + b"\n"
        self.syntax, self.masked = syntax, masked(data, syntax)[0]
        ends = self._ends()
        starts = np.concatenate([[0], ends[:-1] + 1])
        self.breaks, self.hollow = ends, 0
        starts, ends = starts[starts < ends], ends[starts < ends]
        delimiter = ord(syntax.delimiter or b" ")
        edges = self.masked[[starts, ends - 1]]
        kept = ((edges > ord(" ")) & (edges != delimiter)).any(axis=0)
        if not kept.all():
            kept = np.logical_or.reduceat(
                (self.masked > ord(" ")) & (self.masked != delimiter), starts
            )
        if syntax.delimiter and not kept.all():
            separators = np.add.reduceat(self.masked == delimiter, starts, dtype=np.int32)
            self.hollow = int((~kept & (separators > 0)).sum())
            kept |= separators >= (syntax.hollow or len(data))
        self.starts, self.ends = starts[kept], ends[kept]

    def __len__(self) -> int:
        return len(self.starts)

    def _ends(self) -> Array:
        """Find the line ends. If lines are long, a search for each beats a mask several times."""
        data, found = self.data, [-1]
        for _ in range(0 if b"\r" in data else len(data) // _LONG_LINE):
            found.append(data.find(b"\n", found[-1] + 1))
            if found[-1] == len(data) - 1:
                return np.compress(self.masked[found[1:]] == ord("\n"), found[1:])
            if found[-1] < (len(found) - 3) * _LONG_LINE:
                break
        is_end = self.masked == ord("\n")
        if b"\r" in data:
            is_end |= self.masked == ord("\r")
        return np.flatnonzero(is_end)


def segments(
    stream: Stream,
    syntax: Syntax | None = None,
    start: int = 0,
    advance: Callable[[float], None] | None = None,
) -> Iterator[tuple[int, bytes]]:
    """Yield segments of whole lines, each with its offset, from `start` on."""
    pending: list[bytes | memoryview] = []
    offset = size = seen = 0
    for piece in stream.pieces(advance):
        start = max(start, len(_BOM)) if not seen and piece.startswith(_BOM) else start
        offset, piece, seen = max(offset, start), piece[max(0, start - seen) :], seen + len(piece)
        if b"\0" in piece and b"\0\0" in piece:
            raise zero_byte(stream, seen - len(piece) + piece.index(b"\0\0"))
        # A final CR may be half of a CRLF.
        end = piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1
        if size + (min(end, piece.find(b"\n") % (end + 1)) if end else len(piece)) > LONGEST_LINE:
            raise FormatError(
                f"{stream} has a line longer than the limit of {format_size(LONGEST_LINE)}. Save "
                "the matrix as .npy or Zarr, or with one row on each line."
            )
        if end:
            data = b"".join([*pending, memoryview(piece)[:end]])
            whole = _before_open_quote(data, syntax) if syntax else len(data)
            pending, size, piece = [data[whole:]], len(data) - whole, piece[end:]
            if whole:
                yield offset, data[:whole]
                offset += whole
        pending.append(piece)
        size += len(piece)
    if size:
        yield offset, b"".join(pending)


def _before_open_quote(data: bytes, syntax: Syntax) -> int:
    if not syntax.delimiter or b'"' not in data:
        return len(data)
    plain, unclosed = masked(data, syntax)
    if unclosed is None or len(data) - unclosed > _LONGEST_QUOTE:
        return len(data)
    before = plain[:unclosed].tobytes()
    return max(before.rfind(b"\n"), before.rfind(b"\r")) + 1


def every_line(stream: Stream) -> Iterator[bytes]:
    """Yield the lines that are not blank, as they stand."""
    for _, data in segments(stream):
        yield from filter(bytes.strip, data.splitlines())


def column(stream: Stream, position: int, delimiter: bytes | None = None) -> Iterator[str]:
    """Yield one field of each line of a plain table."""
    for line in every_line(stream):
        yield decoded(b"".join(line.split(delimiter, position + 1)[position:][:1]))


def count_rows(stream: Stream, syntax: Syntax, start: int, enough: float = math.inf) -> int:
    """Count the lines that hold something, and stop early once there are enough."""
    found = 0
    for _, data in segments(stream, syntax, start):
        if (found := found + len(Lines(data, syntax))) >= enough:
            break
    return found


def is_binary(head: bytes) -> bool:
    """Whether a file's first bytes are not text, which may have a zero byte or one damaged run."""
    if b"\0" not in head:
        return False
    has_fields = re.search(rb"[^\0]{2}[\t\n\r ,;|]", head)
    return not has_fields or bool(re.search(rb"(?s)[\1-\x08\x0e-\x19]|\0\0[^\0]+\0", head))


def zero_byte(stream: Stream, offset: int) -> DamagedError:
    line = line_number(stream, offset)
    return DamagedError(f"{stream}, line {line} holds a zero byte. Copy or write it again.")


def line_number(stream: Stream, offset: int) -> int:
    """Return the line number of an offset, from 1. This rereads the file, so it is for errors."""
    number, last = 1, b""
    for piece in stream.pieces():
        piece, offset = piece[:offset], offset - len(piece)
        number += piece.count(b"\n") + piece.count(b"\r") - (last + piece).count(b"\r\n")
        last = piece[-1:] or last
        if offset <= 0:
            break
    return number
