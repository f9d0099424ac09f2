"""Draw heat maps, rank maps and charts as matplotlib figures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from tilerank.buffers import Array
from tilerank.cards.markup import BLUE, RED
from tilerank.pipelines.compression.estimate import Estimate
from tilerank.pipelines.display.canvas import Canvas
from tilerank.pipelines.display.colour_scale import GREY, ColourScale
from tilerank.pipelines.display.lettering import lettered
from tilerank.pipelines.display.reduction import Cells, box_aspect, cell_grid
from tilerank.pipelines.models.report import LayerReport
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.units import count, format_shape, format_size

MOST_LABELS = 40
_MOST_LAYERS = 160


def heat_map(
    canvas: Canvas,
    colours: ColourScale,
    title: str,
    cells: Cells,
    meaning: str,
    spans: Sequence[range],
    labels: Sequence[Mapping[int, str]],
) -> Axes:
    """`spans` are the coordinates of the rows and the columns, and `labels` name some of those."""
    shape, cell = cells.grid.shape, cells.grid.block
    caption = format_shape(shape)
    if cells.not_finite:
        caption += f"; NaN and infinity are left out ({cells.not_finite:,}), and empty cells grey"
    meaning += f" of each {format_shape(cell)} entries" * (cell != (1, 1))
    largest, unit = np.fmax.reduce(np.abs(cells.values), axis=None), 1.0
    if largest > 1e200 or 0 < largest < 1e-200:  # matplotlib's own arithmetic would fail.
        unit = 1e200 if largest > 1 else 1e-200
        meaning += f", in units of {unit:g}"
    values, options, clipped = colours.fitted(cells.values / unit, unit)
    axes = _axes(canvas, title, caption, (7, 5.8))
    _colour_bar(_grid(axes, values, cells.grid, spans, **options), meaning, clipped)
    for axis, names, turn in zip((axes.yaxis, axes.xaxis), labels, (0, 90), strict=True):
        if names:
            shown, style = lettered([*names.values()], 24)
            axis.set_ticks([*names], shown, size=8, rotation=turn, **style)
    canvas.resolve(axes, values.shape)
    return axes


def rank_map(
    canvas: Canvas,
    colours: ColourScale,
    title: str,
    caption: str,
    grid: BlockGrid,
    ranks: Array,
    dense: Array,
) -> Axes:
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
    axes, spans = _axes(canvas, title, caption, (7, 6.1)), [*map(range, grid.shape)]
    others = np.ma.masked_where(dense | (ranks == 0), ranks)
    if not isinstance(colours.norm, Normalize):
        low = 1 if colours.vmin is None and (colours.vmax or 2) > 1 else colours.vmin
        most = max((low or 0) + 1, int(ranks[~dense].max(initial=0)))
        colours = replace(colours, vmin=low, vmax=most if colours.vmax is None else colours.vmax)
    _, options, clipped = colours.fitted(others.compressed())
    options["cmap"] = options["cmap"].with_extremes(bad="none")
    image = _grid(axes, others, grid, spans, **options)
    _grid(axes, np.ma.masked_where(~dense, dense), grid, spans, cmap=ListedColormap([RED]))
    if others.count():
        _colour_bar(
            image, "rank", clipped, ticks=None if colours.norm else MaxNLocator(integer=True)
        )
    marks = [
        Patch(facecolor=colour, edgecolor=GREY, label=count(int(blocks), f"{name} block"))
        for name, colour, blocks in kinds
    ]
    canvas.legend(axes, handles=marks)
    canvas.resolve(axes, ranks.shape)
    return axes


def error_curves(canvas: Canvas, title: str, estimate: Estimate) -> Axes:
    caption = f"estimated from a sample; dense, it takes {format_size(estimate.bytes_before)}"
    axes = _axes(canvas, title, caption, (7, 4.6))
    rows = sorted(estimate.predictions, key=lambda row: (row.block_shape, row.bytes_after))
    for block, found in groupby(rows, lambda row: row.block_shape):
        sizes, errors = np.transpose([(row.bytes_after, row.error or np.nan) for row in found])
        (line,) = axes.plot(sizes, errors, "o-", markersize=4, label=format_shape(block))
        if len(exact := sizes[np.isnan(errors)]):  # A logarithmic axis has no place for them.
            axes.axvline(exact[0], color=line.get_color(), ls=":")
    if not all(row.error for row in rows):
        axes.plot([], [], color=GREY, ls=":", label="exact")
    if not any(row.error for row in rows):
        axes.set_ylim(1e-16, 1)
    axes.set(yscale="log", xlabel="size of the store", ylabel="relative error")
    _in_bytes(axes, [row.bytes_after for row in rows])
    axes.grid(alpha=0.3)
    axes.legend(title="blocks", frameon=False)
    return axes


def layer_sizes(
    canvas: Canvas, title: str, before: int, after: int, layers: Sequence[LayerReport]
) -> Axes:
    caption = f"{format_size(before)} to {format_size(after)}, {1 - after / before:.1%} less"
    if len(layers) > _MOST_LAYERS:
        caption += f"; the largest {_MOST_LAYERS} of {len(layers):,} layers"
        largest = np.argsort([-layer.bytes_before for layer in layers], kind="stable")
        layers = [layers[k] for k in sorted(largest[:_MOST_LAYERS])]
    axes = _axes(canvas, title, caption, (7.5, 2 + 0.14 * len(layers)))
    places = range(len(layers))
    old, new = [layer.bytes_before for layer in layers], [layer.bytes_after for layer in layers]
    axes.hlines(places, new, old, color=GREY)
    axes.plot(old, places, "o", markersize=5, color=GREY, label="before")
    axes.plot(new, places, "o", markersize=4, color=BLUE, label="after")
    names, style = lettered([layer.name or "(the model)" for layer in layers], 50)
    axes.set_yticks(places, names, size=7, **style)
    axes.set(ylim=(len(layers), -1), xlabel="size", ylabel="layer")
    _in_bytes(axes, [*old, *new])
    axes.grid(axis="x", alpha=0.3)
    canvas.legend(axes)
    return axes


def _axes(canvas: Canvas, title: str, caption: str, inches: tuple[float, float]) -> Axes:
    (axes,) = canvas.panels(title, inches)
    canvas.caption(axes, caption)
    return axes


def _colour_bar(image: Any, meaning: str, clipped: str, **options: Any) -> None:
    label = meaning + ", clipped" * (clipped != "neither")
    axes = image.axes
    axes.figure.colorbar(image, ax=axes, label=label, extend=clipped, shrink=0.85, **options)


def _grid(axes: Axes, values: Array, grid: BlockGrid, spans: Sequence[range], **style: Any) -> Any:
    """Draw the cells on axes that count the matrix's entries, with the frame outside them."""
    down, across = (
        span.start + span.step * (np.array(edges) - 0.5)
        for span, edges in zip(spans, (grid.row_edges, grid.col_edges), strict=True)
    )
    if grid == BlockGrid.even(grid.shape, grid.counts):  # The smaller cells get a pixel too.
        down, across = down[[0, -1]], across[[0, -1]]
    image = axes.pcolorfast(across, down, values, **style)
    axes.set(xlim=across[[0, -1]], ylim=down[[-1, 0]], box_aspect=box_aspect(grid.shape))
    axes.spines[:].set_position(("outward", 2))
    wide = 6 / max(1, box_aspect(grid.shape))
    for axis, ticks in ((axes.xaxis, round(wide)), (axes.yaxis, 6)):
        axis.set_major_locator(MaxNLocator(ticks, integer=True, min_n_ticks=1))
        axis.set_major_formatter("{x:,.0f}")
    return image


def _in_bytes(axes: Axes, sizes: Sequence[float]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xlim(max(1, min(sizes, default=1)) / 1.5, max(1, *sizes, 1) * 1.5)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(size)))
    axes.xaxis.set_minor_formatter(NullFormatter())
