"""The folder beside an output where its job works, resumes from, and commits (docs/format.md)."""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from tilerank.errors import (
    DiskSpaceError,
    FormatError,
    OutputBusyError,
    OutputExistsError,
    storage_errors,
)
from tilerank.storage import posix
from tilerank.storage.destination import Destination, workspace_path
from tilerank.storage.folder import LocalFolder
from tilerank.storage.journal import CHUNKS, RECEIPTS, recorded_chunks
from tilerank.units import MiB, format_size

_VERSION = 1
_RECORD, _LOCK = "job.json", "lock"
_RUN = re.compile(r"tilerank-run-[0-9a-f]{32}")


@dataclass(frozen=True)
class Record:
    """What an unfinished output is to become."""

    fingerprint: str | None
    """Of the expression and its inputs; None if an input has no identity."""
    shape: list[int]
    dtype: str
    scratch: str | None = None
    run: str = ""
    """The folder of this attempt. A fresh name keeps out tasks of a superseded one."""
    chunks: dict[str, int] = field(default_factory=dict)
    """How many chunks or parts each output has when finished, in the order of the stages."""
    result: str | None = None
    """The output that will be published, once its stage is planned."""
    ready: list[int] | None = None
    """The inode and modification time of the finished result, once it is being published."""
    format: int = _VERSION


class Workspace:
    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self.root = LocalFolder(workspace_path(destination))
        self.record = self._read_record()

    def _read_record(self) -> Record | None:
        try:
            fields = json.loads(self.root.get(_RECORD) or b"")
            version = fields["format"]
            record = Record(**fields) if version == _VERSION else None
        except (ValueError, KeyError, TypeError):
            return None
        if record is None:
            raise FormatError(
                f"{self.root} holds unfinished work of format version {version!r}, which this "
                "release cannot resume. Upgrade tilerank, or delete that folder."
            )
        # These names become paths that are removed.
        safe = _RUN.fullmatch(str(record.run)) and all(map(str.isalnum, record.chunks))
        return record if safe else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. On leaving, a workspace with nothing to resume is removed."""
        names = self.root.names()
        if not all(name in (_RECORD, _LOCK, ".DS_Store") or _RUN.fullmatch(name) for name in names):
            raise OutputExistsError(
                f"{self.root} holds files that tilerank did not write, and the job needs that "
                "name. Move it, or choose another output path."
            )
        with storage_errors(f"create {self.root}"):
            descriptor = posix.lock(self.root.path / _LOCK)
        if descriptor is None:
            raise OutputBusyError(
                f"Another job is writing {self.destination}. Wait for it, stop it, or choose "
                "another output path."
            )
        try:
            self.record = self._read_record()
            self.root.create()
            yield
        finally:
            with suppress(OSError):
                if self.record is None:
                    self.discard()
                    (self.root.path / _LOCK).unlink()
                    self.root.path.rmdir()
            os.close(descriptor)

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
            self._save(replace(self.record, scratch=record.scratch, chunks={}))

    def declare(self, chunks: Mapping[str, int], result: str | None) -> bool:
        """Make folders for the outputs planned so far. Returns whether any of an earlier run's
        had to go, which happens where the two plans part."""
        assert self.record is not None
        record = self.record
        parted = any(old != new for old, new in zip(record.chunks, chunks, strict=False))
        if parted or len(chunks) > len(record.chunks):
            self._save(record := replace(record, chunks=dict(chunks), result=result))
        wanted = [self.folder(name) for name in record.chunks]
        for parent in {self._run(record), self._scratch(record)}:
            parent.create()
            for stale in {parent / name for name in parent.names()}.difference(wanted):
                stale.remove()
        for name in chunks:
            prepare_journal(self.folder(name))
        return parted

    def folder(self, name: str) -> LocalFolder:
        """Where one of the job's outputs is written. Only the result must be beside the output."""
        assert self.record is not None
        is_result = name == self.record.result
        return (self._run(self.record) if is_result else self._scratch(self.record)) / name

    def progress(self) -> tuple[int, int]:
        """Chunks recorded as finished, and chunks in all."""
        assert self.record is not None
        done = sum(len(recorded_chunks(self.folder(name))) for name in self.record.chunks)
        return done, sum(self.record.chunks.values())

    def commit(self, result: Path, destination: Destination) -> None:
        assert self.record is not None
        self._save(replace(self.record, ready=_signature(result)))
        destination.publish(result, self._run(self.record).path / "replaced")
        self.discard()

    def is_published(self) -> bool:
        """Whether the last run put its result in place and was killed before it had tidied up."""
        ready = self.record and self.record.ready
        return ready is not None and ready == _signature(self.destination)

    def discard(self) -> None:
        """Remove all work. The record goes last, as it alone leads to the scratch folder."""
        if self.record is not None:
            self._scratch(self.record).remove()
        for name in filter(_RUN.fullmatch, self.root.names()):
            (self.root / name).remove()
        (self.root.path / _RECORD).unlink(missing_ok=True)
        self.record = None

    def _save(self, record: Record) -> None:
        self.root.put([(_RECORD, [json.dumps(asdict(record), indent=2).encode()])])
        self.record = record

    def _run(self, record: Record) -> LocalFolder:
        return self.root / record.run

    def _scratch(self, record: Record) -> LocalFolder:
        return (
            LocalFolder(Path(record.scratch, record.run)) if record.scratch else self._run(record)
        )


def prepare_journal(folder: LocalFolder) -> None:
    (folder / CHUNKS).create()
    (folder / RECEIPTS).create()


def check_space(sizes: Mapping[Path, int]) -> None:
    """Refuse if the folders, when grown to these sizes, would not fit their file systems."""
    needed: Counter[int] = Counter()
    for path, size in sizes.items():
        device = path.stat().st_dev
        needed[device] += max(0, size - posix.size_on_disk(path))
        total, free = needed[device] + MiB, shutil.disk_usage(path).free
        if total > free:
            place = next(p for p in path.parents if "tilerank-" not in p.name)
            raise DiskSpaceError(
                f"The job needs at least {format_size(total)} of disk space in {place}, which has "
                f"{format_size(free)} free. Free some space, or put the output or scratch= "
                "(--scratch) on another disk."
            )


def _signature(path: Path) -> list[int] | None:
    """What a rename leaves unchanged."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return [status.st_ino, status.st_mtime_ns]
    return None
