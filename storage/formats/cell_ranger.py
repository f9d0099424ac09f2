"""The folder that 10x's Cell Ranger writes: features by barcodes, with their names beside them."""

import re
from collections.abc import Iterator
from functools import partial

from tilerank.errors import FormatError
from tilerank.storage.core.view import labelled
from tilerank.storage.formats.files.recognition import open_file
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.text.lines import column
from tilerank.storage.fs.paths import Place, folder_at

_NAMES = r"matrix\.mtx", r"(features|genes)\.tsv", r"barcodes\.tsv"


def cell_ranger(folder: Place) -> tuple[Place, Place, Place] | None:
    """Return a folder's matrix, features and barcodes, or None unless it has one of each."""
    names = [name for name in folder_at(folder).names() if name[0] != "."]
    found = [[n for n in names if re.search(rf"{pattern}(\.gz)?$", n)] for pattern in _NAMES]
    if any(len(each) != 1 for each in found):
        return None
    return folder / found[0][0], folder / found[1][0], folder / found[2][0]


def open_cell_ranger(matrix: Place, features: Place, barcodes: Place, reading: Reading) -> Opened:
    opened, tables = open_file(matrix, reading), (features, barcodes)
    for table, length in zip(tables, opened.window.shape, strict=True):
        if (found := sum(1 for _ in _names(table))) != length:
            raise FormatError(
                f"{table} has {found:,} lines, and {matrix.name} calls for {length:,}. Copy the "
                f"folder again, or open {matrix.name} alone, without names."
            )
    opened.window.base.made_from = tables
    labelled(opened.window, partial(_names, features), partial(_names, barcodes))
    return opened


def _names(table: Place) -> Iterator[str]:
    return column(Stream(table).decompressed(), 0, b"\t")
