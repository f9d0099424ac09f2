"""svmlight and libsvm: a target and index:value pairs on each line. The matrix is the features."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from tilerank.buffers import Array
from tilerank.decoding import decoded
from tilerank.errors import FormatError
from tilerank.storage.core.view import View
from tilerank.storage.formats.files.scanned import Advance, Scanned
from tilerank.storage.formats.files.source import ARROW_BYTES
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.text.lines import line_number, segments
from tilerank.storage.formats.text.numbers import FieldError, parsed
from tilerank.storage.sparse.listed import Listed, Triplets

_IGNORED = re.compile(rb"#[^\r\n]*|qid:\S*")


def aligned(shards: Sequence[Opened]) -> list[Opened]:
    """Give the shards of one matrix a common width and first index, which no file states."""
    sources = [cast(Svmlight, shard.window.base) for shard in shards]
    origin, end = min(each.origin for each in sources), max(each.end for each in sources)
    for source in sources:
        source.lay_out(origin, end)
    return [replace(shard, window=View.of(shard.window.base)) for shard in shards]


class Svmlight(Scanned, Listed):
    """An svmlight file. As in scikit-learn, its indices count from 1 unless one of them is 0."""

    def __init__(self, stream: Stream, reading: Reading) -> None:
        self.dtype, self.origin, self.end, self.batch_size = np.dtype("f8"), 1, 0, 0
        super().__init__(stream, reading)
        if not self.tops[-1]:
            raise FormatError(f"{stream} holds no numbers. Check that it is the file you meant.")
        self.content = self.details
        self.lay_out(self.origin, self.end)

    def lay_out(self, origin: int, end: int) -> None:
        self.origin, self.shape = origin, (self.tops[-1], max(0, end - origin))
        self.details = self.content, self.origin, self.shape
        self.describe(len(self.sizes), self.batch_size, self.reading_memory(24), ARROW_BYTES)
        self.note = f"{self.name}: svmlight features, counted from {self.origin}, without targets"

    def scan(self, advance: Advance) -> Iterator[tuple[int, bytes, int]]:
        for offset, data in segments(self.stream, advance=advance):
            rows, _, cols, _ = self._parsed(offset, data, False)
            self.origin = min(self.origin, int(cols.min(initial=1)))
            self.end = max(self.end, int(cols.max(initial=-1)) + 1)
            self.batch_size = max(self.batch_size, len(cols))
            yield offset, data, rows

    def batch(self, number: int) -> Triplets:
        _, rows, cols, values = self._parsed(self.offsets[number], self.segment(number), True)
        return rows + self.tops[number], cols - self.origin, values

    def _parsed(
        self, offset: int, data: bytes, with_values: bool
    ) -> tuple[int, Array, Array, Array]:
        """The number of rows, and the row, index and value of each pair."""
        if b"#" in data or b"q" in data:
            data = _IGNORED.sub(lambda found: b" " * len(found[0]), data)
        plain = np.frombuffer(data, np.uint8)
        edges = np.flatnonzero(np.diff(plain > ord(" "), prepend=False, append=False))
        starts, ends, colons = edges[::2], edges[1::2], np.flatnonzero(plain == ord(":"))
        lines = np.flatnonzero((plain == ord("\n")) | (plain == ord("\r"))).searchsorted(starts)
        is_first, words = np.diff(lines, prepend=-1) > 0, starts.searchsorted(colons, "right") - 1
        counts = np.bincount(words, minlength=len(starts))
        is_wrong = (counts > 1) | ((counts == 0) & ~is_first)
        is_wrong[words[(colons == starts[words]) | (colons + 1 == ends[words])]] = True
        try:
            if not is_wrong.any():
                cols = parsed(data, starts[words], colons, np.dtype("u4"), b".").astype(np.int64)
                spans = (colons + 1, ends[words]) if with_values else (words[:0], words[:0])
                values = parsed(data, *spans, self.dtype, b".")
                return int(is_first.sum()), is_first.cumsum()[words] - 1, cols, values
            word = is_wrong.argmax()
        except FieldError as error:
            word = words[error.args[0]]
        raise FormatError(
            f"{self.stream}, line {line_number(self.stream, offset + int(starts[word]))}: "
            f"{decoded(data[starts[word] : ends[word]][:40])!r} is not an index:value pair of "
            "svmlight. Correct it."
        )
