"""Load the template that holds the parts of a card, and lay out its drawings."""

from functools import cache
from typing import Any

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.units import format_size

BLUE, RED = "#2f7ed8", "#d1495b"

_SIDE, _THINNEST, _MOST_LINES = 112, 14, 28


@cache
def macros() -> Any:
    """Return the macros of `markup.html`, which escape every plain string that they are given."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("tilerank", "cards")
    jinja = Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    jinja.globals.update(BLUE=BLUE, RED=RED, format_size=format_size)
    return jinja.get_template("markup.html").module


def tiles(shape: Shape, tile: Shape, triangle: bool = False) -> Any:
    """Draw a grid of tiles, with the first one dark and a mirrored triangle left blank.

    If there are too many tiles to tell apart, only some of the lines are drawn.
    """
    height, width = _sides(shape)
    down, across = (min(1, side / max(1, n)) for side, n in zip(tile, shape, strict=True))
    ys, xs = (
        np.arange(0, 1, share * np.ceil(1 / (share * _MOST_LINES)))[1:] * length if share else ()
        for share, length in ((down, height), (across, width))
    )
    first = max(2, down * height), max(2, across * width)
    return macros().tiles(height, width, first, ys, xs, triangle)


def ranks(shape: Shape, grid: Array, dense: Array) -> Any:
    """Draw higher ranks darker, and dense blocks red. A large grid is sampled."""
    some = np.ix_(
        *(np.linspace(0, n - 1, min(n, _MOST_LINES)).round().astype(int) for n in grid.shape)
    )
    grid, dense = grid[some], dense[some]
    shades = np.where(dense, 1, 0.1 + 0.9 * grid / max(1, grid[~dense].max(initial=0)))
    return macros().ranks(*_sides(shape), np.argwhere(grid), shades, dense)


def _sides(shape: Shape) -> Shape:
    height, width = (max(_THINNEST, round(_SIDE * n / max(1, *shape))) for n in shape)
    return height, width
