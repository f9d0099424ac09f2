"""The identity of files that carry no checksums: their names, sizes, and times or ETags.

The time of the last status change counts too. No program can set it back, so it reveals a file
that was swapped for another and restored.
"""

from dataclasses import dataclass

import xxhash

from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.posix import files_under
from tilerank.storage.fs.remote.url import Url


def stamp(place: Place, portable: bool = False) -> str | None:
    """Return a text that changes when any file at or below `place` does.

    It is None if a server tells neither versions nor what a folder holds.

    A portable stamp holds only what other hosts and exact copies agree on.
    """
    if isinstance(place, Url):
        entries = sorted(place.entries().items())
        if not entries or not all(entry.version for _, entry in entries):
            return None
        return f"{place}:{xxhash.xxh3_128_hexdigest(ascii(entries).encode())}"
    total = place.stat().st_ctime_ns if place.is_dir() and not portable else 0
    for name, status in files_under(place):
        times = (int(status.st_mtime),) if portable else (status.st_mtime_ns, status.st_ctime_ns)
        entry = ascii((name, status.st_size, *times))
        total += xxhash.xxh3_128_intdigest(entry.encode())  # A sum needs no sorted listing.
    return f"{place}:{total:x}"


@dataclass(frozen=True)
class Unchecked:
    """An input without checksums, whose stamp shows whether a worker sees the driver's files."""

    place: Place

    def stamp(self) -> str | None:
        with storage_errors(f"read {self}"):
            return stamp(self.place, portable=True)

    def __str__(self) -> str:
        return str(self.place)
