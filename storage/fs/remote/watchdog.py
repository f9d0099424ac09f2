"""An event loop for the stores' clients, which ends a request when no byte of it moves.

The clients' own timeouts cannot do that. They all rest on aiohttp, which either limits a request's
whole duration, or starts its clock only once the request has been sent. The first cuts off a slow
transfer, and the second never ends an upload that the server has stopped reading.
"""

from __future__ import annotations

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partialmethod
from typing import Any

from tilerank.units import KiB

_TICK = 0.1
_current: ContextVar[_Watch] = ContextVar("tilerank_watch")  # The client's tasks inherit it.


@dataclass(eq=False)
class _Watch:
    """The traffic of one request, which is cut off when it has been silent for too long."""

    is_too_long: Callable[[float], bool]
    moved: float | None = None
    sockets: set[_Socket] = field(default_factory=set)
    calls: set[asyncio.Task[Any]] = field(default_factory=set)
    is_over: bool = False
    was_cut: bool = False

    def touch(self) -> None:
        """Note progress. The clock starts with the first, and so not while a client sets up."""
        if self.moved is None:
            asyncio.get_running_loop().call_later(_TICK, self.check)
        self.moved = time.monotonic()

    def check(self) -> None:
        if self.is_over or self.moved is None:
            return
        loop = asyncio.get_running_loop()
        self.was_cut = self.was_cut or self.is_too_long(time.monotonic() - self.moved)
        if self.was_cut:
            for connection in self.sockets:
                with suppress(OSError):
                    if connection.watch is self:
                        connection.shutdown(socket.SHUT_RDWR)
            for call in self.calls:  # It may be connecting, retrying, or waiting in vain.
                loop.call_later(3 * _TICK, call.cancel)
        loop.call_later(_TICK, self.check)


@contextmanager
def watched(is_too_long: Callable[[float], bool]) -> Iterator[None]:
    """Raise `TimeoutError` once `is_too_long(seconds)` holds for a silence of the requests within.

    That overrides what the client made of the cut, which may be absence, None or a short answer.
    """
    token = _current.set(watch := _Watch(is_too_long))
    try:
        yield
    except Exception:
        if not watch.was_cut:
            raise
    finally:
        watch.is_over = True
        watch.sockets = set()
        _current.reset(token)
    if watch.was_cut:
        raise TimeoutError("the server does not answer")


class _Socket(socket.socket):
    """A socket that reports its traffic to the watch of the request that last wrote to it."""

    watch: _Watch | None = None

    def _transfer(self, name: str, *arguments: Any) -> Any:
        # Outside a task, the context is that of whichever request opened the connection.
        if name.startswith("send") and asyncio.current_task() and (watch := _current.get(None)):
            watch.sockets.add(self)
            self.watch = watch
        result = getattr(super(), name)(*arguments)
        if self.watch:
            self.watch.touch()
        return result

    send: Any = partialmethod(_transfer, "send")
    sendmsg: Any = partialmethod(_transfer, "sendmsg")
    recv: Any = partialmethod(_transfer, "recv")
    recv_into: Any = partialmethod(_transfer, "recv_into")


class _Loop(asyncio.SelectorEventLoop):
    def create_task(self, *arguments: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(*arguments, **options)
        if (watch := _current.get(None)) and not asyncio.current_task(self):
            watch.calls.add(task)
            task.add_done_callback(watch.calls.discard)
        return task

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        if watch := _current.get(None):
            watch.touch()
        await super().sock_connect(sock, address)

    async def create_connection(self, *arguments: Any, **options: Any) -> Any:
        if plain := options.get("sock"):
            options["sock"] = connection = _Socket(fileno=plain.detach())
            connection.setblocking(False)
            with suppress(AttributeError, OSError):  # Data that waits in the kernel moves unseen.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 256 * KiB)
        return await super().create_connection(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return event_loop, ()

    def __repr__(self) -> str:
        return f"tilerank's event loop {id(self)}"  # It is part of fsspec's cache key.


def event_loop() -> asyncio.AbstractEventLoop:
    """Return this process's loop, which runs in a thread of its own."""
    return _started(os.getpid())


@cache
def _started(pid: int) -> _Loop:
    loop = _Loop()
    threading.Thread(target=loop.run_forever, name="tilerank-requests", daemon=True).start()
    return loop
