"""Requests to a cluster whose failure or delay must never hold up a job."""

from asyncio import run_coroutine_threadsafe
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from distributed import Client


def in_background(
    client: Client, request: Callable[[], Awaitable[Any]], seconds: float = 0
) -> Future[Any]:
    """Run the request on the client's own loop, and wait for it for at most `seconds`.

    If it fails, as when a worker is leaving, its result is None.
    """

    async def forgiven() -> Any:
        with suppress(Exception):
            return await request()

    if client.status != "running":
        return Future()
    loop: Any = client.loop
    wait([outcome := run_coroutine_threadsafe(forgiven(), loop.asyncio_loop)], seconds)
    return outcome
