"""Neighbours or pairs as a table of text: one on each line, with the labels of its two rows."""

import os
from array import array
from collections.abc import Iterable, Mapping
from typing import BinaryIO

import numpy as np

from tilerank.buffers import Array
from tilerank.storage.formats.text.spelling import spelled
from tilerank.storage.formats.text.write import quoted


class Names:
    """Labels as they will be written, kept in a file because there may be too many to hold."""

    def __init__(self, labels: Iterable[str], delimiter: bytes, file: BinaryIO) -> None:
        self.file, self.starts = file, array("q", [0])
        for label in labels:
            self.starts.append(self.starts[-1] + file.write(quoted(label, delimiter)))
        file.flush()

    def at(self, indices: Array) -> list[bytes]:
        (wanted, places), starts = np.unique(indices, return_inverse=True), self.starts
        descriptor = self.file.fileno()
        found = [
            os.pread(descriptor, starts[i + 1] - starts[i], starts[i]) for i in wanted.tolist()
        ]
        return [found[place] for place in places.tolist()]


class MatchWriter:
    def __init__(
        self, file: BinaryIO, delimiter: bytes, numbers: Iterable[str], names: Mapping[str, Names]
    ) -> None:
        """`numbers` heads the columns of numbers, and `names` has labels for some of those."""
        self.file, self.delimiter, self.names = file, delimiter, names
        headings = [*numbers, *(f"{column}_label" for column in names)]
        file.write(delimiter.join(heading.encode() for heading in headings) + b"\n")

    def write(self, columns: Mapping[str, Array]) -> None:
        fields = [spelled(values[:, None], b"", True).split() for values in columns.values()]
        fields += [names.at(columns[column]) for column, names in self.names.items()]
        self.file.writelines(self.delimiter.join(row) + b"\n" for row in zip(*fields, strict=True))
