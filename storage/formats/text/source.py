"""A text file as a source: after one scan, any rows can be parsed alone."""

from collections.abc import Iterator
from typing import Any

from tilerank.buffers import Array, DType
from tilerank.errors import FormatError
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.core.stacked import spread
from tilerank.storage.formats.files.source import ARROW_BYTES, FileSource
from tilerank.storage.formats.files.stream import PIECE, Stream
from tilerank.storage.formats.reading import Reading, listed
from tilerank.storage.formats.text import cautions
from tilerank.storage.formats.text.dialect import Dialect, detected
from tilerank.storage.formats.text.lines import Lines, line_number
from tilerank.storage.formats.text.scan import TextScan
from tilerank.storage.formats.text.table import Table
from tilerank.units import MiB, count, format_shape


class TextSource(FileSource):
    read_once = is_hashed = True

    def __init__(
        self,
        stream: Stream,
        reading: Reading,
        dialect: Dialect | None = None,
        dtype: DType | None = None,
    ) -> None:
        """`dialect` and `dtype` are for a format that states them."""
        super().__init__(stream.path, str(stream))
        footer = 0 if dialect else int(reading.skip_footer or 0)
        dialect, found, left_out, warnings = (
            (dialect, [], [], []) if dialect else detected(stream, reading)
        )
        with reading.meter(f"scan {stream.path.name}", stream.stored_size(), 0, "B") as advance:
            self.scan = scan = TextScan(stream, dialect, dtype, footer, advance)
        self.stream, self.dialect, self.dtype = stream, scan.dialect, scan.dtype
        self.details = (stream, self.dialect, dtype, footer, scan.digest)
        self.sequential = not stream.is_plain
        self.shape = scan.tops[-1], len(dialect.columns)
        self.last: tuple[int, Array] | None = None
        grain = max(1, self.shape[0] // max(1, len(scan.sizes))), self.shape[1]
        held = scan.memory + MiB + stream.overhead
        self.profile = ReadProfile(
            *(grain, grain, 0, held, held // 2),
            byte_seconds=10e-9,
            unit=f"a line of {stream}",
            library=ARROW_BYTES,
        )
        if dialect.rows is not None and not 0 <= dialect.rows - self.shape[0] <= footer:
            line = line_number(stream, dialect.start)
            raise FormatError(
                f"{stream} has {count(self.shape[0], 'row')}, and its first line calls for "
                f"{dialect.rows:,}. Copy it again, or pass over that line with skip={line} "
                f"(--skip {line})."
            )
        if scan.sizes and scan.sizes[0] <= 8 * PIECE:  # A longer one must wait for the plan.
            self._values(0)  # What is not a matrix at all is refused before any work.
        if scan.hollow and reading.empty_rows != "keep":
            self._check_hollow(reading)
            found.append(f"skipped {count(scan.hollow, 'empty row')}")
        found += [f"skipped {count(footer, 'row')} at the end"] * bool(footer)
        found += ["decimal commas"] * (self.dialect.syntax.decimal == b",")
        found += filter(None, [stream.compression, stream.encoding])
        found += [f"left out the text in {listed(left_out, 5)}"] * bool(left_out)
        self.note = ", ".join([f"{stream}: {format_shape(self.shape)} {self.dtype}", *found])
        warnings += scan.cautions
        if reading.skip_footer is None and self.shape[0] > 1:
            warnings += cautions.about_total(scan.last_row, dialect.tokens)
        self.note += ". " * bool(warnings) + " ".join(warnings)
        self.omits = bool(left_out or warnings)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"last": None}

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        self.identity()
        for number, inside, place in spread(rows, self.scan.tops):
            out[place] = self._values(number)[inside, as_slice(cols)]

    def labels(self, axis: int) -> Iterator[str] | None:
        if axis:
            columns = self.dialect.columns
            return self.dialect.names(self.stream, columns) if self.dialect.header else None
        names = (name for table in self._tables() for name in table.names())
        return None if self.dialect.index is None else names

    def _check_hollow(self, reading: Reading) -> None:
        """Refuse rows of bare separators if they could be either blank or missing values."""
        is_open = reading.empty_rows is None and self.dialect.index is None
        if is_open and any(table.has_empty_cells for table in self._tables()):
            raise FormatError(
                f"{self.name} has empty cells, and rows with nothing else, which may be blank or "
                "missing values. Pass empty_rows='keep' or 'skip' (--empty-rows)."
            )

    def _values(self, number: int) -> Array:
        """Parse a segment. The last is kept for the next tile if the stream cannot step back."""
        if (last := self.last) and last[0] == number:
            return last[1]
        values = self._table(number).values(self.dtype)
        self.last = (number, values) if self.sequential else None
        return values

    def _tables(self) -> Iterator[Table]:
        self.identity()
        return map(self._table, range(len(self.scan.sizes)))

    def _table(self, number: int) -> Table:
        scan, offset = self.scan, self.scan.offsets[number]
        data = self.stream.read(offset, scan.sizes[number])
        lines, rows = Lines(data, self.dialect.syntax), scan.tops[number + 1] - scan.tops[number]
        if len(data) < scan.sizes[number] or len(lines) != rows:
            raise self.changed()
        del data  # `Lines` may hold a copy with a final line end.
        return Table(lines, offset, self.dialect, self.stream)
