"""`tilerank.plot`: choose the picture that suits a source, gather its figures, and save it."""

import os
from dataclasses import replace
from itertools import islice
from pathlib import PurePath
from typing import Any, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.figure import Figure

from tilerank.cluster.local import LocalExecutor
from tilerank.errors import ArgumentError, ShapeError
from tilerank.pipelines.algebra.elementwise import Elementwise, operands_of
from tilerank.pipelines.bllr import BLLR
from tilerank.pipelines.compression.estimate import Estimate, estimated
from tilerank.pipelines.compression.request import CompressionRequest
from tilerank.pipelines.display import components, drawing
from tilerank.pipelines.display.canvas import Canvas, encoded, figure_of
from tilerank.pipelines.display.colour_scale import ColourScale
from tilerank.pipelines.display.reduction import box_aspect, check_room_to_draw, reduced
from tilerank.pipelines.engine.expression import Expression, paths
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.operation import labels
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.engine.signatures import runs
from tilerank.pipelines.linalg.factor import BlockCholesky
from tilerank.pipelines.linalg.results import PCA, SVD, Eigh
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.models.report import LayerReport, ModelReport
from tilerank.pipelines.opening import decomposition, operand
from tilerank.storage.commit.destination import PICTURES, Destination
from tilerank.storage.commit.workspace import Record
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.node import postorder
from tilerank.storage.fs.paths import Location, Place, locate
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.network import NetworkStore, holds_network
from tilerank.units import ceil_div, format_shape, format_size

_KINDS = ("mean", "max", "ranks", "error", "layers", "components", "scree", "scores")
_TOLERANCES = tuple(10.0**-digits for digits in range(1, 9))


@runs
def plot(
    source: Any,
    dest: Location | None = None,
    kind: str | None = None,
    *,
    ax: Axes | None = None,
    cmap: str | Colormap | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    norm: str | Normalize | None = None,
    title: str | None = None,
    figsize: tuple[float, float] | None = None,
    dpi: float | None = None,
    overwrite: bool = False,
    **options: Unpack[RunOptions],
) -> Figure:
    """Draw a matrix of any size, factors, components or a compressed model.

    Parameters
    ----------
    source
        Anything that `open` takes, or the result of `linalg.pca`, `svd`, `eigh`,
        `estimate_compression` or `compress_model`.
    dest, overwrite
        A .png, .svg or .pdf to write, and whether to replace what is there.
    kind
        By default it suits the source. "mean" and "max" are heat maps of each cell's mean or
        largest magnitude. "ranks" maps the blocks of factors, "error" estimates what compression
        would reach, and "layers" gives a model's bytes. "scree" draws the values of a
        decomposition, "scores" the rows by their first two components, and "components" both.
    ax
        matplotlib's axes to draw on. By default there is a new figure.
    cmap
        A colour map of matplotlib's, or its name.
    vmin, vmax
        The ends of the colour scale. By default up to 2% of the cells at either end are clipped, if
        they would take over half of the scale. An arrow on the colour bar shows that.
    norm
        "linear", "log", "symlog", "asinh", or a `matplotlib.colors.Normalize`.
    title
        By default it is the name of the source.
    figsize, dpi
        The width and the height in inches, and the pixels to an inch.
    **options
        `memory` and the other options of `Matrix.compute`.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook displays it, and `show()` opens it elsewhere.

    Examples
    --------
    >>> counts = np.random.default_rng(0).lognormal(0, 2, (600, 400)).round()
    >>> figure = tr.plot(counts, "counts.png", norm="log", title="Counts")
    """
    parsed = Options.parse(**options)
    canvas, colours = Canvas.parse(ax, title, figsize, dpi), ColourScale(cmap, vmin, vmax, norm)
    if kind is not None and kind not in _KINDS:
        raise ArgumentError(f"kind={kind!r} is unknown. Use {', '.join(_KINDS)}.")
    destination = None if dest is None else _destination(dest, overwrite, parsed)
    subject, inputs = _subject(source, parsed)
    if destination:
        destination.check_apart_from(inputs, parsed.scratch)
    kinds = tuple(each for each in _kinds(subject) if not (ax and each == "components"))
    if (kind := kind or kinds[0]) not in kinds:
        raise ArgumentError(
            f"This source has no picture of kind {kind!r}{' for one ax' * bool(ax)}. Use "
            f"{', '.join(kinds)}."
        )
    if colours != ColourScale() and kind not in ("mean", "max", "ranks"):
        raise ArgumentError(
            f"A picture of kind {kind!r} has no colour scale. Omit cmap, vmin, vmax and norm."
        )
    figure = figure_of(_drawn(canvas, colours, subject, kind, parsed))
    if destination:
        content = encoded(figure, destination.path.suffix.lower()[1:], canvas.dpi)
        _save(content, destination, overwrite, parsed)
    return figure


