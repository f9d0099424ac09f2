"""Which executor a call runs on."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakSet

from tilerank.cluster.executor import Executor
from tilerank.cluster.local import LocalExecutor

if TYPE_CHECKING:
    from distributed import Client

_deferred: ContextVar[Callable[[], Client] | None] = ContextVar("tilerank_cluster", default=None)
_inherited: WeakSet[Client] = WeakSet()


def _disown_clients() -> None:
    """A forked child lacks the threads of its parent's clients, which would never answer it."""
    _deferred.set(None)
    _inherited.update(
        getattr(sys.modules.get("distributed.client"), "_global_clients", {}).values()
    )


os.register_at_fork(after_in_child=_disown_clients)


@contextmanager
def on_demand(start: Callable[[], Client]) -> Iterator[None]:
    """Within this context, the first job that is not refused starts the client that all use."""
    with ExitStack() as stack:
        token = _deferred.set(cache(lambda: stack.enter_context(start())))
        stack.callback(_deferred.reset, token)
        yield


def active_client() -> Client | None:
    """The active `distributed.Client`, whoever made it."""
    if start := _deferred.get():
        return start()
    if "distributed" not in sys.modules:  # Then there is no client, and no need to import it.
        return None
    from distributed import default_client, get_worker

    with suppress(ValueError):
        get_worker()  # Inside a task, waiting for other tasks could wait for ever.
        return None
    try:
        client: Client = default_client()
    except ValueError:
        return None
    if client in _inherited:
        return None
    # One that failed to connect stays the default for as long as a traceback holds it.
    has_connected = client.status == "running" or getattr(client, "_scheduler_identity", True)
    return client if has_connected and client.status != "closed" else None


def active_executor() -> Executor:
    if (client := active_client()) is None:
        return LocalExecutor()
    from tilerank.cluster.remote.executor import ClientExecutor

    return ClientExecutor(client)
