"""What every readable matrix offers: windows, their cost, and an identity."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, Shape
from tilerank.errors import DTypeError, InputChangedError, ShapeError
from tilerank.storage.core.node import Node, View
from tilerank.storage.fs.paths import Place

LabelReader = Callable[[], Iterator[str]]


@dataclass(frozen=True)
class ReadProfile:
    """What reading costs. The times are nominal: they only rank one plan against another."""

    grain: Shape
    """Touching any element of a cell of this shape reads all of the cell."""
    request: Shape
    """Each cell of this shape that is touched takes one request."""
    workspace: int = 0
    """Bytes that the caller lends to `read_into`."""
    overhead: int = 0
    """Bytes that a read may allocate in addition to the workspace."""
    retained: int = 0
    """The part of `overhead` that may stay with the process afterwards."""
    request_seconds: float = 40e-6
    byte_seconds: float = 0.25e-9
    copy_seconds: float = 0
    """The time to copy a byte into place, which a window one cell wide does not pay."""
    unit: str = ""
    """The indivisible unit, named when it is too large for the memory limit."""
    library: int = 0
    """Bytes that a worker needs to import the reader's library."""
    amplification: float = 1
    """Bytes that are read from storage for each byte of a source that is computed."""
    compute_seconds: float = 0
    """The time to compute each byte that is asked for, however little of a cell that is."""

    @property
    def memory(self) -> int:
        return self.workspace + self.overhead


class Source(Node):
    """A matrix that can be read in windows, from any thread, fastest along its rows.

    A vector is a source of one column. Column-major data is the source of its transpose.
    """

    children: tuple[View[Source], ...] = ()
    """The sources that it reads from. The planner stages any that is slow to read."""
    profile: ReadProfile
    paths: tuple[Place, ...] = ()
    """The files and folders it reads, which no output may overlap."""
    made_from: tuple[Place, ...] = ()
    """Further inputs, which no output may replace, but which workers need not see."""
    in_memory: bool = False
    """Whether it lives in this process, where other processes cannot read it."""
    is_hashed: bool = False
    """Whether its identity covers the content of its files, and not only their times."""
    read_once: bool = False
    """Whether reading is so slow that a product must stage it first."""
    sequential: bool = False
    """Whether it is fast only in whole rows, from top to bottom, in one process."""
    note: str = ""
    """A line for the report, on what was detected in a file."""
    omits: bool = False
    """Whether the reader has left out a part of the file which a user might have wanted."""
    remarks: Collection[str] = ()
    """Warnings that have come up while reading, which a job passes on to the user."""
    label_readers: tuple[LabelReader | None, LabelReader | None] = None, None
    """Functions that yield the row and column labels, if a container stores those separately."""

    @abstractmethod
    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        """Fill `out`, casting to its dtype. Both ranges ascend and neither is empty."""

    def borrow(self, rows: range, cols: range) -> Array | None:
        """The values without a copy, if they lie in memory. They must not be changed."""
        return None

    def labels(self, axis: int) -> Iterator[str] | None:
        return reader() if (reader := self.label_readers[axis]) else None

    def label_memory(self, axis: int) -> int:
        return self.profile.memory

    def absent(self) -> str:
        """Describe the chunks that were never stored, or return "". This lists the whole store."""
        return ""

    def for_tasks(self) -> Source:
        """Return this source without anything that need not be sent to the workers."""
        return self

    def changed(self) -> InputChangedError:
        return changed(self.name)

    def note_choice(self, container: object, choice: str) -> None:
        """Say first in the note which member of a container this is."""
        rest = self.note.removeprefix(f"{self.name}: ")
        self.note = f"{container}: took {choice}" + f", {rest}" * bool(rest)


def changed(name: object) -> InputChangedError:
    return InputChangedError(
        f"{name} changed after it was opened. Open it again and repeat the call."
    )


def absent_chunks(name: str, present: int, total: int, fill: object, noun: str = "chunks") -> str:
    absent = f"{total - present:,} of {total:,} {noun} absent, and read as the fill value {fill}"
    return f"{name}: {absent}" if present < total else ""


def matrix_shape(shape: tuple[int, ...], name: str) -> Shape:
    if len(shape) not in (1, 2):
        flat = ", or pass flatten=True (--flatten) to read it as its first axis by the rest"
        raise ShapeError(
            f"{name} has {len(shape)} dimensions (shape {shape}), so it is not a matrix or a "
            f"vector. Select or reshape it to one or two dimensions{flat * bool(shape)}."
        )
    return int(shape[0]), int(shape[1]) if len(shape) == 2 else 1


def flattened(shape: tuple[int, ...], flatten: bool = True) -> tuple[int, ...]:
    return (shape[0], prod(shape[1:])) if flatten and len(shape) > 2 else shape


def numeric_dtype(dtype: Any, name: str = "dtype") -> DType:
    """The supported dtype that `dtype` stands for, in this machine's byte order."""
    try:
        parsed: DType = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        problem = f"{name} {dtype!r} is not a NumPy type"
    else:
        if parsed.kind in "biufc" and parsed.itemsize <= (16 if parsed.kind == "c" else 8):
            return np.dtype(f"{parsed.kind}{parsed.itemsize}")
        problem = f"{name} is {parsed}, which is not supported"
    raise DTypeError(
        f"{problem}. Use bool, an integer type, float16, float32, float64, complex64 or complex128."
    )
