"""What a finished job did."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilerank.cards.pages import report_card
from tilerank.cluster.peak import Peak
from tilerank.pipelines.engine.plan import Plan
from tilerank.storage.commit.destination import DELIMITERS
from tilerank.units import count, format_flops, format_size


@dataclass(frozen=True, repr=False)
class Report:
    """What a finished job did. Print it, or show it in a notebook.

    Attributes
    ----------
    path
        Where the result is. A URL is a string, and it is empty if the result was returned.
    plan
        The `Plan` that was run.
    device
        "cpu" or "gpu".
    seconds
        The time from the call until the result was complete.
    flops
        The arithmetic of this run. Resumed tiles do not count.
    tasks_run, tasks_resumed
        The tasks of this run, and those that an earlier run had finished.
    notes
        What was detected in the inputs, and any warnings.

    Examples
    --------
    >>> report = tr.random((100, 100)).save("A.zarr").report
    >>> report.tasks_run, report.tasks_resumed
    (1, 0)
    """

    path: Path | str
    plan: Plan
    device: str
    seconds: float
    flops: int
    tasks_run: int
    tasks_resumed: int
    notes: tuple[str, ...]
    _peak: Peak | None = field(default=None, kw_only=True, compare=False)

    @property
    def peak_memory(self) -> int | None:
        """The most bytes that the job was measured to add to this process."""
        return self._peak.here if self._peak else None

    @property
    def worker_peak_memory(self) -> int | None:
        """On a cluster, the most bytes that any worker has held since it started."""
        return self._peak.workers if self._peak else None

    def to_dict(self) -> dict[str, Any]:
        """Give the report in types that JSON can hold.

        Returns
        -------
        dict
            The attributes by name.

        Examples
        --------
        >>> tr.random((100, 100)).save("A.zarr").report.to_dict()["device"]
        'cpu'
        """
        found = {name: value for name, value in vars(self).items() if name != "_peak"}
        peaks = {"peak_memory": self.peak_memory, "worker_peak_memory": self.worker_peak_memory}
        return found | peaks | {"path": str(self.path), "plan": self.plan.to_dict()}

    def __repr__(self) -> str:
        memory = f"Peak memory {self._memory}" if self._peak else ""
        return "\n".join(filter(None, [self._headline(), *self._details(), memory]))

    def _repr_html_(self) -> str:
        return report_card(self, self._results)

    @property
    def _results(self) -> dict[str, str]:
        """What a kind of job has found, for a table."""
        return {}

    def _details(self) -> list[str]:
        """The lines under the headline."""
        width = max(map(len, self._results), default=0)
        rows = [f"  {name:<{width}}  {text}" for name, text in self._results.items()]
        return [*rows, *self.notes] if rows else [self.plan._resources.note]

    @property
    def _memory(self) -> str:
        """The measured peak beside the limit."""
        assert self._peak
        here, limit = format_size(self._peak.here), format_size(self.plan.memory_limit)
        if not self.plan._resources.remote:
            return f"{here} of {limit}" + ", added to this process" * (not self._peak.is_whole)
        here += " in the driver" if self._peak.is_whole else " added to this process"
        if self._peak.workers is None:
            return f"{here}; the workers' was not measured"
        most = format_size(self._peak.workers)
        return f"{most} of {limit} on the fullest worker since it started, and {here}"

    @property
    def _rate(self) -> str:
        if self.flops:
            return f" at {format_flops(self.flops / self.seconds)}/s"
        is_copy = type(self) is Report and not self.tasks_resumed
        if is_copy and Path(self.path).suffix.lower() not in DELIMITERS:
            return f" at {format_size(self.plan.bytes_written / self.seconds)}/s"
        return ""

    @property
    def _title(self) -> str:
        return f"Wrote {self.path}" if self.path else "Computed"

    def _headline(self) -> str:
        resumed = f", {self.tasks_resumed:,} more resumed" if self.tasks_resumed else ""
        return (
            f"{self._title} in {self.seconds:.2f} s{self._rate} "
            f"({count(self.tasks_run, 'task')} on the {self.device.upper()}{resumed})"
        )
