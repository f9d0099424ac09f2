"""Rare codecs, and stores that have no path, read by Zarr a few chunks at a time."""

from math import prod
from typing import Any

from tilerank.buffers import Array, copy_into, kept_by_malloc, pieces
from tilerank.storage.core.grid import overlaps
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.fs.paths import Place, folder_at
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.foreign.encoding import BYTE_CODECS, codec_names
from tilerank.storage.stores.foreign.source import ForeignSource
from tilerank.units import MiB

_BATCH_BYTES = 2 * MiB


class LibrarySource(ForeignSource):
    def __init__(self, array: Any, metadata: dict[str, Any], path: Place | None) -> None:
        super().__init__(metadata, array.dtype, path)
        self.array, self.key = array, path or id(array)
        # A filter may work in double precision, whatever the array's type.
        plain = codec_names(metadata) <= {*BYTE_CODECS, "bytes", "transpose", "sharding_indexed"}
        size = prod(self.grain) * max(self.dtype.itemsize, 1 if plain else 8)
        most = max(1, min(64, _BATCH_BYTES // size))
        down, across = next(pieces((most, self.chunks[1] // self.grain[1]), most))
        self.batch = self.grain[0] * down.stop, self.grain[1] * across.stop
        size = max(size, _BATCH_BYTES)
        retained = 3 * kept_by_malloc(size)  # By Zarr's event loop and two of its threads.
        self.profile = ReadProfile(
            self.grain,
            self.grain,
            overhead=5 * size + retained + 4 * MiB,
            retained=retained,
            request_seconds=400e-6,
            byte_seconds=2e-9,
            unit=self.unit,
        )

    def chunk_key(self, i: int, j: int) -> str:
        return str(self.array.metadata.encode_chunk_key((i, j)[: self.ndim]))

    def fill(self, i: int, j: int, rows: range, cols: range, out: Array, workspace: Array) -> None:
        with self.decoding(i, j):
            size = folder_at(self.paths[0]).get_into(self.chunk_key(i, j), []) if self.paths else 1
            if size is None:
                self.check_absence(i, j)
            elif not size:  # Some Zarr releases take an empty shard for an absent one.
                raise ValueError("its file is empty")
            for p, batch_rows, down in overlaps(rows, self.batch[0]):
                for q, batch_cols, across in overlaps(cols, self.batch[1]):
                    window = (
                        _shifted(batch_rows, i * self.chunks[0] + p * self.batch[0]),
                        _shifted(batch_cols, j * self.chunks[1] + q * self.batch[1]),
                    )
                    target = out[down, across]
                    copy_into(target, self._values(window[: self.ndim]).reshape(target.shape))

    def _values(self, window: tuple[slice, ...]) -> Any:
        if self.paths and isinstance(url := self.paths[0], Url):
            return url.request("read", lambda system, path: self.array[window])
        return self.array[window]


def _shifted(span: range, offset: int) -> slice:
    return slice(span[0] + offset, span[-1] + offset + 1, span.step)
