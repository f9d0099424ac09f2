"""PLINK's .bed genotypes, with their .fam and .bim: samples by variants, read in place."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from tilerank.buffers import Array, DType, carve, pieces
from tilerank.errors import DamagedError, NotFoundError
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.core.view import labelled
from tilerank.storage.formats.files.source import FileSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.formats.text.lines import column, every_line
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.stamp import stamp
from tilerank.units import KiB, ceil_div, round_up

MAGIC = b"\x6c\x1b\x01", b"\x6c\x1b\x00"
"""The first bytes of a file that has a variant in each row, and of one that has a sample."""
_COUNTS = np.array([2, np.nan, 1, 0])
"""The count of the first allele that each pair of bits stands for."""
_READ, _LINE, _DECODED = 512 * KiB, 16 * KiB, 16 * KiB
"""The bytes that are read at once, those of one line, and those that are decoded in the cache."""


def open_bed(path: Place) -> Opened:
    stream, stem = Stream(path), path.name.removesuffix(path.suffix)
    tables = [path.parents[0] / f"{stem}{suffix}" for suffix in (".fam", ".bim")]
    if lacking := [table for table in tables if not table.is_file()]:
        raise NotFoundError(
            f"{stream} is PLINK's packed genotypes, whose shape is in its .fam and .bim files. "
            f"Put {lacking[0].name} beside it."
        )
    samples, variants = (sum(1 for _ in every_line(Stream(table))) for table in tables)
    by_variant = stream.head(3) == MAGIC[0]
    source = _Genotypes(path, tables, *((variants, samples) if by_variant else (samples, variants)))
    if (size := stream.stored_size()) != source.raw.end:
        raise DamagedError(
            f"{path} has {size:,} bytes, and the {samples:,} samples and {variants:,} variants of "
            f"its .fam and .bim call for {source.raw.end:,}. Copy all three files again."
        )
    names = (partial(_names, table) for table in tables)
    return Opened(labelled(oriented(source, not by_variant), *names), 2, "PLINK .bed")


def _names(table: Place) -> Iterator[str]:
    return column(Stream(table), 1)


@cache
def _decoder(dtype: DType) -> Array:
    """Return a table of the four genotypes that each byte stands for."""
    table: Array = _COUNTS.astype(dtype)[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3]
    return table


class _Genotypes(FileSource):
    """The transpose of the file's layout, since packed bits are the cheapest to transpose."""

    def __init__(self, path: Place, tables: list[Place], lines: int, length: int) -> None:
        super().__init__(path)
        self.shape, self.dtype, self.made_from = (length, lines), np.dtype("f4"), tuple(tables)
        self.raw = RawLayout.of(path, (lines, ceil_div(length, 4)), np.dtype("u1"), 3)
        self.details, own = (self.shape, *map(stamp, tables)), self.raw.profile
        self.profile = ReadProfile(
            grain=(4 * own.grain[1], 1),
            request=(max(1, length), own.request[0]),
            workspace=own.workspace + 64 * _DECODED,
            overhead=8 * _READ,
            request_seconds=own.request_seconds,
            byte_seconds=0.015e-9,
            amplification=1 / 16,
            compute_seconds=0.2e-9,
        )

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        """Decode whole bytes, and then take the wanted rows from them."""
        table = _decoder(out.dtype if out.dtype.kind in "fc" else self.dtype)
        for down in map(as_slice, cut(range(len(rows)), 4 * _LINE // rows.step or 1)):
            stored = range(rows[down][0] // 4, rows[down][-1] // 4 + 1)
            width = 4 * max(1, min(_READ // len(stored), _DECODED) // 4)
            for across in map(as_slice, cut(range(len(cols)), width)):
                lines, target = cols[across], out[down, across]
                packed = np.zeros((round_up(len(lines), 4), len(stored)), np.uint8)
                self.raw.read_into(self.paths[0], lines, stored, packed[: len(lines)], workspace)
                codes = _transposed(packed)[rows[down][0] % 4 :: rows.step][: len(target)]
                for some, _ in pieces(codes.shape, _DECODED):
                    shape = *codes[some].shape, 4
                    values = carve(workspace[self.raw.workspace :], shape, table.dtype)
                    table.take(codes[some], axis=0, out=values, mode="wrap")
                    target[some] = values.reshape(shape[0], -1)[:, : len(lines)]


def _transposed(packed: Array) -> Array:
    """Transpose a matrix of 2-bit values, by exchanging bits within each word of 4 × 4 of them."""
    words = np.ascontiguousarray(packed.T).view("<u4")
    for shift, mask in (6, 0x00CC00CC), (12, 0x0000F0F0):
        moved = ((words >> shift) ^ words) & mask
        words ^= moved ^ (moved << shift)
    return words.view(np.uint8).reshape(len(words), -1, 4).mT.reshape(4 * len(words), -1)
