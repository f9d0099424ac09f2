"""The flags that make a command's input the points of a kernel matrix."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

import tilerank as tr
from tilerank.cli.shared import Command

_FLAGS: list[Callable[[Command], Command]] = [
    click.option(
        "--kernel",
        metavar="NAME",
        help="Take A as points, a row for each, and use the matrix of this kernel: exponential, "
        "gaussian or matern.",
    ),
    click.option(
        "--length-scale",
        metavar="S",
        type=lambda text: [float(each) for each in text.split(",")],
        help="Of the kernel: a number, or one for each coordinate, as in 2,0.5.  [default: 1]",
    ),
    click.option("--nu", type=float, help="The smoothness of matern.  [default: 1.5]"),
    click.option("--variance", type=float, help="What multiplies the kernel.  [default: 1]"),
    click.option("--nugget", type=float, metavar="E", help="What is added to the diagonal."),
]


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

        decorated: Command = wrapper
        for flag in reversed(_FLAGS):
            decorated = flag(decorated)
        return decorated

    return decorate
