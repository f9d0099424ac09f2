"""Other libraries' objects as matrices. Each library is known by its name, and is not imported."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xxhash

from tilerank.buffers import Array, as_bytes
from tilerank.errors import DTypeError
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.sliced import Sliced
from tilerank.storage.core.source import LabelReader, flattened, matrix_shape
from tilerank.storage.core.view import View, Window, cover, labelled, load
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.opening import open_path, open_zarr
from tilerank.storage.formats.reading import Reading, listed
from tilerank.storage.fs.paths import locate
from tilerank.storage.sparse.arrays import sparse_window
from tilerank.storage.sparse.compressed import compressed
from tilerank.storage.sparse.listed import Coordinates

Opener = Callable[[Any, Reading], Opened]


def is_a(source: Any, library: str, *kinds: str) -> bool:
    module = sys.modules.get(library)
    return any(isinstance(source, getattr(module, kind, ())) for kind in kinds)


def opener_of(source: Any) -> tuple[Opener, tuple[str, ...]] | None:
    """Return the function that opens an object, and its options besides `flatten`, or None."""
    if is_a(source, "scipy.sparse", "sparray", "spmatrix"):
        return _scipy, ()
    if is_a(source, "pandas", "DataFrame", "Series"):
        return _pandas, ()
    if is_a(source, "xarray", "DataArray"):
        return _xarray, ()
    if is_a(source, "torch", "Tensor"):
        return _tensor, ()
    if is_a(source, "h5py", "Dataset"):
        return _dataset, ("decode",)
    if is_a(source, "zarr", "Array"):
        return open_zarr, ("decode",)
    if is_a(source, "pyarrow", "Table", "RecordBatch"):
        return _arrow, ("key", "columns", "index")
    return None


def open_array(array: Array, reading: Reading, name: str = "the array") -> Opened:
    if reading.flatten and array.ndim > 2:
        if not array.flags.c_contiguous and not isinstance(array, np.ma.MaskedArray):
            return _sliced(array, array.shape, array.dtype, name)  # Reshaping would copy it.
        array = array.reshape(flattened(array.shape))
    return Opened(array_window(array, name), array.ndim, "")


def with_coordinates(array: Any, window: Window) -> Window:
    """Give the window of a DataArray the labels that its indexes have."""
    indexes = [array.indexes.get(axis) for axis in array.dims[: 2 if array.ndim == 2 else 1]]
    return labelled(window, *map(_labels, [*indexes, None][:2]))


class _HashedSliced(Sliced):
    """An object whose values are in memory, so that they can be hashed."""

    def identity(self) -> str:
        hasher, whole = xxhash.xxh3_128(), View.of(self)
        for piece in cover(whole, 2**18):
            hasher.update(as_bytes(load(whole[piece])).data)
        return f"{self.dtype}{self.shape}:{hasher.hexdigest()}"


def _sliced(array: Any, shape: tuple[int, ...], dtype: Any, name: str) -> Opened:
    source = _HashedSliced(partial(nullcontext, array), shape, dtype, None, name)
    return Opened(View.of(source), min(2, len(shape)), "")


def _labels(index: Any) -> LabelReader | None:
    """Return a function that yields a pandas index as text, or None if it is only 0, 1, 2..."""
    is_plain = is_a(index, "pandas", "RangeIndex") and (index.start, index.step) == (0, 1)
    return None if index is None or is_plain else partial(_texts, index)


def _texts(index: Any) -> Iterator[str]:
    for start in range(0, len(index), 2**14):
        yield from map(str, index[start : start + 2**14])


def _scipy(matrix: Any, reading: Reading) -> Opened:
    if (shape := flattened(matrix.shape, reading.flatten)) != matrix.shape:
        matrix = matrix.reshape(shape)
    return Opened(sparse_window(matrix), matrix.ndim, "")


def _pandas(given: Any, reading: Reading) -> Opened:
    """Open a DataFrame or a Series, in place if pandas keeps its columns as one array."""
    frame, name = given.to_frame() if given.ndim == 1 else given, f"the {type(given).__name__}"
    kinds = [k.subtype if is_a(k, "pandas", "SparseDtype") else k for k in frame.dtypes]
    kinds = [getattr(kind, "numpy_dtype", kind) for kind in kinds]
    used = [
        n for n, kind in enumerate(kinds) if isinstance(kind, np.dtype) and kind.kind in "biufc"
    ]
    if kinds and not used:
        raise DTypeError(f"There are no numbers in {name}. Convert it with pandas.to_numeric.")
    dtype = np.result_type(*{kinds[n] for n in used} or [float])
    if dtype.kind in "biu" and any(
        frame.iloc[:, n].hasnans for n in used if kinds[n] != frame.dtypes.iloc[n]
    ):
        dtype = np.dtype(float)
    if kinds and all(getattr(kind, "fill_value", None) == 0 for kind in frame.dtypes):
        window = sparse_window(frame.sparse.to_coo(), name)
    elif len(used) == len(kinds) and np.may_share_memory(*(frame[:1].to_numpy() for _ in "12")):
        window = array_window(frame.to_numpy(), name)
    else:
        window = _sliced(
            _FrameColumns(frame, used, dtype), (len(frame), len(used)), dtype, name
        ).window
    if len(used) < len(kinds):
        others = [*map(str, frame.columns.delete(used))]
        window.base.note, window.base.omits = f"{name}: left out {listed(others, 5)}", True
    columns = frame.columns if len(used) == len(kinds) else frame.columns[used]
    labels = _labels(frame.index), _labels(columns) if given.ndim == 2 else None
    return Opened(labelled(window, *labels), given.ndim, "")


@dataclass
class _FrameColumns:
    frame: Any
    used: list[int]
    dtype: Any

    def __getitem__(self, spans: tuple[slice, slice]) -> Any:
        missing = {"na_value": np.nan} if self.dtype.kind == "f" else {}
        return (
            self.frame.iloc[spans[0]].iloc[:, self.used[spans[1]]].to_numpy(self.dtype, **missing)
        )


def _xarray(array: Any, reading: Reading) -> Opened:
    """Open a DataArray. One that is not loaded is sliced, so that xarray reads only that part."""
    name = "the DataArray"
    matrix_shape(flattened(array.shape, reading.flatten), name)
    if array.variable._in_memory:
        opened = open_array(array.values, reading, name)
    else:
        stored = array.encoding.get("chunksizes") or array.encoding.get("chunks")
        chunks = tuple(stored) if stored and len(stored) == array.ndim else None
        source = Sliced(
            partial(nullcontext, array.variable), array.shape, array.dtype, chunks, name
        )
        source.made_from = tuple(map(locate, filter(None, [array.encoding.get("source")])))
        opened = Opened(View.of(source), min(2, array.ndim), "")
    with_coordinates(array, opened.window)
    return opened


def _tensor(tensor: Any, reading: Reading) -> Opened:
    name, layout, tensor = "the tensor", str(tensor.layout), tensor.detach()
    if tensor.device.type != "cpu" or tensor.is_quantized:
        raise DTypeError("The tensor is quantized, or not on the CPU. Call .dequantize().cpu().")
    if layout in ("torch.sparse_csr", "torch.sparse_coo"):
        if layout == "torch.sparse_csr":
            parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
            vectors = [_tensor(part, reading).window for part in parts]
            return Opened(compressed(tensor.shape, vectors, name, ()), 2, "")
        if tensor.sparse_dim() == tensor.ndim == 2:
            vectors = [
                _tensor(part, reading).window for part in (*tensor._indices(), tensor._values())
            ]
            return Opened(View.of(Coordinates(tuple(tensor.shape), vectors, name)), 2, "")
    if layout != "torch.strided":
        raise DTypeError(
            f"The tensor's layout is {layout}. Call .to_dense(), or in two dimensions "
            ".to_sparse_csr()."
        )
    if "bfloat16" in str(tensor.dtype) or "float8" in str(tensor.dtype):
        matrix_shape(flattened(tuple(tensor.shape), reading.flatten), name)
        return _sliced(_Float32Tensor(tensor), tuple(tensor.shape), "f4", name)
    return open_array(tensor.resolve_conj().resolve_neg().numpy(), reading, name)


@dataclass
class _Float32Tensor:
    tensor: Any

    def __getitem__(self, spans: tuple[slice, ...]) -> Any:
        return self.tensor[spans].float().numpy()


def _dataset(dataset: Any, reading: Reading) -> Opened:
    """Open an h5py dataset, by its path if the file is read-only, so that workers can read it."""
    from tilerank.storage.formats.files.hdf5 import decoded

    file, name = dataset.file, "the dataset"
    is_own = "MATLAB_class" in dataset.attrs or dataset.is_virtual or dataset.external
    if (
        file.mode == "r"
        and file.driver == "sec2"
        and dataset.name
        and not is_own
        and _is_still_at_its_path(file)
    ):
        return open_path(locate(file.filename), replace(reading, key=dataset.name))
    matrix_shape(flattened(dataset.shape, reading.flatten), name)
    source = Sliced(
        partial(nullcontext, dataset), dataset.shape, dataset.dtype, dataset.chunks, name
    )
    window = View.of(decoded(source, dataset) if reading.decode else source)
    return Opened(window, min(2, dataset.ndim), "")


def _is_still_at_its_path(file: Any) -> bool:
    """Tell whether an open HDF5 file's name still leads to that file."""
    with suppress(OSError):
        return os.path.samestat(os.stat(file.filename), os.fstat(file.id.get_vfd_handle()))
    return False


def _arrow(table: Any, reading: Reading) -> Opened:
    from tilerank.storage.formats.files import arrow, column_sources

    return column_sources.open_columns(arrow.InMemory(table), reading)
