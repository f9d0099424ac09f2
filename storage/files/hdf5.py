"""HDF5 datasets, MATLAB 7.3's among them, read in place."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from math import prod
from typing import Any

import h5py
import numpy as np

from tilerank.buffers import Array, copy_into, kept_by_malloc
from tilerank.errors import DamagedError, FormatError, TilerankError
from tilerank.storage.failures import storage_errors
from tilerank.storage.files.source import FileSource, RawSource
from tilerank.storage.files.stream import Stream, buffered
from tilerank.storage.opened import Opened, chosen, oriented
from tilerank.storage.paths import Place
from tilerank.storage.raw import RawLayout
from tilerank.storage.remote.url import Url
from tilerank.storage.source import ReadProfile, matrix_shape, numeric_dtype
from tilerank.storage.view import View, cover
from tilerank.units import MiB, format_shape

_BATCH_BYTES, _BATCH_CHUNKS = 4 * MiB, 256
"""Of one read. The library keeps kilobytes for each chunk that a read touches."""
_NUMERIC = {
    "double",
    "single",
    "logical",
    *(f"{u}int{8 << n}" for u in ("", "u") for n in range(4)),
}


def open_hdf5(path: Place, key: str | None) -> Opened:
    with _opened(path) as file:
        if key is not None and isinstance(file.get(key, getlink=True), h5py.ExternalLink):
            raise FormatError(f"{path}/{key} is a link to another file. Open that one.")
        shapes = {} if key and isinstance(file.get(key), h5py.Dataset) else _datasets(file)
        name = chosen(f"{path} is an HDF5 file", shapes, key) if shapes or not key else key
        dataset = file.get(name)
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            raise FormatError(f"{path} has no numeric dataset {name}. Check the file.")
        matlab = _matlab_class(dataset)
        _check(dataset, file, f"{path}/{name}", matlab)
        column_major, offset = bool(matlab) and dataset.ndim == 2, dataset.id.get_offset()
        is_raw = dataset.dtype.kind in "iufc" and matlab != "logical" and dataset.size
        is_raw = is_raw and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        if is_raw and offset is not None and dataset.id.get_storage_size():
            raw = RawLayout.of(path / name, dataset.shape, dataset.dtype, offset)
            source: FileSource = RawSource(Stream(path), raw, f"{path}/{name}")
        else:
            source = _Dataset(path, name, dataset, matlab == "logical")
        source.note = f"{path}: took the dataset {name}" * (len(shapes) > 1 and key is None)
        return Opened(
            oriented(source, column_major), dataset.ndim, "MATLAB 7.3" if matlab else "HDF5"
        )


class _Dataset(FileSource):
    """In chunks, or of a type that the library must convert."""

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
        self.batch = max(prod(grain), _BATCH_BYTES // max(dataset.dtype.itemsize, 8))
        if dataset.chunks:
            self.batch = min(self.batch, _BATCH_CHUNKS * prod(grain))
        retained = 2 * kept_by_malloc(max(size, _BATCH_BYTES))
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
                values = dataset[tuple(slice(s[0], s[-1] + 1, s.step) for s in spans)]
                values = values.reshape(target.shape)
                if values.dtype.names:
                    target.real, target.imag = values["real"], values["imag"]
                else:
                    copy_into(target, values)


@contextmanager
def _opened(path: Place) -> Iterator[Any]:
    with suppress(ImportError):
        import_module("hdf5plugin")  # Importing it registers Blosc, Zstandard and other filters.
    try:
        with ExitStack() as stack:
            with storage_errors(f"read {path}"):
                stored = stack.enter_context(buffered(path))
            target = stored if isinstance(path, Url) else path
            yield stack.enter_context(h5py.File(target, "r", rdcc_nbytes=0, locking=False))
    except (TilerankError, MemoryError):
        raise
    except Exception as error:  # The library raises every kind.
        raise DamagedError(
            f"{path} cannot be read as HDF5: {error}. Close it in any program that is writing it, "
            "or copy it again. A file with filters such as Blosc needs the package hdf5plugin."
        ) from None


def _datasets(file: Any) -> dict[str, tuple[int, ...]]:
    """Those that hold numbers, but no part of a MATLAB cell or sparse matrix."""
    found = {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape and not name.startswith("#"):
            is_numeric = item.dtype.kind in "biufc" or item.dtype.names == ("real", "imag")
            is_sparse = "MATLAB_sparse" in item.parent.attrs
            if is_numeric and not is_sparse and (_matlab_class(item) or "double") in _NUMERIC:
                found[name] = item.shape

    file.visititems(note)
    return found


def _matlab_class(dataset: Any) -> str:
    found = dataset.attrs.get("MATLAB_class", "")
    return found.decode(errors="replace") if isinstance(found, bytes) else str(found)


def _check(dataset: Any, file: Any, name: str, matlab: str) -> None:
    """Refuse what would read as numbers, but not the ones that were meant."""
    attributes = dataset.attrs
    if dataset.file != file or dataset.is_virtual or dataset.external:
        problem = "keeps its values in other files. Open those, or copy it with h5repack"
    elif matlab and (matlab not in _NUMERIC or attributes.get("MATLAB_empty", 0)):
        problem = "is empty, or is not a numeric MATLAB array. Choose another"
    elif np.any(attributes.get("scale_factor", 1) != 1) or np.any(attributes.get("add_offset", 0)):
        problem = (
            "is packed with scale_factor or add_offset. Open it with xarray, and pass its data"
        )
    else:
        return
    raise FormatError(f"{name} {problem}.")
