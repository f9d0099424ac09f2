"""A place in an object store: as much of a `Path` as readers need, and a `Folder`."""

from __future__ import annotations

import io
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import ArgumentError, StorageError
from tilerank.sharing import share
from tilerank.storage.failures import storage_errors
from tilerank.storage.folder import Content
from tilerank.storage.remote.access import Access
from tilerank.units import MiB

Result = TypeVar("Result")

REQUESTS = 16
"""At once, where each is small or is served inside the store."""
_PARTS = re.compile(r"([a-z][a-z0-9+.-]*)://([^/]*@)?([^?]*)(.*)", re.I | re.S)
_FLAT = ("s3", "gs", "gcs", "az", "abfs", "abfss")
"""Object stores proper. Other protocols may have folders, which must be made and removed."""
ARRAY_METADATA = ("zarr.json", ".zarray")
"""Of Zarr's two versions."""
_VERSIONS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created")


class Entry(NamedTuple):
    size: int
    version: str
    """Changes with every write, as far as the store tells."""


@dataclass(frozen=True, repr=False)
class Url:
    """It prints without its credentials."""

    protocol: str
    location: str
    account: int
    """Tells the same name at two endpoints apart."""
    access: Access = field(compare=False)

    @staticmethod
    def parse(text: str, options: Mapping[str, Any]) -> Url:
        match = _PARTS.fullmatch(text)
        protocol = match[1].lower().replace("s3a", "s3") if match else ""
        if not match or not match[3].strip("/"):
            raise ArgumentError(
                "That URL is empty, or chains protocols. Give one such as s3://bucket/A.zarr."
            )
        if protocol in ("s3", "gs", "gcs") and re.match(r"[^/]*://[^/]*(@|:.*@)", text):
            raise ArgumentError(
                f"{protocol}:// URLs cannot hold credentials. Give them in the environment, or as "
                "storage_options=."
            )
        if not match[2] and re.match(r"[^/]*://[^/]*:.*@", text):
            raise ArgumentError(
                "That URL seems to hold a password with / in it. Write that as %2F, and an @ in "
                "the path as %40."
            )
        if match[4] and not protocol.startswith("http"):
            raise ArgumentError(
                f"{protocol}:// URLs cannot hold a ?. Choose another name, and give any settings "
                "as storage_options=."
            )
        access = Access(protocol, match[2] or "", match[4], dict(options))
        root = "/" * match[3].startswith("/")
        location = root + "/".join(part for part in match[3].split("/") if part)
        access.connect(location)
        return Url(protocol, location, hash(repr(sorted(options.items()))), access)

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

    def request(self, action: str, call: Callable[[Any, str], Result]) -> Result:
        def in_a_folder(system: Any, path: str) -> Result:
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
            return call(system, path)

        is_flat = self.protocol in _FLAT or action not in ("write", "copy")
        return self.access.request(action, self.location, call if is_flat else in_a_folder)

    def entry(self) -> Entry | None:
        """Of the object with this very name."""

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
        """Every object at or below this place, by relative name."""

        def find(system: Any, path: str) -> dict[str, Entry]:
            found = system.find(f"{path}/", detail=True).items()
            inside = {
                name[len(path) + 1 :]: about for name, about in found if name.startswith(f"{path}/")
            }
            return {
                name: _entry(about) for name, about in inside.items() if name.rpartition("/")[2]
            }

        if self.protocol.startswith("http"):  # A web server lists nothing, and may show an index.
            is_folder = any((self / name).is_file() for name in ARRAY_METADATA)
            return {} if is_folder or not (entry := self.entry()) else {"": entry}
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
        is_web = self.protocol.startswith("http")
        return is_web and any((self / name).is_file() for name in ARRAY_METADATA)

    def open(self, mode: str = "rb", buffering: int = -1) -> BinaryIO:
        """For reading. Each read is one request, of just that size."""
        assert mode == "rb"
        if (entry := self.entry()) is None:
            raise FileNotFoundError(2, "No such object")
        return RemoteFile(self, entry.size)  # type: ignore[return-value]

    def fetch(self, start: int, stop: int) -> bytes:
        def ranged(system: Any, path: str) -> bytes:
            try:
                return bytes(system.cat_file(path, start=start, end=stop))
            except OSError as error:
                if not re.search("range", str(error), re.I):
                    raise
                return b""  # It begins past the end.

        data = self.request("read", ranged)
        if len(data) > max(16 * MiB, stop - start):
            raise StorageError(f"The server of {self} cannot send part of a file. Download it.")
        return data[start:stop] if len(data) > stop - start else data

    def get(self, key: str) -> bytes | None:
        once = {"max_concurrency": 1} if self.protocol == "s3" else {}  # Or it asks the size first.
        with suppress(FileNotFoundError):
            return bytes((self / key).request("read", lambda s, path: s.cat_file(path, **once)))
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
                tag = system.info(path).get("ETag")
                if system.cat_file(path) != expected:
                    raise FileExistsError
                condition = {"IfMatch": tag} if self.protocol == "s3" else {}
            try:
                system.pipe_file(path, data, **condition)
            except OSError as error:
                if re.search("pre-?condition", str(error), re.I):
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
        part = max(8 * MiB, file.stat().st_size // 9000)  # S3 takes 10,000 parts.

        def send(system: Any, path: str) -> None:
            with file.open("rb") as source, system.open(path, "wb", block_size=part) as target:
                shutil.copyfileobj(source, target, MiB)

        self.request("write", send)

    def copy_to(self, target: Url) -> None:
        """Inside the store."""
        here = self.access.connect(self.location)[1]
        target.request("copy", lambda system, path: system.cp_file(here, path))

    def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            paths = self.request("list", lambda system, path: system.ls(f"{path}/", detail=False))
            found = (PurePosixPath(path) for path in paths)
            return [path.name for path in found if path.parent.name == self.name]
        return []

    def create(self) -> None:
        """An object store has no folders, and no unfinished writes."""

    def delete(self, keys: Iterable[str]) -> None:
        def one(key: str) -> None:
            with suppress(FileNotFoundError):
                (self / key).request("remove", lambda system, path: system.rm_file(path))

        share(one, list(keys), REQUESTS)

    def remove(self) -> None:
        self.delete(self.entries())
        self.remove_folders()

    def remove_folders(self) -> None:
        """This one and those inside it, if they hold no file."""
        if self.protocol not in _FLAT and not self.entries():
            with suppress(FileNotFoundError):
                self.request("remove", lambda system, path: system.rm(path, recursive=True))


def _entry(about: Mapping[str, Any]) -> Entry:
    return Entry(int(about["size"] or 0), " ".join(str(about[n]) for n in _VERSIONS if n in about))


class RemoteFile(io.RawIOBase):
    def __init__(self, url: Url, size: int) -> None:
        self.url, self.size, self.position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        stop = self.size if size < 0 else min(self.size, self.position + size)
        data = self.url.fetch(self.position, stop) if stop > self.position else b""
        self.position += len(data)
        return data
