"""The few operations that the write path asks of storage, and their local implementation.

Objects are written whole, and the protocol neither appends nor renames, so an object store can
serve it too.
"""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from tilerank.buffers import Array
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.posix import read_at, start_writeback, sync_directory, write_directly
from tilerank.units import MiB

Content = Sequence[bytes | memoryview]

_BATCH, _BATCH_BYTES = 32, 16 * MiB
_UNFINISHED = ".unfinished"


class Folder(Protocol):
    """Objects under a common prefix. Keys are separated by slashes."""

    @property
    def path(self) -> Any:
        """A `Path`, or for an object store the folder itself."""

    def __truediv__(self, name: str) -> Folder: ...

    def get(self, key: str, most: int | None = None) -> bytes | None:
        """The object or its first bytes, or None if it is absent."""

    def get_into(self, key: str, buffers: Sequence[Array], start: int = 0) -> int | None:
        """Fill the buffers in turn, from byte `start`.

        Returns the object's full size, or None if it is absent.
        """

    def put(self, objects: Iterable[tuple[str, Content]]) -> None:
        """Store each object whole or not at all. All are durable on return.

        An object's content is consumed before the next is asked for, so buffers may be reused.
        """

    def names(self) -> list[str]:
        """List the names of the objects and folders directly under this folder."""


@dataclass(frozen=True)
class LocalFolder:
    """A folder of the file system. It never creates itself, so that a task which outlives its
    job fails instead of writing into a place that was published or removed."""

    path: Path
    durable: bool = True
    """False for scratch that no later run could resume from."""
    cached: bool = True
    """False to write large objects past the page cache, which spares the cores the copying."""

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> LocalFolder:
        return replace(self, path=self.path / name)

    def get(self, key: str, most: int | None = None) -> bytes | None:
        path = self.path / key
        absence = suppress(FileNotFoundError, NotADirectoryError)
        with storage_errors(f"read {path}"), absence, path.open("rb") as file:
            return file.read(most)
        return None

    def get_into(self, key: str, buffers: Sequence[Array], start: int = 0) -> int | None:
        path = f"{self.path}/{key}"
        with storage_errors(f"read {path}"):
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except (FileNotFoundError, NotADirectoryError):
                return None
            try:
                # One call settles the usual case: the spare byte shows that nothing follows.
                size = os.preadv(descriptor, [*(b.data for b in buffers), bytearray(1)], start)
                wanted = sum(map(len, buffers))
                if size == wanted and (size or not start):
                    return start + size
                offset, actual = start, os.fstat(descriptor).st_size
                for buffer in buffers if size < wanted else ():  # A read may stop short.
                    offset += read_at(descriptor, buffer, offset)
                return actual
            finally:
                os.close(descriptor)

    def put(self, objects: Iterable[tuple[str, Content]]) -> None:
        remaining, directories = iter(objects), {self.path}
        with storage_errors(f"write to {self.path}"):
            while self._put_batch(islice(remaining, _BATCH), directories):
                pass
            if self.durable:
                for directory in directories:
                    sync_directory(directory)

    def _put_batch(self, objects: Iterable[tuple[str, Content]], directories: set[Path]) -> bool:
        """Write several files before syncing any, so that the disk works while we copy."""
        written: list[tuple[BinaryIO, Path, Path]] = []
        size = 0
        with ExitStack() as cleanup:
            for key, content in objects:
                for parent in reversed(Path(key).parents[:-1]):
                    if self.path / parent not in directories:
                        (self.path / parent).mkdir(exist_ok=True)
                        directories.add(self.path / parent)
                temporary = self.path / f"{uuid.uuid4().hex}{_UNFINISHED}"
                cleanup.callback(temporary.unlink, missing_ok=True)
                file = cleanup.enter_context(temporary.open("xb"))
                first, *others = content
                direct = not self.cached and len(first) >= MiB
                done = write_directly(file.fileno(), first) if direct else 0
                file.writelines([first[done:], *others])
                file.flush()
                if self.durable:
                    start_writeback(file.fileno())
                written.append((file, temporary, self.path / key))
                if (size := size + len(first)) >= _BATCH_BYTES:
                    break
            if self.durable:
                for opened, _, _ in written:
                    os.fsync(opened.fileno())
            for _, temporary, final in written:
                temporary.replace(final)
        return bool(written)

    def names(self) -> list[str]:
        with storage_errors(f"list {self.path}"), suppress(FileNotFoundError, NotADirectoryError):
            return [name for name in os.listdir(self.path) if not name.endswith(_UNFINISHED)]
        return []

    def create(self) -> None:
        """Make the folder, or clear it of the writes that a killed process left unfinished."""
        with storage_errors(f"create {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            for leftover in self.path.glob(f"*{_UNFINISHED}"):
                leftover.unlink(missing_ok=True)

    def delete(self, keys: Iterable[str]) -> None:
        with storage_errors(f"remove from {self.path}"):
            for key in keys:
                (self.path / key).unlink(missing_ok=True)

    def remove(self) -> None:
        with storage_errors(f"remove {self.path}"), suppress(FileNotFoundError):
            shutil.rmtree(self.path)
