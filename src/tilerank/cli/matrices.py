"""The commands that make, copy, multiply, check and draw a matrix."""

from typing import Any

import click

import tilerank as tr
from tilerank.cli.help import command, stacked
from tilerank.cli.output import save_or_plan, show, show_saved, show_written
from tilerank.cli.reading import Inputs, matrix_argument, reads_files
from tilerank.cli.shared import (
    MATRIX_OUTPUT,
    Sides,
    dry_run_option,
    json_option,
    output_option,
    overwrite_option,
    runs_work,
    stores_result,
)
from tilerank.errors import DamagedError

_transposes = stacked(
    click.option("--transpose-a", is_flag=True, help="Use the transpose of A."),
    click.option("--transpose-b", is_flag=True, help="Use the transpose of B."),
)
_sparse = click.option("--sparse", is_flag=True, help="Store only the nonzeros, as CSR in Zarr.")
_dest = output_option("DEST", f"{MATRIX_OUTPUT} It may be the last argument instead.", False)


@command("matmul A.zarr A.zarr --transpose-b -o C.zarr --memory 512MiB")
@click.argument("a")
@click.argument("b")
@output_option("C", MATRIX_OUTPUT, required=False)
@_transposes
@click.option("--dtype", metavar="DTYPE", help="The result's type.  [default: as NumPy promotes]")
@click.option(
    "--algorithm",
    type=click.Choice(["classical", "strassen"]),
    default="classical",
    help="strassen is faster on large products, with a weaker error bound.",
)
@click.option("--labels", is_flag=True, help="Keep the names of A's rows and of B's columns.")
@_sparse
@stores_result
@dry_run_option()
@reads_files("a", "b")
@runs_work
def matmul(
    a: str,
    b: str,
    transpose_a: bool,
    transpose_b: bool,
    dtype: str | None,
    labels: bool,
    options: Any,
    inputs: Inputs,
    **saving: Any,
) -> None:
    """Multiply A by B."""
    left, right = _operands((a, b), (transpose_a, transpose_b), inputs)
    save_or_plan(tr.matmul(left, right, dtype, labels=labels), **saving, **options)


def _as_output(context: click.Context, parameter: Any, dest: str | None) -> None:
    if dest is not None and context.params["output"] is not None:
        raise click.UsageError("Give the output once: as DEST or with -o.")
    context.params["output"] = context.params["output"] if dest is None else dest


@command("random --shape 2000x300 -o A.zarr")
@click.argument("dest", required=False, expose_value=False, callback=_as_output)
@_dest
@click.option("--shape", required=True, type=Sides(), help="Such as 8192x8192, or 8192.")
@click.option("--dtype", metavar="DTYPE", default="float32", show_default=True, help="Its type.")
@click.option("--seed", type=int, default=0, show_default=True, help="The seed of its values.")
@stores_result
@dry_run_option()
@runs_work
def random(shape: tuple[int, ...], dtype: str, seed: int, options: Any, **saving: Any) -> None:
    """Write a random matrix.

    Floats are uniform on [0, 1), and integers on 0 to 9.
    """
    save_or_plan(tr.random(shape, dtype, seed), **saving, **options)


@command("convert points.csv -o points.zarr --dtype float32")
@matrix_argument("source", then_output=True)
@_dest
@click.option(
    "--dtype", metavar="DTYPE", help="The copy's type. A value that does not fit is an error."
)
@click.option("--labels/--no-labels", default=True, help="Keep the names of rows and columns.")
@_sparse
@stores_result
@dry_run_option()
@reads_files(raw=True)
@runs_work
def convert(
    source: str,
    output: str,
    dry_run: bool,
    overwrite: bool,
    as_json: bool,
    options: Any,
    inputs: Inputs,
    **choices: Any,
) -> None:
    """Copy a matrix to another format, type or chunking.

    The output is Zarr, .npy, .parquet or text (.txt, .csv, .tsv, .dat).
    """
    from tilerank.pipelines.convert import conversion

    choices |= inputs.reading() | options
    if dry_run:
        show(conversion(source, output, **choices)[1].plan, as_json)
    else:
        show_saved(tr.convert(source, output, overwrite=overwrite, **choices), as_json)


@command("info points.csv")
@matrix_argument("path")
@click.option("--dtype", metavar="DTYPE", help="The type of the values in raw binary.")
@reads_files(raw=True)
@json_option
def info(path: str, dtype: str | None, as_json: bool, inputs: Inputs) -> None:
    """Show a matrix's shape, type and size, and how it is read."""
    found = tr.info(path, dtype=dtype, **inputs.reading())
    show(found, as_json)
    if found.status.startswith("damaged"):
        raise DamagedError(f"{found.path} is {found.status}. `tilerank verify` lists them all.")


@command("verify C.zarr --product A.zarr A.zarr --transpose-b")
@matrix_argument("path")
@click.option("--product", nargs=2, metavar="A B", help="Also check that PATH is A times B.")
@_transposes
@reads_files("a", "b")
@runs_work
def verify(
    path: str,
    product: tuple[str, str] | None,
    transpose_a: bool,
    transpose_b: bool,
    as_json: bool,
    options: Any,
    inputs: Inputs,
) -> None:
    """Check every chunk against its checksum."""
    if not product and (transpose_a or transpose_b or inputs.flags["a"] or inputs.flags["b"]):
        raise click.UsageError("--transpose-a and other flags for A or B need --product A B.")
    operands = _operands(product or (), (transpose_a, transpose_b), inputs)
    stored = inputs.open(path) if inputs.reading() and not product else path
    show(tr.verify(stored, *operands, **options), as_json)


def _inches(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.lower().replace("x", ",").split(",")))


@command("plot A.zarr -o A.png --norm log --title Counts")
@matrix_argument("path")
@output_option("PICTURE", "The picture: a .png, .svg or .pdf path.")
@click.option(
    "--kind",
    metavar="KIND",
    help="mean or max (heat maps), ranks, error, layers, components, scree or scores.  "
    "[default: by what PATH holds]",
)
@click.option("--cmap", metavar="NAME", help="A colour map of matplotlib's, such as magma.")
@click.option("--vmin", type=float, help="The low end of the colour scale.")
@click.option("--vmax", type=float, help="Its high end.  [default: clipped at far outliers]")
@click.option("--norm", metavar="NAME", help="The scale: linear, log, symlog or asinh.")
@click.option("--title", help="The title.  [default: the name of PATH]")
@click.option("--figsize", type=_inches, metavar="WxH", help="The size in inches, such as 8x6.")
@click.option("--dpi", type=float, help="The pixels to an inch.  [default: 110]")
@overwrite_option
@reads_files()
@runs_work
def plot(
    path: str, output: str, as_json: bool, options: Any, inputs: Inputs, **choices: Any
) -> None:
    """Draw a matrix, components, factors or a model."""
    tr.plot(inputs.open(path) if inputs.reading() else path, output, **choices, **options)
    show_written(output, as_json)


def _operands(
    paths: tuple[str, ...], transposed: tuple[bool, bool], inputs: Inputs
) -> "list[tr.Matrix]":
    opened = map(inputs.open, paths, "ab")
    return [matrix.T if flag else matrix for matrix, flag in zip(opened, transposed, strict=False)]
