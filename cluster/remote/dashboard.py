"""The tilerank page of a scheduler's dashboard, which its existing web server serves.

Each driver leaves a snapshot of its job in the scheduler's metadata, and the page polls those.
"""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any
from urllib.parse import urljoin
from weakref import WeakKeyDictionary

from distributed import Client
from tornado.web import RequestHandler

from tilerank.cluster.executor import Snapshot
from tilerank.cluster.remote.background import in_background
from tilerank.errors import JobCancelledError

JOBS = "tilerank-jobs"
_INTERVAL = 0.5
_ENDED_JOBS, _WORKERS = 10, 64
"""The most that the page lists."""

_links: WeakKeyDictionary[Client, str | None] = WeakKeyDictionary()


def page_link(client: Client) -> str | None:
    """Add the page to the client's dashboard, and return its address, or None without one."""
    if client not in _links:
        with suppress(Exception):  # If the scheduler is gone, the job will say so.
            path = client.run_on_scheduler(_installer())
            _links[client] = path and _beside(client.dashboard_link, path)
    return _links.get(client)


def _beside(link: str, path: str) -> str:
    """Dask's link lacks the dashboard's prefix, unless the user has configured it."""
    address = urljoin(link, "tilerank")
    return address if address.endswith(path) else urljoin(link, path[1:])


@contextmanager
def shown(client: Client, snapshot: Callable[[], Snapshot], is_named: bool) -> Iterator[None]:
    """Keep the page up to date with a job. One without a name is left out if it ends at once."""
    key, start = [JOBS, uuid.uuid4().hex], time.monotonic()
    state, is_listed, turn = "running", False, asyncio.Lock()

    async def publish() -> None:
        nonlocal is_listed
        async with turn:
            if not is_listed:
                is_listed = True
                await client.run_on_scheduler(_installer())
            facts = {"state": state, "client": client.id, "seconds": time.monotonic() - start}
            await client.set_metadata(key, json.dumps(await asyncio.to_thread(snapshot) | facts))

    async def keep_publishing() -> None:
        while await asyncio.sleep(_INTERVAL, True) and state == "running":
            with suppress(OSError):  # The connection may come back.
                await publish()

    publishing = in_background(client, keep_publishing)
    try:
        yield
        state = "complete"
    except BaseException as error:
        is_cancelled = isinstance(error, JobCancelledError | KeyboardInterrupt)
        state = "cancelled" if is_cancelled else "failed"
        raise
    finally:
        publishing.cancel()
        if is_named or is_listed:
            in_background(client, publish, 2 * _INTERVAL)


def _installer() -> Callable[..., str | None]:
    """Make a function that adds the page, forgets old jobs, and returns the page's path.

    Without a dashboard it returns None. It is pickled by value, so the scheduler needs no tilerank.
    """
    html = files(__package__).joinpath("dashboard.html").read_text("utf-8")

    def tilerank_page(dask_scheduler: Any) -> str | None:
        def jobs() -> dict[str, Any]:
            listed = dask_scheduler.task_metadata.get(JOBS, {})
            found = {name: json.loads(text) for name, text in listed.items()}
            for job in found.values():
                if job["state"] == "running" and job["client"] not in dask_scheduler.clients:
                    job["state"] = "stopped"
            return found

        class Page(RequestHandler):
            def get(self) -> None:
                self.write(html)

        class State(RequestHandler):
            def get(self) -> None:
                workers: list[dict[str, Any]] = [
                    {"name": str(each.name), "memory": each.memory.process}
                    | {"limit": each.memory_limit, "tasks": len(each.processing)}
                    for each in dask_scheduler.workers.values()
                ]
                if (count := len(workers)) > _WORKERS:
                    workers = sorted(workers, key=lambda each: -each["memory"])[:_WORKERS]
                self.write({"jobs": [*jobs().values()], "workers": workers, "count": count})

        server = dask_scheduler.http_application
        if not (bokeh := next((a for a in server.applications if hasattr(a, "app_paths")), None)):
            return None
        path = f"{bokeh.prefix}/tilerank"
        if not server.settings.get(JOBS):
            server.settings[JOBS] = True
            server.add_handlers(".*$", [(path, Page), (f"{path}.json", State)])
            with suppress(Exception):  # Dask has no interface for its menu.
                status = bokeh._applications["/status"].application.handlers[0]
                status._func.args[1]["pages"].insert(1, "tilerank")
        ended = [name for name, job in jobs().items() if job["state"] != "running"]
        for name in ended[:-_ENDED_JOBS]:
            del dask_scheduler.task_metadata[JOBS][name]
        return path

    return tilerank_page
