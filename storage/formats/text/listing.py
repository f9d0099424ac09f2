"""Neighbours or pairs as a table of text: one on each line, with the labels of its two rows."""

import os
from array import array
from collections.abc import Iterable, Mapping
from typing import BinaryIO

import numpy as np

from tilerank.buffers import Array
from tilerank.storage.formats.text.formatting import formatted


class Names:
    """Labels as they will be written, kept in a file because there may be too many to hold."""

    def __init__(self, labels: Iterable[bytes], file: BinaryIO) -> None:
        self.file, self.starts = file, array("q", [0])
        for label in labels:
            self.starts.append(self.starts[-1] + file.write(label))
        file.flush()

    def at(self, indices: Array) -> list[bytes]:
        (wanted, places), starts = np.unique(indices, return_inverse=True), self.starts
        descriptor = self.file.fileno()
        found = [
            os.pread(descriptor, starts[i + 1] - starts[i], starts[i]) for i in wanted.tolist()
        ]
        return [found[place] for place in places.tolist()]


class MatchWriter:
    """Writes text from columns that are arrays of numbers, or lists of quoted labels."""

    def __init__(self, file: BinaryIO, headings: Iterable[str], delimiter: bytes) -> None:
        self.file, self.delimiter = file, delimiter
        file.write(delimiter.join(heading.encode() for heading in headings) + b"\n")

    def write(self, columns: Mapping[str, Array | list[bytes]]) -> None:
        fields = [
            values if isinstance(values, list) else formatted(values[:, None], b"", True).split()
            for values in columns.values()
        ]
        self.file.writelines(self.delimiter.join(row) + b"\n" for row in zip(*fields, strict=True))

    def close(self) -> None:
        """Do nothing, since text has no footer."""
