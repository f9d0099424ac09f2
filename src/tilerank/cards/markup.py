"""The pieces of a display. Every plain string that they are given is escaped.

Styles are inline and colours translucent, so that a display suits light and dark themes.
"""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.units import format_size

BLUE, RED = "#2f7ed8", "#d1495b"

_SIDE, _THINNEST, _MOST_LINES = 112, 14, 28
_CELL = "text-align:left;padding:1px 12px 1px 0;border:0;vertical-align:top;background:none"
_FAINT = "opacity:.7;font-weight:normal"


class Markup(str):
    """Text that is already HTML."""


def _html(text: object) -> str:
    return text if isinstance(text, Markup) else escape(str(text))


def card(title: str, *parts: str) -> Markup:
    """The classes keep MathJax from taking dollar signs for a formula."""
    return Markup(
        '<div class="tilerank tex2jax_ignore mathjax_ignore" style="display:inline-block;'
        "border:1px solid #8885;border-radius:6px;padding:8px 12px;font-size:13px;"
        f'overflow-wrap:anywhere"><b>{_html(title)}</b>{"".join(map(_html, parts))}</div>'
    )


def beside(drawing: str, *parts: str) -> Markup:
    return Markup(
        '<div style="display:flex;gap:16px;align-items:flex-start;margin-top:6px">'
        f'<div style="flex:none">{_html(drawing)}</div>'
        f"<div>{''.join(map(_html, parts))}</div></div>"
    )


def facts(rows: Mapping[str, object]) -> Markup:
    """Those that are empty are left out."""
    return _table(
        f'<th style="{_CELL};{_FAINT};white-space:nowrap">{_html(name)}</th>'
        f'<td style="{_CELL}">{_html(value)}</td>'
        for name, value in rows.items()
        if value
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = "".join(f'<th style="{_CELL};{_FAINT}">{_html(name)}</th>' for name in headings)
    body = ("".join(f'<td style="{_CELL}">{_html(cell)}</td>' for cell in row) for row in rows)
    return _table([head, *body])


def _table(rows: Iterable[str]) -> Markup:
    body = "".join(f'<tr style="background:none">{row}</tr>' for row in rows)
    return Markup(
        '<table style="border-collapse:collapse;margin:0;font-size:inherit;table-layout:auto">'
        f"{body}</table>"
    )


def notes(lines: Iterable[str]) -> Markup:
    return Markup("".join(f'<div style="{_FAINT};max-width:44em">{_html(x)}</div>' for x in lines))


def folded(summary: str, content: str) -> Markup:
    return Markup(
        f'<details style="margin-top:6px"><summary style="cursor:pointer;{_FAINT}">'
        f"{_html(summary)}</summary>{_html(content)}</details>"
    )


def meter(size: int, whole: int) -> Markup:
    width = 100 * min(1, size / max(1, whole))
    return Markup(
        f'<svg width="100" height="9" role="img" style="margin-right:8px"><rect width="100" '
        f'height="9" rx="2" fill="#8884"/><rect width="{width:.1f}" height="9" rx="2" '
        f'fill="{BLUE}"/></svg>{format_size(size)} of {format_size(whole)}'
    )


def tiles(shape: Shape, tile: Shape, triangle: bool = False) -> Markup:
    """The first is marked, and so is a triangle that is only mirrored. Where there are too many to
    tell apart, only some of the lines are drawn."""
    height, width = _sides(shape)
    down, across = (min(1, side / max(1, n)) for side, n in zip(tile, shape, strict=True))
    ys, xs = (
        np.arange(0, 1, share * np.ceil(1 / (share * _MOST_LINES)))[1:] * length if share else ()
        for share, length in ((down, height), (across, width))
    )
    lines = "".join([*(f"M0 {y:.1f}H{width}" for y in ys), *(f"M{x:.1f} 0V{height}" for x in xs)])
    computed = f"M0 0H{width}V{height}" + "H0" * (not triangle)
    return _drawing(
        (height, width),
        f'<path d="{computed}Z" fill="{BLUE}" opacity=".2"/>'
        f'<rect width="{max(2, across * width):.1f}" height="{max(2, down * height):.1f}" '
        f'fill="{BLUE}" opacity=".7"/><path d="{lines}" stroke="{BLUE}" stroke-width=".6"/>',
    )


def ranks(shape: Shape, grid: Array, dense: Array) -> Markup:
    """Darker for higher ranks, and red for dense blocks. A large grid is sampled."""
    height, width = _sides(shape)
    some = np.ix_(
        *(np.linspace(0, n - 1, min(n, _MOST_LINES)).round().astype(int) for n in grid.shape)
    )
    grid, dense = grid[some], dense[some]
    shades = np.where(dense, 1, 0.1 + 0.9 * grid / max(1, grid[~dense].max(initial=0)))
    cells = "".join(
        f'<rect x="{j}" y="{i}" width="1" height="1" opacity="{shades[i, j]:.2f}"'
        + f' fill="{RED}"' * bool(dense[i, j])
        + "/>"
        for i, j in np.argwhere(grid)
    )
    scale = f"scale({width / grid.shape[1]:.4f} {height / len(grid):.4f})"
    group = f'<g transform="{scale}" fill="{BLUE}" shape-rendering="crispEdges">{cells}</g>'
    return _drawing((height, width), group)


def _sides(shape: Shape) -> Shape:
    height, width = (max(_THINNEST, round(_SIDE * n / max(1, *shape))) for n in shape)
    return height, width


def _drawing(sides: Shape, content: str) -> Markup:
    size = f'height="{sides[0]}" width="{sides[1]}"'
    return Markup(
        f'<svg {size} role="img">{content}<rect {size} fill="none" stroke="{BLUE}"/></svg>'
    )
