"""A loop shared among threads, for work that is over before a task graph would have started."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")

_helpers: ThreadPoolExecutor


def _renew_helpers() -> None:
    """Its threads start on demand. A forked child has none of its parent's."""
    global _helpers
    _helpers = ThreadPoolExecutor(256, thread_name_prefix="tilerank-share")


_renew_helpers()
os.register_at_fork(after_in_child=_renew_helpers)


def share(function: Callable[[Item], object], items: Sequence[Item], threads: int) -> None:
    """The caller takes items too, so nothing waits for a helper that is slow to wake."""
    waiting = list(reversed(items))

    def work() -> None:
        try:
            while True:
                try:
                    item = waiting.pop()
                except IndexError:
                    return
                function(item)
        finally:
            waiting.clear()

    helpers = []
    try:
        for _ in range(min(threads, len(items)) - 1):
            helpers.append(_helpers.submit(copy_context().run, work))
        work()
    finally:
        waiting.clear()  # For when a thread could not start.
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)  # No helper may outlive the call, even if another has failed.
        for helper in started:
            helper.result()
