"""GCT 1.2 and 1.3, the tables of gene expression that state their shape and their annotations."""

import re

from tilerank.errors import FormatError
from tilerank.storage.core.view import View
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.text.dialect import Dialect
from tilerank.storage.formats.text.sample import after_lines
from tilerank.storage.formats.text.source import TextSource
from tilerank.storage.formats.text.syntax import Syntax

HEADER = re.compile(rb"(?:\xef\xbb\xbf)?#(1\.[23])[ \t]*[\r\n]+((?:\d{1,15}[ \t]*){2,4})[\r\n]")


def open_gct(stream: Stream, reading: Reading) -> Opened:
    found = HEADER.match(stream.head())
    assert found is not None
    if len(sizes := [*map(int, found[2].split())]) not in (2, 4):
        raise FormatError(f"Line 2 of {stream} does not count its rows and columns. Correct it.")
    rows, cols, beside, above = (*sizes, 1, 0)[:4]
    header, width = (after_lines(stream, 2), after_lines(stream, 3) - 1, 0), 1 + beside + cols
    syntax, start = Syntax(b"\t", b".", named=cols), after_lines(stream, 3 + above)
    dialect = Dialect(syntax, start, width, range(1 + beside, width), 0, 0, header)
    if (source := TextSource(stream, reading, dialect)).shape[0] != rows:
        raise FormatError(
            f"{stream} has {source.shape[0]:,} rows, and its second line calls for {rows:,}. Copy "
            "or write it again."
        )
    return Opened(View.of(source), 2, f"GCT {found[1].decode()}")
