"""Two images compared pixel by pixel, as a source."""

from dataclasses import dataclass
from math import prod

import numpy as np

from tilerank.buffers import Array, DType, pieces
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.engine.casting import does_not_fit
from tilerank.pipelines.engine.copying import Computed
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.core.view import View, cover
from tilerank.storage.formats.images.pixels import Pixels
from tilerank.units import KiB, MiB

_COMPUTED = 2**17
"""Values of one image in one step."""
_READ, _MOST_READ = MiB, 16 * MiB
"""Bytes of one image in one read: the usual, and the most that is taken to get whole chunks."""


@dataclass(frozen=True)
class ColourChannels:
    """The first `count` channels of an image, which leave out any alpha."""

    pixels: Pixels
    count: int

    @property
    def white(self) -> int | None:
        """The value that stands for 1, if the dtype says."""
        dtype = self.pixels.dtype
        return {"u1": 255, "u2": 65535, "b1": 1}.get(f"{dtype.kind}{dtype.itemsize}")

    def planes(self, values: Array, work: DType) -> Array:
        planes = np.moveaxis(values[..., : self.count], -1, 0).astype(work, order="C")
        return planes / self.white if self.white else planes


class MapSource(Computed):
    read_once = True

    def __init__(self, a: ColourChannels, b: ColourChannels, is_cosine: bool) -> None:
        self.sides, self.is_cosine, images = (a, b), is_cosine, (a.pixels, b.pixels)
        self.shape, self.channels = a.pixels.shape, max(a.count, b.count)
        self.dtype = np.result_type(a.pixels.dtype, b.pixels.dtype, np.float32)
        self.name, self.key = f"the map of {a.pixels.name} and {b.pixels.name}", object()
        self.paths = (*a.pixels.paths, *b.pixels.paths)
        self.in_memory = any(image.in_memory for image in images)
        self.sequential = any(image.sequential for image in images)
        size = max(image.channels * image.dtype.itemsize for image in images)
        down, across = map(max, a.pixels.grain, b.pixels.grain)
        if self.sequential:
            down = max(1, min(down, _MOST_READ // (size * (across := self.shape[1]))))
        grain = min(down, self.shape[0]), min(across, self.shape[1])
        self.batch = max(prod(grain), _READ // size)
        self.on_card = 8 * max(_COMPUTED, self.channels) * self.dtype.itemsize + 8 * KiB
        self.profile = ReadProfile(
            *(grain, grain),
            overhead=sum(image.resident for image in images)
            + max(image.memory for image in images)
            + 3 * size * self.batch
            + self.on_card,
            byte_seconds=3e-9,
            unit=max(images, key=lambda image: image.resident + image.memory).unit,
        )

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The least and greatest possible value, if the dtypes and the metric set any."""
        if all(side.white for side in self.sides):
            return 0.0, 1.0 if self.is_cosine else float(self.channels)
        return (-1.0, 1.0) if self.is_cosine else None

    def identity(self) -> str | None:
        found = [(side.pixels.identity(), side.count) for side in self.sides]
        return ascii((found, self.is_cosine)) if all(name for name, _ in found) else None

    def fill(self, rows: range, cols: range, out: Array, workspace: Array, device: Device) -> None:
        size = max(1, self.batch // (rows.step * cols.step))
        for down, across in cover(View(self, rows, cols), size):
            spans, place = (rows[down], cols[across]), out[down, across]
            covering = [slice(span[0], span[-1] + 1) for span in spans]
            images = [
                side.pixels.read(*covering)[:: rows.step, :: cols.step] for side in self.sides
            ]
            for piece in pieces(place.shape, max(1, _COMPUTED // self.channels)):
                pairs = zip(self.sides, images, strict=True)
                with np.errstate(all="ignore"):
                    a, b = (side.planes(image[piece], self.dtype) for side, image in pairs)
                    place[piece] = (_cosines if self.is_cosine else _dots)(a, b, device)


def _dots(a: Array, b: Array, device: Device) -> Array:
    found = _summed(device.upload(a), device.upload(b), device)
    if (odd := ~np.isfinite(found)).any():
        is_finite = np.isfinite(a[:, odd]).all(axis=0) & np.isfinite(b[:, odd]).all(axis=0)
        if is_finite.any():
            raise does_not_fit("A pixel's dot product", found.dtype)
    return found


def _cosines(a: Array, b: Array, device: Device) -> Array:
    """Return each pixel's cosine.

    Dividing by its largest channel first keeps the squares in range.
    """
    scaled = []
    for planes in (a, b):
        largest = np.abs(planes).max(axis=0)
        planes = planes / np.where(largest == 0, 1, largest)
        shape = max(len(a), len(b)), *planes.shape[1:]
        scaled.append(device.upload(np.ascontiguousarray(np.broadcast_to(planes, shape))))
    x, y = scaled
    squares = _summed(x, x, device) * _summed(y, y, device)
    cosines: Array = np.clip(_summed(x, y, device) / np.sqrt(np.maximum(squares, 1)), -1, 1)
    return cosines


def _summed(a: Resident, b: Resident, device: Device) -> Array:
    """Return each pixel's dot product.

    Channels are added in order, so that a value does not depend on the piece that it is in.
    """
    products = device.xp.multiply(a, b)
    total = products[0]
    for channel in range(1, len(products)):
        total += products[channel]
    return device.download(total)
