"""Scratch folders that last as long as one call."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url


@contextmanager
def temporary_folder(parent: Place | None) -> Iterator[Place]:
    if isinstance(parent, Url):
        try:
            yield (url := parent / f"tilerank-{uuid.uuid4().hex}")
        finally:
            url.remove()
        return
    with storage_errors(f"create a scratch folder in {parent or tempfile.gettempdir()}"):
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory("", "tilerank-", parent, ignore_cleanup_errors=True)
    with folder as name:
        yield Path(name).resolve()
