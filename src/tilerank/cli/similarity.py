"""The commands that compare rows, and images."""

from typing import Any

import click

import tilerank as tr
from tilerank.cli.help import command
from tilerank.cli.output import save_or_plan, show, show_report, show_saved
from tilerank.cli.reading import Inputs, reads_files
from tilerank.cli.shared import dry_run_option, output_option, runs_work, stores_result


@command("similarity A.zarr --top-k 10 -o neighbours.csv")
@click.argument("x")
@click.argument("y", required=False)
@output_option("S", "The result: a .zarr, .parquet or text path, or for all scores .npy.", False)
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
@click.option("--dtype", metavar="DTYPE", help="The type of a whole matrix of scores.")
@stores_result
@dry_run_option()
@reads_files("x", "y")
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
    **chunking: Any,
) -> None:
    """Score all pairs of rows, or find each row's nearest.

    Each row of X is compared with each row of Y, or of X itself. The result is the whole matrix of
    scores, unless --top-k or --threshold keeps only some.
    """
    from tilerank.pipelines.engine.options import Options
    from tilerank.pipelines.similarity.neighbours import top_k_job
    from tilerank.pipelines.similarity.pairs import pairs_job

    is_whole = top_k is None and threshold is None
    if top_k is not None and threshold is not None:
        raise click.UsageError("Give --top-k or --threshold, not both.")
    if include_self and top_k is None:
        raise click.UsageError("--include-self needs --top-k.")
    if dtype and not is_whole:
        raise click.UsageError("--dtype is for a whole matrix.")
    if y is None and inputs.flags["y"]:
        raise click.UsageError("Flags that end in -y need Y.")
    opened = [inputs.open(x, "" if y is None and not inputs.flags["x"] else "x")]
    opened += [] if y is None else [inputs.open(y, "y")]
    first, second = (matrix.T if transpose else matrix for matrix in (opened[0], opened[-1]))
    if is_whole:
        scores = tr.similarity(first, second, metric=metric, dtype=dtype)
        save_or_plan(scores, output, as_json, dry_run, overwrite, **chunking, **options)
        return
    parsed = Options.for_saving(True, **chunking, **options)
    if threshold is None:
        search = top_k_job(first, second, top_k or 0, metric, include_self, parsed)
    else:
        search = pairs_job(first, second, threshold, metric, parsed)
    if dry_run:
        show(search.dry_run(output), as_json)
    else:
        show_report(report := search.save(output, overwrite), as_json)
        if threshold is not None:
            _say_last_note(report, as_json)


@command("similarity-map before.png after.png --metric cosine -o map.png")
@click.argument("image1")
@click.argument("image2")
@output_option("MAP", "The map: a .png, .zarr, .npy or text path.", required=False)
@click.option("--metric", metavar="NAME", default="dot", show_default=True, help="dot or cosine.")
@click.option(
    "--scale",
    type=float,
    nargs=2,
    metavar="BLACK WHITE",
    help="The values of black and white in a PNG.  [default: the range of the metric]",
)
@click.option("--alpha/--no-alpha", default=None, help="Whether an array's last channel is alpha.")
@stores_result
@dry_run_option()
@runs_work
def similarity_map(
    image1: str,
    image2: str,
    output: str,
    metric: str,
    scale: tuple[float, float] | None,
    alpha: bool | None,
    overwrite: bool,
    dry_run: bool,
    as_json: bool,
    options: Any,
    **chunking: Any,
) -> None:
    """Compare the colours of two images at each pixel.

    An image may also be an array of H × W × C values.
    """
    found = tr.similarity_map(image1, image2, metric, alpha=alpha)
    if dry_run:
        show(found.plan(output, **chunking, **options), as_json)
        return
    saved = found.save(output, overwrite=overwrite, scale=scale, **chunking, **options)
    show_saved(saved, as_json)
    _say_last_note(saved.report, as_json)


def _say_last_note(report: Any, as_json: bool) -> None:
    if report.notes and not as_json:
        click.echo(report.notes[-1])
