"""Describe a matrix from its metadata and the sizes of its files alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress
from math import prod
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np
from numpy.typing import DTypeLike

from tilerank.cluster.progress import Progress
from tilerank.errors import DTypeError, IncompleteError
from tilerank.findings import Findings
from tilerank.pipelines.engine.expression import paths
from tilerank.pipelines.engine.operation import names
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.signatures import takes
from tilerank.pipelines.linalg.results import PCA, SVD, Eigh
from tilerank.pipelines.operands import opened
from tilerank.storage.commit.workspace import Workspace
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.opening import checksummed
from tilerank.storage.formats.reading import Reading, ReadOptions
from tilerank.storage.formats.shards import is_location, open_shards
from tilerank.storage.formats.spool import shown
from tilerank.storage.fs.paths import StorageOptions, locate, stored_size
from tilerank.storage.sparse.source import Sparse
from tilerank.storage.stores.bllr.network import NetworkStore, holds_network
from tilerank.storage.stores.bllr.source import FactorSource
from tilerank.storage.stores.bllr.store import FactorStore
from tilerank.storage.stores.group import Group, is_no_matrix
from tilerank.storage.stores.labels import AXES, labels_of
from tilerank.storage.stores.native import NativeSource
from tilerank.units import count, format_shape, format_size


@dataclass(frozen=True, repr=False)
class Info(Findings):
    path: str
    format: str
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...] | None
    nbytes: int
    """The size in memory."""
    bytes_on_disk: int
    complete: bool
    status: str
    """What is known about completeness, in words."""
    factors: dict[str, Any] | None = None
    """Of a BLLR store: its goal, its error and its blocks."""
    detected: str = ""
    """What was made of a file that could be read in several ways."""
    labels: tuple[str, ...] = ()
    """The axes that have them."""
    members: tuple[str, ...] = ()
    """The files of a matrix that is in many, in the order of their rows."""

    def __repr__(self) -> str:
        rows = {
            "path": self.path,
            "format": self.format,
            "shape": self.shape and format_shape(self.shape),
            "dtype": self.dtype,
            "chunks": self.chunks and format_shape(self.chunks),
            **(_factor_rows(self.factors) if self.factors else {}),
            "labels": " and ".join(self.labels),
            "detected": self.detected,
            "in memory": format_size(self.nbytes),
            "on disk": self.bytes_on_disk and format_size(self.bytes_on_disk),
            "status": self.status,
            "members": "\n           ".join(self.members),
        }
        return "\n".join(f"{name:<10} {value}" for name, value in rows.items() if value)


@takes(ReadOptions)
def info(
    path: Any,
    *,
    key: str | None = None,
    dtype: DTypeLike | None = None,
    storage_options: StorageOptions = None,
    **reading: Unpack[ReadOptions],
) -> Info:
    """Describe a matrix without reading its values.

    Parameters
    ----------
    path
        Anything that `open` takes, a lazy matrix, or an output that a job has not finished.
    key, dtype, storage_options
        As for `open`.
    **reading
        `delimiter`, `header` and the other options of `open` for reading.

    Returns
    -------
    Info
        It prints as a table, and has `shape`, `dtype`, `chunks`, `format`, `nbytes`,
        `bytes_on_disk`, `complete`, `status`, `detected`, `labels`, `members` and `factors`.

    Examples
    --------
    >>> A = tr.random((300, 200)).save("A.zarr", chunks=(100, 100))
    >>> tr.info("A.zarr").chunks, tr.info(A @ A.T).shape
    ((100, 100), (300, 300))
    """
    how = Reading.parse(key, dtype, Progress(None).brief.stage, reading)
    if isinstance(path, PCA | SVD | Eigh):
        if not (path.report and path.report.path):
            raise DTypeError(
                "A decomposition has several parts. Give one, or the path of its store."
            )
        path = path.report.path
    if not is_location(path):
        return _object(path, how)
    given = list(path) if isinstance(path, list | tuple) else [path]
    place, is_whole = locate(next(iter(given), ""), storage_options), key is None and not given[1:]
    if is_whole and holds_network(place):
        return _network(NetworkStore(place))
    if is_whole and is_no_matrix(place):
        return _arrays(Group(place))
    try:
        found = [*map(_stored, open_shards(given, how, storage_options))]
    except IncompleteError:
        if not Workspace(place).record:
            raise
        return _unfinished(Workspace(place))
    whole = _joined(found, str(place) + ", ..." * len(given[1:2])) if found[1:] else found[0]
    if (workspace := Workspace(place)).record and not workspace.is_published():
        return replace(whole, status=f"{whole.status}; a job that replaces it has not finished")
    return whole


def _stored(found: Opened) -> Info:
    window, source = found.window, found.window.base
    complete, status = True, "complete"
    if arrays := checksummed(source):
        complete, status = _completeness(arrays, source.name)
    elif absent := source.absent():
        status = absent.removeprefix(f"{source.name}: ")
    entries = count(source.entries, "stored value") if isinstance(source, Sparse) else ""
    return Info(
        shown(source.paths[0]),
        found.format,
        window.shape[: found.ndim],
        window.dtype.name,
        found.chunks,
        window.size * window.dtype.itemsize,
        stored_size(source.paths[0]),
        complete,
        status,
        _factors(source.store) if isinstance(source, FactorSource) else None,
        ", ".join(filter(None, [source.note.removeprefix(f"{shown(source.paths[0])}: "), entries])),
        tuple(name for axis, name in enumerate(AXES) if labels_of(window, axis) is not None),
    )


def _object(given: Any, how: Reading) -> Info:
    """All of a store that tilerank wrote is described as that store."""
    matrix = opened(given, how, Options.parse())
    view, places = matrix._expression, paths(matrix._expression)
    base, is_source = view.base, isinstance(view.base, Source)
    is_whole = isinstance(base, Source) and view == View.of(base)
    if is_whole and len(places) == 1 and checksummed(cast(Source, base)):
        return info(places[0])
    kind = "in memory" if isinstance(base, Source) and base.in_memory else "lazy"
    if is_source and places:
        kind = "a file or store" if is_whole else "a window of a file or store"
    return Info(
        base.name,
        kind + ", sparse" * base.is_sparse,
        *(matrix.shape, matrix.dtype.name, None, view.size * view.dtype.itemsize),
        sum(map(stored_size, set(places))) if is_source else 0,
        complete=True,
        status="",
        labels=tuple(name for axis, name in enumerate(AXES) if names(view, axis)),
    )


def _joined(parts: list[Info], path: str) -> Info:
    first, dtype = parts[0], np.result_type(*{part.dtype for part in parts})
    shape = sum(part.shape[0] for part in parts), *first.shape[1:]
    worst = min(parts, key=lambda part: (part.complete, part.status == "complete"))
    has = all("rows" in p.labels for p in parts), any("columns" in p.labels for p in parts)
    return Info(
        path,
        f"{len(parts):,} files: {'; '.join(dict.fromkeys(part.format for part in parts))}",
        *(shape, dtype.name, None, prod(shape) * dtype.itemsize),
        sum(part.bytes_on_disk for part in parts),
        worst.complete,
        worst.status + f", in {worst.path}" * (worst.status != "complete"),
        labels=tuple(compress(AXES, has)),
        members=tuple(part.path for part in parts),
    )


def _completeness(arrays: Iterable[NativeSource], root: str) -> tuple[bool, str]:
    lacking = [str(Path(a.name, key).relative_to(root)) for a in arrays for key in a.lacking()]
    if not lacking:
        return True, "complete"
    return False, f"damaged: {count(len(lacking), 'chunk')} missing or cut, first {lacking[0]}"


def _network(store: NetworkStore) -> Info:
    fields, name = store.fields, str(store.place)
    what = f"compressed {fields['architecture'] or 'model'}, by tilerank"
    sizes = fields["report"]["bytes_after"], stored_size(store.place)
    return Info(name, what, (), "", None, *sizes, *_completeness(store.members.values(), name))


def _arrays(group: Group) -> Info:
    """Its shape is that of the scores, or else of its first array."""
    fields, arrays, name = group.fields, group.members.values(), str(group.place)
    layout = group.members.get("scores", next(iter(arrays))).manifest.layout
    how = f"by {fields['metric']}" if "metric" in fields else f"of {format_shape(fields['shape'])}"
    what = f"{fields['kind']} {how}, as the arrays {', '.join(group.members)}"
    sizes = sum(prod(a.shape) * a.dtype.itemsize for a in arrays), stored_size(group.place)
    shape = layout.shape[: layout.ndim]
    return Info(name, what, shape, layout.dtype.name, None, *sizes, *_completeness(arrays, name))


def _factors(store: FactorStore) -> dict[str, Any]:
    return {
        "goal": dict(store.header.goal),
        "error": store.header.error,
        "estimated": store.header.estimated,
        "grid": store.grid.counts,
        "block_shape": store.grid.block,
        "zero_blocks": int((store.ranks == 0).sum()),
        "dense_blocks": int(store.all_dense.sum()),
        "largest_rank": int(store.terms.max()),
        "kinds": store.block_summary,
        "symmetric": store.symmetric,
        "reordered": store.orders[0] is not None,
    }


def _factor_rows(factors: dict[str, Any]) -> dict[str, str]:
    goal = "".join(f"{kind}={value:g}" for kind, value in factors["goal"].items())
    traits = ["one triangle stored"] * factors["symmetric"] + ["reordered"] * factors["reordered"]
    return {
        "error": f"{factors['error']:.3g}{' (estimated)' * factors['estimated']}, for {goal}",
        "blocks": f"{format_shape(factors['grid'])} of {format_shape(factors['block_shape'])}: "
        + factors["kinds"],
        "layout": ", ".join(traits),
    }


def _unfinished(workspace: Workspace) -> Info:
    record, done = workspace.record, workspace.progress()
    assert record is not None
    written = (
        f"{done:,} of {count(record.total, 'chunk')}" if record.total else count(done, "chunk")
    )
    return Info(
        str(workspace.destination),
        "unfinished output",
        tuple(record.shape),
        record.dtype,
        None,
        prod(record.shape) * np.dtype(record.dtype).itemsize,
        stored_size(workspace.root.path),
        False,
        f"incomplete: {written} written; if its job has stopped, run the same command to resume",
    )
