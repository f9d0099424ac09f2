"""Check a stored matrix: every chunk, and optionally that it is the product it should be."""

from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from os import PathLike
from typing import Any, Unpack

import numpy as np

from tilerank.buffers import allocate
from tilerank.errors import ArgumentError
from tilerank.findings import Findings
from tilerank.pipelines.engine.expression import Expression, paths, sources
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.operation import labels
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.results import stream
from tilerank.pipelines.engine.signatures import runs
from tilerank.pipelines.engine.stage import Target
from tilerank.pipelines.inspect.probe import check_product
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import operand
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View
from tilerank.storage.formats.opening import checksummed
from tilerank.storage.fs.paths import Place, locate
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.bllr.network import NetworkStore, holds_network
from tilerank.storage.stores.group import Group, is_no_matrix
from tilerank.storage.stores.manifest import damaged
from tilerank.storage.stores.native import NativeSource, Receipt
from tilerank.units import count

_LISTED = 20


@dataclass(frozen=True, repr=False)
class Verification(Findings):
    """What was checked. A check that fails raises instead."""

    path: str
    checksums: int | None
    """Chunks that matched theirs; None for a format that has none."""
    product_error: float | None
    """The largest error that the probe found, as a share of what rounding could explain."""
    ok: bool = True

    def __repr__(self) -> str:
        found = "every value can be read, but tilerank did not write it, so it has no checksums"
        if self.checksums is not None:
            found = f"checksums match in {count(self.checksums, 'chunk')}"
        if self.product_error is not None:
            found += f"; it is the product, to {self.product_error:.2g} of the rounding bound"
        return f"{self.path} is OK: {found}"


@runs
def verify(path: Any, a: Any = None, b: Any = None, **options: Unpack[RunOptions]) -> Verification:
    """Read all of a stored matrix and check it against its checksums.

    Parameters
    ----------
    path
        A path or URL, or a stored matrix.
    a, b
        If given, the matrix is also checked to be `a @ b`, by products with random vectors.
    **options
        `memory` and the other options of `Matrix.compute`.

    Returns
    -------
    Verification
        What was checked: `path`, `ok`, `checksums` and `product_error`.

    Raises
    ------
    DamagedError
        With the chunks that are damaged.
    WrongProductError
        If it is not that product.

    Examples
    --------
    >>> A = tr.random((100, 100))
    >>> C = (A @ A).save("C.zarr")
    >>> tr.verify("C.zarr", A, A).ok
    True
    """
    if (a is None) != (b is None):
        raise ArgumentError("Checking a product takes both operands. Give a and b, or neither.")
    parsed = Options.parse(**options)
    place = isinstance(path, str | PathLike | Url) and locate(path, parsed.storage_options)
    if place and a is None and is_no_matrix(place):
        return _verify_group(place, parsed)
    opened = partial(operand, options=replace(parsed, progress=None))
    stored = opened(path)
    base, parts = stored._expression.base, sources(stored._expression)
    if not isinstance(base, Source) and isinstance(path, Matrix):
        raise ArgumentError("This matrix is lazy, so nothing is stored to check. Save it first.")
    arrays = [(array, View.of(part)) for part in parts for array in checksummed(part)]
    checksums = sum(_check_chunks(*each, parsed) for each in arrays) if arrays else None
    if not all(map(checksummed, parts)) or base.is_sparse:
        _read_all(stored, parsed)
    error = None if a is None else check_product(stored, opened(a), opened(b), options)
    return Verification(base.name if isinstance(base, Source) else str(path), checksums, error)


def _read_all(stored: Matrix, options: Options) -> None:
    """Any reduction passes over all entries of a sparse matrix, and over nothing else."""
    is_sparse = stored._expression.base.is_sparse
    stream([((stored.any() if is_sparse else stored)._expression, lambda *_: None)], options)
    for axis in (0, 1) if is_sparse else ():
        deque(labels(stored._expression, axis) or (), 0)


def _verify_group(place: Place, options: Options) -> Verification:
    if holds_network(place):
        NetworkStore(place).files()
    store = Group(place)
    arrays = [NativeSource(a.folder, a.manifest, (a.folder.path,)) for a in store.members.values()]
    chunks = sum(_check_chunks(array, View.of(array), options) for array in arrays)
    return Verification(str(store.place), chunks, None)


def _check_chunks(source: NativeSource, stored: Expression, options: Options) -> int:
    """Unlike a job, this goes on after a damaged chunk, so that all of them are counted."""
    layout, job = source.manifest.layout, JobContext(options, stored)
    # Reading a chunk at a time is planned as a copy would be, and refused alike.
    job.plan(
        lambda planner: planner.write(View.of(source), Target(source.dtype, chunks=layout.chunks))
    )
    (stage,) = job.planner.stages
    chunks = [(i, j, 0) for i, j in np.ndindex(layout.grid)]
    places = list(source.paths or paths(stored))
    with job.runner.running():
        found = sorted(
            job.runner.inspect("verify", stage, partial(_problems, source), chunks, places)
        )
    problems = [problem for *_, problem in found]
    if problems:
        more = [f"and {len(problems) - _LISTED:,} more"] if len(problems) > _LISTED else []
        raise damaged(source.name, ", ".join(problems[:_LISTED] + more))
    for axis in (0, 1):
        deque(source.labels(axis) or (), 0)
    return prod(layout.grid)


def _problems(source: NativeSource, chunks: Receipt) -> list[tuple[int, int, str]]:
    buffer = allocate(source.manifest.layout.chunk_bytes)
    return [(i, j, found) for i, j, _ in chunks if (found := source.problem(i, j, buffer))]
