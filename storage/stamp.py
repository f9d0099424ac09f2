"""The identity of files that carry no checksums: their names, sizes and modification times."""

from pathlib import Path

import xxhash

from tilerank.storage.posix import files_under


def stamp(path: Path) -> str:
    total = 0
    for name, status in files_under(path):
        entry = ascii((name, status.st_size, status.st_mtime_ns))
        total += xxhash.xxh3_128_intdigest(entry.encode())  # A sum needs no sorted listing.
    return f"{path}:{total:x}"
