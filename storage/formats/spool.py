"""A pipe can be read only once and from its start, so what it holds is copied to scratch."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from tilerank.errors import FormatError
from tilerank.storage.formats.opened import Opened
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place
from tilerank.units import MiB


def spooled(pipe: str, scratch: Place | None, open_copy: Callable[[Path], Opened]) -> Opened:
    """The copy lasts as long as the source that is opened from it."""
    parent = scratch if isinstance(scratch, Path) else Path(tempfile.gettempdir())
    with storage_errors(f"copy {pipe} to {parent}"):
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="tilerank-pipe-", dir=parent)).resolve()
        try:
            with open(pipe, "rb") as source, (copy := folder / Path(pipe).name).open("wb") as file:
                shutil.copyfileobj(source, file, MiB)
            if not copy.stat().st_size:
                raise FormatError(f"Nothing came through {pipe}. Check the program that feeds it.")
            opened = open_copy(copy)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    weakref.finalize(opened.window.base, _remove, folder, os.getpid())
    return opened


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the finalizer.
        shutil.rmtree(folder, ignore_errors=True)
