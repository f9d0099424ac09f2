"""Image files that Pillow can only decode whole."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tilerank.buffers import Array
from tilerank.errors import FormatError
from tilerank.storage.files.stream import Stream, buffered
from tilerank.storage.images.pixels import Pixels
from tilerank.units import MiB

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "TGA")
"""Of the others, Pillow narrows some to 8 bits without a sign of it."""

_ORIENTATION = 0x0112
_WIDE_COLOURS = re.compile(r"([A-Za-z]+);16([BLN])")
_lock = threading.Lock()


class WholePixels(Pixels):
    """The first frame, turned as a viewer shows it."""

    sequential = is_picture = True

    def __init__(self, stream: Stream) -> None:
        self.stream, self.name, self.paths = stream, str(stream), (stream.path,)
        with _opened(stream) as image:
            (width, height), mode = image.size, image.mode
            self.is_turned = image.format in ("JPEG", "MPO", "WEBP")  # TIFF turns by itself.
            if self.is_turned and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
                width, height = height, width
            self.is_wide = _has_wide_colours(image, stream)
        self.shape, self.grain = (height, width), (1, width)
        self.channels = 1 if Image.getmodebase(mode) == "L" and mode != "P" else 3
        kind = "u2" if self.is_wide or mode.startswith("I;16") else {"I": "i4", "F": "f4"}.get(mode)
        self.dtype, self.decoded = np.dtype(kind or "u1"), list[Any]()
        self.memory = 20 * width * height + 8 * MiB
        self.unit = f"{stream}, which unlike a plain PNG is decoded whole,"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"decoded": []}

    def read(self, rows: slice, cols: slice) -> Array:
        decoded = self.decoded or [self._decoded(low) for low in range(1 + self.is_wide)]
        self.decoded = decoded if rows.stop < self.shape[0] else []
        with _any_size():
            parts = [
                image.crop((cols.start, rows.start, cols.stop, rows.stop)) for image in decoded
            ]
        if self.dtype.itemsize == 1 or self.is_wide:
            parts = [part.convert("LA" if self.channels == 1 else "RGBA") for part in parts]
        high, *low = (np.atleast_3d(np.asarray(part))[..., : self.channels] for part in parts)
        return high.astype(self.dtype) << 8 | low[0] if low else high

    def _decoded(self, low_bytes: int) -> Any:
        """Told the wrong byte order, Pillow keeps the lower byte of a 16-bit colour."""
        with _opened(self.stream) as image:
            if low_bytes:
                image.tile = [tile._replace(args=_swapped(tile.args)) for tile in image.tile]
            image.load()
            if self.is_turned:
                ImageOps.exif_transpose(image, in_place=True)
            if image.size[::-1] != self.shape:
                raise ValueError("its size is not the one in its header")
            return image


def _has_wide_colours(image: Any, stream: Stream) -> bool:
    arguments = [tile.args for tile in image.tile[:1]]
    modes = [first if isinstance(first, str) else str(first and first[0]) for first in arguments]
    found = modes and _WIDE_COLOURS.fullmatch(modes[0])
    bits = max(getattr(image, "tag_v2", {}).get(258, (8,)))
    if image.mode[0] in "IF" or not (found or bits > 8):
        return False
    if not found or found[1] not in ("RGB", "RGBA", "RGBX"):
        raise FormatError(
            f"{stream} has 16-bit colours in a layout that would be read as 8-bit. Save it as a "
            "PNG that is not interlaced, or as .npy."
        )
    return True


def _swapped(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return (_swapped(arguments[0]), *arguments[1:])
    return arguments[:-1] + ("L" if arguments.endswith("B") else "B")


@contextmanager
def _opened(stream: Stream) -> Iterator[Any]:
    with stream.damage(), buffered(stream.path) as file, _any_size():
        try:
            yield Image.open(file, formats=FORMATS)
        except UnidentifiedImageError:
            raise FormatError(
                f"{stream} is not an image that tilerank reads. Give {', '.join(FORMATS)}, or an "
                "array as .npy or Zarr."
            ) from None
        except SyntaxError as error:
            raise ValueError(error) from None


@contextmanager
def _any_size() -> Iterator[None]:
    """The memory limit takes the place of Pillow's own limit."""
    with _lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit
