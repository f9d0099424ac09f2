"""The same calls on an open file, whether it is local or remote."""

import os
from typing import BinaryIO

import numpy as np

from tilerank.buffers import Array
from tilerank.storage.fs import posix
from tilerank.storage.fs.remote.file import RemoteFile
from tilerank.units import MiB

_LARGEST_REQUEST = 4 * MiB


def file_size(file: BinaryIO) -> int:
    return file.size if isinstance(file, RemoteFile) else os.fstat(file.fileno()).st_size


def read_at(file: BinaryIO, buffer: Array, offset: int) -> int:
    """Fill a byte buffer from an offset. Returns fewer bytes only at the end of the file."""
    if not isinstance(file, RemoteFile):
        return posix.read_at(file.fileno(), buffer, offset)
    file.seek(offset)
    done = 0
    while done < len(buffer) and (data := file.read(min(_LARGEST_REQUEST, len(buffer) - done))):
        buffer[done : done + len(data)] = np.frombuffer(data, np.uint8)
        done += len(data)
    return done
