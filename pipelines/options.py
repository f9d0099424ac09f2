"""The options of every call that runs work."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypedDict, Unpack

from tilerank.cluster.budget import Limits
from tilerank.errors import ArgumentError
from tilerank.pipelines.expression import Expression, Product
from tilerank.storage.paths import local_path
from tilerank.units import parse_size


class RunOptions(TypedDict, total=False):
    memory: int | str | None
    """The limit, as bytes or a string such as "2GiB". By default, a share of what is available."""
    device: str
    """"auto", "cpu" or "gpu"."""
    gpu_memory: int | str | None
    """The limit on a GPU. It has no effect on the CPU."""
    tf32: bool
    """Whether a GPU may round single-precision operands to 11 bits, for speed."""
    progress: bool | None
    """Whether to show progress on standard error. By default, stages show after two seconds."""
    scratch: str | os.PathLike[str] | None
    """A folder for intermediates. By default beside the output, or the temporary folder."""


@dataclass(frozen=True)
class Options:
    limits: Limits
    progress: bool | None
    scratch: Path | None

    @classmethod
    def parse(cls, **given: Unpack[RunOptions]) -> Self:
        known = RunOptions.__annotations__
        if unknown := sorted(set(given) - set(known)):
            raise ArgumentError(f"Unknown option {unknown[0]!r}. Use {', '.join(known)}.")
        memory, gpu_memory = given.get("memory"), given.get("gpu_memory")
        progress, scratch = given.get("progress"), given.get("scratch")
        if (device := given.get("device", "auto")) not in ("auto", "cpu", "gpu"):
            raise ArgumentError(f"device={device!r} is unknown. Use 'auto', 'cpu' or 'gpu'.")
        limits = Limits(
            None if memory is None else parse_size(memory),
            device,
            None if gpu_memory is None else parse_size(gpu_memory, "gpu_memory"),
            bool(given.get("tf32")),
        )
        return cls(
            limits,
            None if progress is None else bool(progress),
            None if scratch is None else local_path(scratch),
        )

    def limits_for(self, expression: Expression) -> Limits:
        """A copy has no use for a GPU, so none is started unless it was asked for."""
        idle = self.limits.device == "auto" and not isinstance(expression.base, Product)
        return replace(self.limits, device="cpu") if idle else self.limits
