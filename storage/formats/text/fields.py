"""Where the fields of a segment's lines lie, found without a loop over them."""

from collections.abc import Sequence

import numpy as np

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.storage.formats.text.lines import Lines
from tilerank.storage.formats.text.syntax import QUOTE


class Fields:
    """The bounds of all fields in some lines. Row k has `counts[k]`, from number `first[k]` on."""

    def __init__(self, lines: Lines) -> None:
        self.lines, self.data, plain = lines, lines.data, lines.masked
        if delimiter := lines.syntax.delimiter:
            is_separator = plain == ord(delimiter)
            is_separator[lines.breaks] = True
            self.ends = np.flatnonzero(is_separator)
            self.starts = np.concatenate([[0], self.ends[:-1] + 1])
        else:
            self.starts, self.ends = _between(plain <= ord(" "))
        self.first = np.searchsorted(self.ends, lines.starts)
        self.counts = np.searchsorted(self.ends, lines.ends, "right") - self.first

    @cached_property
    def trimmed(self) -> tuple[Array, Array]:
        """The starts and ends inside any spaces and quotes."""
        plain, has_quotes = self.lines.masked, b'"' in self.data
        if not self.lines.syntax.delimiter:
            if not has_quotes:
                return self.starts, self.ends
            quoted = plain[self.starts] == QUOTE
            return self.starts + quoted, np.maximum(self.starts + quoted, self.ends - quoted)
        is_gap = plain <= ord(" ")
        is_gap[self.ends] = True
        if has_quotes:
            is_gap |= plain == QUOTE
        if np.count_nonzero(is_gap) == len(self.ends):
            return self.starts, self.ends
        starts, ends = _between(is_gap)
        starts, ends = np.append(starts, len(plain)), np.append(0, ends)
        starts = np.minimum(starts[np.searchsorted(starts, self.starts)], self.ends)
        return starts, np.maximum(starts, ends[np.searchsorted(ends, self.ends, "right") - 1])

    def filled(self, start: Array | int, stop: Array | int) -> Array:
        """For each row, how many of its fields in that range are not empty."""
        totals = np.append(0, np.cumsum(np.less(*self.trimmed)))
        low, high = (self.first + np.minimum(bound, self.counts) for bound in (start, stop))
        found: Array = totals[high] - totals[low]
        return found

    def bounds(self, first: Array, columns: Sequence[int] | Array) -> tuple[Array, Array]:
        """The trimmed starts and ends of those columns, row after row."""
        starts, ends = self.trimmed
        if len(first) * len(columns) == len(starts):
            return starts, ends
        numbers = (first[:, None] + as_array(columns)).ravel()
        return starts[numbers], ends[numbers]

    def text(self, first: int, last: int | None = None) -> bytes:
        """Return the text of one field or several, with any quotes but no trailing comment."""
        start, end = self.starts[first], self.ends[first if last is None else last]
        if self.lines.masked[end - 1] == ord(" "):
            end = start + len(self.lines.masked[start:end].tobytes().rstrip())
        return self.data[start:end].strip(b" \t\x1a")


def as_array(columns: Sequence[int] | Array) -> Array:
    if isinstance(columns, range):
        return np.arange(columns.start, columns.stop)
    return np.asarray(columns, np.intp)


def _between(gaps: Array) -> tuple[Array, Array]:
    """Return the starts and ends of the runs of False in `gaps`, whose last entry must be True."""
    if not (gaps[0] or (gaps[1:] & gaps[:-1]).any()):  # Each gap is one byte.
        ends = np.flatnonzero(gaps)
        return np.concatenate([[0], ends[:-1] + 1]), ends
    changes = np.empty(len(gaps), bool)
    changes[0] = not gaps[0]
    np.not_equal(gaps[1:], gaps[:-1], out=changes[1:])
    edges = np.flatnonzero(changes)
    return edges[::2], edges[1::2]
