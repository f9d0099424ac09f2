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
from tilerank.storage.formats.files.stream import Stream, buffered
from tilerank.storage.formats.images.pixels import Pixels
from tilerank.units import MiB, ceil_div

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "TGA")
"""The formats that are accepted. Pillow silently narrows some of the others to 8 bits."""

_BITS, _COMPRESSION, _PHOTOMETRIC, _ORIENTATION = 258, 259, 262, 274
_SAMPLES, _PLANAR, _SAMPLE_FORMAT = 277, 284, 339
_OTHERWISE = "Read it with another library, such as tifffile, and give the array, .npy or Zarr."
_WIDE_COLOURS = re.compile(r"([A-Za-z]+);16([BLN])")
_lock = threading.Lock()


class WholePixels(Pixels):
    """The first frame of an image file, turned as a viewer shows it."""

    sequential = is_picture = True

    def __init__(self, stream: Stream) -> None:
        super().__init__(str(stream), stream.path)
        self.stream = stream
        with _opened(stream) as image:
            (width, height), mode = image.size, image.mode
            self.is_turned = image.format in ("JPEG", "MPO", "WEBP")  # TIFF turns by itself.
            if self.is_turned and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
                width, height = height, width
            if image.format == "TIFF":
                _check_tiff(image, stream)
            self.is_wide = _has_wide_colours(image, stream)
            size = {"1": 1, "L": 1, "P": 1}.get(mode, 2 if mode.startswith("I;16") else 4)
            self.resident = width * height * size * (1 + self.is_wide)
            self.memory = width * height * _decoding_bytes(image, size) + 8 * MiB
        self.shape, self.grain = (height, width), (1, width)
        self.channels = 1 if Image.getmodebase(mode) == "L" and mode != "P" else 3
        kind = "u2" if self.is_wide or mode.startswith("I;16") else {"I": "i4", "F": "f4"}.get(mode)
        self.dtype, self.decoded = np.dtype(kind or "u1"), list[Any]()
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
        """Decode the image, or the lower bytes of its 16-bit colours.

        Pillow keeps the lower byte when it is told the wrong byte order.
        """
        with _opened(self.stream) as image:
            if low_bytes:
                image.tile = [tile._replace(args=_swapped(tile.args)) for tile in image.tile]
            image.load()
            if self.is_turned:
                ImageOps.exif_transpose(image, in_place=True)
            if image.size[::-1] != self.shape:
                raise ValueError("its size is not the one in its header")
            return image


def _decoding_bytes(image: Any, size: int) -> int:
    """Return the bytes that decoding takes for each pixel, besides the `size` of the result."""
    if image.format == "TIFF":  # A strip may be all of it, both packed and unpacked.
        return size + 2 * ceil_div(image.tag_v2.get(_SAMPLES, 1) * max(_bits(image)), 8)
    if image.format in ("JPEG", "MPO"):
        is_turned = image.getexif().get(_ORIENTATION, 1) != 1
        is_progressive = bool(image.info.get("progressive"))
        return size * bool(is_turned) + 2 * len(image.getbands()) * is_progressive
    return {"WEBP": 20, "PNG": 0, "BMP": size // 2}.get(image.format, 2 * size)


def _bits(image: Any) -> set[int]:
    return set(image.tag_v2.get(_BITS, (1,)))


def _check_tiff(image: Any, stream: Stream) -> None:
    """Refuse the TIFF layouts that Pillow opens but decodes to wrong values."""
    tags, bits = image.tag_v2, max(_bits(image))
    samples, kinds = tags.get(_SAMPLES, 1), set(tags.get(_SAMPLE_FORMAT, (1,)))
    is_grey = samples == 1 and tags.get(_PHOTOMETRIC) == 1
    if kinds != {1}:  # Signed integers, or floats.
        is_right = (
            is_grey and bits >= 16 and (tags.prefix == b"II" or tags.get(_COMPRESSION, 1) == 1)
        )
    elif bits == 16:
        is_right = is_grey or (image.mode.startswith("RGB") and tags.get(_PLANAR, 1) == 1)
    else:
        is_right = bits <= 8 and samples <= len(image.getbands()) + (image.mode == "RGB")
    if not is_right:
        raise FormatError(f"{stream} is a TIFF whose layout would be misread. {_OTHERWISE}")


def _has_wide_colours(image: Any, stream: Stream) -> bool:
    arguments = [tile.args for tile in image.tile[:1]]
    modes = [first if isinstance(first, str) else str(first and first[0]) for first in arguments]
    if image.mode[0] in "IF" or not (found := _WIDE_COLOURS.fullmatch("".join(modes))):
        return False
    if found[1] not in ("RGB", "RGBA", "RGBX"):
        raise FormatError(f"{stream} has 16-bit colours that would be read as 8-bit. {_OTHERWISE}")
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
                f"{stream} is not an image in {', '.join(FORMATS)}, or is one with a layout that "
                f"Pillow does not know. {_OTHERWISE}"
            ) from None
        except SyntaxError as error:
            raise ValueError(error) from None


@contextmanager
def _any_size() -> Iterator[None]:
    """Lift Pillow's limit on pixels, since the memory limit takes its place."""
    with _lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit
