"""A pipe can be read only once and from its start, so what it holds is copied to scratch."""

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from tilerank.errors import FormatError, TilerankError
from tilerank.storage.formats.opened import Opened
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place
from tilerank.units import MiB

_PREFIX = "tilerank-pipe-"
_FOLDER = re.compile(rf".*/{_PREFIX}\w{{8}}(?=/)")


def shown(path: object) -> str:
    """Return a path as messages give it: for the copy of a pipe, that is the pipe's own."""
    return _FOLDER.sub("", str(path))


def spooled(pipe: str, scratch: Place | None, open_copy: Callable[[Path], Opened]) -> Opened:
    """Copy a pipe to scratch and open the copy, which lasts as long as the source over it."""
    parent = scratch if isinstance(scratch, Path) else Path(tempfile.gettempdir())
    with storage_errors(f"copy {pipe} to {parent}"):
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
        try:
            copy = folder / os.path.abspath(pipe).lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            with open(pipe, "rb") as source, copy.open("wb") as file:
                shutil.copyfileobj(source, file, MiB)
            if not copy.stat().st_size:
                raise FormatError(f"Nothing came through {pipe}. Check the program that feeds it.")
            opened = open_copy(copy)
        except BaseException as error:
            if isinstance(error, TilerankError):
                error.args = (str(error).replace(str(folder), ""),)
            shutil.rmtree(folder, ignore_errors=True)
            raise
    base = opened.window.base
    base.note = base.note.replace(str(folder), "")
    weakref.finalize(base, _remove, folder, os.getpid())
    return opened


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the finalizer.
        shutil.rmtree(folder, ignore_errors=True)
