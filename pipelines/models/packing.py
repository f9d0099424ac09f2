"""Carry the bytes of a compressed network in bundles, and pack those into its store."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilerank.buffers import Array, allocate
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.compression.packing import Packed, pack
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.models.bundles import Bundles
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.bllr.network import Draft, Network
from tilerank.storage.stores.bllr.writing import finish
from tilerank.units import MiB

PIECE = MiB
"""The most bytes of a store that go into one array of a bundle."""


def draft_arrays(draft: Draft, fields: Mapping[str, Any]) -> dict[str, Array]:
    pieces = (p[k : k + PIECE] for p in draft.pieces for k in range(0, len(p), PIECE))
    return {
        **{f"bytes/last {number}": piece for number, piece in enumerate(pieces)},
        "fields": np.frombuffer(json.dumps(fields).encode(), np.uint8),
        "index": np.array(draft.entries, np.int16),
    }


def stored_draft(stored: Bundles) -> Network:
    """Open the arrays that `draft_arrays` made as a network."""

    def read(start: int, size: int) -> Array:
        data = allocate(size)
        for name, (_, offset, *_, (length,)) in stored.pieces.items():  # These come first.
            if (low := max(start, offset)) < (high := min(start + size, offset + length)):
                data[low - start : high - start] = stored[name][low - offset : high - offset]
        return data

    return Network(json.loads(stored["fields"].tobytes()), stored["index"], read)


def store_arrays(
    draft: Draft, fields: Mapping[str, Any], files: Mapping[str, bytes]
) -> dict[str, Array]:
    """Return the arrays of the last bundle for `packed`: the draft, the fields and the files."""
    loose = {f"files/{name}": np.frombuffer(content, np.uint8) for name, content in files.items()}
    return draft_arrays(draft, fields) | loose


def packed(results: Sequence[Bundles], job: JobContext) -> Place:
    """Store a network whose bytes are all the arrays `bytes/...` of those bundles, in order."""
    pieces = [entry for result in results for entry in result.pieces.values()]
    taken, last = np.zeros(len(pieces), OFFER), results[-1]
    for offer, (corner, start, checksum, _, (size,)) in zip(taken, pieces, strict=True):
        offer["part"], offer["start"], offer["checksum"] = corner, start, checksum
        offer["size"] = offer["length"] = size
    source = Packed(taken, *(result.parts for result in results))
    folder, manifest = pack(source, job.planner.free(), job)
    fields = json.loads(last["fields"].tobytes())
    folder.put((name, [last[f"files/{name}"].data]) for name in fields["files"])
    finish(folder, fields, manifest, last["index"], None)
    return folder.path
