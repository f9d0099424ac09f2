"""The commands that compare rows, and images."""

from typing import Any

import click

import tilerank as tr
from tilerank.cli.output import show, show_report, show_saved
from tilerank.cli.reading import Inputs, reads_files
from tilerank.cli.shared import overwrite_option, runs_work


@click.command()
@click.argument("x")
@click.argument("y", required=False)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="S",
    help="A .zarr or text path; for a whole matrix also .npy.",
)
@click.option(
    "--metric",
    metavar="NAME",
    default="cosine",
    show_default=True,
    help="dot, cosine, correlation, covariance or euclidean.",
)
@click.option("--top-k", type=int, metavar="K", help="Keep each row's best K.")
@click.option("--include-self", is_flag=True, help="With --top-k, let a row of X match itself.")
@click.option(
    "--threshold",
    type=float,
    metavar="T",
    help="Keep the pairs that score at least T, or for euclidean at most.",
)
@click.option("--transpose", is_flag=True, help="Compare columns instead of rows.")
@click.option("--dtype", metavar="DTYPE", help="Of a whole matrix.  [default: float32 or float64]")
@click.option(
    "--dry-run", is_flag=True, help="Print the plan of a whole matrix, and compute nothing."
)
@reads_files("x", "y")
@overwrite_option
@runs_work
def similarity(
    x: str,
    y: str | None,
    output: str,
    metric: str,
    top_k: int | None,
    include_self: bool,
    threshold: float | None,
    transpose: bool,
    dtype: str | None,
    dry_run: bool,
    overwrite: bool,
    as_json: bool,
    options: Any,
    inputs: Inputs,
) -> None:
    """Compare each row of X with each row of Y, or of X itself."""
    is_whole = top_k is None and threshold is None
    if top_k is not None and threshold is not None:
        raise click.UsageError("Give --top-k or --threshold, not both.")
    if include_self and top_k is None:
        raise click.UsageError("--include-self needs --top-k.")
    if (dtype or dry_run) and not is_whole:
        raise click.UsageError("--dtype and --dry-run are for a whole matrix.")
    if y is None and inputs.flags["y"]:
        raise click.UsageError("Flags that end in -y need Y.")
    opened = [inputs.open(x, "" if y is None and not inputs.flags["x"] else "x")]
    opened += [] if y is None else [inputs.open(y, "y")]
    first, second = (matrix.T if transpose else matrix for matrix in (opened[0], opened[-1]))
    running: Any = {"overwrite": overwrite, **options}
    if top_k is not None:
        report = tr.top_k(
            first, second, k=top_k, metric=metric, include_self=include_self, dest=output, **running
        )
        show_report(report, as_json)
    elif threshold is not None:
        report = tr.similar_pairs(
            first, second, threshold=threshold, metric=metric, dest=output, **running
        )
        show_report(report, as_json)
        _say_last_note(report, as_json)
    elif dry_run:
        show(
            tr.similarity(first, second, metric=metric, dtype=dtype).plan(output, **options),
            as_json,
        )
    else:
        show_saved(
            tr.similarity(first, second, metric=metric, dtype=dtype).save(output, **running),
            as_json,
        )


@click.command()
@click.argument("image1")
@click.argument("image2")
@click.option(
    "-o", "--output", required=True, metavar="MAP", help="A .png, .zarr, .npy or text path."
)
@click.option("--metric", metavar="NAME", default="dot", show_default=True, help="dot or cosine.")
@click.option(
    "--scale",
    type=float,
    nargs=2,
    metavar="BLACK WHITE",
    help="Of a PNG.  [default: the range of the metric]",
)
@click.option("--alpha/--no-alpha", default=None, help="Whether an array's last channel is alpha.")
@overwrite_option
@runs_work
def similarity_map(
    image1: str,
    image2: str,
    output: str,
    metric: str,
    scale: tuple[float, float] | None,
    alpha: bool | None,
    overwrite: bool,
    as_json: bool,
    options: Any,
) -> None:
    """Compare the colours of two images, or H × W × C arrays, at each pixel."""
    found = tr.similarity_map(image1, image2, metric, alpha=alpha)
    saved = found.save(output, overwrite=overwrite, scale=scale, **options)
    show_saved(saved, as_json)
    _say_last_note(saved.report, as_json)


def _say_last_note(report: Any, as_json: bool) -> None:
    if report.notes and not as_json:
        click.echo(report.notes[-1])
