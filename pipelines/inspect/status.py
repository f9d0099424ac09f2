"""`tilerank.status` and `tilerank.cancel`: a job, seen and stopped through its store alone."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from tqdm import tqdm

from tilerank.errors import ClusterError, IncompleteError, StorageError, TilerankError
from tilerank.findings import Findings
from tilerank.storage.commit import locking
from tilerank.storage.commit.activity import CANCEL, STATUS, Activity
from tilerank.storage.commit.checkpoints import describe_shares
from tilerank.storage.commit.destination import PICTURES
from tilerank.storage.commit.workspace import Workspace
from tilerank.storage.formats.opening import open_path
from tilerank.storage.fs.paths import Location, Place, StorageOptions, locate
from tilerank.storage.stores.group import is_no_matrix
from tilerank.units import count

_PATIENCE = 120


@dataclass(frozen=True, repr=False)
class Status(Findings):
    path: str
    state: str
    """One of running, complete, failed, cancelled, and stopped: ended without a word."""
    doing: str | None = None
    """The stage, or what the job is waiting for."""
    fraction: float | None = None
    """Of that stage."""
    seconds_left: float | None = None
    chunks_done: int | None = None
    """What a rerun would keep, with the checkpoints."""
    driver: str | None = None
    dashboard: str | None = None
    cause: str | None = None
    has_earlier_result: bool = False
    """Whether what the job was to replace is still there, and whole."""
    checkpoints: tuple[float, ...] = ()
    """For each unfinished tile that has one, the share of its work that a rerun would keep."""

    def __repr__(self) -> str:
        progress = self.doing
        if self.fraction is not None:
            progress = f"{self.doing}, {self.fraction:.0%}"
        if self.seconds_left is not None:
            progress = f"{progress}, {tqdm.format_interval(self.seconds_left)} left"
        parts = [count(self.chunks_done, "chunk")] if self.chunks_done else []
        parts += [describe_shares(self.checkpoints)] if self.checkpoints else []
        advice = "; run the same command again to resume"
        kept = parts and " and ".join(parts) + (" so far" if self.state == "running" else advice)
        rows = {"progress": progress, "driver": self.driver, "dashboard": self.dashboard}
        rows |= {"cause": self.cause, "kept": kept or None}
        rows |= {"output": "the earlier result is intact" if self.has_earlier_result else None}
        lines = [f"  {name:<10} {value}" for name, value in rows.items() if value]
        return "\n".join([f"{self.path}: {self.state}", *lines])


def status(dest: Location, *, storage_options: StorageOptions = None) -> Status:
    """See how the job that writes an output is doing, from any machine that sees the store.

    Parameters
    ----------
    dest
        The job's output.
    storage_options
        fsspec's options for a URL.

    Returns
    -------
    Status
        Its `state` is "running", "complete", "failed", "cancelled" or "stopped". A running job also
        has `doing`, `fraction`, `seconds_left` and, on a cluster, the address of its `dashboard`.

    Examples
    --------
    >>> A = tr.random((100, 100)).save("A.zarr")
    >>> tr.status("A.zarr").state
    'complete'
    """
    found = _status(place := locate(dest, storage_options))
    return replace(found, has_earlier_result=found.state != "complete" and _opens(place))


def cancel(dest: Location, *, storage_options: StorageOptions = None) -> Status:
    """Ask the job that writes an output to stop, and wait until it has.

    The call that started the job resumes it. If the job has already ended and left no work to
    resume, its last trace is removed. A finished result is never touched.

    Parameters
    ----------
    dest
        The job's output.
    storage_options
        fsspec's options for a URL.

    Returns
    -------
    Status
        As from `status`, once the job has stopped.

    Examples
    --------
    >>> A = tr.random((100, 100)).save("A.zarr")
    >>> tr.cancel("A.zarr").state
    'complete'
    """
    place = locate(dest, storage_options)
    root, deadline = Workspace(place).root, time.monotonic() + _PATIENCE
    if (asked := Activity.read(root)) and asked.is_running:
        try:
            asked.ask_to_stop(root)
        except StorageError:
            if root.path.exists():  # Otherwise it has just finished.
                raise
        while (now := Activity.read(root)) and now.token == asked.token and now.is_running:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The job was asked to stop, and is still running after {_PATIENCE} seconds. "
                    f"Wait for its current step, or end {_driver(now)}."
                )
            time.sleep(locking.BEAT / 8)
        if now is None and not Workspace(place).record and not place.exists():
            return Status(str(place), "cancelled")  # It had nothing to keep.
        if asked.is_asked_to_stop(root):
            root.delete([CANCEL])
    elif asked and (workspace := Workspace(place)).record is None:
        with workspace.locked():
            root.delete([CANCEL, STATUS])
        if not place.exists():
            return Status(str(place), "cancelled")
    return status(place)


def _opens(place: Place) -> bool:
    with suppress(TilerankError):
        _check_opens(place)
        return True
    return False


def _check_opens(place: Place) -> None:
    if not (is_no_matrix(place) or (place.suffix.lower() in PICTURES and place.is_file())):
        open_path(place)


def _status(place: Place) -> Status:
    workspace = Workspace(place)
    found, path = Activity.read(workspace.root), str(place)
    if found and found.is_running:
        progress = found.doing, found.fraction, found.seconds_left
        running = Status(path, "running", *progress, None, _driver(found), found.dashboard)
        with suppress(TilerankError):  # Its scratch may be out of this machine's reach.
            return _with_kept(running, workspace)
        return running
    ended = found or workspace.record
    if not ended or workspace.is_published():
        with suppress(IncompleteError):  # A job has just begun.
            _check_opens(place)
            return Status(path, "complete")
        return _status(place)
    cause = "Its driver ended without a word: it was killed, or lost its host or the store."
    known = Status(path, "stopped", cause=cause)
    if found and found.state != "running":
        known = Status(path, found.state, found.doing, found.fraction, cause=found.cause)
    elif found:
        known = replace(known, doing=found.doing, fraction=found.fraction, driver=_driver(found))
    return _with_kept(known, workspace)


def _with_kept(known: Status, workspace: Workspace) -> Status:
    if not (workspace.record and workspace.record.fingerprint):
        return replace(known, chunks_done=0)
    done, shares = workspace.progress(), tuple(workspace.checkpoints())
    return replace(known, chunks_done=done, checkpoints=shares)


def _driver(activity: Activity) -> str:
    return f"process {activity.process.get('pid')} on {activity.process.get('host')}"
