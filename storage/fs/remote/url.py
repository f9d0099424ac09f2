"""A place in an object store: as much of a `Path` as readers need, and a `Folder`."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import StorageError
from tilerank.sharing import share
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.folder import Content
from tilerank.storage.fs.remote import clients
from tilerank.storage.fs.remote.access import Access
from tilerank.storage.fs.remote.file import RemoteFile
from tilerank.storage.fs.remote.parsing import parse_url
from tilerank.units import MiB

Result = TypeVar("Result")

REQUESTS = 16
"""The number of concurrent requests, where each is small or is served inside the store."""
ARRAY_METADATA = ("zarr.json", ".zarray")
"""The names of an array's metadata in Zarr v3 and v2."""
_VERSIONS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created")


class Entry(NamedTuple):
    size: int
    version: str
    """A text that changes with every write, as far as the store tells."""


@dataclass(frozen=True, repr=False)
class Url:
    """An object or a folder in a remote store. It prints without its credentials."""

    protocol: str
    location: str
    account: str
    """A digest that tells the same name apart at two endpoints, or under two logins or queries."""
    access: Access = field(compare=False)

    @staticmethod
    def parse(text: str, options: Mapping[str, Any]) -> Url:
        access, location = parse_url(text, options)
        access.connect(location)
        return Url(access.protocol, location, access.account, access)

    def __repr__(self) -> str:
        return f"{self.protocol}://{self.location}"

    def __truediv__(self, name: str) -> Url:
        return replace(self, location=f"{self.location}/{name}") if name else self

    @property
    def path(self) -> Url:
        return self

    @property
    def name(self) -> str:
        return PurePosixPath(self.location).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.location).suffix

    @property
    def parents(self) -> list[Url]:
        above = PurePosixPath(self.location).parents
        return [replace(self, location=str(parent)) for parent in above if parent.name]

    @property
    def is_web(self) -> bool:
        return self.protocol.startswith("http")

    @property
    def canonical(self) -> str:
        """One name for all spellings of the URL. It leaves out the account."""
        if self.access.family in ("azure", "gs"):
            return f"{self.access.family}://{self.access.connect(self.location)[1]}"
        return str(self)

    def request(self, action: str, call: Callable[[Any, str], Result]) -> Result:
        def in_a_folder(system: Any, path: str) -> Result:
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
            return call(system, path)

        is_flat = self.access.family or action not in ("write", "copy")
        return self.access.request(action, self.location, call if is_flat else in_a_folder)

    def entry(self) -> Entry | None:
        """Return the size and version of the object with exactly this name, or None."""

        def head(system: Any, path: str) -> Entry | None:
            if self.protocol != "s3":
                return _entry(about) if (about := system.info(path))["type"] == "file" else None
            bucket, key, _ = system.split_path(path)  # `info` would go on to look for a folder.
            about = key and system.call_s3("head_object", Bucket=bucket, Key=key, **system.req_kw)
            return _entry({**about, "size": about["ContentLength"]}) if about else None

        with suppress(FileNotFoundError):
            return self.request("read", head)
        return None

    def entries(self) -> dict[str, Entry]:
        """Every object at or below this place, by relative name.

        The versions include the origin, since objects at two places may agree in size and time.
        """
        found, origin = self._listing().items(), self.access.origin
        return {name: Entry(size, version and version + origin) for name, (size, version) in found}

    def _listing(self) -> dict[str, Entry]:
        def find(system: Any, path: str) -> dict[str, Entry]:
            found = system.find(f"{path}/", detail=True).items()
            inside = {
                name[len(path) + 1 :]: about for name, about in found if name.startswith(f"{path}/")
            }
            return {
                name: _entry(about) for name, about in inside.items() if name.rpartition("/")[2]
            }

        if self.is_web:  # A web server lists nothing, and may show an index.
            return {} if self._has_zarr_metadata() or not (entry := self.entry()) else {"": entry}
        if entry := self.entry():
            return {"": entry}
        with suppress(FileNotFoundError):
            return self.request("list", find)
        return {}

    def is_file(self) -> bool:
        return self.entry() is not None

    def exists(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.request("read", lambda system, path: system.info(path)))
        return self.is_web and self._has_zarr_metadata()

    def _has_zarr_metadata(self) -> bool:
        return any((self / name).is_file() for name in ARRAY_METADATA)

    def open(self, mode: str = "rb", buffering: int = -1) -> BinaryIO:
        """Open the object for reading. Each read is one request, of just the size asked for."""
        assert mode == "rb"
        if (entry := self.entry()) is None:
            raise FileNotFoundError(2, "No such object")
        return RemoteFile(self.fetch, entry.size)  # type: ignore[return-value]

    def fetch(self, start: int, stop: int) -> bytes:
        def ranged(system: Any, path: str) -> bytes:
            try:
                return bytes(system.cat_file(path, start=start, end=stop))
            except Exception as error:
                if clients.status_of(error) != 416:
                    raise
                return b""  # It begins past the end.

        data = self.request("read", ranged)
        if len(data) > max(16 * MiB, stop - start):
            raise StorageError(f"The server of {self} cannot send part of a file. Download it.")
        return data[start:stop] if len(data) > stop - start else data

    def get(self, key: str, most: int | None = None) -> bytes | None:
        with suppress(FileNotFoundError):
            if most is not None:
                return (self / key).fetch(0, most)
            return (self / key).request("read", partial(clients.read_whole, self.access.family))
        return None

    def get_into(self, key: str, buffers: Sequence[Array], start: int = 0) -> int | None:
        wanted = sum(map(len, buffers))
        try:  # The spare byte shows that nothing follows.
            data = (self / key).fetch(start, start + wanted + 1) if wanted else b""
        except FileNotFoundError:
            return None
        rest = np.frombuffer(data, np.uint8)
        for buffer in buffers:
            buffer[: len(rest)], rest = rest[: len(buffer)], rest[len(buffer) :]
        if 0 < len(data) <= wanted:
            return start + len(data)
        entry = (self / key).entry()
        return entry.size if entry else None

    def put(self, objects: Iterable[tuple[str, Content]]) -> None:
        for key, content in objects:
            (self / key)._store(b"".join(content))

    def _store(self, data: bytes) -> None:
        with storage_errors(f"write {self}"):
            self.request("write", lambda system, path: system.pipe_file(path, data))

    def put_if(self, data: bytes, expected: bytes | None) -> bool:
        """Write this object only if it holds `expected`, or with None, only if it is absent."""

        def swap(system: Any, path: str) -> None:
            condition = {"mode": "create"}
            if expected is not None:
                condition = clients.if_unchanged(self.access.family, system.info(path))
                if system.cat_file(path) != expected:
                    raise FileExistsError
            try:
                system.pipe_file(path, data, **condition)
            except Exception as error:
                if clients.status_of(error) == 412:
                    raise FileExistsError from None
                raise

        with storage_errors(f"write {self}"):
            try:
                self.request("write", swap)
            except (FileExistsError, FileNotFoundError) as error:
                if expected is None and isinstance(error, FileNotFoundError):
                    raise  # There is no such bucket.
                return self.get("") == data  # A retry may have met its own first attempt.
        return True

    def upload(self, file: Path) -> None:
        def send(system: Any, path: str) -> None:
            with (
                file.open("rb") as source,
                clients.open_upload(
                    self.access.family, system, path, file.stat().st_size
                ) as target,
            ):
                shutil.copyfileobj(source, target, MiB)

        self.request("write", send)

    def copy_to(self, target: Url, size: int = 0) -> None:
        """Copy inside the store. An object that may be huge needs its `size`."""
        here = self.access.connect(self.location)[1]
        family, stall = self.access.family, self.access.copy_silence
        target.request("copy", lambda s, path: clients.copy(family, s, here, path, size, stall))

    def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            paths = self.request("list", lambda system, path: system.ls(f"{path}/", detail=False))
            found = (PurePosixPath(path) for path in paths)
            return [path.name for path in found if path.parent.name == self.name]
        return []

    def create(self) -> None:
        """Do nothing, since an object store has no folders and no unfinished writes."""

    def delete(self, keys: Iterable[str]) -> None:
        def one(key: str) -> None:
            with suppress(FileNotFoundError):
                (self / key).request("remove", lambda system, path: system.rm_file(path))

        share(one, list(keys), REQUESTS)

    def remove(self) -> None:
        self.delete(self.entries())
        self.remove_folders()

    def remove_folders(self) -> None:
        """Remove this folder and those inside it if they hold no file, where folders exist."""
        if not self.access.family and not self.entries():
            with suppress(FileNotFoundError):
                self.request("remove", lambda system, path: system.rm(path, recursive=True))


def _entry(about: Mapping[str, Any]) -> Entry:
    return Entry(int(about["size"] or 0), " ".join(str(about[n]) for n in _VERSIONS if n in about))
