"""The entry point: run a command, and turn its failures into one message and an exit status."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NoReturn

import click

from tilerank.cli.commands import tilerank
from tilerank.cli.output import is_mere_summary
from tilerank.cluster.streams import Forgiving, occupy_closed_descriptors, say
from tilerank.errors import JobCancelledError, RefusedError, TilerankError


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    occupy_closed_descriptors()
    warnings.formatwarning = lambda message, *_, **__: f"tilerank: warning: {message}\n"
    output, messages = Forgiving(sys.stdout), Forgiving(sys.stderr)
    sys.stdout, sys.stderr = output, messages
    is_mere_summary.set(False)
    status = _run(list(sys.argv[1:] if arguments is None else arguments))
    if output.failure:
        if not isinstance(output.failure, BrokenPipeError):  # Then the reader has had enough.
            problem = getattr(output.failure, "strerror", "it is closed")
            done = "The command itself succeeded. " * (not status and is_mere_summary.get())
            say(f"tilerank: {done}Cannot write to standard output: {problem}. Send it elsewhere.")
        status = status or int(not is_mere_summary.get())
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    try:
        with _within_limits() if _does_work(arguments) else nullcontext():
            tilerank.main(arguments, prog_name="tilerank", standalone_mode=False, obj=arguments)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        say("tilerank: interrupted. Run the same command again to resume.")
        return 130
    except TilerankError as error:
        say(f"tilerank: {error}")
        if isinstance(error, JobCancelledError):
            return 130
        return 2 if isinstance(error, RefusedError) else 1
    return 0


def _does_work(arguments: list[str]) -> bool:
    return bool(arguments) and not {"-h", "--help", "--version"} & set(arguments)


@contextmanager
def _within_limits() -> Iterator[None]:
    from tilerank.cluster.ulimits import affordable_cores, limits_explained

    with limits_explained():
        affordable_cores()
        yield
