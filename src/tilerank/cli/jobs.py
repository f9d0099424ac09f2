"""The commands that watch a job, and try out a machine."""

from typing import Any

import click

import tilerank as tr
from tilerank.cli import placement
from tilerank.cli.help import command
from tilerank.cli.output import show
from tilerank.cli.shared import json_option, runs_work
from tilerank.errors import TilerankError


@command("demo")
@runs_work
def demo(as_json: bool, options: Any) -> None:
    """Multiply 512 MiB of matrices within 256MiB, and check it.

    It works in a temporary folder, and removes that afterwards.
    """
    from tilerank.cli.demo import run_demo

    run_demo(options, as_json)


@command("status C.zarr")
@click.argument("dest")
@json_option
def status(dest: str, as_json: bool) -> None:
    """Show how far a job has come, or why it failed.

    DEST is the job's output. On a cluster, this also gives the address of its dashboard.
    """
    found = tr.status(dest)
    show(found, as_json)
    if found.state in ("failed", "stopped"):
        raise TilerankError(f"The job has {found.state}. {found.cause}")


@command("cancel C.zarr")
@click.argument("dest")
@json_option
def cancel(dest: str, as_json: bool) -> None:
    """Stop a job, and keep what it has done.

    DEST is the job's output. The command that started it resumes it.
    """
    show(tr.cancel(dest), as_json)


@command("doctor --workers 2")
@placement.flags
@json_option
def doctor(as_json: bool, **flags: Any) -> None:
    """Check this machine, or each worker of a cluster.

    It reports BLAS, cores, memory, GPUs and versions, and tests their arithmetic.
    """
    with placement.placed(flags, {}, quiet=as_json):
        found = tr.doctor()
    show(found, as_json)
    if not found.ok:
        raise TilerankError("Some checks failed: see the lines marked PROBLEM.")
