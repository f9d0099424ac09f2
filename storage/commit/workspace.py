"""The folder beside an output where its job works, resumes from, and commits (docs/format.md)."""

from __future__ import annotations

import json
import re
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace

from tilerank.errors import (
    DiskSpaceError,
    FormatError,
    OutputBusyError,
    OutputExistsError,
    SupersededError,
)
from tilerank.storage.commit import locking
from tilerank.storage.commit.activity import CANCEL, STATUS
from tilerank.storage.commit.checkpoints import saved_shares
from tilerank.storage.commit.destination import workspace_path
from tilerank.storage.commit.journal import CHUNKS, RECEIPTS, recorded_chunks
from tilerank.storage.commit.locking import FileLock, Lease
from tilerank.storage.commit.publishing import publisher
from tilerank.storage.fs import posix
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.paths import Place, StorageOptions, folder_at, locate
from tilerank.storage.fs.remote.url import Url
from tilerank.units import MiB, format_size

_VERSION = 2
_RECORD, _LOCK = "job.json", "lock"
_RUN = re.compile(r"tilerank-run-[0-9a-f]{32}")


@dataclass(frozen=True)
class Record:
    """The contents of job.json, which describes an unfinished output."""

    fingerprint: str | None
    """The digest of the expression and its inputs, or None if an input has no identity."""
    shape: list[int]
    dtype: str
    scratch: str | None = None
    run: str = ""
    """The folder of this attempt. A fresh name keeps out tasks of a superseded one."""
    total: int = 0
    """The chunks and parts of all the stages, once the last is planned."""
    ready: list[int] | None = None
    """The signature of the finished result, once it is being published."""
    format: int = _VERSION


