"""Beside a job that writes: renew its lock, publish its progress, and hear a request to stop."""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace

from tilerank.errors import JobCancelledError, StorageError, SupersededError, TilerankError
from tilerank.pipelines.engine.runner import Runner
from tilerank.storage.commit import locking
from tilerank.storage.commit.activity import CANCEL, STATUS, Activity
from tilerank.storage.commit.lock_owner import this_process
from tilerank.storage.commit.workspace import Workspace

on_acceptance: ContextVar[Callable[[], None] | None] = ContextVar("tilerank_detached", default=None)
"""Set for a job that nobody watches. It is called once `status` can see the job."""


@contextmanager
def supervised(workspace: Workspace, runner: Runner) -> Iterator[None]:
    """The runner raises at its next step once the job is cancelled or superseded."""
    root, over, accepted = workspace.root, threading.Event(), on_acceptance.get()
    activity = Activity(uuid.uuid4().hex, this_process())

    def current() -> Activity:
        doing, fraction, left = runner.tracker.position()
        return replace(
            activity, doing=doing, fraction=fraction, seconds_left=left, dashboard=runner.dashboard
        )

    def beat() -> None:
        while not over.wait(locking.BEAT):
            try:
                workspace.renew()
                current().write(root)
                if activity.is_asked_to_stop(root):
                    runner.stop = JobCancelledError(
                        f"The job that writes {workspace.destination} was cancelled. Run the same "
                        "command again to resume."
                    )
            except SupersededError as error:
                runner.stop = error
                return
            except StorageError:
                continue  # If it lasts, the tasks will say so.

    current().write(root)
    thread = threading.Thread(target=beat, name="tilerank-status", daemon=True)
    thread.start()
    ending = None
    try:
        if accepted:
            accepted()
        yield
    except BaseException as error:
        if accepted or workspace.record:  # Otherwise the caller has seen it, and nothing is left.
            ending = _ending(current(), error)
        raise
    finally:
        over.set()
        thread.join()
        with suppress(TilerankError):
            workspace.renew()
            if ending:
                ending.write(root)
            root.delete([CANCEL] if ending else [CANCEL, STATUS])


def _ending(activity: Activity, error: BaseException) -> Activity:
    if isinstance(error, JobCancelledError | KeyboardInterrupt):
        return replace(activity, state="cancelled")
    cause = str(error) if isinstance(error, TilerankError) else f"{type(error).__name__}: {error}"
    return replace(activity, state="failed", cause=cause)
