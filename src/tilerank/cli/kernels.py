"""The flags that make a command's input the points of a kernel matrix."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

import tilerank as tr
from tilerank.cli.help import option, stacked
from tilerank.cli.shared import Command

_HEADING = "A kernel of points"
_flags = stacked(
    option(
        _HEADING,
        "--kernel",
        metavar="NAME",
        help="Take A as points, a row for each, and use the matrix of this kernel: exponential, "
        "gaussian or matern.",
    ),
    option(
        _HEADING,
        "--length-scale",
        metavar="S",
        type=lambda text: [float(each) for each in text.split(",")],
        help="The distance over which it decays: a number, or one for each coordinate, as "
        "in 2,0.5.  [default: 1]",
    ),
    option(_HEADING, "--nu", type=float, help="The smoothness of matern.  [default: 1.5]"),
    option(_HEADING, "--variance", type=float, help="What multiplies the kernel.  [default: 1]"),
    option(
        _HEADING,
        "--nugget",
        type=float,
        metavar="E",
        help="The variance of the noise, which is added to the diagonal.",
    ),
)


def takes_kernel(*own: str) -> Callable[[Command], Command]:
    """The command gets `matrix`. Without a kernel, it also gets those of the flags in `own`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(a: str, kernel: str | None, **arguments: Any) -> None:
            flags = {n: arguments.pop(n) for n in ("length_scale", "nu", "variance", "nugget")}
            given = {name: value for name, value in flags.items() if value is not None}
            if kernel is None and (stray := sorted(given.keys() - own)):
                flag = stray[0].replace("_", "-")
                raise click.UsageError(f"--{flag} describes a kernel. Name one with --kernel.")
            matrix = arguments["inputs"].open(a)
            if kernel is not None:
                if len(given.get("length_scale", ())) == 1:
                    given["length_scale"] = given["length_scale"][0]
                matrix, given = tr.kernel_matrix(matrix, kernel, **given), {}
            command(matrix=matrix, **given, **arguments)

        return _flags(wrapper)

    return decorate
