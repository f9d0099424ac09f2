"""Named arrays as a task's part, so that a later stage can read each alone."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from tilerank.buffers import Array, allocate, as_bytes, empty
from tilerank.cluster.executor import Tick
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.compression.packing import Packed, pack
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.stage import Cost, Kernel, Schedule, Stage, Tile
from tilerank.storage.commit.parts import Part, Parts
from tilerank.storage.core.view import Window
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.bllr.network import Draft, Network
from tilerank.storage.stores.bllr.writing import finish
from tilerank.units import MiB

Step = Callable[[Tick], Mapping[str, Array]]
PIECE = MiB


def bundle(arrays: Mapping[str, Array]) -> Part:
    table, payload, start = {}, [], 0
    for name, array in arrays.items():
        payload.append(data := as_bytes(np.ascontiguousarray(array)).data)
        table[name] = start, xxhash.xxh3_64_intdigest(data), array.dtype.str, array.shape
        start += len(data)
    return Part(json.dumps(table).encode(), payload)


class Bundles:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.identity = parts, tuple(parts.checksums.items())
        self.table: dict[str, tuple[Any, ...]] = {
            name: (corner, *entry)
            for corner, summary in zip(parts.checksums, parts, strict=True)
            for name, entry in json.loads(summary).items()
        }

    @property
    def pieces(self) -> dict[str, tuple[Any, ...]]:
        """The table's entries for the bytes of a store."""
        return {name: entry for name, entry in self.table.items() if name.startswith("bytes/")}

    @property
    def stored_bytes(self) -> int:
        return sum(length for *_, (length,) in self.pieces.values())

    def __contains__(self, name: str) -> bool:
        return name in self.table

    def __getitem__(self, name: str) -> Array:
        corner, start, checksum, dtype, shape = self.table[name]
        array = empty((1, int(np.prod(shape))), np.dtype(dtype))
        self.parts.read_into(corner, start, as_bytes(array), [checksum], array.nbytes)
        return array.reshape(shape)


def in_turn(steps: Sequence[Step], first: int = 0) -> Kernel:
    """The kernel whose tiles, counted from `first`, are those steps."""
    return lambda task: bundle(steps[task.tile.rows.start - first](task.tick))


def plan_here(
    name: str,
    kernel: Kernel,
    numbers: range,
    window: Window,
    job: JobContext,
    memory: int,
    signature: object,
) -> Stage:
    """A stage that runs the model, and so runs in this process, one step at a time."""
    tiles = tuple(Tile(range(k, k + 1), range(1)) for k in numbers)
    schedule = Schedule(1, job.planner.free(on_driver=True).cores, on_driver=True)
    cost = Cost(memory, max(memory, 1), 0.0)
    return Stage.of_parts(name, kernel, window, tiles, (1, 1), schedule, cost, signature)


def draft_arrays(draft: Draft, fields: Mapping[str, Any]) -> dict[str, Array]:
    pieces = (p[k : k + PIECE] for p in draft.pieces for k in range(0, len(p), PIECE))
    return {
        **{f"bytes/last {number}": piece for number, piece in enumerate(pieces)},
        "fields": np.frombuffer(json.dumps(fields).encode(), np.uint8),
        "index": np.array(draft.entries, np.int16),
    }


def drafted(stored: Bundles) -> Network:
    """The inverse of `draft_arrays`."""

    def read(start: int, size: int) -> Array:
        data = allocate(size)
        for name, (_, offset, *_, (length,)) in stored.pieces.items():  # They lead the payload.
            if (low := max(start, offset)) < (high := min(start + size, offset + length)):
                data[low - start : high - start] = stored[name][low - offset : high - offset]
        return data

    return Network(json.loads(stored["fields"].tobytes()), stored["index"], read)


def store_arrays(
    draft: Draft, fields: Mapping[str, Any], files: Mapping[str, bytes]
) -> dict[str, Array]:
    """What `packed` takes from the last of its bundles."""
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
