"""`tilerank.similarity_map`: how alike two images are at each pixel."""

from __future__ import annotations

import threading
from dataclasses import replace
from math import isfinite
from typing import Any, Unpack

import numpy as np

from tilerank.buffers import Array, pieces
from tilerank.cluster.streams import warn
from tilerank.errors import ArgumentError, DTypeError, ShapeError
from tilerank.pipelines.engine.dask_operand import paths_read_by
from tilerank.pipelines.engine.options import Options, SaveOptions
from tilerank.pipelines.engine.results import stream
from tilerank.pipelines.engine.signatures import lazy_call, saves
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.similarity.colours import ColourChannels, MapSource
from tilerank.pipelines.similarity.metrics import metric_name
from tilerank.storage.commit.destination import Destination
from tilerank.storage.core.view import View
from tilerank.storage.formats.images.opening import open_image
from tilerank.storage.formats.images.pixels import Pixels
from tilerank.storage.formats.images.png import described_scale
from tilerank.storage.fs.paths import Location, StorageOptions
from tilerank.units import count, format_shape

Scale = tuple[float, float]


@lazy_call
def similarity_map(
    a: Any,
    b: Any,
    metric: str = "dot",
    *,
    alpha: bool | None = None,
    storage_options: StorageOptions = None,
) -> SimilarityMap:
    """Compare the colours of two images at each pixel.

    Parameters
    ----------
    a, b
        Image files, or arrays of H × W × C values. 8-bit and 16-bit values are scaled to 0..1.
    metric
        "dot" or "cosine".
    alpha
        Whether an array's last channel is alpha, which is ignored. By default the last of four is.
    storage_options
        fsspec's options for URLs.

    Returns
    -------
    Matrix
        The lazy H × W map. Its `save` also writes a .png.

    Examples
    --------
    >>> red, yellow = np.full((2, 2, 3), [1.0, 0, 0]), np.full((2, 2, 3), [1.0, 1, 0])
    >>> tr.similarity_map(red, yellow, "cosine")[0].compute().round(3)
    array([0.707, 0.707])
    """
    name = metric_name(metric, ("dot", "cosine"))
    x, y = (
        _colours(open_image(image, f"the {which} image", storage_options), alpha)
        for image, which in ((a, "first"), (b, "second"))
    )
    if x.pixels.shape != y.pixels.shape:
        raise ShapeError(
            f"The images differ in size: {x.pixels.name} is {format_shape(x.pixels.shape)} pixels "
            f"(rows × columns), and {y.pixels.name} {format_shape(y.pixels.shape)}. Crop or "
            "resize one."
        )
    if x.count != y.count and {x.count, y.count} != {1, 3}:
        raise ShapeError(
            f"The images differ in channels: {x.pixels.name} has {x.count} besides any alpha, and "
            f"{y.pixels.name} {y.count}. Give both the same, or set alpha= (--alpha, --no-alpha)."
        )
    source = MapSource(x, y, name == "cosine")
    source.note = f"{name} of {count(source.channels, 'channel')} at each pixel"
    graphs = (image for image in (a, b) if hasattr(image, "__dask_graph__"))
    source.made_from = tuple(path for image in graphs for path in paths_read_by(image))
    return SimilarityMap(View.of(source), 2)


def _colours(pixels: Pixels, alpha: bool | None) -> ColourChannels:
    if pixels.dtype.kind == "c":
        raise DTypeError(f"{pixels.name} is complex, so it is no image. Give real values.")
    if pixels.shape[0] in (3, 4) and min(pixels.channels, pixels.shape[1]) > 16:
        warn(
            f"{pixels.name} is taken to have {pixels.shape[0]} rows and {pixels.channels} "
            "channels. If its channels come first, pass np.moveaxis(image, 0, -1).",
            stacklevel=5,
        )
    if alpha is None:
        alpha = pixels.channels == 4 or (pixels.channels == 2 and pixels.dtype.kind == "u")
    return ColourChannels(
        pixels, pixels.channels - bool(alpha and not pixels.is_picture and pixels.channels > 1)
    )


class SimilarityMap(Matrix):
    """A `Matrix` that can also be saved as a picture."""

    _formats = ("picture", *Matrix._formats)

    @property
    def T(self) -> SimilarityMap:
        """The transpose, which can be saved as a picture too."""
        return SimilarityMap(self._expression.T, 2)

    def __getitem__(self, index: Any) -> Matrix:
        window = super().__getitem__(index)
        return SimilarityMap(window._expression, 2) if window.ndim == 2 else window

    @saves
    def save(
        self,
        dest: Location,
        *,
        overwrite: bool = False,
        sparse: bool = False,
        scale: Scale | None = None,
        **options: Unpack[SaveOptions],
    ) -> Matrix:
        """Store the map as any matrix is stored, or as a .png in 256 greys.

        Parameters
        ----------
        dest, overwrite, sparse
            As for `Matrix.save`.
        scale
            The values of black and white in a .png. By default they are the least and the greatest
            that the metric can give or, where those are not known, that the map has.
        **options
            `chunks`, `codec`, `memory` and the other options of `Matrix.save`.

        Returns
        -------
        Matrix
            The stored matrix, or for a .png this map, with the job's `report`.

        Examples
        --------
        >>> red, yellow = np.full((2, 2, 3), [1.0, 0, 0]), np.full((2, 2, 3), [1.0, 1, 0])
        >>> tr.similarity_map(red, yellow).save("map.png", scale=(0, 2)).report.path.name
        'map.png'
        """
        destination = Destination.at(dest, options.get("storage_options"), self._formats)
        if destination.format != "picture" or sparse:
            if scale is not None:
                raise ArgumentError(
                    f"{destination.path} is not a PNG, so it has no scale. Omit it."
                )
            return self._save(self._job(destination, options, sparse=sparse), overwrite)
        source = self._expression.base
        assert isinstance(source, MapSource)
        if not self._expression.size:
            raise ShapeError("A PNG cannot be empty. Give a window with pixels in it.")
        destination.check_replaceable(overwrite)
        scale = (source.bounds or self._extremes(options)) if scale is None else _checked(scale)
        report = self._job(destination, options, scale=scale).save(overwrite)
        notes = (*report.notes, described_scale(scale))
        return SimilarityMap(self._expression, 2, replace(report, notes=notes))

    def _extremes(self, options: SaveOptions) -> Scale:
        found, lock = list[float](), threading.Lock()

        def note(top: int, left: int, block: Array) -> None:
            for piece in pieces(block.shape):
                finite = block[piece][np.isfinite(block[piece])]
                with lock:
                    ends = [*found, finite.min(), finite.max()] if len(finite) else found
                    found[:] = [float(min(ends)), float(max(ends))] if ends else []

        stream([(self._expression, note)], Options.for_saving(True, **options))
        low, high = min(found, default=0.0), max(found, default=0.0)
        return (low, high) if low < high else (min(low, 0.0), max(high, 0.0) + (low == 0))


def _checked(scale: Any) -> Scale:
    try:
        low, high = map(float, scale)
    except (TypeError, ValueError):
        low = high = 0.0
    if not (low < high and isfinite(high - low)):
        raise ArgumentError(
            f"scale={scale!r} cannot be used. Give the value of black, and a greater one for white."
        )
    return low, high
