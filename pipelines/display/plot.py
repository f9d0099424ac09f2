"""`tilerank.plot`: choose the picture that suits a source, gather its figures, and save it."""

import os
from dataclasses import replace
from pathlib import PurePath
from typing import Any, Unpack

import numpy as np
from matplotlib.figure import Figure

from tilerank.errors import ArgumentError, ShapeError
from tilerank.pipelines.bllr import BLLR
from tilerank.pipelines.compression.estimate import Estimate, estimated
from tilerank.pipelines.compression.request import CompressionRequest
from tilerank.pipelines.display import components, drawing
from tilerank.pipelines.display.reduction import check_room_to_draw, reduced
from tilerank.pipelines.engine.expression import paths
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.operation import labels
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.linalg.factor import BlockCholesky
from tilerank.pipelines.linalg.results import PCA, SVD, Eigh
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.models.report import LayerReport, ModelReport
from tilerank.pipelines.opening import decomposition, operand
from tilerank.storage.commit.destination import PICTURES, Destination
from tilerank.storage.commit.workspace import Record
from tilerank.storage.core.arrays import array_window
from tilerank.storage.fs.paths import Location, Place, locate
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.network import NetworkStore, holds_network
from tilerank.units import format_shape, format_size

_KINDS = ("mean", "max", "ranks", "error", "layers", "components", "scree", "scores")
_TOLERANCES = tuple(10.0**-digits for digits in range(1, 9))


def plot(
    source: Any,
    dest: Location | None = None,
    kind: str | None = None,
    *,
    overwrite: bool = False,
    **options: Unpack[RunOptions],
) -> Figure:
    """A picture of a matrix, factors, components or a model. `dest` is a .png, .svg or .pdf.

    "mean" and "max" are heat maps, of each cell's mean or largest magnitude. "ranks" maps the
    blocks of factors, "error" estimates what compression would reach, and "layers" gives a model's
    bytes. "scree" draws the values of a decomposition, "scores" the rows by their first two
    principal components, and "components" both. By default, `kind` suits the source.
    """
    parsed = Options.parse(**options)
    if kind is not None and kind not in _KINDS:
        raise ArgumentError(f"kind={kind!r} is unknown. Use {', '.join(_KINDS)}.")
    destination = None if dest is None else _destination(dest, overwrite, parsed)
    subject, inputs = _subject(source, parsed)
    if destination:
        destination.check_apart_from(inputs, parsed.scratch)
    kinds = _kinds(subject)
    if (kind := kind or kinds[0]) not in kinds:
        raise ArgumentError(f"This source has no picture of kind {kind!r}. Use {', '.join(kinds)}.")
    figure = _drawn(subject, kind, parsed)
    if destination:
        content = drawing.encoded(figure, destination.path.suffix.lower()[1:])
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
        return ("components", "scree", "scores") if isinstance(subject, PCA) else ("scree",)
    return ("error",) if isinstance(subject, Estimate) else ("layers",)


def _drawn(subject: Any, kind: str, options: Options) -> Figure:
    if kind not in ("mean", "max"):
        check_room_to_draw(32 * subject._store.grid.blocks if kind == "ranks" else 0, options)
    if isinstance(subject, PCA | SVD | Eigh):
        return components.drawn(subject, kind, options)
    if isinstance(subject, Estimate):
        return drawing.error_curves("Error against size", subject)
    if kind == "layers":
        is_stored = isinstance(subject, NetworkStore)
        facts = subject.fields["report"] if is_stored else subject.to_dict()
        title = PurePath(str(subject.place if is_stored else subject.path)).name
        layers = [LayerReport(**layer) for layer in facts["layers"]]
        return drawing.layer_sizes(title, facts["bytes_before"], facts["bytes_after"], layers)
    expression = subject._expression
    base = expression.base
    title = PurePath(base.name).name
    if kind == "error":
        request = CompressionRequest.parse(subject)
        return drawing.error_curves(title, estimated(request, _TOLERANCES, options))
    if kind == "ranks":
        return _rank_map(title, subject)
    cells, meaning = reduced(expression, kind == "max", options), "value"
    if kind == "max" or subject.dtype.kind == "c":
        meaning = "magnitude"
    if cells.grid.block != (1, 1):
        meaning = f"{'largest' if kind == 'max' else 'mean'} {meaning}"
    names = [
        list(labels(expression, axis) or ()) if length <= drawing.MOST_LABELS else None
        for axis, length in enumerate(expression.shape)
    ]
    return drawing.heat_map(title, cells, meaning, names)


def _rank_map(title: str, factors: BLLR | BlockCholesky) -> Figure:
    store, window = factors._store, factors._window
    caption = (
        f"blocks of {format_shape(window.orient(store.grid.block))}, "
        f"{format_size(factors.nbytes)}, error {factors.error:.2g}"
        + ", in the stored order"
        * (store.orders[0] is not None)
    )
    dense = store.all_dense.T if window.transposed else store.all_dense
    edges = (store.grid.row_edges, store.grid.col_edges)[:: -1 if window.transposed else 1]
    return drawing.rank_map(title, caption, BlockGrid(*edges), factors.ranks, dense)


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

    def produce() -> Place:
        return job.export(lambda file: file.write(content))

    commit(job, destination, overwrite, Record("picture", [len(content)], "uint8"), lambda: produce)
