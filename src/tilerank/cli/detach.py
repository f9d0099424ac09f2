"""`--detach`: the same command again, as a background driver that outlives the terminal."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import click

_HANDOVER = "TILERANK_DRIVER"
"""Set for the driver: the pipe on which it accepts the job, and its log."""


def is_driver() -> bool:
    return _HANDOVER in os.environ


def start_driver(arguments: Sequence[str]) -> tuple[int, str]:
    """Returns its process number and log once `status` can see the job. If it ends before that,
    this ends alike."""
    reading, writing = os.pipe()
    with tempfile.NamedTemporaryFile(prefix="tilerank-driver-", suffix=".log", delete=False) as log:
        driver = subprocess.Popen(
            [sys.executable, "-P", "-m", "tilerank", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[writing],
            env={**os.environ, _HANDOVER: f"{writing} {log.name}"},
            start_new_session=True,
        )
    os.close(writing)
    try:
        with open(reading, "rb", buffering=0) as pipe:
            if pipe.read(1):
                return driver.pid, log.name
        status = driver.wait()
        click.echo(Path(log.name).read_text(errors="replace"), err=True, nl=False)
    except KeyboardInterrupt:
        driver.terminate()
        Path(log.name).unlink(missing_ok=True)
        raise
    Path(log.name).unlink()
    sys.exit(status if status > 0 else 1)


@contextmanager
def as_driver() -> Iterator[None]:
    """The log is kept only if the job fails."""
    from tilerank.errors import JobCancelledError
    from tilerank.pipelines.engine.supervision import on_acceptance

    pipe, log = os.environ.pop(_HANDOVER).split(" ", 1)
    os.set_inheritable(int(pipe), False)

    def accept() -> None:
        with suppress(BrokenPipeError), open(int(pipe), "wb") as parent:
            parent.write(b"!")

    on_acceptance.set(accept)
    try:
        yield
    except JobCancelledError:
        Path(log).unlink(missing_ok=True)
        raise
    Path(log).unlink(missing_ok=True)
