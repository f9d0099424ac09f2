"""Offers: the ways in which a block could be stored, each with its size and its error."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from tilerank.buffers import Array
from tilerank.storage.commit.parts import Corner, Part
from tilerank.storage.stores.bllr.records import COLUMNS

OFFER = np.dtype(
    [
        ("block", "<i8"),  # Its position in the grid, row by row.
        ("entry", "<i2", COLUMNS),  # Its row of the store's index.
        ("scale", "<i2"),  # The next three are squares, in units of 4 to this power.
        ("norm", "<f8"),
        ("error", "<f8"),
        ("bound", "<f8"),  # The error, with all that evaluating the factors could add.
        ("size", "<i8"),  # The offer is this many bytes from the start of a record.
        ("part", "<i4", 2),  # The record's place in scratch, and its checksum.
        ("start", "<i8"),
        ("length", "<i8"),
        ("checksum", "<u8"),
    ],
    align=True,
)


def joined(tables: Sequence[Array]) -> Array:
    return np.frombuffer(b"".join(table.tobytes() for table in tables), OFFER)


@dataclass
class CandidateTable:
    """One task's offers and their records."""

    corner: Corner
    tables: list[Array] = field(default_factory=list)
    payload: list[bytes] = field(default_factory=list)
    size: int = 0

    def add(self, table: Array, records: Sequence[bytes], keep: Array | None = None) -> None:
        """Add a row of offers for each record. Each offer stores a prefix of its row's record."""
        lengths = np.array([len(record) for record in records])[:, None]
        table["part"], table["length"] = self.corner, lengths
        table["start"] = self.size + lengths.cumsum(axis=0) - lengths
        table["checksum"] = np.array([*map(xxhash.xxh3_64_intdigest, records)], np.uint64)[:, None]
        self.tables.append(table if keep is None else table[keep])
        self.payload += records
        self.size += int(lengths.sum())

    def part(self) -> Part:
        """Return the task's part, whose summary lists the offers block by block."""
        table = joined(self.tables)
        return Part(table[np.argsort(table["block"], kind="stable")].tobytes(), self.payload)
