"""What a finished job did."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilerank.pipelines.plan import Plan
from tilerank.storage.destination import DELIMITERS
from tilerank.units import count, format_flops, format_size


@dataclass(frozen=True, repr=False)
class Report:
    path: Path | str
    """A URL is a string."""
    plan: Plan
    device: str
    seconds: float
    """From the call to the commit."""
    flops: int
    """Done by this run: resumed tiles do not count."""
    tasks_run: int
    tasks_resumed: int
    """Finished by an earlier run, checked, and kept."""
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "path": str(self.path), "plan": self.plan.to_dict()}

    def __repr__(self) -> str:
        rate = ""
        if self.flops:
            rate = f" at {format_flops(self.flops / self.seconds)}/s"
        elif not self.tasks_resumed and Path(self.path).suffix.lower() not in DELIMITERS:
            rate = f" at {format_size(self.plan.bytes_written / self.seconds)}/s"
        return "\n".join(filter(None, [self._headline(rate), self.plan._resources.note]))

    def _headline(self, rate: str) -> str:
        resumed = f", {self.tasks_resumed:,} more resumed" if self.tasks_resumed else ""
        return (
            f"Wrote {self.path} in {self.seconds:.2f} s{rate} "
            f"({count(self.tasks_run, 'task')} on the {self.device.upper()}{resumed})"
        )
