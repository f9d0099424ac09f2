"""Named arrays as a task's part, so that a later stage can read each alone."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from tilerank.buffers import Array, as_bytes, empty
from tilerank.cluster.executor import Tick
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.compression.packing import Packed, pack
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.stage import Cost, Kernel, Schedule, Stage, Tile
from tilerank.storage.commit.parts import Part, Parts
from tilerank.storage.core.view import Window
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.bllr.network import Draft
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


def store_arrays(
    draft: Draft, fields: Mapping[str, Any], files: Mapping[str, bytes]
) -> dict[str, Array]:
    """What `packed` takes from the last of its bundles."""
    pieces = (p[k : k + PIECE] for p in draft.pieces for k in range(0, len(p), PIECE))
    texts = {"fields": json.dumps(fields).encode()}
    texts |= {f"files/{name}": content for name, content in files.items()}
    return {
        **{f"bytes/last {number}": piece for number, piece in enumerate(pieces)},
        **{name: np.frombuffer(text, np.uint8) for name, text in texts.items()},
        "index": np.array(draft.entries, np.int16),
    }


def packed(results: Sequence[Bundles], job: JobContext) -> Place:
    """Store a network whose bytes are all the arrays `bytes/...` of those bundles, in order."""
    pieces = [e for r in results for name, e in r.table.items() if name.startswith("bytes/")]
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
