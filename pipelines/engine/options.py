"""The options of every call that runs work."""

from dataclasses import dataclass, field
from typing import Self, TypedDict, Unpack

from tilerank.cluster.budget import Limits, checked_device
from tilerank.cluster.sizes import parse_size
from tilerank.errors import ArgumentError
from tilerank.storage.fs.paths import Location, Place, StorageOptions, locate


class RunOptions(TypedDict, total=False):
    memory: int | str | None
    """The limit, as bytes or a string such as "2GiB". By default, a share of what is available."""
    device: str
    """"auto", "cpu" or "gpu"."""
    gpu_memory: int | str | None
    """The limit on a GPU. It has no effect on the CPU."""
    tf32: bool
    """Whether a GPU may round single-precision operands to 11 bits, for speed."""
    algorithm: str
    """"classical", or "strassen": faster on large products, with a weaker error bound."""
    progress: bool | None
    """Whether to show progress on standard error. By default, stages show after two seconds."""
    scratch: Location | None
    """A folder for intermediates. By default beside the output, or the temporary folder."""
    storage_options: StorageOptions
    """fsspec's options for the URLs among the call's own arguments."""


@dataclass(frozen=True)
class Options:
    limits: Limits
    progress: bool | None
    scratch: Place | None
    storage_options: StorageOptions = field(repr=False)
    strassen: bool = False

    @classmethod
    def parse(cls, **given: Unpack[RunOptions]) -> Self:
        known = RunOptions.__annotations__
        if unknown := sorted(set(given) - set(known)):
            raise ArgumentError(f"Unknown option {unknown[0]!r}. Use {', '.join(known)}.")
        memory, gpu_memory = given.get("memory"), given.get("gpu_memory")
        progress, scratch = given.get("progress"), given.get("scratch")
        if (algorithm := given.get("algorithm", "classical")) not in ("classical", "strassen"):
            raise ArgumentError(
                f"algorithm={algorithm!r} is unknown. Use 'classical' or 'strassen'."
            )
        limits = Limits(
            None if memory is None else parse_size(memory),
            checked_device(given.get("device", "auto")),
            None if gpu_memory is None else parse_size(gpu_memory, "gpu_memory"),
            bool(given.get("tf32")),
        )
        return cls(
            limits,
            None if progress is None else bool(progress),
            None if scratch is None else locate(scratch, given.get("storage_options")),
            given.get("storage_options"),
            algorithm == "strassen",
        )
