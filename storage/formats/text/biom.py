"""BIOM 1: observations by samples, in one object of JSON that is read a stretch at a time."""

import json
import re
from collections.abc import Iterator

import numpy as np

from tilerank.storage.formats.files.scanned import Advance, Scanned
from tilerank.storage.formats.files.stream import PIECE, Stream
from tilerank.storage.formats.reading import Reading
from tilerank.storage.sparse.compressed import invalid, stated_shape
from tilerank.storage.sparse.listed import Listed, Triplets
from tilerank.storage.stores.json_scan import json_members

_AXES = "rows", "columns"


def is_biom(stream: Stream, head: bytes) -> bool:
    is_named = b"Biological Observation Matrix" in head or ".biom" in stream.path.name.lower()
    return is_named and head.lstrip().startswith(b"{")


class Biom(Scanned, Listed):
    def __init__(self, stream: Stream, reading: Reading) -> None:
        self.dtype, self.batch_size = np.dtype("f8"), 0
        try:
            super().__init__(stream, reading)
        except (KeyError, ValueError) as error:
            raise invalid(str(stream), f"it is not whole BIOM JSON ({error})") from None
        if self.is_dense and self.tops[-1] != self.shape[0]:
            raise invalid(self.name, f"it has {self.tops[-1]:,} rows of {self.shape[0]:,}")
        self.describe(len(self.sizes), self.batch_size, self.reading_memory(40))

    def scan(self, advance: Advance) -> Iterator[tuple[int, bytes, int]]:
        size = sum(map(len, self.stream.pieces())) if self.sequential else self.stream.stored_size()
        self.spans = dict(json_members(self._read, range(size)))
        self.shape = stated_shape(json.loads(self._read(self.spans["shape"])), self.name)
        self.is_dense = b"dense" in self._read(self.spans["matrix_type"])
        offset, data = self.spans["data"].start, b""
        for start in self.spans["data"][::PIECE]:
            data += self._read(range(start, self.spans["data"].stop)[:PIECE])
            if end := data.rfind(b"]") + 1:
                self.batch_size = max(
                    self.batch_size, data.count(b",") // (3 - 2 * self.is_dense) + 1
                )
                yield offset, data[:end], len(re.findall(rb"[\dNy]\s*\]", data))
                offset, data = offset + end, data[end:]

    def _read(self, span: range) -> bytes:
        return self.stream.read(span.start, len(span))

    def batch(self, number: int) -> Triplets:
        lists, words = self.tops[number + 1] - self.tops[number], self.segment(number)
        try:
            values = np.array(words.translate(bytes.maketrans(b"[],", b"   ")).split(), float)
            values = values.reshape(lists, self.shape[1] if self.is_dense else 3)
        except ValueError:
            raise invalid(self.name, "its data are not lists of numbers of one length") from None
        if self.is_dense:
            i, j = np.nonzero(values)
            return i + self.tops[number], j, values[i, j]
        return self.checked(values[:, 0], 0), self.checked(values[:, 1], 1), values[:, 2]

    def labels(self, axis: int) -> Iterator[str] | None:
        return self._names(axis) if _AXES[axis] in self.spans else None

    def _names(self, axis: int) -> Iterator[str]:
        try:
            yield from [str(each["id"]) for each in json.loads(self._read(self.spans[_AXES[axis]]))]
        except (KeyError, TypeError, ValueError):
            raise invalid(self.name, f"its {_AXES[axis]} do not each have an id") from None

    def label_memory(self, axis: int) -> int:
        return 16 * len(self.spans.get(_AXES[axis], ()))
