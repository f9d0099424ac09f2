"""What a finished job did."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilerank.cards.pages import report_card
from tilerank.pipelines.engine.plan import Plan
from tilerank.storage.commit.destination import DELIMITERS
from tilerank.units import count, format_flops, format_size


@dataclass(frozen=True, repr=False)
class Report:
    path: Path | str
    """A URL is a string. It is empty if the result was returned."""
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
        return "\n".join(filter(None, [self._headline(), self.plan._resources.note]))

    def _repr_html_(self) -> str:
        return report_card(self, {})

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
