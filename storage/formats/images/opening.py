"""Recognise an image by its content or its type, and open it."""

import os
from typing import Any

import numpy as np

from tilerank.errors import DTypeError, FormatError, NotFoundError, ShapeError
from tilerank.storage.core.arrays import array_window, unmasked
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.view import View
from tilerank.storage.formats.files import npy
from tilerank.storage.formats.files.source import RawSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.images.pixels import LibraryPixels, MatrixPixels, Pixels
from tilerank.storage.formats.images.png import Header, PngPixels
from tilerank.storage.formats.opening import open_path, zarr_path
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place, StorageOptions, is_described, locate
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.foreign.opening import zarr_array
from tilerank.storage.stores.foreign.source import cf_attributes, read_metadata


def open_image(image: Any, name: str, options: StorageOptions) -> Pixels:
    """Open a path, an array or a Pillow image. Messages use `name` if it has no path."""
    library = type(image).__module__.partition(".")[0]
    if library == "zarr" and hasattr(image, "shape"):
        image = zarr_path(image) or image
    if library == "PIL" and getattr(image, "tile", None) and image.filename and not image.tell():
        image = os.fsdecode(image.filename)  # It is not yet loaded, which could lose bits.
    if isinstance(image, str | os.PathLike | Url):
        with storage_errors(f"read {image}"):
            return _open_path(locate(image, options))
    if library == "PIL":
        is_plain = image.mode in ("L", "RGB", "I", "F", "1") or image.mode.startswith("I;16")
        image = np.asarray(
            image if is_plain else image.convert("L" if image.mode == "LA" else "RGBA")
        )
    if not hasattr(image, "__array__") and not isinstance(image, list | tuple):
        raise DTypeError(f"A {type(image).__name__} is not an image. Give a path or an array.")
    if library in ("zarr", "dask", "h5py") and len(_checked(image.shape, name)) == 3:
        return LibraryPixels(name, image, None)
    unmasked(image, name)
    try:
        array = np.asanyarray(image)
    except ValueError:
        raise ShapeError(f"The rows of {name} differ in length. Give them one length.") from None
    _checked(array.shape, name)
    height, _, channels = (array := np.atleast_3d(array)).shape
    if array.flags.c_contiguous:
        return MatrixPixels(name, [array_window(array.reshape(height, -1), name)], channels)
    return MatrixPixels(name, [array_window(array[..., c], name) for c in range(channels)], 1)


def _open_path(path: Place) -> Pixels:
    if not path.exists():
        raise NotFoundError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        if is_described(path) and len((metadata := read_metadata(path)).get("shape", ())) > 2:
            _checked(metadata["shape"], str(path))
            if {"scale_factor", "add_offset", "_Unsigned"} & cf_attributes(metadata, path).keys():
                raise FormatError(f"{path} is packed. Open it with xarray, and pass its data.")
            return LibraryPixels(str(path), zarr_array(path, metadata), path)
        opened = open_path(path)
        _checked(opened.window.shape[: opened.ndim], str(path))
        return MatrixPixels(str(path), [opened.window], 1)
    head = (stream := Stream(path)).head()
    if head.startswith(npy.MAGIC):
        return _open_npy(stream)
    if header := Header.of(head):
        return PngPixels(stream, header)
    if not head:
        raise FormatError(f"{path} is empty. Copy or write it again.")
    from tilerank.storage.formats.images.whole import WholePixels

    return WholePixels(stream)


def _open_npy(stream: Stream) -> Pixels:
    shape, fortran_order, dtype, offset = npy.read_header(stream)
    height, width, channels = (*_checked(shape, str(stream)), 1)[:3]
    raw = RawLayout.of(stream.path, (height, width * channels), dtype, offset, fortran_order)
    window = View.of(RawSource(stream, raw))
    if not fortran_order:
        return MatrixPixels(str(stream), [window], channels)
    planes = [window.T[:, c * width : (c + 1) * width] for c in range(channels)]
    return MatrixPixels(str(stream), planes, 1)


def _checked(shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    if len(shape) not in (2, 3) or not all(side > 0 for side in shape):
        raise ShapeError(f"{name} has shape {tuple(shape)}. Give H × W × C values, or H × W.")
    return shape
