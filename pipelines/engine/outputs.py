"""A stage's outputs in their folders, and which of their tiles are finished."""

from collections.abc import Sequence

import numpy as np

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.pipelines.engine.stage import Stage, Tile
from tilerank.storage.commit.journal import Journal
from tilerank.storage.commit.parts import Corner, PartJournal, Parts
from tilerank.storage.core.source import Source
from tilerank.storage.fs.folder import Folder, LocalFolder
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.manifest import Manifest
from tilerank.storage.stores.native import NativeSource, Receipt


class Chunks:
    """A matrix for each part of the inner dimension."""

    def __init__(
        self, stage: Stage, folders: Sequence[LocalFolder | Url], member: Folder | None
    ) -> None:
        self.layout, self.folders = stage.layout, tuple(folders)
        self.journals = [Journal(folder, self.layout, member) for folder in folders]
        self.checksums = np.zeros((len(folders), *self.layout.grid), np.uint64)
        self.present = np.zeros(self.checksums.shape, bool)

    def record(self, part: int, receipt: Receipt) -> None:
        for i, j, checksum in receipt:
            self.checksums[part, i, j], self.present[part, i, j] = checksum, True

    def has(self, tile: Tile) -> bool:
        down, across = (
            slice(span[0] // size, span[-1] // size + 1)
            for span, size in zip((tile.rows, tile.cols), self.layout.chunks, strict=True)
        )
        mirror = tile.symmetry != "mirrored" or self.present[tile.part, across, down].all()
        return bool(mirror and self.present[tile.part, down, across].all())

    def sources(self) -> list[NativeSource]:
        assert self.present.all()
        return [
            NativeSource(journal.chunks, Manifest(self.layout, table), published=False)
            for journal, table in zip(self.journals, self.checksums, strict=True)
        ]


class PartFiles:
    """A part for each tile."""

    def __init__(self, folder: LocalFolder | Url) -> None:
        self.journals, self.folders = [PartJournal(folder)], (folder,)
        self.checksums: dict[Corner, int] = {}

    def record(self, part: int, receipt: Receipt) -> None:
        self.checksums.update(((i, j), checksum) for i, j, checksum in receipt)

    def has(self, tile: Tile) -> bool:
        return (tile.rows.start, tile.cols.start) in self.checksums

    def parts(self) -> Parts:
        return Parts(self.journals[0], dict(sorted(self.checksums.items())))

    def sources(self) -> list["StoredParts"]:
        return [StoredParts(self.parts())]


class StoredParts(Source):
    """It stands for a finished stage of parts, among the children of a source that reads those."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.name, self.key = parts, "an intermediate", str(parts.journal.folder)

    @cached_property
    def summaries(self) -> dict[Corner, bytes]:
        return dict(zip(self.parts.checksums, self.parts, strict=True))

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        raise AssertionError("parts were read as a matrix")

    def identity(self) -> None:
        return None
