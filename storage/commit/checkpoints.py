"""What a long task has summed so far, stored so that a rerun goes on from there (docs/format.md).

A tile has two generations, which are written in turn, so a kill during a write loses neither.
"""

import json
import time
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import asdict, dataclass, field
from typing import Protocol

import xxhash

from tilerank.buffers import Array, as_bytes
from tilerank.errors import StorageError
from tilerank.sharing import share
from tilerank.storage.fs.folder import Content, LocalFolder
from tilerank.storage.fs.remote.url import Url
from tilerank.units import count

INTERVAL = 150.0
"""Seconds between a task's checkpoints."""
SPACING = 50
"""A task works at least this many times as long as its last checkpoint took to write."""
_CHECKPOINTS, _HEAD = "checkpoints", "head"


class State(Protocol):
    """A task's sums, as contiguous pieces that several threads may move at once."""

    meaning: str
    """A text that names all that decides the sums, besides the stage and the tile."""
    threads: int

    def __len__(self) -> int: ...
    def reading(self, piece: int) -> AbstractContextManager[Array]: ...
    def filling(self, piece: int) -> AbstractContextManager[Array]: ...


@dataclass(frozen=True)
class _Head:
    meaning: str
    done: int
    total: int
    checksums: list[int]
    remarks: list[str]


@dataclass
class Checkpoint:
    """Saves and restores the sums of one tile, during one attempt at its task."""

    folder: LocalFolder | Url
    """The folder of the stage's output."""
    tile: str
    flush: Callable[[], list[str]]
    """A function that logs what the task has read so far, and returns its sources' warnings."""
    remarks: list[str] = field(default_factory=list)
    """The warnings that were saved with the restored work."""
    _next: int = 0
    _is_used: bool = False
    _took: float = 0.0
    _saved: float = 0.0
    _asked: float = 0.0

    def holds(self, meaning: str) -> bool:
        return any(head.meaning == meaning for head, _ in self._heads())

    def restore(self, state: State) -> int:
        """Fill a state of zeros from the latest intact generation. Returns the terms in it."""
        done = 0
        for head, generation in sorted(self._heads(), key=lambda found: -found[0].done):
            self._is_used = True
            if head.meaning == state.meaning and self._load(generation, head.checksums, state):
                done, self.remarks, self._next = head.done, head.remarks, 1 - generation
                break
            self._delete(generation)
        self._saved = self._asked = time.monotonic()
        return done

    def is_due(self) -> bool:
        """Tell whether to save now, because after one more slab of work it would be too late."""
        now, last = time.monotonic(), self._asked
        self._asked, worked = now, now - self._saved
        return worked + now - last >= INTERVAL and worked >= SPACING * self._took

    def save(self, state: State, done: int, total: int) -> None:
        """Write a state that holds `done` of the `total` terms over the older generation."""
        self._is_used, key, start = True, self._key(self._next), time.monotonic()
        self._delete(self._next)
        remarks, checksums = sorted({*self.remarks, *self.flush()}), [0] * len(state)

        def objects(numbers: Sequence[int]) -> Generator[tuple[str, Content], None, None]:
            for number in numbers:
                with state.reading(number) as values:
                    checksums[number] = xxhash.xxh3_64_intdigest(data := as_bytes(values).data)
                    yield f"{key}/{number}", [data]

        def store(first: int) -> None:
            with closing(objects(range(first, len(state), state.threads))) as stream:
                self.folder.put(stream)

        share(store, range(state.threads), state.threads)
        text = json.dumps(asdict(_Head(state.meaning, done, total, checksums, remarks))).encode()
        self.folder.put([(f"{key}/{_HEAD}", [xxhash.xxh3_64_hexdigest(text).encode(), text])])
        self._saved = self._asked = time.monotonic()
        self._next, self._took = 1 - self._next, self._saved - start

    def clear(self) -> None:
        for generation in (0, 1) if self._is_used else ():
            self._delete(generation)

    def _load(self, generation: int, checksums: list[int], state: State) -> bool:
        """Fill the state from a generation. If a piece is damaged, leave zeros and return False."""
        damaged: list[int] = []

        def load(number: int) -> None:
            with state.filling(number) as values:
                data = as_bytes(values)
                size = self.folder.get_into(f"{self._key(generation)}/{number}", [data])
                if size != len(data) or xxhash.xxh3_64_intdigest(data.data) != checksums[number]:
                    damaged.append(number)

        share(load, range(len(state)), state.threads)
        for number in range(len(state)) if damaged else ():
            with state.filling(number) as values:
                values.fill(0)
        return not damaged

    def _heads(self) -> list[tuple[_Head, int]]:
        return [(head, n) for n in (0, 1) if (head := _read_head(self.folder / self._key(n)))]

    def _delete(self, generation: int) -> None:
        """Empty a generation's folder, but keep it: a second attempt may be writing to it."""
        folder = self.folder / self._key(generation)
        folder.delete([_HEAD])
        folder.delete(folder.names())

    def _key(self, generation: int) -> str:
        return f"{_CHECKPOINTS}/{self.tile}.{generation}"


def _read_head(folder: LocalFolder | Url) -> _Head | None:
    data = folder.get(_HEAD) or b""
    if data[:16] == xxhash.xxh3_64_hexdigest(data[16:]).encode():
        with suppress(ValueError, TypeError):
            return _Head(**json.loads(data[16:]))
    return None


def saved_shares(folder: LocalFolder | Url) -> dict[str, float]:
    """For each tile of an output that has a checkpoint, the share of its work that this holds."""
    shares: dict[str, float] = {}
    for name in (folder / _CHECKPOINTS).names():
        if head := _read_head(folder / _CHECKPOINTS / name):
            tile = name.rpartition(".")[0]
            shares[tile] = max(shares.get(tile, 0), head.done / head.total)
    return shares


def describe_shares(shares: Collection[float]) -> str:
    return (
        f"checkpoints of {count(len(shares), 'unfinished tile')} at {sum(shares) / len(shares):.0%}"
    )


def drop_checkpoints(folder: LocalFolder | Url, but: Collection[str] = ()) -> None:
    """Remove an output's checkpoints, except those of the tiles in `but`."""
    for name in (folder / _CHECKPOINTS).names():
        if name.rpartition(".")[0] not in but:
            with suppress(StorageError):  # A second attempt at a task may still be writing.
                (folder / _CHECKPOINTS / name).remove()
