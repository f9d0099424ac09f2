"""The interface that Parquet and Arrow tables share: columns that are read in groups of rows."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from tilerank.caching import cached_property
from tilerank.errors import DamagedError, TilerankError
from tilerank.storage.core.source import changed
from tilerank.storage.formats.files.stream import buffered
from tilerank.storage.formats.spool import shown
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.fs.stamp import stamp
from tilerank.units import MiB

LABEL_BYTES = 2 * MiB
"""Bytes of row names that are decoded at once."""


class ColumnReader(Protocol):
    def batches(self, name: str, group: int, size: int) -> Iterator[Any]:
        """A column's values in a group of rows, at most `size` at a time."""

    def longest_repeated(self, name: str, group: int) -> int:
        """The length of the longest text in a column's dictionary."""


class Columnar(ABC):
    """A table whose columns can be read a group of rows at a time. It is a file, or an object."""

    format: str
    unit: str
    types: dict[str, Any]
    is_ambiguous: bool
    pandas_index: Sequence[Any]
    groups: list[int]
    """The number of rows in each group."""

    def __init__(self, path: Place | None) -> None:
        self.name = shown(path) if path else "the Arrow table"
        self.paths: tuple[Place, ...] = (path,) if path else ()
        self.stamp = stamp(path) if path else None
        self.key: Hashable = (path, self.stamp) if path else object()

    @cached_property
    def edges(self) -> list[int]:
        return list(accumulate(self.groups, initial=0))

    def check(self) -> None:
        if self.paths and stamp(self.paths[0]) != self.stamp:
            raise changed(self.name)

    def identity(self) -> str | None:
        self.check()
        return self.stamp

    @contextmanager
    def stored(self) -> Iterator[Any]:
        with storage_errors(f"read {self.name}"):
            is_remote = isinstance(path := self.paths[0], Url)
            stored = buffered(path) if is_remote else pa.OSFile(os.fsencode(str(path)))
        try:
            with stored:
                yield stored
        except (TilerankError, MemoryError):
            raise
        except (OSError, ValueError, EOFError, pa.ArrowException) as error:
            problem = str(error).strip().rstrip(".")
            raise DamagedError(
                f"{self.name} cannot be read as {self.format}: {problem}. Copy or write it again."
            ) from None

    @abstractmethod
    def opened(self) -> AbstractContextManager[ColumnReader]: ...

    @abstractmethod
    def memory_and_nulls(self, names: list[str], nulls_matter: bool) -> tuple[int, bool]:
        """Return the memory that reading one of these columns takes, and whether any has nulls."""

    @abstractmethod
    def label_sizes(self, name: str) -> tuple[int, int]:
        """Return the greatest mean length of the labels in a page, and the largest page's size."""


def longest_in_dictionary(values: Any) -> int:
    """Return the length of the longest text in an array's dictionary, or 0 if it has none."""
    texts = getattr(values, "dictionary", None)
    return 0 if texts is None else pc.max(pc.binary_length(texts)).as_py() or 0
