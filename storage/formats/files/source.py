"""What the sources over files have in common, and the one for uncompressed values."""

from dataclasses import replace

from tilerank.buffers import Array
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.source import Source, numeric_dtype
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.spool import shown
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.stamp import stamp
from tilerank.units import MiB

ARROW_BYTES = 48 * MiB


class FileSource(Source):
    """A source over a file, whose `identity` raises if the file has changed since it was opened."""

    details: object = None
    """All that decides the matrix, besides the file."""

    def __init__(self, path: Place, name: str | None = None) -> None:
        self.name, self.paths, self._stamp = shown(name or path), (path,), stamp(path)

    @property
    def key(self) -> tuple[object, ...]:  # type: ignore[override]
        return self.paths[0], self._stamp, self.details

    def identity(self) -> str | None:
        if stamp(self.paths[0]) != self._stamp:
            raise self.changed()
        return self._stamp and f"{self._stamp}:{self.details!a}"


class RawSource(FileSource):
    def __init__(self, stream: Stream, raw: RawLayout, name: str | None = None) -> None:
        super().__init__(stream.path, name or str(stream))
        self.stream, self.raw, self.details = stream, raw, (stream.member, raw)
        self.shape, self.profile = raw.shape, raw.profile
        self.dtype = numeric_dtype(raw.dtype, f"The dtype of {self.name}")
        self.sequential = self.read_once = not stream.is_plain
        if self.sequential:
            overhead, unit = stream.overhead, f"the compressed {self.name}"
            self.profile = replace(raw.profile, overhead=overhead, byte_seconds=5e-9, unit=unit)
        elif (size := stream.stored_size()) < raw.end:
            raise raw.truncated(stream.path, size)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        def fill(buffer: Array, offset: int) -> None:
            if (size := self.stream.read_into(buffer, offset)) < len(buffer):
                raise self.raw.truncated(self.name, offset + size)

        if self.sequential:
            self.raw.gather(fill, rows, cols, out, workspace)
        else:
            self.raw.read_into(self.paths[0], rows, cols, out, workspace)