class Workspace:
    def __init__(self, destination: Place, options: StorageOptions = None) -> None:
        """`options` are the storage options for a scratch folder that is a URL."""
        self.destination, self.options = destination, options
        self.root = folder_at(workspace_path(destination))
        self.record = self._read_record()

    def _read_record(self) -> Record | None:
        try:
            fields = json.loads(self.root.get(_RECORD) or b"")
            version = fields["format"]
            if version == 1:  # It is read only to be cleared away: no fingerprint is the same.
                del fields["chunks"], fields["result"]
            record = Record(**fields) if version in (1, _VERSION) else None
        except (ValueError, KeyError, TypeError):
            return None
        if record is None:
            raise FormatError(
                f"{self.root} holds unfinished work of format version {version!r}, which this "
                "release cannot resume. Upgrade tilerank, or delete that folder."
            )
        return record if _RUN.fullmatch(str(record.run)) else None  # That folder gets removed.

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. On leaving, a workspace with nothing to resume is removed."""
        ours = (_RECORD, _LOCK, STATUS, CANCEL, ".DS_Store")
        if not all(name in ours or _RUN.fullmatch(name) for name in self.root.names()):
            raise OutputExistsError(
                f"{self.root} holds files that tilerank did not write, and the job needs that "
                "name. Move it, or choose another output path."
            )
        place = self.root.path / _LOCK
        self._lock = Lease(place) if isinstance(place, Url) else FileLock(place)
        if not self._lock.acquire():
            raise OutputBusyError(
                f"Another job is writing {self.destination}. Wait for it, stop it with "
                "`tilerank cancel`, or choose another output path."
            )
        try:
            self.record = self._read_record()
            self.root.create()
            yield
        finally:
            with suppress(OSError, SupersededError):
                if self.record is None:
                    self.discard()
            self._lock.release(tidy=self.record is None)

    def renew(self) -> None:
        """Keep the lock, or raise if it is lost. Every change to the workspace begins with this."""
        asked = time.time()
        if not self._lock.renew():
            raise SupersededError(
                f"This job has lost its hold on {self.destination}: it was silent for so long that "
                "another took over, or its work was removed. See `tilerank status`, and run the "
                "same command again if nothing is writing it."
            )
        self._renewed = asked

    def holds(self, record: Record) -> bool:
        """Whether the work here belongs to the same job."""
        found = self.record and self.record.fingerprint
        return found is not None and found == record.fingerprint

    def begin(self, record: Record) -> None:
        """Record the job, keeping what an earlier run of the same job has finished."""
        if not self.holds(record):
            self.discard()
        if self.record is None:
            self._save(replace(record, run=f"tilerank-run-{uuid.uuid4().hex}"))
        elif self.record.scratch != record.scratch:
            if self.record.scratch:
                self._scratch(self.record).remove()
            self._save(replace(self.record, scratch=record.scratch))
        assert self.record is not None
        self._scratch(self.record).create()

    def folder(self, name: str, is_result: bool = False) -> LocalFolder | Url:
        """Return the folder for one of the job's outputs.

        Only the result must be beside the output.
        """
        assert self.record is not None
        return (self._run(self.record) if is_result else self._scratch(self.record)) / name

    def folders(self) -> list[LocalFolder | Url]:
        """List the folders of all the outputs that have been begun."""
        assert self.record is not None
        parents = {self._run(self.record), self._scratch(self.record)}
        return [parent / name for parent in parents for name in parent.names()]

    def expect(self, total: int) -> None:
        assert self.record is not None
        if total != self.record.total:
            self._save(replace(self.record, total=total))

    def progress(self) -> int:
        """Count the chunks and parts that are recorded as finished."""
        return sum(len({entry[:2] for entry in recorded_chunks(f)}) for f in self.folders())

    def checkpoints(self) -> list[float]:
        """Return the share of the work that is saved, for each tile that has a checkpoint."""
        return sorted(share for f in self.folders() for share in saved_shares(f).values())

    def commit(self, result: Place, check: Callable[[], None]) -> None:
        """Publish, leaving only the record to discard. `check` raises if the job should stop."""
        assert self.record is not None
        mover = publisher(self.destination)
        self._save(replace(self.record, ready=mover.signature(result)))

        def may_go_on() -> None:
            check()
            if abs(time.time() - self._renewed) > 2 * locking.BEAT:  # It was stalled, or asleep.
                self.renew()

        mover.publish(result, self._run(self.record).path / "replaced", may_go_on)
        self._clear()

    def is_published(self) -> bool:
        """Whether the last run put its result in place and was killed before it had tidied up."""
        ready = self.record.ready if self.record else None
        return ready is not None and publisher(self.destination).is_done(ready)

    def discard(self) -> None:
        """Remove all work. The record goes last, as it alone leads to the scratch folder."""
        self._clear()
        self.root.delete([_RECORD])
        self.record = None

    def _clear(self) -> None:
        self.renew()
        if self.record is not None:
            self._scratch(self.record).remove()
        for name in filter(_RUN.fullmatch, self.root.names()):
            (self.root / name).remove()

    def _save(self, record: Record) -> None:
        self.renew()
        self.root.put([(_RECORD, [json.dumps(asdict(record), indent=2).encode()])])
        self.record = record

    def _run(self, record: Record) -> LocalFolder | Url:
        return self.root / record.run

    def _scratch(self, record: Record) -> LocalFolder | Url:
        if not record.scratch:
            return self._run(record)
        inherited = self.root.access.options if isinstance(self.root, Url) else None
        return folder_at(locate(record.scratch, self.options or inherited) / record.run)


def prepare_journal(folder: LocalFolder | Url) -> None:
    for each in (folder, folder / CHUNKS, folder / RECEIPTS):
        each.create()
    if isinstance(folder, Url):  # So that a worker can tell whether it sees the place.
        folder.put([("begun", [b""])])


def check_space(sizes: Mapping[Place, int]) -> None:
    """Refuse if the folders, when grown to these sizes, would not fit their file systems."""
    needed: Counter[int] = Counter()
    for path, size in sizes.items():
        if isinstance(path, Url):
            continue
        nearest = next(p for p in (path, *path.parents) if p.exists())
        device = nearest.stat().st_dev
        needed[device] += max(0, size - (posix.size_on_disk(path) if nearest == path else 0))
        total, free = needed[device] + MiB, shutil.disk_usage(nearest).free
        if total > free:
            place = next(p for p in path.parents if "tilerank-" not in p.name)
            raise DiskSpaceError(
                f"The job needs at least {format_size(total)} of disk space in {place}, which has "
                f"{format_size(free)} free. Free some space, or put the output or scratch= "
                "(--scratch) on another disk."
            )
