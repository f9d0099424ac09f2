"""The offers that were taken, as one vector of bytes that an ordinary copy can store."""

import numpy as np
import xxhash

from tilerank.buffers import Array
from tilerank.cluster.budget import Resources
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.engine.copying import plan_copy
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.stage import Stage, Target
from tilerank.storage.commit.parts import Parts
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import View
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.bllr.header import FACTORS
from tilerank.storage.stores.bllr.writing import member_layout
from tilerank.storage.stores.manifest import Manifest


class Packed(Source):
    """The bytes of the offers that were taken, read from scratch as one column."""

    def __init__(self, taken: Array, *stages: Parts) -> None:
        """`taken` is in the order of the grid. No two stages have parts with the same corner."""
        self.offers = taken[taken["size"] > 0]
        self.parts = {corner: parts for parts in stages for corner in parts.checksums}
        self.ends = self.offers["size"].cumsum()
        self.shape, self.dtype = (int(taken["size"].sum()), 1), np.dtype("u1")
        self.name, self.key = "the factors", self.identity()
        longest = int(self.offers["length"].max(initial=1))
        self.profile = ReadProfile((1, 1), (longest, 1), workspace=longest, byte_seconds=1e-9)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        assert rows.step == 1
        first, last = self.ends.searchsorted([rows[0], rows[-1]], "right")
        fields = (
            self.offers[name][first : last + 1].tolist()
            for name in ("part", "start", "length", "checksum", "size")
        )
        ends = self.ends[first : last + 1].tolist()
        for part, start, length, checksum, size, end in zip(*fields, ends, strict=True):
            self.parts[corner := tuple(part)].read_into(
                corner, start, workspace[:length], [checksum], length
            )
            low, high = max(rows.start, end - size), min(rows.stop, end)
            out[low - rows.start : high - rows.start, 0] = workspace[
                low - end + size : high - end + size
            ]

    def identity(self) -> str:
        content = np.stack([self.offers["checksum"], self.offers["size"].astype(np.uint64)])
        return xxhash.xxh3_128_hexdigest(content.tobytes())


def check_room_to_pack(size: int, longest: int, resources: Resources) -> None:
    """Raise `NoRoomError` unless `size` bytes can be packed from records of up to `longest`."""
    worst = np.zeros(1, OFFER)
    worst["size"], worst["length"] = size, longest
    _plan(Packed(worst), resources)


def _plan(source: Source, resources: Resources) -> Stage:
    layout = member_layout(*source.shape, source.dtype)
    return plan_copy(
        "pack", View.of(source), Target(layout.dtype, "zarr", 1, layout.chunks), resources
    )


def pack(
    source: Packed, resources: Resources, job: JobContext
) -> tuple[LocalFolder | Url, Manifest]:
    """Store the factors. Returns the folder that will be published, and their manifest."""
    job.planner.add(stage := _plan(source, resources))
    folder, manifests = job.publish({FACTORS: stage})
    return folder, manifests[FACTORS]
