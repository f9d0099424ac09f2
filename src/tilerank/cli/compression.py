"""The command that compresses a matrix."""

from typing import Any

import click

import tilerank as tr
from tilerank.cli.help import command
from tilerank.cli.kernels import takes_kernel
from tilerank.cli.output import show, show_saved
from tilerank.cli.reading import Inputs, matrix_argument, reads_files
from tilerank.cli.shared import Sides, dry_run_option, output_option, overwrite_option, runs_work


@command("compress points.csv --kernel gaussian --tol 1e-6 -o K.bllr")
@matrix_argument("a")
@output_option("F", "The factors: a path such as F.bllr.", required=False)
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
    "--dtype",
    metavar="DTYPE",
    help="One type for all factors.  [default: the narrowest that serve]",
)
@click.option("--points", metavar="PATH", help="Coordinates of A's rows, to group nearby ones.")
@click.option(
    "--symmetry/--no-symmetry", default=True, help="Store one triangle if A equals its transpose."
)
@click.option("--seed", type=int, default=0, show_default=True, help="The seed of the sample.")
@dry_run_option("Only estimate the size and the error, from a sample.")
@click.option(
    "--proxy",
    is_flag=True,
    help="Skip evaluating a kernel's far blocks. Their error is then an estimate.",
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
    """Store a matrix as block low-rank factors.

    Give one goal: --tol, --rank or --ratio. Every command takes the result as a matrix.
    """
    choices["points"] = choices["points"] and inputs.open(choices["points"], "points")
    if output is None or dry_run:
        show(tr.estimate_compression(matrix, **choices, **options), as_json)
    else:
        choices |= {"proxy": proxy, "overwrite": overwrite}
        show_saved(tr.compress(matrix, output, **choices, **options), as_json)
