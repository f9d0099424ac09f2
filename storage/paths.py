"""From what a user typed to a path that means the same in every process."""

import os
import re
from pathlib import Path

from tilerank.errors import ArgumentError


def local_path(location: str | os.PathLike[str]) -> Path:
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise ArgumentError(f"{location!r} is not a path. Give a string or a pathlib.Path.")
    # The URL itself stays out of the message: it may hold credentials.
    if match := re.match(r"([a-z][a-z0-9+.:-]*)://", text, re.IGNORECASE):
        raise ArgumentError(
            f"{match[1]}:// URLs are not supported. Use a path on a local or mounted file system."
        )
    return Path(os.path.realpath(os.path.expanduser(text)))
