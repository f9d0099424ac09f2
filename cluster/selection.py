"""Which executor a call runs on."""

import sys
from contextlib import suppress

from tilerank.cluster.budget import Limits, Resources
from tilerank.cluster.executor import Executor
from tilerank.cluster.local import LocalExecutor


def active_executor() -> Executor:
    """The active `distributed.Client`, whoever made it, or else local threads."""
    if "distributed" not in sys.modules:  # Then there is no client, and no need to import it.
        return LocalExecutor()
    from distributed import default_client, get_worker

    from tilerank.cluster.remote import ClientExecutor

    with suppress(ValueError):
        get_worker()  # Inside a task, waiting for other tasks could wait for ever.
        return LocalExecutor()
    try:
        return ClientExecutor(default_client())
    except ValueError:
        return LocalExecutor()


def resources_of(executor: Executor, limits: Limits) -> tuple[Resources, Resources]:
    """Of each worker, and of the calling process."""
    workers = executor.resources(limits)
    return workers, LocalExecutor().resources(Limits(workers.limit)) if workers.remote else workers
