"""The identity of files that carry no checksums: their names, sizes and times.

The time of the last status change counts too. No program can set it back, so it reveals a file
that was swapped for another and restored.
"""

from pathlib import Path

import xxhash

from tilerank.storage.posix import files_under


def stamp(path: Path) -> str:
    total = path.stat().st_ctime_ns if path.is_dir() else 0
    for name, status in files_under(path):
        entry = ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        total += xxhash.xxh3_128_intdigest(entry.encode())  # A sum needs no sorted listing.
    return f"{path}:{total:x}"
