"""Where a picture is drawn: on a figure of its own, or on the user's axes."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilerank.errors import ArgumentError
from tilerank.pipelines.display.lettering import lettered

_DPI, _MOST_PIXELS = 110, 2**26
_CAPTION: dict[str, Any] = {"size": 9, "color": "#555555"}


class Picture(Figure):
    """A figure that pyplot, whose global state is the user's, learns of only if it is shown."""

    def show(self, warn: bool = True) -> None:
        from matplotlib import pyplot

        if not (self.canvas.manager and pyplot.fignum_exists(self.canvas.manager.num)):
            adopted: Any = lambda *_, **__: self  # noqa: E731
            pyplot.figure(FigureClass=adopted)
        pyplot.show()

    def _repr_png_(self) -> bytes:
        return encoded(self, "png")


def encoded(figure: Figure, kind: str, dpi: float | None = None) -> bytes:
    figure.savefig(file := io.BytesIO(), format=kind, dpi=dpi or figure.dpi)
    return file.getvalue()


@dataclass(frozen=True)
class Canvas:
    ax: Axes | None = None
    title: str | None = None
    figsize: tuple[float, float] | None = None
    dpi: float | None = None

    @staticmethod
    def parse(ax: Any, title: Any, figsize: Any, dpi: Any) -> Canvas:
        if ax is not None and not isinstance(ax, Axes):
            raise ArgumentError("ax is not one matplotlib Axes. Give one, as from plt.subplots().")
        if ax and figsize is not None:
            raise ArgumentError("The figure of ax= has its size already. Omit figsize.")
        try:
            width, height = map(float, (8, 8) if figsize is None else figsize)
            dots = float(_DPI if dpi is None else dpi)
        except (TypeError, ValueError):
            width = height = dots = 0
        if not (min(width, height, dots / 20) >= 1 and width * height * dots**2 <= _MOST_PIXELS):
            raise ArgumentError(
                f"figsize={figsize!r} with dpi={dpi!r} cannot be used. Give a width and a height "
                "of 1 inch or more, and 20 dpi or more, for at most 8,192² pixels."
            )
        return Canvas(ax, title, None if figsize is None else (width, height), dpi and dots)

    @property
    def growth(self) -> float:
        """How many times more pixels it has than a picture of the usual size."""
        inches = np.prod(self.figsize or (8, 8))
        return max(1.0, float(inches) / 64 * ((self.dpi or _DPI) / _DPI) ** 2)

    def panels(self, title: str, inches: tuple[float, float], count: int = 1) -> list[Axes]:
        """Axes side by side, under the user's title or else this one."""
        (shown,), style = lettered([title if self.title is None else str(self.title)], 80)
        if self.ax:
            if shown:
                self.ax.set_title(shown, pad=18, **style)
            return [self.ax]
        layout: Any = "compressed" if count == 1 else "constrained"
        figure = Picture(self.figsize or inches, dpi=self.dpi or _DPI, layout=layout)
        if shown:
            figure.suptitle(shown, **style)
        return [figure.add_subplot(1, count, number + 1) for number in range(count)]

    def caption(self, axes: Axes, text: str) -> None:
        if self.ax:
            place: Any = (0.5, 1), (0, 6), "axes fraction", "offset points"
            axes.annotate(text, *place, ha="center", **_CAPTION)
        else:
            axes.set_title(text, **_CAPTION)

    def legend(self, axes: Axes, **options: Any) -> None:
        if self.ax:
            axes.legend(fontsize=8, **options)
        else:
            figure_of(axes).legend(loc="outside lower center", ncols=2, frameon=False, **options)

    def resolve(self, axes: Axes, cells: tuple[int, ...]) -> None:
        """Enlarge a figure of the default size if it has less than a pixel for each cell."""
        if not (self.ax or self.figsize or self.dpi):
            (figure := figure_of(axes)).draw_without_rendering()
            box = axes.get_window_extent()
            growth = max(1, (cells[0] + 4) / box.height, (cells[1] + 4) / box.width)
            figure.set_size_inches(*figure.get_size_inches() * min(growth, 2))


def figure_of(axes: Axes) -> Figure:
    """The whole figure, even if the axes are on a subfigure."""
    holder: Any = axes.figure
    figure: Figure = holder.figure
    return figure
