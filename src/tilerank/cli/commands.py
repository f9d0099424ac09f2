"""The commands."""

from typing import Any

import click

import tilerank as tr
from tilerank.cli import linalg, models, placement, similarity
from tilerank.cli.kernels import takes_kernel
from tilerank.cli.output import show, show_saved, show_written
from tilerank.cli.reading import Inputs, matrix_argument, reads_files
from tilerank.cli.shared import Sides, json_option, overwrite_option, runs_work
from tilerank.errors import DamagedError, TilerankError

_transpose_a = click.option("--transpose-a", is_flag=True, help="Use the transpose of A.")
_transpose_b = click.option("--transpose-b", is_flag=True, help="Use the transpose of B.")
_sparse = click.option("--sparse", is_flag=True, help="Store only the entries, as CSR in Zarr.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tilerank", message="tilerank %(version)s")
def tilerank() -> None:
    """Multiply, decompose and compress matrices larger than memory, under a hard memory limit.

    A matrix, dense or sparse, is a Zarr store, a store of factors, or a file: .npy, .npz, HDF5,
    AnnData, MATLAB, Parquet, PLINK, text and others. It lies at a path or a URL such as s3://. A
    folder, a quoted glob or a list such as a.npy,b.npy stacks its files by rows. An output is
    whole or absent, and the same command resumes an interrupted job.

    Exit status: 0 done, 1 failed, 2 refused input or usage, 130 interrupted.
    """


tilerank.add_command(models.model)
tilerank.add_command(similarity.similarity)
tilerank.add_command(similarity.similarity_map)
for each in linalg.COMMANDS:
    tilerank.add_command(each)


@tilerank.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "-o", "--output", required=True, metavar="C", help="A .zarr, .npy, .parquet or text path."
)
@_transpose_a
@_transpose_b
@click.option("--dtype", metavar="DTYPE", help="Of the result.  [default: as NumPy promotes]")
@click.option(
    "--algorithm",
    type=click.Choice(["classical", "strassen"]),
    default="classical",
    help="strassen is faster on large products, with a weaker error bound.",
)
@click.option("--labels", is_flag=True, help="Keep the names of A's rows and of B's columns.")
@_sparse
@click.option("--dry-run", is_flag=True, help="Print the plan, and compute nothing.")
@reads_files("a", "b")
@overwrite_option
@runs_work
def matmul(
    a: str,
    b: str,
    output: str,
    transpose_a: bool,
    transpose_b: bool,
    dtype: str | None,
    algorithm: str,
    labels: bool,
    sparse: bool,
    dry_run: bool,
    overwrite: bool,
    as_json: bool,
    options: Any,
    inputs: Inputs,
) -> None:
    """Multiply A by B."""
    left, right = _operands((a, b), (transpose_a, transpose_b), inputs)
    product, options["algorithm"] = tr.matmul(left, right, dtype, labels=labels), algorithm
    if dry_run:
        show(product.plan(output, sparse=sparse, **options), as_json)
    else:
        show_saved(product.save(output, overwrite=overwrite, sparse=sparse, **options), as_json)