def _subject(source: Any, options: Options) -> tuple[Any, list[Place]]:
    """With the places that it is read from."""
    if isinstance(source, Estimate | ModelReport | PCA | SVD | Eigh):
        return source, []
    if found := decomposition(source, options):
        return found, [locate(source, options.storage_options)]
    is_path = isinstance(source, str | os.PathLike | Url)
    if is_path and holds_network(place := locate(source, options.storage_options)):
        return NetworkStore(place), [place]
    matrix = operand(source, options)
    if not matrix._expression.size:
        raise ShapeError(f"Shape {matrix.shape} has nothing to draw. Give a matrix with entries.")
    return matrix, paths(matrix._expression)


def _kinds(subject: Any) -> tuple[str, ...]:
    """The default comes first."""
    if isinstance(subject, Matrix):
        return ("ranks",) * isinstance(subject, BLLR | BlockCholesky) + ("mean", "max", "error")
    if isinstance(subject, PCA | SVD | Eigh):
        return ("components", "scores", "scree") if isinstance(subject, PCA) else ("scree",)
    return ("error",) if isinstance(subject, Estimate) else ("layers",)


def _drawn(canvas: Canvas, colours: ColourScale, subject: Any, kind: str, options: Options) -> Axes:
    if kind not in ("mean", "max"):
        check_room_to_draw(
            32 * subject._store.grid.blocks if kind == "ranks" else 0, options, canvas.growth
        )
    if isinstance(subject, PCA | SVD | Eigh):
        return components.drawn(canvas, subject, kind, options)
    if isinstance(subject, Estimate):
        return drawing.error_curves(canvas, "Error against size", subject)
    if kind == "layers":
        is_stored = isinstance(subject, NetworkStore)
        facts = subject.fields["report"] if is_stored else subject.to_dict()
        title = PurePath(str(subject.place if is_stored else subject.path)).name
        layers = [LayerReport(**layer) for layer in facts["layers"]]
        return drawing.layer_sizes(
            canvas, title, facts["bytes_before"], facts["bytes_after"], layers
        )
    expression = subject._expression
    base = expression.base
    title = PurePath(base.name).name
    if kind == "error":
        request = CompressionRequest.parse(subject)
        return drawing.error_curves(canvas, title, estimated(request, _TOLERANCES, options))
    if kind == "ranks":
        return _rank_map(canvas, colours, title, subject)
    cells, meaning = reduced(expression, kind == "max", options, canvas.growth), "value"
    if kind == "max" or subject.dtype.kind == "c":
        meaning = "magnitude"
    if cells.grid.block != (1, 1):
        meaning = f"{'largest' if kind == 'max' else 'mean'} {meaning}"
    spans = _coordinates(expression)
    names = [_some_labels(expression, axis, spans[axis]) for axis in (0, 1)]
    return drawing.heat_map(canvas, colours, title, cells, meaning, spans, names)


def _coordinates(view: Expression) -> tuple[range, range]:
    """Those of a window, which last through elementwise steps whose operands agree on them."""

    def operands(step: Expression) -> list[Expression]:
        found = operands_of(step) if isinstance(step.base, Elementwise) else []
        return [each for each in found if each.shape == view.shape]

    found = {each.spans for each in postorder([view], operands) if not operands(each)}
    return found.pop() if len(found) == 1 else view.spans


def _some_labels(expression: Expression, axis: int, span: range) -> dict[int, str]:
    """As many labels as the axis has room for, evenly spaced, by their coordinates."""
    aspect = box_aspect(expression.shape)
    room = round(drawing.MOST_LABELS * min(1, 1 / aspect if axis else aspect))
    step = 1 if len(span) <= room else ceil_div(len(span), 3 * room // 4)
    found = islice(labels(expression, axis) or (), None, None, step)
    return dict(zip(span[::step], found, strict=False))


def _rank_map(
    canvas: Canvas, colours: ColourScale, title: str, factors: BLLR | BlockCholesky
) -> Axes:
    store, window = factors._store, factors._window
    caption = (
        f"blocks of {format_shape(window.orient(store.grid.block))}, "
        f"{format_size(factors.nbytes)}, error {factors.error:.2g}"
        + ", in the stored order"
        * (store.orders[0] is not None)
    )
    dense = store.all_dense.T if window.transposed else store.all_dense
    edges = (store.grid.row_edges, store.grid.col_edges)[:: -1 if window.transposed else 1]
    return drawing.rank_map(
        canvas, colours, title, caption, BlockGrid(*edges), factors.ranks, dense
    )


def _destination(dest: Location, overwrite: bool, options: Options) -> Destination:
    path = locate(dest, options.storage_options)
    if path.suffix.lower() not in PICTURES:
        raise ArgumentError(f"Cannot write a picture to {path}. Use {', '.join(PICTURES)}.")
    (destination := Destination(path, "picture")).check_replaceable(overwrite)
    return destination


def _save(content: bytes, destination: Destination, overwrite: bool, options: Options) -> None:
    job = JobContext(
        replace(options, progress=False), array_window(np.frombuffer(content, np.uint8))
    )
    job.runner.executor = LocalExecutor()  # Writing the file needs no cluster.

    def produce() -> Place:
        return job.export(lambda file: file.write(content))

    commit(job, destination, overwrite, Record("picture", [len(content)], "uint8"), lambda: produce)
