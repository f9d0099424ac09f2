"""word2vec's binary format: a line with the shape, and then each word before its float32 values."""

import re
from collections.abc import Iterator

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import DamagedError
from tilerank.storage.formats.files.scanned import Advance, ScannedRows
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.reading import Reading
from tilerank.units import KiB, MiB

_HEADER = re.compile(rb"(\d{1,12}) (\d{1,6}) ?\r?\n")
_LONGEST_WORD = 64 * KiB


def is_word2vec(head: bytes) -> bool:
    """Whether the first word is followed by bytes that are not text."""
    found = re.match(_HEADER.pattern + rb"[^ \t\n]+ (?![-+.\deE ]{3,}(\r?\n|$))", head)
    rest = head[found.end() :] if found else b""
    return bool(
        re.search("[\0-\x08\x0e-\x19]|(\ufffd.?.?){3}", rest.decode(errors="replace"), re.S)
    )


class Word2Vec(ScannedRows):
    def __init__(self, stream: Stream, reading: Reading) -> None:
        header = _HEADER.match(stream.head())
        assert header is not None
        self.shape, self.dtype = (int(header[1]), int(header[2])), np.dtype("f4")
        self.start = header.end()
        self.record = re.compile(rb"(?s)\n?([^ ]*+) (.{%d})" % (4 * self.shape[1]))
        super().__init__(stream, reading)
        self.describe(4 + 200 // (4 * self.shape[1] + 2), 1e-9)

    def scan(self, advance: Advance) -> Iterator[tuple[int, bytes, int]]:
        offset, data, size, total = 0, b"", 4 * self.shape[1] + 1, 0
        for piece in self.stream.pieces(advance):
            data, rows = data + piece, 0
            end = first = max(0, self.start - offset)
            while 0 <= (space := data.find(b" ", end)) <= len(data) - size:
                end, rows = space + size, rows + 1
            if rows:
                yield offset + first, data[first:end], rows
                offset, data, total = offset + end, data[end:], total + rows
            if len(data) > size + _LONGEST_WORD + MiB:
                break
        if total != self.shape[0] or data[max(0, self.start - offset) :].strip():
            raise DamagedError(
                f"{self.stream} is cut short or damaged: it has {total:,} whole word2vec vectors, "
                f"and its first line calls for {self.shape[0]:,}. Copy or write it again."
            )

    def fill(self, number: int, rows: slice, cols: slice, out: Array) -> None:
        vectors = b"".join(vector for _, vector in self.record.findall(self.segment(number))[rows])
        out[...] = np.frombuffer(vectors, "<f4").reshape(len(out), -1)[:, cols]

    def labels(self, axis: int) -> Iterator[str] | None:
        records = (self.record.findall(self.segment(k)) for k in range(len(self.sizes)))
        return None if axis else (w.decode(errors="replace") for r in records for w, _ in r)
