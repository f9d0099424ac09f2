"""A matrix that is being written: its chunks, and a receipt for each finished tile."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from tilerank.buffers import allocate
from tilerank.sharing import share
from tilerank.storage.fs.folder import Folder
from tilerank.storage.fs.remote.url import REQUESTS, Url
from tilerank.storage.stores.manifest import Layout
from tilerank.storage.stores.native import Block, Receipt, read_chunk, write_chunks

CHUNKS, RECEIPTS = "chunks", "receipts"


@dataclass(frozen=True)
class Journal:
    folder: Folder
    layout: Layout
    member: Folder | None = None
    """Where the chunks go, if the array is one of a group."""

    @property
    def chunks(self) -> Folder:
        return self.member or self.folder / CHUNKS

    def write(self, *streams: Iterable[Block]) -> Receipt:
        """Store a tile, a thread for each stream, and only once it is durable, its receipt."""
        receipt: Receipt = []

        def store(blocks: Iterable[Block]) -> None:
            receipt.extend(write_chunks(self.chunks, self.layout, blocks))

        share(store, streams, len(streams))
        return leave_receipt(self.folder, sorted(receipt))

    def intact(self, recorded: Receipt) -> Receipt:
        """Those of an earlier run's chunks that read back right: a receipt is no proof."""
        buffer = allocate(self.layout.chunk_bytes)
        return [
            (i, j, checksum)
            for i, j, checksum in recorded
            if read_chunk(self.chunks, self.layout, i, j, buffer, checksum) == checksum
        ]


def leave_receipt(folder: Folder, receipt: Receipt) -> Receipt:
    i, j, _ = receipt[0]
    (folder / RECEIPTS).put([(f"{i}-{j}", [json.dumps(receipt).encode()])])
    return receipt


def recorded_chunks(folder: Folder) -> Receipt:
    """All that is on the receipts. Runs that tiled differently may have left a chunk twice."""
    recorded: set[tuple[int, int, int]] = set()
    receipts = folder / RECEIPTS

    def read(name: str) -> None:
        with suppress(ValueError, TypeError):  # A damaged receipt costs its tile.
            entries = json.loads(receipts.get(name) or b"")
            recorded.update([(int(i), int(j), int(checksum)) for i, j, checksum in entries])

    share(read, receipts.names(), REQUESTS if isinstance(folder, Url) else 1)
    return sorted(recorded)
