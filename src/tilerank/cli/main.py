"""The entry point: run a command, and turn its failures into one message and an exit status."""

import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from tilerank.cli.commands import tilerank
from tilerank.errors import JobCancelledError, RefusedError, TilerankError


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    warnings.formatwarning = lambda message, *_, **__: f"tilerank: warning: {message}\n"
    try:
        given = list(sys.argv[1:] if arguments is None else arguments)
        tilerank.main(given, prog_name="tilerank", standalone_mode=False, obj=given)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        click.echo("tilerank: interrupted. Run the same command again to resume.", err=True)
        sys.exit(130)
    except TilerankError as error:
        click.echo(f"tilerank: {error}", err=True)
        if isinstance(error, JobCancelledError):
            sys.exit(130)
        sys.exit(2 if isinstance(error, RefusedError) else 1)
    sys.exit(0)
