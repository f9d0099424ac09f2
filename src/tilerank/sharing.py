"""A loop shared among threads, for work that is over before a task graph would have started."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")

_helpers = ThreadPoolExecutor(256, thread_name_prefix="tilerank-share")  # Started on demand.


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

    helpers = [
        _helpers.submit(copy_context().run, work) for _ in range(min(threads, len(items)) - 1)
    ]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
