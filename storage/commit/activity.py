"""A job's status file, and the file that asks it to stop (docs/format.md)."""

from __future__ import annotations

import json
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from tilerank.storage.commit.lock_owner import is_dead
from tilerank.storage.commit.locking import LEASE
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.remote.url import Url

STATUS, CANCEL = "status.json", "cancel"


@dataclass(frozen=True)
class Activity:
    token: str
    """The name of this attempt, so that a request to stop it cannot reach a later one."""
    process: dict[str, Any]
    state: str = "running"
    """One of "running", "failed" and "cancelled"."""
    updated: float = 0
    doing: str = ""
    fraction: float | None = None
    seconds_left: float | None = None
    dashboard: str | None = None
    cause: str | None = None
    format: int = 1

    @property
    def is_running(self) -> bool:
        silent = time.time() - self.updated > 2 * LEASE
        return self.state == "running" and not silent and not is_dead(self.process)

    @staticmethod
    def read(workspace: LocalFolder | Url) -> Activity | None:
        try:
            found = Activity(**json.loads(workspace.get(STATUS) or b""))
            return replace(found, updated=float(found.updated), process=dict(found.process))
        except (ValueError, TypeError):
            return None

    def write(self, workspace: LocalFolder | Url) -> None:
        if isinstance(workspace, LocalFolder):
            workspace = replace(workspace, durable=False)
        workspace.put([(STATUS, [json.dumps(asdict(replace(self, updated=time.time()))).encode()])])

    def ask_to_stop(self, workspace: LocalFolder | Url) -> None:
        workspace.put([(CANCEL, [self.token.encode()])])

    def is_asked_to_stop(self, workspace: LocalFolder | Url) -> bool:
        return workspace.get(CANCEL) == self.token.encode()
