"""The commands that decompose and solve."""

from collections.abc import Callable
from typing import Any

import click

import tilerank as tr
from tilerank.cli.help import Decorator, command, stacked
from tilerank.cli.kernels import takes_kernel
from tilerank.cli.output import show_report, show_saved
from tilerank.cli.reading import Inputs, matrix_argument, reads_files
from tilerank.cli.shared import (
    MATRIX_OUTPUT,
    output_option,
    overwrite_option,
    runs_work,
    stores_result,
)
from tilerank.errors import ArgumentError

_solution = stacked(output_option("X", MATRIX_OUTPUT), stores_result)


def _iterates(single: str, *own: Decorator) -> Decorator:
    """The arguments of an iteration, whose default tolerance in single precision is that."""
    return stacked(
        matrix_argument("a"),
        output_option("OUT", "The result: a .zarr path."),
        click.option("-k", type=int, required=True, help="How many values to find."),
        *own,
        click.option(
            "--tol",
            type=float,
            help="The largest residual, relative to its value.  "
            f"[default: 1e-8; {single} for float32]",
        ),
        click.option(
            "--max-passes", type=int, default=300, show_default=True, help="When to give up."
        ),
        click.option(
            "--seed", type=int, default=0, show_default=True, help="The seed of the start."
        ),
        *(stores_result, reads_files(), runs_work),
    )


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


@command("svd A.zarr -k 5 -o svd.zarr")
@_iterates("5e-4 to 1e-2")
def svd(**arguments: Any) -> None:
    """Find the largest singular values, with their vectors.

    OUT holds U, s and Vt. Other commands take one of them with --key.
    """
    _decompose(tr.linalg.svd, **arguments)


@command("pca A.zarr -k 5 --scale -o pca.zarr")
@_iterates(
    "5e-4 to 1e-2",
    click.option("--scale", is_flag=True, help="Divide each column by its standard deviation."),
)
def pca(**arguments: Any) -> None:
    """Find the principal components of A's rows.

    OUT holds components, scores, explained_variance, explained_variance_ratio, mean and scale; open
    each with --key, or draw them with `tilerank plot OUT`.
    """
    _decompose(tr.linalg.pca, **arguments)


@command("eigh C.zarr -k 3 -o eigh.zarr")
@_iterates(
    "1e-5",
    click.option(
        "--which",
        type=click.Choice(["largest", "smallest", "magnitude"]),
        default="largest",
        show_default=True,
        help="The end of the spectrum to take them from.",
    ),
)
def eigh(**arguments: Any) -> None:
    """Find a few eigenvalues of a symmetric matrix.

    OUT holds the values w and the vectors V. Other commands take one of them with --key.
    """
    _decompose(tr.linalg.eigh, **arguments)


@command("lstsq A.zarr y.csv --ridge 0.1 -o x.csv")
@click.argument("a")
@click.argument("b")
@_solution
@click.option("--ridge", type=float, default=0.0, help="The weight of ‖X‖² in what is minimised.")
@reads_files("a", "b")
@runs_work
def lstsq(
    a: str, b: str, output: str, as_json: bool, options: Any, inputs: Inputs, **choices: Any
) -> None:
    """Solve a least-squares problem.

    X brings A X closest to B. It takes one pass over A.
    """
    left, right = inputs.open(a, "a"), inputs.open(b, "b")
    show_saved(tr.linalg.lstsq(left, right, dest=output, **choices, **options), as_json)


@command("cholesky points.csv --kernel matern --nugget 0.01 --tol 1e-6 -o K.chol")
@matrix_argument("a")
@output_option("L", "The factor: a path such as K.chol.")
@click.option("--tol", type=float, help="Make L block low-rank, with this relative error in A.")
@click.option("--points", metavar="PATH", help="Coordinates of A's rows, to group nearby ones.")
@click.option("--block", type=int, metavar="N", help="The side of a block.  [default: by A's size]")
@overwrite_option
@reads_files("points")
@runs_work
@takes_kernel("nugget")
def cholesky(
    matrix: Any, output: str, as_json: bool, options: Any, inputs: Inputs, **choices: Any
) -> None:
    """Factor a positive definite matrix.

    A is L Lᴴ, and `tilerank solve` takes L.
    """
    choices["points"] = choices["points"] and inputs.open(choices["points"], "points")
    factor = tr.linalg.cholesky(matrix, output, **choices, **options)
    facts = {"shape": factor.shape, "dtype": factor.dtype.name, "logdet": factor.logdet}
    show_report(factor.report, as_json, **facts)
    if not as_json and choices["tol"] is None:
        click.echo(f"Log-determinant {factor.logdet:.12g}")


@command("solve K.chol y.csv -o weights.npy")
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
@runs_work
def solve(
    factor: str, b: str, output: str, as_json: bool, options: Any, inputs: Inputs, **choices: Any
) -> None:
    """Solve a system with a Cholesky factor.

    X solves A X = B, where L is the factor that `tilerank cholesky` made of A.
    """
    if not hasattr(opened := tr.open(factor), "solve"):
        raise ArgumentError(
            f"{factor} is no Cholesky factor. Make one with `tilerank cholesky A -o L`."
        )
    choices["matrix"] = choices["matrix"] and inputs.open(choices["matrix"], "matrix")
    show_saved(opened.solve(inputs.open(b), dest=output, **choices, **options), as_json)
