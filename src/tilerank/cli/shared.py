"""The options that commands have in common."""

import gc
import json
import re
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from importlib import import_module
from typing import Any

import click

from tilerank.cli import detach as detaching
from tilerank.cli import placement
from tilerank.cli.help import LIMITS, MESSAGES, PLACES, Decorator, option, stacked
from tilerank.cli.output import is_mere_summary, without_secrets

Command = Callable[..., None]


class Sides(click.ParamType):  # type: ignore[type-arg]
    name = "ROWSxCOLS"

    def convert(self, value: str, param: Any, ctx: Any) -> tuple[int, ...]:
        if not re.fullmatch(r"\d[\d_]{0,20}(?<!_)([x×,]\d[\d_]{0,20}(?<!_))?", value, re.I):
            self.fail(f"{value!r} is not of the form 8192x8192, or 8192 for a vector.", param, ctx)
        return tuple(int(side.replace("_", "")) for side in re.split("[xX×,]", value))


def output_option(metavar: str, text: str, required: bool = True) -> Decorator:
    """Where it is not `required`, `runs_work` asks for it unless there is `--dry-run`."""
    return click.option(
        "-o", "--output", required=required, metavar=metavar, help=text, is_eager=True
    )


def dry_run_option(text: str = "Print the plan, and compute nothing.") -> Decorator:
    return click.option("--dry-run", is_flag=True, help=f"{text} It needs no output.")


MATRIX_OUTPUT = "The result: a .zarr, .npy, .parquet or text path."
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
json_option = option(MESSAGES, "--json", "as_json", is_flag=True, help="Print the result as JSON.")
quiet_option = option(MESSAGES, "-q", "--quiet", is_flag=True, help="Show no progress.")
device_option = option(
    LIMITS,
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"]),
    default="auto",
    help="Where to compute. auto takes a GPU if the job is large enough.",
)
stores_result = stacked(
    click.option(
        "--chunks", type=Sides(), help="The chunks of a Zarr result.  [default: near 1024x1024]"
    ),
    click.option("--codec", metavar="NAME", help="Compress those chunks: zstd, blosc or gzip."),
    overwrite_option,
)

_run_options = stacked(
    option(
        LIMITS,
        "--memory",
        metavar="SIZE",
        help="The limit on each process's resident memory, such as 512MiB.  [default: at most a "
        "quarter of what is available]",
    ),
    device_option,
    option(LIMITS, "--gpu-memory", metavar="SIZE", help="The limit on a GPU's memory."),
    option(LIMITS, "--tf32", is_flag=True, help="Let a GPU round float32 operands to 11 bits."),
    option(LIMITS, "--scratch", metavar="FOLDER", help="Where intermediates go."),
    placement.flags,
    option(PLACES, "--detach", is_flag=True, help="Run in the background; see status and cancel."),
    quiet_option,
    json_option,
)


def runs_work(command: Command) -> Command:
    """Add the shared flags. The command receives them as `options`, for the Python call."""

    @wraps(command)
    def wrapper(*, quiet: bool, detach: bool, **arguments: Any) -> None:
        output = not arguments.get("dry_run") and arguments.get("output", "")
        if output is None:
            raise click.UsageError("Missing option '-o' / '--output'.")
        is_mere_summary.set(bool(output))
        if detach and not detaching.is_driver():
            _submit(output or "", arguments["as_json"])
            return
        _import_the_library()
        from tilerank.cluster.budget import whole_process

        names = ("memory", "device", "gpu_memory", "tf32", "scratch")
        options = {name: arguments.pop(name) for name in names} | {"progress": not quiet}
        driving = detaching.as_driver() if detach else nullcontext()
        with driving, whole_process(), placement.placed(arguments, options, quiet):
            command(options=options, **arguments)

    return _run_options(wrapper)


def _submit(output: str, as_json: bool) -> None:
    if not output:
        raise click.UsageError("--detach is for commands that write an output.")
    arguments = click.get_current_context().obj
    if any(re.match(r"/dev/(stdin|fd/)|/proc/self/fd/", argument) for argument in arguments):
        raise click.UsageError("A job that is detached cannot read this pipe. Save it as a file.")
    pid, log = detaching.start_driver(arguments)
    output = without_secrets(output)
    if as_json:
        click.echo(
            json.dumps({"path": output, "state": "running", "pid": pid, "log": log}, indent=2)
        )
    else:
        name = shlex.quote(output)
        click.echo(
            f"Running as process {pid}, with its log in {log}\n"
            f"  tilerank status {name}\n  tilerank cancel {name}"
        )


def _import_the_library() -> None:
    """Modules are never garbage, and looking through them slows both the start and the exit."""
    gc.disable()
    try:
        import_module("tilerank.pipelines.matrix")
    finally:
        gc.freeze()
        gc.enable()
