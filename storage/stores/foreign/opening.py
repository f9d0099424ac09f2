"""Choose the reader for a foreign array."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from tilerank.errors import FormatError, TilerankError
from tilerank.storage.core.sliced import Sliced
from tilerank.storage.core.source import Source
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.foreign.direct import DirectSource
from tilerank.storage.stores.foreign.encoding import Encoding
from tilerank.storage.stores.foreign.library import LibrarySource
from tilerank.storage.stores.foreign.source import ForeignSource, read_metadata


def open_foreign(path: Place, metadata: dict[str, Any]) -> ForeignSource:
    with _zarr_errors(path, metadata):
        if encoding := Encoding.of(metadata):
            return DirectSource(metadata, path, encoding)
        return LibrarySource(zarr_array(path, metadata), metadata, path)


def open_flattened(path: Place, metadata: dict[str, Any]) -> Sliced | None:
    """Open an array of more than two dimensions as a matrix, or return None for any other."""
    if (array := zarr_array(path, metadata)).ndim <= 2:
        return None
    return Sliced(
        partial(opened_with_zarr, path), array.shape, array.dtype, array.chunks, str(path), path
    )


@contextmanager
def opened_with_zarr(path: Place) -> Iterator[Any]:
    with _zarr_errors(path, metadata := read_metadata(path)):
        yield zarr_array(path, metadata)


def zarr_array(path: Place, metadata: dict[str, Any]) -> Any:
    """Build a `zarr.Array` from parsed metadata, since Zarr would load attributes of any size."""
    from zarr import Array
    from zarr.storage import LocalStore, StorePath

    with _zarr_errors(path, metadata):
        store: Any
        if isinstance(path, Url):
            store = path.request("open", lambda *_: path.access.zarr_store(path.location))
        else:
            store = LocalStore(path, read_only=True)
        return Array.from_dict(StorePath(store), dict(metadata))


@contextmanager
def _zarr_errors(path: Place, metadata: dict[str, Any]) -> Iterator[None]:
    _refuse_pickles(metadata, str(path))
    try:
        yield
    except TilerankError:
        raise
    except Exception as error:  # Zarr and its codecs raise every kind.
        raise FormatError(
            f"Cannot open {path} as Zarr: {type(error).__name__}: {error}. Check its metadata, and "
            "that the packages for its codecs are installed."
        ) from error


def wrap_foreign(array: Any, flatten: bool) -> Source:
    """Return a source over an open `zarr.Array` whose store has no path."""
    metadata = array.metadata.to_dict()
    _refuse_pickles(metadata, "The Zarr array")
    if flatten and array.ndim > 2:
        held = partial(nullcontext, array)
        return Sliced(held, array.shape, array.dtype, array.chunks, "the Zarr array")
    return LibrarySource(array, metadata, None)


def _refuse_pickles(metadata: Any, name: str) -> None:
    if isinstance(metadata, dict):
        metadata = [v for k, v in metadata.items() if k not in ("attributes", "dimension_names")]
    if isinstance(metadata, list | tuple):
        for value in metadata:
            _refuse_pickles(value, name)
    elif str(getattr(metadata, "codec_id", metadata)).lower().endswith("pickle"):
        raise FormatError(
            f"{name} uses the pickle codec, so reading it could run any code. If you trust it, "
            "rewrite it with Zarr and another codec."
        )
