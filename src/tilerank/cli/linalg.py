"""The commands that decompose and solve."""

from collections.abc import Callable
from typing import Any

import click

import tilerank as tr
from tilerank.cli.kernels import takes_kernel
from tilerank.cli.output import show_report, show_saved
from tilerank.cli.reading import Inputs, matrix_argument, reads_files
from tilerank.cli.shared import Command, overwrite_option, runs_work
from tilerank.errors import ArgumentError

_solution = click.option(
    "-o", "--output", required=True, metavar="X", help="A .zarr, .npy, .parquet or text path."
)


def _iterates(single: str) -> Callable[[Command], Command]:
    """The arguments of an iteration, whose default tolerance in single precision is that."""
    flags: list[Callable[[Command], Command]] = [
        matrix_argument("a"),
        click.option("-o", "--output", required=True, metavar="OUT", help="A .zarr path."),
        click.option("-k", type=int, required=True, help="How many values."),
        click.option(
            "--tol",
            type=float,
            help=f"Of each residual, relative to its value.  [default: 1e-8; {single} for float32]",
        ),
        click.option("--max-passes", type=int, default=300, show_default=True),
        click.option("--seed", type=int, default=0, show_default=True),
        *(reads_files(), overwrite_option, runs_work),
    ]

    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def _decompose(
    function: Callable[..., Any],
    a: str,
    output: str,
    as_json: bool,
    options: Any,
    inputs: Inputs,
    **choices: Any,
) -> None:
    show_report(function(inputs.open(a), dest=output, **choices, **options).report, as_json)


@click.command()
@_iterates("5e-4 to 1e-2")
def svd(**arguments: Any) -> None:
    """Find the largest singular values of A. OUT holds U, s and Vt; open each with --key."""
    _decompose(tr.linalg.svd, **arguments)


@click.command()
@click.option("--scale", is_flag=True, help="Divide each column by its standard deviation.")
@_iterates("5e-4 to 1e-2")
def pca(**arguments: Any) -> None:
    """Find the principal components of A's rows.

    OUT holds components, scores, explained_variance, explained_variance_ratio, mean and scale; open
    each with --key, or draw them with `tilerank plot OUT`.
    """
    _decompose(tr.linalg.pca, **arguments)


@click.command()
@click.option(
    "--which",
    type=click.Choice(["largest", "smallest", "magnitude"]),
    default="largest",
    show_default=True,
)
@_iterates("1e-5")
def eigh(**arguments: Any) -> None:
    """Find eigenvalues of a symmetric A. OUT holds w and V; open each with --key."""
    _decompose(tr.linalg.eigh, **arguments)


@click.command()
@click.argument("a")
@click.argument("b")
@_solution
@click.option("--ridge", type=float, default=0.0, help="The weight of ‖X‖² in what is minimised.")
@reads_files("a", "b")
@overwrite_option
@runs_work
def lstsq(
    a: str, b: str, output: str, as_json: bool, options: Any, inputs: Inputs, **choices: Any
) -> None:
    """Find the X that brings A X closest to B."""
    left, right = inputs.open(a, "a"), inputs.open(b, "b")
    show_saved(tr.linalg.lstsq(left, right, dest=output, **choices, **options), as_json)


@click.command()
@matrix_argument("a")
@click.option("-o", "--output", required=True, metavar="L", help="A path such as K.chol.")
@click.option("--tol", type=float, help="Make L block low-rank, with this relative error in A.")
@click.option("--points", metavar="PATH", help="Coordinates, a row for each row of A, to order by.")
@click.option("--block", type=int, metavar="N", help="The side of a block.  [default: by A's size]")
@reads_files("points")
@overwrite_option
@runs_work
@takes_kernel("nugget")
def cholesky(
    matrix: Any, output: str, as_json: bool, options: Any, inputs: Inputs, **choices: Any
) -> None:
    """Factor a positive definite A as L Lᴴ, for `tilerank solve`."""
    choices["points"] = choices["points"] and inputs.open(choices["points"], "points")
    factor = tr.linalg.cholesky(matrix, output, **choices, **options)
    facts = {"shape": factor.shape, "dtype": factor.dtype.name, "logdet": factor.logdet}
    show_report(factor.report, as_json, **facts)
    if not as_json and choices["tol"] is None:
        click.echo(f"Log-determinant {factor.logdet:.12g}")


@click.command()
@click.argument("factor", metavar="L")
@click.argument("b")
@_solution
@click.option(
    "--rtol",
    type=float,
    help="Refine until each column's residual on A is this share of B's; inf for no refining.  "
    "[default: 1e-8 for a block low-rank L, and inf for a dense one]",
)
@click.option("--matrix", metavar="A", help="The matrix that was factored, if L cannot find it.")
@reads_files("matrix")
@overwrite_option
@runs_work
def solve(
    factor: str, b: str, output: str, as_json: bool, options: Any, inputs: Inputs, **choices: Any
) -> None:
    """Solve A X = B, given the factor L that `tilerank cholesky` made of A."""
    if not hasattr(opened := tr.open(factor), "solve"):
        raise ArgumentError(
            f"{factor} is no Cholesky factor. Make one with `tilerank cholesky A -o L`."
        )
    choices["matrix"] = choices["matrix"] and inputs.open(choices["matrix"], "matrix")
    show_saved(opened.solve(inputs.open(b), dest=output, **choices, **options), as_json)


COMMANDS = svd, pca, eigh, lstsq, cholesky, solve
