"""The identity of files that carry no checksums: their names, sizes, and times or ETags.

The time of the last status change counts too. No program can set it back, so it reveals a file
that was swapped for another and restored.
"""

import xxhash

from tilerank.storage.paths import Place
from tilerank.storage.posix import files_under
from tilerank.storage.remote.url import Url


def stamp(place: Place) -> str | None:
    """None where a server tells neither versions nor what a folder holds."""
    if isinstance(place, Url):
        entries = sorted(place.entries().items())
        if not entries or not all(entry.version for _, entry in entries):
            return None
        return f"{place}:{xxhash.xxh3_128_hexdigest(ascii(entries).encode())}"
    total = place.stat().st_ctime_ns if place.is_dir() else 0
    for name, status in files_under(place):
        entry = ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        total += xxhash.xxh3_128_intdigest(entry.encode())  # A sum needs no sorted listing.
    return f"{place}:{total:x}"
