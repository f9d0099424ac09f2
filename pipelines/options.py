"""The options of every call that runs work."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from tilerank.cluster.device import Device
from tilerank.cluster.selection import select_device
from tilerank.errors import ArgumentError
from tilerank.storage.paths import local_path
from tilerank.units import parse_size


class RunOptions(TypedDict, total=False):
    memory: int | str | None
    """The limit, as bytes or a string such as "2GiB". By default, a share of what is available."""
    device: str
    """"auto", "cpu" or "gpu"."""
    gpu_memory: int | str | None
    """The limit on a GPU. It has no effect on the CPU."""
    progress: bool | None
    """Whether to show progress on standard error. By default, stages show after two seconds."""
    scratch: str | os.PathLike[str] | None
    """A folder for intermediates. By default beside the output, or the temporary folder."""


@dataclass(frozen=True)
class Options:
    memory: int | None
    device: Device[Any]
    gpu_memory: int | None
    progress: bool | None
    scratch: Path | None

    @classmethod
    def parse(cls, **given: Unpack[RunOptions]) -> Self:
        known = RunOptions.__annotations__
        if unknown := sorted(set(given) - set(known)):
            raise ArgumentError(f"Unknown option {unknown[0]!r}. Use {', '.join(known)}.")
        memory, gpu_memory = given.get("memory"), given.get("gpu_memory")
        progress, scratch = given.get("progress"), given.get("scratch")
        return cls(
            None if memory is None else parse_size(memory),
            select_device(given.get("device", "auto")),
            None if gpu_memory is None else parse_size(gpu_memory, "gpu_memory"),
            None if progress is None else bool(progress),
            None if scratch is None else local_path(scratch),
        )
