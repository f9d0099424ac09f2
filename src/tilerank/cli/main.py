"""The entry point: run a command, and turn its failures into one message and an exit status."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from tilerank.cli.commands import tilerank
from tilerank.errors import RefusedError, TilerankError


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        tilerank.main(arguments, prog_name="tilerank", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        click.echo("tilerank: interrupted. Run the same command again to resume.", err=True)
        sys.exit(130)
    except TilerankError as error:
        click.echo(f"tilerank: {error}", err=True)
        sys.exit(2 if isinstance(error, RefusedError) else 1)
    sys.exit(0)
