"""The flags that say where a command runs."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click

from tilerank.cli.help import PLACES, option, stacked

flags = stacked(
    option(
        PLACES,
        "--workers",
        type=click.IntRange(1),
        metavar="N",
        help="Start N worker processes, with a dashboard.",
    ),
    option(PLACES, "--scheduler", metavar="ADDRESS", help="Use this Dask scheduler, or its file."),
    option(PLACES, "--cluster", metavar="FILE", help="Start the cluster that a file describes."),
)


@contextmanager
def placed(arguments: dict[str, Any], options: dict[str, Any], quiet: bool) -> Iterator[None]:
    """Takes its flags out of `arguments`. A cluster starts once a job needs it, and ends here."""
    chosen = {name: arguments.pop(name) for name in ("workers", "scheduler", "cluster")}
    given = [f"--{name}" for name, value in chosen.items() if value is not None]
    if len(given) > 1:
        raise click.UsageError(f"{' and '.join(given)} exclude each other.")
    if not given:
        yield
        return
    from tilerank.cluster.remote import launch
    from tilerank.cluster.remote.cluster_file import ClusterFile
    from tilerank.cluster.selection import on_demand

    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # Each failure gets one message.
    start: Callable[[], Any] = partial(launch.connect, chosen["scheduler"], quiet)
    if chosen["cluster"] is not None:
        start = partial(ClusterFile.read(chosen["cluster"]).start, quiet)
    elif chosen["workers"]:
        limits = {
            name: options[name] for name in ("memory", "device", "gpu_memory") if name in options
        }
        start = partial(launch.local_cluster, chosen["workers"], **limits, quiet=quiet)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # Or a queue's jobs would outlive the command.
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    with on_demand(start):
        yield
