"""A text file as a source: after one scan, any rows can be parsed alone."""

from bisect import bisect_left, bisect_right

from tilerank.buffers import Array
from tilerank.errors import storage_errors
from tilerank.storage.grid import as_slice
from tilerank.storage.paths import Place
from tilerank.storage.source import ReadProfile, Source
from tilerank.storage.stamp import stamp
from tilerank.storage.text.parse import parse
from tilerank.storage.text.scan import Segment, survey
from tilerank.units import MiB


class TextSource(Source):
    read_once = True

    def __init__(self, path: Place) -> None:
        self.name, self.paths = str(path), (path,)
        self._stamp = stamp(path)
        self.key = self._stamp or path
        self.survey = survey(path)
        segments, columns = self.survey.segments, self.survey.columns
        self.shape = segments[-1].first_row + segments[-1].rows, columns
        self.dtype = self.survey.dtype
        grain = max(1, self.shape[0] // len(segments)), columns
        # The bytes, their lines, NumPy's four bytes a character, and its record of each field.
        parsing = max(10 * s.size + s.rows * (160 + 24 * columns) + 32 * columns for s in segments)
        self.profile = ReadProfile(
            grain, grain, overhead=parsing + MiB, byte_seconds=40e-9, unit=f"a line of {path}"
        )
        if segments[0].size <= MiB // 2:  # A longer one must wait for the memory plan.
            self._values(segments[0])  # What is not a matrix at all is refused before any work.

    def identity(self) -> str | None:
        if stamp(self.paths[0]) != self._stamp:
            raise self.changed()
        return self._stamp

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        segments, done = self.survey.segments, 0
        while done < len(rows):
            segment = segments[bisect_right(segments, rows[done], key=lambda s: s.first_row) - 1]
            end = bisect_left(rows, segment.first_row + segment.rows)
            values = self._values(segment)[rows[done] - segment.first_row :: rows.step]
            out[done:end] = values[: end - done, as_slice(cols)]
            done = end

    def _values(self, segment: Segment) -> Array:
        with storage_errors(f"read {self.name}"), self.paths[0].open("rb") as file:
            self.identity()
            file.seek(segment.offset)
            data = file.read(segment.size)
        return parse(data, segment, self.survey, self.paths[0])
