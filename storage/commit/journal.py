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
    """The folder for the chunks, if the array is one of a group."""

    @property
    def chunks(self) -> Folder:
        return self.member or self.folder / CHUNKS

    def write(self, *streams: Iterable[Block]) -> Receipt:
        """Store a tile with a thread for each stream, and write its receipt once it is durable."""
        receipt: Receipt = []

        def store(blocks: Iterable[Block]) -> None:
            receipt.extend(write_chunks(self.chunks, self.layout, blocks))

        share(store, streams, len(streams))
        return leave_receipt(self.folder, sorted(receipt))

    def intact(self, recorded: Receipt) -> Receipt:
        """Return those of an earlier run's recorded chunks that still match their checksums."""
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
    """List the chunks on all receipts. Runs that tiled differently may have left one twice."""
    recorded: set[tuple[int, int, int]] = set()
    receipts = folder / RECEIPTS

    def read(name: str) -> None:
        with suppress(ValueError, TypeError):  # A damaged receipt costs its tile.
            entries = json.loads(receipts.get(name) or b"")
            recorded.update([(int(i), int(j), int(checksum)) for i, j, checksum in entries])

    share(read, receipts.names(), REQUESTS if isinstance(folder, Url) else 1)
    return sorted(recorded)
