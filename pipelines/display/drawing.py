"""Draw heat maps, rank maps and charts as matplotlib figures."""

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

from tilerank.buffers import Array
from tilerank.cards.markup import BLUE, RED
from tilerank.pipelines.compression.estimate import Estimate
from tilerank.pipelines.display.lettering import lettered
from tilerank.pipelines.display.reduction import Cells, box_aspect, cell_grid
from tilerank.pipelines.models.report import LayerReport
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.units import count, format_shape, format_size

MOST_LABELS = 40
_MOST_LAYERS = 160
_GREY = "#b0b0b0"


class Picture(Figure):
    """A figure that shows in a notebook without pyplot, whose global state is the user's."""

    def _repr_png_(self) -> bytes:
        return encoded(self, "png")


def encoded(figure: Figure, kind: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=kind, dpi=figure.dpi)
    return file.getvalue()


def heat_map(
    title: str, cells: Cells, meaning: str, labels: Sequence[Sequence[str] | None]
) -> Figure:
    shape, cell = cells.grid.shape, cells.grid.block
    caption = format_shape(shape)
    if cells.not_finite:
        caption += f"; NaN and infinity are left out ({cells.not_finite:,}), and empty cells grey"
    figure, axes = _figure(title, caption, (7, 5.8))
    values, each = (
        cells.values,
        f" of each {format_shape(cell)} entries" * (cell != (1, 1)),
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
    image = _grid(axes, values, cells.grid, cmap=colours, vmin=low, vmax=high)
    figure.colorbar(image, label=meaning + each, shrink=0.85)
    for axis, names, turn in zip((axes.yaxis, axes.xaxis), labels, (0, 90), strict=True):
        if names:
            shown, style = lettered(names, 24)
            axis.set_ticks(range(len(names)), shown, size=8, rotation=turn, **style)
    return _resolving(figure, axes, values.shape)


def rank_map(title: str, caption: str, grid: BlockGrid, ranks: Array, dense: Array) -> Figure:
    """Where blocks outnumber the pixels, a cell shows the highest rank among its own."""
    kinds = ("dense", RED, dense.sum()), ("zero", "white", (ranks == 0).sum())
    if (cells := cell_grid(grid.counts)).block != (1, 1):
        caption += f"; the highest of each {format_shape(cells.block)}"
        ranks, dense = (
            np.maximum.reduceat(
                np.maximum.reduceat(x, cells.row_edges[:-1]), cells.col_edges[:-1], 1
            )
            for x in (ranks, dense)
        )
        grid = BlockGrid.even(grid.shape, cells.counts)
    figure, axes = _figure(title, caption, (7, 6.1))
    others = np.ma.masked_where(dense | (ranks == 0), ranks)
    most = max(2, int(ranks[~dense].max(initial=0)))
    image = _grid(axes, others, grid, cmap="viridis", vmin=1, vmax=most)
    _grid(axes, np.ma.masked_where(~dense, dense), grid, cmap=ListedColormap([RED]))
    if others.count():
        figure.colorbar(image, label="rank", shrink=0.85, ticks=MaxNLocator(integer=True))
    marks = [
        Patch(facecolor=colour, edgecolor=_GREY, label=count(int(blocks), f"{name} block"))
        for name, colour, blocks in kinds
    ]
    figure.legend(handles=marks, loc="outside lower center", ncols=2, frameon=False)
    return _resolving(figure, axes, ranks.shape)


def error_curves(title: str, estimate: Estimate) -> Figure:
    caption = f"estimated from a sample; dense, it takes {format_size(estimate.bytes_before)}"
    figure, axes = _figure(title, caption, (7, 4.6))
    rows = sorted(estimate.predictions, key=lambda row: (row.block_shape, row.bytes_after))
    for block, found in groupby(rows, lambda row: row.block_shape):
        sizes, errors = np.transpose([(row.bytes_after, row.error or np.nan) for row in found])
        (line,) = axes.plot(sizes, errors, "o-", markersize=4, label=format_shape(block))
        if len(exact := sizes[np.isnan(errors)]):  # A logarithmic axis has no place for them.
            axes.axvline(exact[0], color=line.get_color(), ls=":")
    if not all(row.error for row in rows):
        axes.plot([], [], color=_GREY, ls=":", label="exact")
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
    names, style = lettered([layer.name or "(the model)" for layer in layers], 50)
    axes.set_yticks(places, names, size=7, **style)
    axes.set(ylim=(len(layers), -1), xlabel="size", ylabel="layer")
    _in_bytes(axes, [*old, *new])
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _figure(title: str, caption: str, inches: tuple[float, float]) -> tuple[Figure, Axes]:
    figure = Picture(inches, dpi=110, layout="compressed")
    (shown,), style = lettered([title], 60)
    figure.suptitle(shown, **style)
    axes = figure.add_subplot()
    axes.set_title(caption, size=9, color="#555555")
    return figure, axes


def _grid(axes: Axes, values: Array, grid: BlockGrid, **style: Any) -> Any:
    """Draw the cells on axes that count the matrix's entries, with the frame outside them."""
    down, across = (np.array(side) - 0.5 for side in (grid.row_edges, grid.col_edges))
    if grid == BlockGrid.even(grid.shape, grid.counts):  # The smaller cells get a pixel too.
        down, across = down[[0, -1]], across[[0, -1]]
    image = axes.pcolorfast(across, down, values, **style)
    axes.set(xlim=(-0.5, across[-1]), ylim=(down[-1], -0.5), box_aspect=box_aspect(grid.shape))
    axes.spines[:].set_position(("outward", 2))
    wide = 6 / max(1, box_aspect(grid.shape))
    for axis, ticks in ((axes.xaxis, round(wide)), (axes.yaxis, 6)):
        axis.set_major_locator(MaxNLocator(ticks, integer=True, min_n_ticks=1))
        axis.set_major_formatter("{x:,.0f}")
    return image


def _resolving(figure: Figure, axes: Axes, cells: Sequence[int]) -> Figure:
    """Enlarge the figure if its labels leave less than a pixel for each cell."""
    figure.draw_without_rendering()
    box = axes.get_window_extent()
    growth = max(1, (cells[0] + 4) / box.height, (cells[1] + 4) / box.width)
    figure.set_size_inches(*figure.get_size_inches() * min(growth, 2))
    return figure


def _in_bytes(axes: Axes, sizes: Sequence[float]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xlim(max(1, min(sizes, default=1)) / 1.5, max(1, *sizes, 1) * 1.5)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(size)))
    axes.xaxis.set_minor_formatter(NullFormatter())