@tilerank.command()
@matrix_argument("a")
@click.option("-o", "--output", metavar="F", help="A path such as F.bllr.")
@click.option("--tol", type=float, help="The largest relative error, in the Frobenius norm.")
@click.option("--rank", type=int, help="The rank of every block.")
@click.option("--ratio", type=float, help="How many times smaller the store must be.")
@click.option(
    "--block",
    type=Sides(),
    metavar="N",
    help="The side of a block, or ROWSxCOLS.  [default: from a sample]",
)
@click.option("--blocks", type=Sides(), metavar="N", help="A grid of N × N blocks, or ROWSxCOLS.")
@click.option(
    "--dtype", metavar="DTYPE", help="Of the factors.  [default: the narrowest that serve]"
)
@click.option("--points", metavar="PATH", help="Coordinates, a row for each row of A, to order by.")
@click.option(
    "--symmetry/--no-symmetry", default=True, help="Store one triangle if A equals its transpose."
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option(
    "--dry-run", is_flag=True, help="Estimate size and error from a sample; write nothing."
)
@click.option(
    "--proxy",
    is_flag=True,
    help="Take a kernel's far blocks from proxy points; estimate the error.",
)
@reads_files("points")
@overwrite_option
@runs_work
@takes_kernel()
def compress(
    matrix: Any,
    proxy: bool,
    output: str | None,
    dry_run: bool,
    overwrite: bool,
    as_json: bool,
    options: Any,
    inputs: Inputs,
    **choices: Any,
) -> None:
    """Compress A to block low-rank factors, for one of --tol, --rank and --ratio."""
    if output is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    choices["points"] = choices["points"] and inputs.open(choices["points"], "points")
    if output is None or dry_run:
        show(tr.estimate_compression(matrix, **choices, **options), as_json)
    else:
        choices |= {"proxy": proxy, "overwrite": overwrite}
        show_saved(tr.compress(matrix, output, **choices, **options), as_json)


@tilerank.command()
@click.argument("dest")
@click.option("--shape", required=True, type=Sides(), help="Such as 8192x8192.")
@click.option("--dtype", metavar="DTYPE", default="float32", show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@overwrite_option
@runs_work
def random(
    dest: str,
    shape: tuple[int, ...],
    dtype: str,
    seed: int,
    overwrite: bool,
    as_json: bool,
    options: Any,
) -> None:
    """Write a random matrix: floats in [0, 1), integers from 0 to 9."""
    show_saved(tr.random(shape, dtype, seed).save(dest, overwrite=overwrite, **options), as_json)


@tilerank.command()
@matrix_argument("source")
@click.argument("dest")
@click.option(
    "--dtype", metavar="DTYPE", help="Of the copy. A value that does not fit is an error."
)
@click.option("--chunks", type=Sides(), help="Of a Zarr copy.  [default: near 1024x1024]")
@click.option("--codec", metavar="NAME", help="For a Zarr copy: zstd, blosc or gzip.")
@click.option("--labels/--no-labels", default=True, help="Keep the names of rows and columns.")
@_sparse
@reads_files(raw=True)
@overwrite_option
@runs_work
def convert(
    source: str, dest: str, as_json: bool, options: Any, inputs: Inputs, **choices: Any
) -> None:
    """Copy any matrix to Zarr, .npy, .parquet or text (.txt, .csv, .tsv, .dat)."""
    show_saved(tr.convert(source, dest, **choices, **inputs.reading(), **options), as_json)


@tilerank.command()
@matrix_argument("path")
@click.option("--dtype", metavar="DTYPE", help="Of raw binary.")
@reads_files(raw=True)
@json_option
def info(path: str, dtype: str | None, as_json: bool, inputs: Inputs) -> None:
    """Show a matrix's shape, dtype, chunks, size and completeness."""
    found = tr.info(path, dtype=dtype, **inputs.reading())
    show(found, as_json)
    if found.status.startswith("damaged"):
        raise DamagedError(f"{found.path} is {found.status}. `tilerank verify` lists them all.")


@tilerank.command()
@matrix_argument("path")
@click.option("--product", nargs=2, metavar="A B", help="Also probe that PATH is A @ B.")
@_transpose_a
@_transpose_b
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


@tilerank.command()
@matrix_argument("path")
@click.option("-o", "--output", required=True, metavar="PICTURE", help="A .png, .svg or .pdf path.")
@click.option(
    "--kind",
    metavar="KIND",
    help="mean or max (heat maps), ranks, error, layers, scree or scores.  "
    "[default: by what PATH holds]",
)
@reads_files()
@overwrite_option
@runs_work
def plot(
    path: str,
    output: str,
    kind: str | None,
    overwrite: bool,
    as_json: bool,
    options: Any,
    inputs: Inputs,
) -> None:
    """Draw a matrix, components, the ranks of factors, error against size, or a model's bytes."""
    source = inputs.open(path) if inputs.reading() else path
    tr.plot(source, output, kind, overwrite=overwrite, **options)
    show_written(output, as_json)


@tilerank.command()
@runs_work
def demo(as_json: bool, options: Any) -> None:
    """Multiply two matrices that exceed a limit of 256MiB, check the result, and clean up."""
    from tilerank.cli.demo import run_demo

    run_demo(options, as_json)


@tilerank.command()
@click.argument("dest")
@json_option
def status(dest: str, as_json: bool) -> None:
    """Show the progress, completion or failure of the job that writes DEST."""
    found = tr.status(dest)
    show(found, as_json)
    if found.state in ("failed", "stopped"):
        raise TilerankError(f"The job has {found.state}. {found.cause}")


@tilerank.command()
@click.argument("dest")
@json_option
def cancel(dest: str, as_json: bool) -> None:
    """Stop the job that writes DEST. The same command resumes it."""
    show(tr.cancel(dest), as_json)


@tilerank.command()
@placement.flags
@json_option
def doctor(as_json: bool, **flags: Any) -> None:
    """Report BLAS, cores, memory, GPUs and versions, here or on each worker, and check them."""
    with placement.placed(flags, {}, quiet=as_json):
        found = tr.doctor()
    show(found, as_json)
    if not found.ok:
        raise TilerankError("Some checks failed: see the lines marked PROBLEM.")


def _operands(
    paths: tuple[str, ...], transposed: tuple[bool, bool], inputs: Inputs
) -> "list[tr.Matrix]":
    opened = map(inputs.open, paths, "ab")
    return [matrix.T if flag else matrix for matrix, flag in zip(opened, transposed, strict=False)]
