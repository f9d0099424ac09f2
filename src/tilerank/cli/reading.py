"""The flags that say how to read a file, for all of a command's inputs or for one of them."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import click

import tilerank as tr
from tilerank.cli.help import READING, option
from tilerank.cli.shared import Command, Sides
from tilerank.errors import TilerankError
from tilerank.storage.formats.reading import without_advice_to_open

_FLAGS: dict[str, dict[str, Any]] = {
    "--key": {"metavar": "NAME", "help": "The array to take from a container."},
    "--delimiter": {"metavar": "CHAR", "help": "What separates fields: a character, tab or space."},
    "--decimal": {"metavar": "CHAR", "help": "The decimal mark: a point or a comma."},
    "--header/--no-header": {"help": "Whether a row names the columns."},
    "--index/--no-index": {"help": "Whether column 1 names the rows."},
    "--index-column": {"metavar": "NAME", "help": "Another column that names the rows."},
    "--columns": {"metavar": "LIST", "help": "The columns to read, such as lat,lng or 2,5-7."},
    "--skip": {"type": int, "metavar": "N", "help": "Lines to pass over at the top."},
    "--skip-footer": {"type": int, "metavar": "N", "help": "Rows to leave out at the end."},
    "--empty-rows": {
        "type": click.Choice(["keep", "skip"]),
        "help": "Whether rows of empty cells are missing values.",
    },
    "--encoding": {"metavar": "NAME", "help": "The encoding, if not UTF or Windows-1252."},
    "--decode/--no-decode": {"help": "Whether to apply the CF attributes of netCDF and Zarr."},
    "--flatten": {
        "is_flag": True,
        "help": "Read an array of more dimensions as its first axis by the rest.",
    },
}
_RAW: dict[str, dict[str, Any]] = {
    "--shape": {"type": Sides(), "help": "The shape of raw binary, which also needs --dtype."},
    "--order": {
        "type": click.Choice(["C", "F"]),
        "help": "Its order: C by rows, F by columns.  [default: C]",
    },
    "--offset": {"type": int, "metavar": "BYTES", "help": "The byte at which it starts."},
}
_ANY_FLAG = re.compile(rf"(?<![\w-])({'|'.join(_FLAGS).replace('/', '|')})(?![\w-])")
_BY_CONVERT = " Those are flags of `tilerank convert`, so convert the file to Zarr first."


class Inputs:
    """Opens a command's inputs, and words any advice in the flags that this command has for each.

    An operand is named by the suffix of its own flags, such as "b", or "" if it is the only one.
    """

    def __init__(self, flags: dict[str, dict[str, Any]], options: Any, takes_raw: bool) -> None:
        self.flags, self.takes_raw = flags, takes_raw
        self.opening = {name: options[name] for name in ("progress", "scratch") if name in options}
        self.opened: list[tuple[str, str, dict[str, Any], tr.Matrix]] = []
        self.current: str | None = None

    def reading(self, operand: str = "") -> dict[str, Any]:
        """The options for `tr.open`. Flags without a suffix serve all but optional inputs."""
        return ({} if operand in ("points", "matrix") else self.flags[""]) | self.flags[operand]

    def open(self, path: str, operand: str = "") -> "tr.Matrix":
        """A file that is given twice, and read alike, is opened once."""
        reading, self.current = self.reading(operand), operand
        same = (matrix for *known, matrix in self.opened if known[1:] == [path, reading])
        matrix = next(same, None) or tr.open(_listed(path), **self.opening, **reading)
        if not isinstance(matrix, tr.Matrix):
            matrix = tr.open([path], **self.opening, **reading)  # Its refusal names the parts.
        self.opened.append((operand, path, reading, matrix))
        self.current = None
        return matrix

    def advice(self, message: str) -> str:
        message = without_advice_to_open(message)
        named = (name for name, *_, matrix in self.opened if _names(message, matrix))
        operand = next(named, None) if self.current is None else self.current
        # No flag reaches the result that `verify --product` checks.
        is_unreached = operand is None and self.opened and _ANY_FLAG.search(message)
        if is_unreached or (re.search("--(shape|offset)", message) and not self.takes_raw):
            return message + _BY_CONVERT
        return _ANY_FLAG.sub(rf"\1-{operand}", message) if operand else message

    @contextmanager
    def advising(self) -> Iterator[None]:
        def reword(record: logging.LogRecord) -> bool:
            record.msg, record.args = self.advice(record.getMessage()), ()
            return True

        (logger := logging.getLogger("tilerank")).addFilter(reword)
        try:
            yield
        except TilerankError as error:
            error.args = (self.advice(str(error)),)
            raise
        finally:
            logger.removeFilter(reword)


def matrix_argument(name: str, then_output: bool = False) -> Callable[[Command], Command]:
    """An input that may be several files, as when the shell expands a glob.

    With `then_output`, the last path is the output, unless `-o` gives that.
    """

    def one_or_many(context: click.Context, parameter: Any, paths: tuple[str, ...]) -> Any:
        if then_output and context.params["output"] is None and paths[1:]:
            is_alike = len({os.path.splitext(path)[1] for path in paths}) == 1
            if paths[2:] and is_alike and os.path.exists(paths[-1]):
                raise click.UsageError(
                    f"{paths[-1]} exists and looks like one of the inputs. Name the output with -o."
                )
            paths, context.params["output"] = paths[:-1], paths[-1]
        return list(paths) if paths[1:] else _listed(paths[0])

    return click.argument(name, nargs=-1, required=True, callback=one_or_many)


def _listed(path: Any) -> Any:
    """Commas separate files, unless they are part of a name."""
    if not isinstance(path, str) or "," not in path or os.path.exists(path):
        return path
    parts = path.split(",")
    is_list = all("://" in part or os.path.exists(part) for part in parts)
    return parts if is_list or os.path.isfile(parts[0]) else path


def reads_files(*operands: str, raw: bool = False) -> Callable[[Command], Command]:
    """Add the flags, and each again with every operand's suffix. The command gets `inputs`."""
    declared = [(operand, flag) for operand in ("", *operands) for flag in _FLAGS]
    declared += [("", flag) for flag in _RAW] * raw

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            flags: dict[str, dict[str, Any]] = {operand: {} for operand in ("", *operands)}
            for operand, flag in declared:
                if (value := arguments.pop(_parameter(flag, operand))) is not None:
                    flags[operand][_parameter(flag).removesuffix("_column")] = value
            with (inputs := Inputs(flags, arguments.get("options", {}), raw)).advising():
                command(inputs=inputs, **arguments)

        decorated: Command = wrapper
        for operand, flag in reversed(declared):
            spelled = re.sub(r"(?=/|$)", f"-{operand}", flag) if operand else flag
            settings = {"default": None, "hidden": bool(operand), **(_FLAGS | _RAW)[flag]}
            decorated = option(READING, spelled, _parameter(flag, operand), **settings)(decorated)
        if operands:
            suffixes = " or ".join(f"-{operand}" for operand in operands)
            decorated.__doc__ = (
                f"{command.__doc__}\n\nA flag for reading applies to one input alone with the "
                f"suffix {suffixes}, as in --header-{operands[-1]} or --key-{operands[-1]} NAME."
            )
        return decorated

    return decorate


def _parameter(flag: str, operand: str = "") -> str:
    return "_".join([*flag.partition("/")[0].split("-")[2:], *filter(None, [operand])])


def _names(message: str, matrix: "tr.Matrix") -> bool:
    name = getattr(matrix._expression.base, "name", "")
    return bool(re.search(rf"{re.escape(name)}(?![\w-]|\.\w)", message))
