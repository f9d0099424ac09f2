"""Windows of sources, one below the other, as one source."""

from bisect import bisect, bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from tilerank.buffers import Array, DType
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View, Window, read_into


def stacked(windows: Sequence[Window], dtype: DType) -> Window:
    source = _Stacked(windows, dtype)
    return View.of(source).T if source.is_flipped else View.of(source)


def spread(span: range, edges: Sequence[int]) -> Iterator[tuple[int, slice, slice]]:
    """Split an ascending span at `edges`.

    Yields each part's number, the wanted slice of the part, and that slice's position in the span.
    """
    for number in range(bisect(edges, span[0]) - 1, bisect(edges, span[-1])) if span else ():
        place = slice(bisect_left(span, edges[number]), bisect_left(span, edges[number + 1]))
        if inside := span[place]:
            first, last = inside[0] - edges[number], inside[-1] - edges[number]
            yield number, slice(first, last + 1, span.step), place


class _Stacked(Source):
    """Windows one below the other, in the same orientation as the source of the largest."""

    def __init__(self, windows: Sequence[Window], dtype: DType) -> None:
        main, profiles = max(windows, key=lambda w: w.size), [w.base.profile for w in windows]
        self.children, self.dtype, self.is_flipped = tuple(windows), dtype, main.transposed
        self.edges = [0, *accumulate(window.shape[0] for window in windows)]
        self.shape = main.orient((self.edges[-1], main.shape[1]))
        self.name, self.key = "the concatenation", object()
        needs = "workspace", "overhead", "retained", "library"
        self.profile = replace(
            main.base.profile,
            **{need: max(getattr(each, need) for each in profiles) for need in needs},
        )

    def needs(self, rows: slice, cols: slice) -> list[Window]:
        rows, cols = (cols, rows) if self.is_flipped else (rows, cols)
        span = range(self.edges[-1])[rows]
        parts = spread(span if span.step > 0 else span[::-1], self.edges)
        return [self.children[number][inside, cols] for number, inside, _ in parts]

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        if self.is_flipped:
            rows, cols, out = cols, rows, out.T
        for number, inside, place in spread(rows, self.edges):
            read_into(self.children[number][inside, as_slice(cols)], out[place], workspace)

    def identity(self) -> str:
        return f"stacked {self.dtype} {self.is_flipped}"
