"""A job that writes: it takes up what an earlier run left, and commits whole or not at all."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tilerank.cluster.progress import Progress
from tilerank.errors import DoesNotFitError, InputChangedError, RefusedError, StorageError
from tilerank.pipelines.engine.expression import digest, fingerprint, sources
from tilerank.pipelines.engine.job import REMARKS, REPLANNED, JobContext, check_unchanged
from tilerank.pipelines.engine.scratch import Scratch
from tilerank.pipelines.engine.supervision import supervised
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record, Workspace
from tilerank.storage.core.node import Node, View, nodes
from tilerank.storage.core.read_log import logged_reads, source_number
from tilerank.storage.core.source import Source
from tilerank.storage.formats.opening import checksummed
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place


def commit(
    job: JobContext,
    destination: Destination,
    overwrite: bool,
    asked: Record,
    prepare: Callable[[], Callable[[], Place]],
) -> bool:
    """Put a result at the destination.

    `prepare` plans the job, which may wait for workers, and returns what makes the result. The
    fingerprint of `asked` covers the options that affect the result. Returns False if an earlier
    run of the same job had only its tidying up left to do.
    """
    workspace = job.workspace = Workspace(destination.path, job.options.storage_options)
    with storage_errors(f"write {destination.path}"), workspace.locked():
        if not workspace.is_published():
            if workspace.record and workspace.record.ready:
                destination.clear_half_published()
            destination.check_replaceable(overwrite)
        with supervised(workspace, job.runner), job.runner.running(str(destination.path), True):
            ran = _commit(job, workspace, destination, overwrite, asked, prepare())
        workspace.discard()  # Until now, `status` tells from the record that the job is done.
    return ran


def _commit(
    job: JobContext,
    workspace: Workspace,
    destination: Destination,
    overwrite: bool,
    asked: Record,
    produce: Callable[[], Place],
) -> bool:
    options, runner = job.options, job.runner
    identities = {source: source.identity() for source in sources(*job.inputs)}
    names: dict[Node, str | None] = dict(identities.items())
    values = [fingerprint(expression, names) for expression in job.inputs]
    record = replace(
        asked,
        fingerprint=digest(values, asked, options.limits.tf32, options.strassen)
        if all(values)
        else None,
        scratch=str(options.scratch) if options.scratch else None,
    )
    if workspace.is_published():
        if workspace.holds(record):
            return False
        workspace.discard()
        destination.check_replaceable(overwrite)
    job.check_labels()
    for note in filter(None, (source.absent() for source in identities)):
        job.notes.append(note)
        Progress(bool(options.progress)).say(note)
    runner.can_resume = record.fingerprint is not None
    runner.logged = _to_log(identities) if runner.can_resume else {}
    _begin(job, workspace, record)
    earlier = set(workspace.folders()) - {remarks := workspace.folder(REMARKS, True)}
    job.scratch = Scratch(workspace.folder, names if record.fingerprint else None, earlier)
    for name in remarks.names():
        job.warn((remarks.get(name) or b"").decode(errors="replace"))
    try:
        result = produce()
        check_unchanged(identities)
    except BaseException as error:
        with suppress(StorageError):  # Which would hide the first failure.
            may_resume = runner.can_resume and not _hopeless(error)
            if not (may_resume and (workspace.progress() or workspace.checkpoints())):
                workspace.discard()
        raise
    runner.tracker.begin("publishing")
    runner.check()
    destination.check_replaceable(overwrite)
    workspace.commit(result, runner.check)
    return True


def _begin(job: JobContext, workspace: Workspace, record: Record) -> None:
    """Start or resume, and say why if earlier work is lost or this run's would be."""
    old = workspace.record
    if record.fingerprint is None:
        note = (
            "Starting afresh: a dask array, an in-memory Zarr array, a function of your own or a "
            "store that cannot be listed has no identity, so this job cannot resume. Save that "
            "operand first if it should."
        )
        job.notes.append(note)
        quietly = Progress(bool(job.options.progress)).say
        (logging.getLogger("tilerank").warning if old else quietly)(note)
    elif old and not (workspace.holds(record) and _reads_hold(job, workspace)):
        job.warn(
            "Starting again: the inputs or options changed since the unfinished run, or "
            "another release began it."
        )
        workspace.discard()
    elif old and old.scratch != record.scratch:
        job.warn(REPLANNED)
    workspace.begin(record)


def _reads_hold(job: JobContext, workspace: Workspace) -> bool:
    reads = logged_reads(workspace.folders())
    return reads is not None and job.runner.reads_hold(reads)


def _to_log(identities: Mapping[Source, str | None]) -> dict[Source, int]:
    """The inputs whose identity rests on the times of local files, with their numbers.

    One that is read through others, as a sparse matrix is, has those logged in its place.
    """
    own = (View.of(source) for source in identities if not (source.in_memory or source.is_hashed))
    leaves = (node for node in nodes(own) if isinstance(node, Source) and not node.children)
    return {
        source: source_number(identity)
        for source in leaves
        if any(isinstance(path, Path) for path in source.paths) and not checksummed(source)
        if (identity := identities.get(source) or source.identity())
    }


def _hopeless(error: BaseException) -> bool:
    """Mending these changes the inputs or the options, so no tile would be reused."""
    refused_values = isinstance(error, RefusedError) and isinstance(error, ValueError)
    return refused_values or isinstance(error, DoesNotFitError | InputChangedError)
