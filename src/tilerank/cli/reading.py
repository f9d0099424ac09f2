"""The flags that say how to read a file."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from tilerank.cli.shared import Command, Sides
from tilerank.storage.reading import ReadOptions

_TABLES: list[Callable[[Command], Command]] = [
    click.option("--delimiter", metavar="CHAR", help="Of text: a character, tab or space."),
    click.option("--decimal", metavar="CHAR", help="Of text: . or ,"),
    click.option("--header/--no-header", default=None, help="Whether a row names the columns."),
    click.option("--index/--no-index", default=None, help="Whether column 1 names the rows."),
    click.option("--index-column", metavar="NAME", help="Another column that names the rows."),
    click.option("--columns", metavar="LIST", help="Those to read, such as lat,lng or 2,5-7."),
    click.option("--skip", type=int, metavar="N", help="Lines to pass over at the top."),
    click.option(
        "--empty-rows",
        type=click.Choice(["keep", "skip"]),
        help="Whether rows of empty cells are missing values.",
    ),
    click.option("--encoding", metavar="NAME", help="Of text that is not UTF or Windows-1252."),
]
_RAW: list[Callable[[Command], Command]] = [
    click.option("--shape", type=Sides(), help="Of raw binary, with --dtype."),
    click.option("--order", type=click.Choice(["C", "F"]), help="Of raw binary.  [default: C]"),
    click.option("--offset", type=int, metavar="BYTES", help="Where raw binary starts."),
]


def reads_files(raw: bool = False) -> Callable[[Command], Command]:
    """Add the flags. The command receives them as `reading`, for `tr.open`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(*, index_column: str | None, **arguments: Any) -> None:
            names = ReadOptions.__annotations__.keys() & arguments.keys()
            reading = {name: arguments.pop(name) for name in names}
            reading["index"] = index_column or reading["index"]
            command(reading={n: v for n, v in reading.items() if v is not None}, **arguments)

        decorated: Command = wrapper
        for option in reversed(_TABLES + _RAW * raw):
            decorated = option(decorated)
        return decorated

    return decorate
