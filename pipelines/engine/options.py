"""The options of every call that runs work."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict, Unpack

from tilerank.cluster.budget import Limits, checked_device
from tilerank.cluster.sizes import parse_size
from tilerank.errors import ArgumentError, OptionError
from tilerank.pipelines.engine.chunking import Chunking
from tilerank.storage.fs.paths import Location, Place, StorageOptions, locate


class RunOptions(TypedDict, total=False):
    """
    memory
        The memory limit, as bytes or a string such as "2GiB". By default it is at most a quarter
        of what is available.
    device
        "cpu", "gpu", or "auto" for a GPU if there is one and the job is large enough.
    gpu_memory
        The limit on a GPU. It has no effect on the CPU.
    tf32
        Whether a GPU may round single-precision operands to 11 bits, for speed.
    algorithm
        "classical", or "strassen", which is faster on large products and less accurate.
    progress
        Whether to show progress. By default a stage shows it after two seconds.
    scratch
        A folder for intermediates. By default they go beside the output, or to the temporary
        folder if there is no output.
    storage_options
        fsspec's options for the URLs among the call's own arguments.
    """

    memory: int | str | None
    device: str
    gpu_memory: int | str | None
    tf32: bool
    algorithm: str
    progress: bool | None
    scratch: Location | None
    storage_options: StorageOptions


class SaveOptions(RunOptions, total=False):
    """
    chunks
        The shape of the chunks of a Zarr result. By default it is near 1,024 × 1,024.
    codec
        "zstd", "blosc" or "gzip", to compress those chunks. Without one they are fastest to read.
    """

    chunks: Sequence[int] | None
    codec: str | None


@dataclass(frozen=True)
class Options:
    limits: Limits
    progress: bool | None
    scratch: Place | None
    storage_options: StorageOptions = field(repr=False)
    strassen: bool = False
    chunking: Chunking = Chunking()  # noqa: RUF009

    @classmethod
    def for_saving(cls, is_stored: bool, **given: Unpack[SaveOptions]) -> Self:
        """For a call that may store its result."""
        chunking = Chunking.parse(given.pop("chunks", None), given.pop("codec", None))
        if chunking != Chunking() and not is_stored:
            raise OptionError("chunks= and codec= are for a result that is stored. Give dest= too.")
        running: Any = given
        return replace(cls.parse(**running), chunking=chunking)

    @classmethod
    def parse(cls, **given: Unpack[RunOptions]) -> Self:
        known = RunOptions.__annotations__
        if unknown := sorted(set(given) - set(known)):
            advice = f"Use {', '.join(known)}."
            if unknown[0] in SaveOptions.__annotations__:
                advice = (
                    "It is for a call that stores plain Zarr arrays, such as save. Factors and "
                    "networks are laid out by their blocks. Omit it."
                )
            raise OptionError(f"Unknown option {unknown[0]!r}. {advice}")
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
