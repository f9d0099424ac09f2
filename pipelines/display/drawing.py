"""The pictures themselves: figures in, a matplotlib `Figure` out."""

import io
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from tilerank.buffers import Array, Shape
from tilerank.pipelines.compression.estimate import Estimate
from tilerank.pipelines.display.markup import BLUE, RED
from tilerank.pipelines.display.reduction import Cells
from tilerank.pipelines.models.report import LayerReport
from tilerank.units import count, format_shape, format_size

MOST_LABELS = 40
_MOST_LAYERS = 160
_GREY = "#b0b0b0"


class Picture(Figure):
    """It shows in a notebook without pyplot, whose global state is the user's."""

    def _repr_png_(self) -> bytes:
        return encoded(self, "png")


def encoded(figure: Figure, kind: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()


def heat_map(
    title: str, shape: Shape, cells: Cells, meaning: str, labels: Sequence[Sequence[str] | None]
) -> Figure:
    caption = format_shape(shape)
    if cells.not_finite:
        caption += f"; {count(cells.not_finite, 'value')} NaN or infinite, and grey where alone"
    figure, axes = _figure(title, caption, (7, 5.8))
    values, each = (
        cells.values,
        f" of each {format_shape(cells.cell)} entries" * (cells.cell != (1, 1)),
    )
    largest = np.fmax.reduce(np.abs(values), axis=None)
    if largest > 1e200 or 0 < largest < 1e-200:  # matplotlib's own arithmetic would fail.
        unit = 1e200 if largest > 1 else 1e-200
        values, each = values / unit, f"{each}, in units of {unit:g}"
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 1.0)
    is_signed = min(-low, high) > 0.1 * max(-low, high)
    if is_signed:
        low, high = -max(-low, high), max(-low, high)
    colours = colormaps["RdBu_r" if is_signed else "viridis"].with_extremes(bad=_GREY)
    edges = [[*range(0, n, side), n] for n, side in zip(shape, cells.cell, strict=True)]
    image = _grid(axes, values, edges, cmap=colours, vmin=low, vmax=high)
    figure.colorbar(image, label=meaning + each, shrink=0.85)
    for axis, names, turn in zip((axes.yaxis, axes.xaxis), labels, (0, 90), strict=True):
        if names:
            shown = [_shortened(name, 24) for name in names]
            axis.set_ticks(range(len(names)), shown, parse_math=False, size=8, rotation=turn)
    return figure


def rank_map(
    title: str, caption: str, edges: Sequence[Sequence[int]], ranks: Array, dense: Array
) -> Figure:
    figure, axes = _figure(title, caption, (7, 6.1))
    others = np.ma.masked_where(dense | (ranks == 0), ranks)
    most = max(2, int(ranks[~dense].max(initial=0)))
    image = _grid(axes, others, edges, cmap="viridis", vmin=1, vmax=most)
    _grid(axes, np.ma.masked_where(~dense, dense), edges, cmap=ListedColormap([RED]))
    if others.count():
        figure.colorbar(image, label="rank", shrink=0.85, ticks=MaxNLocator(integer=True))
    kinds = ("dense", RED, dense), ("zero", "white", ranks == 0)
    marks = [
        Patch(facecolor=colour, edgecolor=_GREY, label=count(int(which.sum()), f"{name} block"))
        for name, colour, which in kinds
    ]
    figure.legend(handles=marks, loc="outside lower center", ncols=2, frameon=False)
    return figure


def error_curves(title: str, estimate: Estimate) -> Figure:
    caption = f"estimated from a sample; dense, it takes {format_size(estimate.bytes_before)}"
    figure, axes = _figure(title, caption, (7, 4.6))
    rows = sorted(estimate.predictions, key=lambda row: (row.block_shape, row.bytes_after))
    for block, found in groupby(rows, lambda row: row.block_shape):
        sizes, errors = np.transpose([(row.bytes_after, row.error or np.nan) for row in found])
        (line,) = axes.plot(sizes, errors, "o-", markersize=4, label=format_shape(block))
        if len(exact := sizes[np.isnan(errors)]):  # A logarithmic axis has no place for them.
            axes.axvline(exact[0], color=line.get_color(), ls=":", label="with no error")
    if not any(row.error for row in rows):
        axes.set_ylim(1e-16, 1)
    axes.set(yscale="log", xlabel="size of the store", ylabel="relative error")
    _in_bytes(axes, [row.bytes_after for row in rows])
    axes.grid(alpha=0.3)
    axes.legend(title="blocks", frameon=False)
    return figure


def layer_sizes(title: str, before: int, after: int, layers: Sequence[LayerReport]) -> Figure:
    caption = f"{format_size(before)} to {format_size(after)}, {1 - after / before:.1%} less"
    if len(layers) > _MOST_LAYERS:
        caption += f"; the largest {_MOST_LAYERS} of {len(layers):,} layers"
        largest = np.argsort([-layer.bytes_before for layer in layers], kind="stable")
        layers = [layers[k] for k in sorted(largest[:_MOST_LAYERS])]
    figure, axes = _figure(title, caption, (7.5, 2 + 0.14 * len(layers)))
    places = range(len(layers))
    old, new = [layer.bytes_before for layer in layers], [layer.bytes_after for layer in layers]
    axes.hlines(places, new, old, color=_GREY)
    axes.plot(old, places, "o", markersize=5, color=_GREY, label="before")
    axes.plot(new, places, "o", markersize=4, color=BLUE, label="after")
    names = [_shortened(layer.name or "(the model)", 50) for layer in layers]
    axes.set_yticks(places, names, parse_math=False, size=7)
    axes.set_ylim(len(layers), -1)
    _in_bytes(axes, [*old, *new])
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _figure(title: str, caption: str, inches: tuple[float, float]) -> tuple[Figure, Axes]:
    figure = Picture(inches, dpi=110, layout="constrained")
    figure.suptitle(_shortened(title, 60), parse_math=False)
    axes = figure.add_subplot()
    axes.set_title(caption, size=9, color="#555555")
    return figure, axes


def _grid(axes: Axes, values: Array, edges: Sequence[Sequence[int]], **style: Any) -> Any:
    """On axes that count the matrix's entries."""
    down, across = (np.array(side) - 0.5 for side in edges)
    image = axes.pcolorfast(across, down, values, **style)
    axes.set(xlim=(-0.5, across[-1]), ylim=(down[-1], -0.5))
    axes.set_box_aspect(float(np.clip(edges[0][-1] / edges[1][-1], 0.4, 2.5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axis.set_major_formatter("{x:,.0f}")
    return image


def _in_bytes(axes: Axes, sizes: Sequence[float]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xlim(max(1, min(sizes, default=1)) / 1.5, max(1, *sizes, 1) * 1.5)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(size)))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _shortened(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"…{text[1 - length :]}"
