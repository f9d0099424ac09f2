"""PNG, read and written a strip at a time.

Pillow alone would hold the whole image, and keep only the upper byte of 16-bit colours. Here it
only undoes the filters.
"""

import struct
import zlib
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np

from tilerank.buffers import Array, pieces
from tilerank.caching import cached_property
from tilerank.storage.formats.files.cursor import Cursor
from tilerank.storage.formats.files.stream import Stream, buffered
from tilerank.storage.formats.images.pixels import Pixels
from tilerank.units import KiB, MiB

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
"""The number of samples in a pixel, by colour type."""
_PALETTE = 3
_STRIP = MiB


class Header(NamedTuple):
    width: int
    height: int
    depth: int
    colour: int
    compression: int = 0
    filtering: int = 0
    interlaced: int = 0

    @staticmethod
    def of(head: bytes) -> "Header | None":
        """Parse a PNG's header.

        Return None for any other file, or if it cannot be read in strips.
        """
        if len(head) < 33 or not head.startswith(SIGNATURE + b"\0\0\0\rIHDR"):
            return None
        found = Header(*struct.unpack(">IIBBBBB", head[16:29]))
        depths = (8,) if found.colour == _PALETTE else (8, 16)
        is_plain = found.colour in _SAMPLES and found.depth in depths and not any(found[4:])
        return found if is_plain and found.width and found.height else None


class PngPixels(Pixels):
    sequential = is_picture = True

    def __init__(self, stream: Stream, header: Header) -> None:
        super().__init__(str(stream), stream.path)
        self.stream, self.header = stream, header
        self.shape, self.dtype = (header.height, header.width), np.dtype(f"u{header.depth // 8}")
        self.channels, self.grain = 3 if header.colour & 2 else 1, (1, header.width)
        self.resident = 4 * max(_STRIP, 8 * header.width) + 4 * MiB
        self.memory, self.unit = 16 * max(_STRIP, 8 * header.width), f"a row of {stream}"

    @cached_property
    def _cursor(self) -> Cursor:
        return Cursor(partial(_strips, self.stream, self.header))

    def read(self, rows: slice, cols: slice) -> Array:
        found: list[Array] = []
        self._cursor.visit(rows.start, rows.stop, lambda _, strip: found.append(strip[:, cols]))
        return np.concatenate(found)[..., : self.channels]


def _strips(stream: Stream, header: Header, mark: int) -> Iterator[Array]:
    samples, size = _SAMPLES[header.colour], header.depth // 8
    line, left = 1 + header.width * samples * size, header.height
    above, pending, inflater = bytes(line), bytearray(), zlib.decompressobj()
    palette, strip = np.zeros((0, 3), np.uint8), None
    with stream.damage(), buffered(stream.path, 4 * MiB) as file:
        for kind, data in _chunks(file):
            if kind == b"PLTE":
                palette = np.frombuffer(data, np.uint8).reshape(-1, 3)
            while kind == b"IDAT" and left:
                wanted = line * min(left, max(1, _STRIP // line))
                pending += inflater.decompress(data, wanted - len(pending))
                if len(pending) < wanted:
                    break
                if strip is not None:  # One behind, so that the last follows the last checksum.
                    yield strip
                plain = _unfiltered(above + pending, line, samples, size)
                above, data = b"\0" + plain[-1].tobytes(), inflater.unconsumed_tail
                left, pending = left - len(plain), bytearray()
                strip = plain.view(f">u{size}")[..., 0].astype(f"u{size}", copy=False)
                if header.colour == _PALETTE:
                    if strip.max() >= len(palette):
                        raise ValueError("a pixel is not in the palette")
                    strip = palette[strip[..., 0]]
        if left or strip is None:
            raise EOFError
    yield strip


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the data of each PNG chunk. A long chunk comes in pieces."""
    file.seek(len(SIGNATURE))
    while len(head := file.read(8)) == 8:
        (length, kind), checksum = struct.unpack(">I4s", head), zlib.crc32(head[4:])
        for start in range(0, length, 256 * KiB):
            if not (data := file.read(min(256 * KiB, length - start))):
                raise EOFError
            checksum = zlib.crc32(data, checksum)
            yield kind, data
        if file.read(4) != checksum.to_bytes(4) and kind.isupper():
            raise ValueError(f"a checksum of {kind.decode('latin-1')!a} is wrong")
        if kind == b"IEND":
            return


def _unfiltered(lines: bytes, length: int, samples: int, size: int) -> Array:
    """Rows × columns × samples × bytes, without the first line, which is there to refer to.

    A filter relates a byte only to the same byte of other pixels, so the upper and the lower bytes
    are each an 8-bit image.
    """
    from PIL import Image

    filtered = np.frombuffer(lines, np.uint8).reshape(-1, length)
    mode, planes = ("L", "LA", "RGB", "RGBA")[samples - 1], []
    height, width = len(filtered), (length - 1) // (samples * size)
    for byte in range(size):
        stored = zlib.compress(np.hstack([filtered[:, :1], filtered[:, 1 + byte :: size]]).data, 0)
        image = Image.frombytes(mode, (width, height), stored, "zip", mode)
        planes.append(np.asarray(image).reshape(height, width, samples)[1:])
    return np.stack(planes, axis=-1)


class PngWriter:
    """Writes a grey PNG from blocks of whole rows, in order. `scale` is black and white."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...], scale: tuple[float, float]) -> None:
        self.file, self.height, self.scale = file, shape[0], scale
        self.deflater = zlib.compressobj(3)
        file.write(SIGNATURE)
        self._put(b"IHDR", struct.pack(">IIBBBBB", *Header(shape[1], shape[0], 8, 0)))
        self._put(b"tEXt", b"Description\0" + described_scale(scale).encode())

    def write(self, top: int, left: int, block: Array) -> None:
        (low, high), width = self.scale, block.shape[1]
        for rows, _ in pieces(block.shape, max(width, 64 * KiB)):
            levels = (np.clip(block[rows].astype(np.float64), low, high) - low) / (high - low) * 255
            grey = np.rint(np.nan_to_num(levels)).astype(np.uint8)
            # Filter 1 stores the difference from the pixel on the left.
            lines = np.insert(np.diff(grey, axis=1, prepend=np.uint8(0)), 0, 1, axis=1)
            if data := self.deflater.compress(lines.tobytes()):
                self._put(b"IDAT", data)
        if top + len(block) == self.height:
            self._put(b"IDAT", self.deflater.flush())
            self._put(b"IEND", b"")

    def _put(self, kind: bytes, data: bytes) -> None:
        checksum = zlib.crc32(kind + data)
        self.file.writelines([len(data).to_bytes(4), kind, data, checksum.to_bytes(4)])


def described_scale(scale: tuple[float, float]) -> str:
    return f"Grey levels are linear: black is {scale[0]:.9g} and white is {scale[1]:.9g}."
