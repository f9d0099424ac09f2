"""Draw a spectrum, and the scores of principal components."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tilerank.buffers import Array
from tilerank.cards.markup import BLUE
from tilerank.pipelines.display.canvas import Canvas
from tilerank.pipelines.display.drawing import MOST_LABELS
from tilerank.pipelines.display.lettering import lettered
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.results import computed
from tilerank.pipelines.linalg.results import PCA, SVD, Eigh
from tilerank.pipelines.operands import lazy
from tilerank.units import ceil_div

_MOST_POINTS = 50_000


def drawn(canvas: Canvas, subject: PCA | SVD | Eigh, kind: str, options: Options) -> Axes:
    """The kind "components" is both of the others, side by side."""
    options = replace(options, progress=None if options.progress else options.progress)
    panels = ["scree", "scores"] if kind == "components" else [kind]
    places = canvas.panels("", (5.2 * len(panels), 4.4), len(panels))
    for axes, panel in zip(places, panels, strict=True):
        if not isinstance(subject, PCA):
            is_svd = isinstance(subject, SVD)
            values = computed(lazy(subject[is_svd])._expression, options)[:, 0]
            _scree(axes, values, "singular value" if is_svd else "eigenvalue", "number")
        elif panel == "scree":
            _scree(axes, shares := subject.explained_variance_ratio, "variance", "component")
            axes.set(yscale="linear", ylim=(0, 1.06 * shares.max() or 1))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            canvas.caption(axes, f"together {100 * shares.sum():.3g}% of the variance")
        else:
            _scores(canvas, axes, subject, options)
    return axes


def _scree(axes: Axes, values: Array, meaning: str, counted: str) -> None:
    axes.plot(range(1, len(values) + 1), values, "o-", markersize=4, color=BLUE)
    is_graded = 0 < 100 * values.min() < values.max()
    axes.set(xlabel=counted, ylabel=meaning, yscale="log" if is_graded else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)


def _scores(canvas: Canvas, axes: Axes, found: PCA, options: Options) -> None:
    """The first two components against each other, or a single one against the row's number."""
    step = ceil_div(rows := len(found.scores), _MOST_POINTS)
    points = computed(found.scores._expression[::step, :2], options)
    shares = enumerate(found.explained_variance_ratio[:2], 1)
    titles = [f"PC{number} ({100 * share:.3g}%)" for number, share in shares]
    if len(titles) == 1:
        points, titles = np.column_stack([range(0, rows, step), points]), ["row", *titles]
    size = np.clip(20_000 / len(points), 1.5, 24)
    x, y = points.real.T
    axes.scatter(x, y, size, BLUE, alpha=0.6, linewidths=0, rasterized=len(points) > 5000)
    axes.set(xlabel=titles[0], ylabel=titles[1])
    canvas.caption(axes, f"{len(points):,} of " * (step > 1) + f"{rows:,} rows")
    names: Sequence[str] = (found.scores.row_labels if rows <= MOST_LABELS else None) or ()
    shown, style = lettered(names, 24)
    for name, point in zip(shown, points.real, strict=False):
        axes.annotate(name, point, (3, 3), textcoords="offset points", size=7, **style)
