"""The commands that decompose and solve."""

from collections.abc import Callable
from typing import Any

import click

import tilerank as tr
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
@reads_files()
@overwrite_option
@runs_work
def cholesky(
    a: str, output: str, overwrite: bool, as_json: bool, options: Any, inputs: Inputs
) -> None:
    """Factor a positive definite A as L Lᴴ, for `tilerank solve`."""
    factor = tr.linalg.cholesky(inputs.open(a), output, overwrite=overwrite, **options)
    facts = {"shape": factor.shape, "dtype": factor.dtype.name, "logdet": factor.logdet}
    show_report(factor.report, as_json, **facts)
    if not as_json:
        click.echo(f"Log-determinant {factor.logdet:.12g}")


@click.command()
@click.argument("factor", metavar="L")
@click.argument("b")
@_solution
@reads_files()
@overwrite_option
@runs_work
def solve(
    factor: str, b: str, output: str, overwrite: bool, as_json: bool, options: Any, inputs: Inputs
) -> None:
    """Solve A X = B, given the factor L that `tilerank cholesky` made of A."""
    if not hasattr(opened := tr.open(factor), "solve"):
        raise ArgumentError(
            f"{factor} is no Cholesky factor. Make one with `tilerank cholesky A -o L`."
        )
    show_saved(opened.solve(inputs.open(b), dest=output, overwrite=overwrite, **options), as_json)


COMMANDS = svd, pca, eigh, lstsq, cholesky, solve
