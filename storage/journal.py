"""A matrix that is being written: its chunks, and a receipt for each finished tile."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tilerank.buffers import allocate
from tilerank.sharing import share
from tilerank.storage.folder import Folder
from tilerank.storage.manifest import Layout
from tilerank.storage.native import Block, Receipt, read_chunk, write_chunks

CHUNKS, RECEIPTS = "chunks", "receipts"


@dataclass(frozen=True)
class Journal:
    folder: Folder
    layout: Layout
    member: str = ""
    """The array's name, if the result is a group."""

    @property
    def chunks(self) -> Folder:
        return self.folder / CHUNKS / self.member if self.member else self.folder / CHUNKS

    def write(self, *streams: Iterable[Block]) -> Receipt:
        """Store a tile, a thread for each stream, and only once it is durable, its receipt."""
        receipt: Receipt = []

        def store(blocks: Iterable[Block]) -> None:
            receipt.extend(write_chunks(self.chunks, self.layout, blocks))

        share(store, streams, len(streams))
        return leave_receipt(self.folder, sorted(receipt))

    def recover(self) -> Receipt:
        """The chunks that an earlier run finished. Each is read back: a receipt is no proof."""
        buffer = allocate(self.layout.chunk_bytes)
        return [
            (i, j, found)
            for (i, j), recorded in recorded_chunks(self.folder).items()
            if isinstance(found := read_chunk(self.chunks, self.layout, i, j, buffer), int)
            and found in recorded
        ]


def leave_receipt(folder: Folder, receipt: Receipt) -> Receipt:
    i, j, _ = receipt[0]
    (folder / RECEIPTS).put([(f"{i}-{j}", [json.dumps(receipt).encode()])])
    return receipt


def recorded_chunks(folder: Folder) -> dict[tuple[int, int], list[int]]:
    """The checksums on the receipts. Runs that tiled differently may have left several."""
    recorded = defaultdict(list)
    receipts = folder / RECEIPTS
    for name in receipts.names():
        try:
            for i, j, checksum in json.loads(receipts.get(name) or b""):
                recorded[int(i), int(j)].append(int(checksum))
        except (ValueError, TypeError):
            continue  # A damaged receipt costs its tile.
    return recorded
