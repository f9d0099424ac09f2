"""Putting a finished result in place: by a rename, or in an object store by copies."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from tilerank.sharing import share
from tilerank.storage.fs.paths import Place, folder_at
from tilerank.storage.fs.posix import exchange, sync_directory
from tilerank.storage.fs.remote.url import ARRAY_METADATA, REQUESTS, Url
from tilerank.storage.stores.group import kind_of, loose_files, read_fields
from tilerank.storage.stores.labels import page_names
from tilerank.storage.stores.manifest import CHECKSUMS, METADATA, Manifest, tagged

Signature = list[int]
"""Numbers that are recorded before publishing, and show afterwards whether it was finished."""

_METADATA_NAMES = (*ARRAY_METADATA, ".zmetadata")
"""While a folder has none of these files, no reader takes it for an array."""


class RenamePublisher:
    def __init__(self, destination: Path) -> None:
        self.destination = destination

    def signature(self, result: Place) -> Signature:
        """Return the inode and the modification time, which a rename leaves unchanged."""
        assert isinstance(result, Path)
        status = result.stat()
        return [status.st_ino, status.st_mtime_ns]

    def is_done(self, signature: Signature) -> bool:
        with suppress(FileNotFoundError):
            return signature == self.signature(self.destination)
        return False

    def publish(self, result: Place, trash: Place, check: Callable[[], None]) -> None:
        """Rename the result to the destination, and move any old folder to `trash`.

        Readers see the old content or the new. Only on file systems that cannot swap two folders is
        there an instant with neither, and after a kill then, a rerun publishes.
        """
        assert isinstance(result, Path)
        assert isinstance(trash, Path)
        path = self.destination
        if result.is_dir():
            _untag(result)
        if not path.is_dir():
            result.replace(path)
        elif exchange(result, path):
            result.rename(trash)
        else:
            path.rename(trash)
            try:
                result.rename(path)
            except BaseException:
                if not path.exists():
                    trash.rename(path)
                raise
        sync_directory(path.parent)


class CopyPublisher:
    def __init__(self, destination: Url) -> None:
        self.destination = destination

    def signature(self, result: Place) -> Signature:
        """Return hashes of the last object to be written, and of the version that it replaces."""
        assert isinstance(result, Url)
        return [_content_and_version(result)[0], _content_and_version(self.destination)[1]]

    def is_done(self, signature: Signature) -> bool:
        content, version = _content_and_version(self.destination)
        return content == signature[0] and version != signature[1]

    def publish(self, result: Place, trash: Place, check: Callable[[], None]) -> None:
        """Copy the result to the destination.

        The old metadata is deleted first and the new is written last, so no reader opens a mixture.

        `check` raises if the job should stop.
        """
        assert isinstance(result, Url)
        target = self.destination

        def copy(keys: tuple[str, str]) -> None:
            check()
            (result / keys[0]).copy_to(target / keys[1])

        def delete(key: str) -> None:
            check()
            target.delete([key])

        if entry := result.entry():
            check()
            result.copy_to(target, entry.size)
            return
        arrays = _arrays(result)
        chunks = _chunks(arrays)
        old = target.entries().keys()
        metadata = {key for key in old if key.rpartition("/")[2] in _METADATA_NAMES}
        share(delete, list(metadata), REQUESTS)
        share(delete, list(old - metadata - set(chunks.values())), REQUESTS)
        share(copy, list(chunks.items()), REQUESTS)
        last = [f"{prefix}{name}" for prefix in arrays for name in (CHECKSUMS, METADATA)]
        labels = [prefix + name for prefix in arrays for name in page_names(arrays[prefix].labels)]
        for key in dict.fromkeys([*loose_files(result), *labels, *last, METADATA]):
            copy((key, key))


def publisher(destination: Place) -> RenamePublisher | CopyPublisher:
    return (
        CopyPublisher(destination) if isinstance(destination, Url) else RenamePublisher(destination)
    )


def _arrays(result: Place) -> dict[str, Manifest]:
    """Return the manifest of each array in a result, by the prefix of its keys."""
    folder, found = folder_at(result), {}
    for name in read_fields(folder)["members"] if kind_of(folder) else [""]:
        manifest = Manifest.read(folder / name)
        assert manifest is not None
        found[f"{name}/" if name else ""] = manifest
    return found


def _chunks(arrays: dict[str, Manifest]) -> dict[str, str]:
    """Map the key under which each chunk was written to its key in Zarr."""
    keys = {}
    for prefix, manifest in arrays.items():
        for (i, j), checksum in np.ndenumerate(manifest.checksums):
            key = prefix + manifest.layout.key(i, j)
            keys[tagged(key, int(checksum))] = key
    return keys


def _untag(result: Path) -> None:
    """Rename the chunks to their keys in Zarr, and delete those left by repeated tasks."""
    chunks = _chunks(_arrays(result))
    for written, key in chunks.items():
        try:
            (result / written).replace(result / key)
        except FileNotFoundError:
            (result / key).stat()  # Then an earlier run has come this far.
    for folder in {(result / key).parent for key in chunks.values()}:
        for duplicate in folder.glob("*-*"):
            duplicate.unlink(missing_ok=True)
        sync_directory(folder)


def _content_and_version(place: Url) -> tuple[int, int]:
    """Hashes of the content and the version of a file, or of an array's metadata."""
    entry = place.entry()
    content = entry.size if entry else place.get(METADATA)
    version = entry or (place / METADATA).entry()
    first, second = (xxhash.xxh3_64_intdigest(ascii(x).encode()) for x in (content, version))
    return first, second
