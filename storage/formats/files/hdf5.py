"""HDF5 datasets, MATLAB 7.3's among them, read in place."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from math import prod
from typing import Any

import h5py
import numpy as np

from tilerank.buffers import Array, Shape, copy_into, kept_by_malloc
from tilerank.errors import DamagedError, FormatError, StorageError, TilerankError
from tilerank.storage.core import cf
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.grid import grid_shape
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.sliced import Sliced
from tilerank.storage.core.source import (
    ReadProfile,
    Source,
    absent_chunks,
    flattened,
    matrix_shape,
    numeric_dtype,
)
from tilerank.storage.core.view import View, Window, cover
from tilerank.storage.formats import annotated
from tilerank.storage.formats.files.hdf5_members import NUMERIC, Members, text_attribute
from tilerank.storage.formats.files.source import FileSource, RawSource
from tilerank.storage.formats.files.stream import Stream, buffered
from tilerank.storage.formats.members import chosen
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.spool import shown
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.sparse.compressed import compressed
from tilerank.units import MiB, format_shape

_BATCH_BYTES, _BATCH_CHUNKS = 4 * MiB, 256
"""The limits of one read. The library keeps kilobytes for each chunk that a read touches."""
_WAYS_TO_OPEN: list[dict[str, Any]] = [
    *({"locking": way} for way in (False, None, True, "best-effort")),
    {"swmr": True},
]
"""Options to try in turn, since they must match those of any handle this process has open."""


def open_hdf5(path: Place, reading: Reading) -> Opened:
    with _opened(path) as file:
        tree, members = _Tree(path, file), None
        key = annotated.member_for(tree, reading.key)
        name = (key or "").strip("/")
        if key is None or not (tree.kind(name) == "array" or tree.sparse_shape(name)):
            members = Members(file, tree.sparse_shape)
            asked = members.frames.get(name, key)
            name = chosen(path, "an HDF5 file", members.shapes, asked, members.unreadable)
        matlab = text_attribute(item := file[name or "/"], "MATLAB_class")
        if isinstance(item, h5py.Group):
            window, ndim = annotated.sparse_member(tree, name) or _matlab_sparse(tree, name), 2
        else:
            window, ndim = _dense(tree, name, reading), min(2, item.ndim)
        source, others = window.base, members and len(members.shapes) + len(members.unreadable) > 1
        if members and name in members.partial:
            source.note_choice(path, f"{name}, and left out the frame's columns of other types")
            source.omits = True
        elif reading.key is None and (others or name == "X"):
            source.note_choice(path, f"the dataset {name}")
        kind = ("MATLAB 7.3" if matlab else "HDF5") + ", sparse" * source.is_sparse
        return Opened(annotated.with_labels(tree, name, window), ndim, kind)


def _dense(tree: "_Tree", name: str, reading: Reading) -> Window:
    if (dataset := tree.file[name]).shape is None:
        raise FormatError(f"{tree.path} has no numeric dataset {name}. Check the file.")
    matlab = text_attribute(dataset, "MATLAB_class")
    source = _stored(tree, name, reading.flatten)
    if reading.decode:
        source = decoded(source, dataset)
    if short := _shortfall(dataset):
        source.note = f"{source.note}. {short}" if source.note else f"{source.name}: {short}"
        source.omits = True
    return oriented(source, bool(matlab) and dataset.ndim == 2)


def decoded(source: Source, dataset: Any) -> Source:
    attributes = {n: dataset.attrs[n] for n in cf.ATTRIBUTES if n in dataset.attrs}
    is_netcdf = "_NCProperties" in dataset.file.attrs or "DIMENSION_LIST" in dataset.attrs
    return cf.decoded(source, attributes, is_netcdf)


@dataclass
class _Tree:
    path: Place
    file: Any

    def kind(self, name: str) -> str | None:
        with suppress(RuntimeError, KeyError, ValueError):  # The links may form a loop.
            if name and not isinstance(self.file.get(name, getlink=True), h5py.ExternalLink):
                return {h5py.Dataset: "array", h5py.Group: "group"}.get(type(self.file.get(name)))
        return None

    def attribute(self, name: str, attribute: str) -> Any:
        found = self.file[name or "/"].attrs.get(attribute)
        return found.decode(errors="replace") if isinstance(found, bytes) else found

    def vector(self, name: str) -> Window:
        return View.of(_stored(self, name))

    def opener(self, name: str) -> annotated.Opener:
        return partial(_dataset, self.path, name)

    def sparse_shape(self, name: str) -> Shape | None:
        if self.kind(f"{name}/jc") and (rows := self.attribute(name, "MATLAB_sparse")) is not None:
            return int(rows), self.file[name]["jc"].size - 1
        return (layout := annotated.sparse_layout(self, name)) and layout[0]


def _matlab_sparse(tree: _Tree, name: str) -> Window:
    """Open a MATLAB sparse matrix. One without entries stores only its offsets."""
    shape, is_logical = tree.sparse_shape(name), tree.attribute(name, "MATLAB_class") == "logical"
    vectors = [tree.vector(f"{name}/jc"), *[array_window(np.empty(0))] * 2]
    if tree.kind(f"{name}/data") and tree.kind(f"{name}/ir"):
        data = _stored(tree, f"{name}/data", is_logical=is_logical)
        vectors[1:] = tree.vector(f"{name}/ir"), View.of(data)
    return compressed(shape, vectors, f"{shown(tree.path)}/{name}", (tree.path,), by_columns=True)


@contextmanager
def _dataset(path: Place, name: str) -> Iterator[Any]:
    with _opened(path) as file:
        yield file[name]


@contextmanager
def _from_matlab(path: Place, name: str) -> Iterator[Any]:
    with _dataset(path, name) as dataset:
        yield _Reversed(dataset)


@dataclass
class _Reversed:
    """A view that restores the axes of a MATLAB array, which are stored in reverse."""

    dataset: Any

    def __getitem__(self, spans: tuple[slice, ...]) -> Any:
        return self.dataset[..., *spans[::-1]].T


def _shortfall(dataset: Any) -> str:
    """Warn if another netCDF variable has grown further along an unlimited dimension."""
    shape = list(dataset.shape)
    for axis in (axis for axis, most in enumerate(dataset.maxshape) if most is None):
        with suppress(KeyError, ValueError, RuntimeError):  # A reference may dangle.
            for scale in [dataset] if dataset.is_scale else dataset.dims[axis].values():
                users = [(scale.ref, 0), *scale.attrs.get("REFERENCE_LIST", ())]
                shape[axis] = max(shape[axis], *(dataset.file[ref].shape[k] for ref, k in users))
    if tuple(shape) == dataset.shape:
        return ""
    return (
        f"Only the {format_shape(dataset.shape)} values that were written are read, though the "
        f"dimensions are {format_shape(tuple(shape))}. To have the rest as missing values, set "
        "the variable's last entry to np.ma.masked with netCDF4."
    )


def _stored(tree: _Tree, name: str, flatten: bool = False, is_logical: bool = False) -> Source:
    path, file, dataset = tree.path, tree.file, tree.file[name]
    matlab = text_attribute(dataset, "MATLAB_class")
    _check(dataset, file, f"{path}/{name}", matlab)
    is_logical, shape = is_logical or matlab == "logical", flattened(dataset.shape, flatten)
    is_raw = dataset.dtype.kind in "iufc" and not is_logical and dataset.size
    is_raw = is_raw and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    offset, is_flat = dataset.id.get_offset(), len(shape) < dataset.ndim
    if is_raw and offset is not None and dataset.id.get_storage_size() and not (is_flat and matlab):
        raw = RawLayout.of(path / name, shape, dataset.dtype, offset)
        return RawSource(Stream(path), raw, f"{path}/{name}")
    if not is_flat:
        return _Dataset(path, name, dataset, is_logical)
    axes, dtype = slice(None, None, -1 if matlab else 1), "?" if is_logical else dataset.dtype
    opener = partial(_from_matlab if matlab else _dataset, path, name)
    chunks = dataset.chunks and dataset.chunks[axes]
    return Sliced(opener, dataset.shape[axes], dtype, chunks, f"{shown(path)}/{name}", path)


class _Dataset(FileSource):
    """A dataset that h5py reads, because it is chunked or its type must be converted."""

    def __init__(self, path: Place, name: str, dataset: Any, is_logical: bool) -> None:
        super().__init__(path, f"{path}/{name}")
        self.details, self.ndim, stored = name, dataset.ndim, dataset.dtype
        self.shape = matrix_shape(dataset.shape, self.name)
        if stored.names == ("real", "imag"):
            if stored[0].kind != "f" and stored[0].itemsize > 4:
                raise FormatError(f"{self.name} holds complex 64-bit integers. Save it as double.")
            stored = np.result_type(stored[0], "c8")
        self.dtype = numeric_dtype("?" if is_logical else stored, f"The dtype of {self.name}")
        grain = matrix_shape(dataset.chunks, self.name) if dataset.chunks else (1, 1)
        size = prod(grain) * dataset.dtype.itemsize
        most = _BATCH_BYTES // (4 if self.ndim == 1 else 1)  # A sparse task holds much besides.
        self.batch = max(prod(grain), most // max(dataset.dtype.itemsize, 8))
        if dataset.chunks:
            self.batch = min(self.batch, _BATCH_CHUNKS * prod(grain))
        retained = 2 * kept_by_malloc(max(size, most))
        self.profile = ReadProfile(
            grain,
            grain if dataset.chunks else (1, max(1, self.shape[1])),
            overhead=4 * size + retained + 12 * MiB,
            retained=retained,
            byte_seconds=3e-9,
            unit=f"a {format_shape(dataset.chunks or ())} chunk of {self.name}",
        )

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        with _opened(self.paths[0]) as file:
            self.identity()
            dataset = file[self.details]
            for down, across in cover(View(self, rows, cols), self.batch):
                spans, target = (rows[down], cols[across])[: self.ndim], out[down, across]
                wanted = tuple(slice(s[0], s[-1] + 1, s.step) for s in spans)
                if target.flags.c_contiguous and target.dtype == dataset.dtype:
                    dataset.read_direct(target.reshape(target.shape[: self.ndim]), wanted)
                    continue
                values = dataset[wanted].reshape(target.shape)
                if values.dtype.names:
                    target.real, target.imag = values["real"], values["imag"]
                else:
                    copy_into(target, values)

    def absent(self) -> str:
        with _opened(self.paths[0]) as file:
            dataset = file[self.details]
            present, total = int(dataset.id.get_storage_size() > 0), min(1, dataset.size)
            if dataset.chunks:
                present = dataset.id.get_num_chunks()
                total = prod(grid_shape(self.shape, self.profile.grain))
            return absent_chunks(self.name, present, total, dataset.fillvalue)


@contextmanager
def _opened(path: Place) -> Iterator[Any]:
    with suppress(ImportError):
        import_module("hdf5plugin")  # Importing it registers Blosc, Zstandard and other filters.
    try:
        with ExitStack() as stack:
            with storage_errors(f"read {path}"):
                stored = stack.enter_context(buffered(path))
            target = stored if isinstance(path, Url) else path
            yield stack.enter_context(_open_file(target, path))
    except (TilerankError, MemoryError):
        raise
    except Exception as error:  # The library raises every kind.
        raise DamagedError(
            f"{Stream(path)} cannot be read as HDF5: {error}. Close it in any program that is "
            "writing it, or copy it again. A file with filters such as Blosc needs the package "
            "hdf5plugin."
        ) from None


def _open_file(target: Any, path: Place) -> Any:
    for way in _WAYS_TO_OPEN:
        try:
            file = h5py.File(target, "r", rdcc_nbytes=0, **way)
            break
        except OSError as error:
            if way is _WAYS_TO_OPEN[-1] or not re.search("don't match|not the same", str(error)):
                raise
    if file.mode != "r":  # The library shares its handle, and has not flushed what was written.
        file.close()
        raise StorageError(f"{path} is open for writing in this process. Close it first.")
    return file


def _check(dataset: Any, file: Any, name: str, matlab: str) -> None:
    """Refuse what would read as numbers, but not the ones that were meant."""
    if dataset.file != file or dataset.is_virtual or dataset.external:
        problem = "keeps its values in other files. Open those, or copy it with h5repack"
    elif matlab and (matlab not in NUMERIC or dataset.attrs.get("MATLAB_empty", 0)):
        problem = "is empty, or is not a numeric MATLAB array. Choose another"
    else:
        return
    raise FormatError(f"{name} {problem}.")
