"""Progress with rate and time left: a bar in a terminal or notebook, whole lines in a log."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm

from tilerank.cluster.streams import in_notebook, notices, occupy_closed_descriptors, say

_UNASKED_DELAY = 2.0
_LOG_INTERVAL = 10.0
_LINE = "{desc}: {percentage:3.0f}%  {rate_noinv_fmt}, {elapsed} elapsed, {remaining} left"
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {elapsed} elapsed, {remaining} left"

os.register_at_fork(after_in_child=lambda: tqdm.set_lock(threading.RLock()))


class Progress:
    """`show` is True for always, False for never, and None for stages that take a while."""

    def __init__(self, show: bool | None) -> None:
        self.show = show
        occupy_closed_descriptors()  # Every job makes one of these before it writes a file.

    @property
    def brief(self) -> "Progress":
        """A display that shows only long stages, for steps that are many or mostly short."""
        return Progress(None if self.show else self.show)

    def say(self, message: str) -> None:
        if self.show is not False:
            say(message)

    @contextmanager
    def stage(
        self, name: str, total: float, done: float, unit: str
    ) -> Iterator[Callable[[float], None]]:
        """Yields a function that any thread may call with further work done."""
        if self.show is False or done >= total:
            yield lambda amount: None
            return
        style = {"desc": name, "total": total, "initial": done, "unit": unit, "unit_scale": True}
        meter = _meter(style, 0.0 if self.show else _UNASKED_DELAY)
        lock = threading.Lock()

        def advance(amount: float) -> None:
            with lock:
                meter.update(min(amount, total - meter.n))

        try:
            yield advance
            advance(total)
            meter.n = total  # A notebook's bar turns red if rounding leaves it short.
        finally:
            meter.close()


def _meter(style: dict[str, Any], delay: float) -> Any:
    stream = notices()
    if not in_notebook() and not stream.isatty():
        return _Log(style, delay)
    kind: Any = tqdm
    if in_notebook() and find_spec("ipywidgets"):
        kind = import_module("tqdm.notebook").tqdm
    return kind(
        **style,
        file=stream,
        bar_format=_BAR,
        delay=delay,
        smoothing=0,
        miniters=0,
        dynamic_ncols=not in_notebook(),
    )


class _Log:
    """Print plain lines of progress at the start, at growing intervals, and at the end."""

    def __init__(self, style: dict[str, Any], delay: float) -> None:
        self.style, self.n = style, style["initial"]
        self.start, self.due = time.monotonic(), delay
        self.printed: float | None = None
        self.update(0)

    def update(self, amount: float) -> None:
        self.n += amount
        elapsed = time.monotonic() - self.start
        if elapsed >= self.due:
            self.due = elapsed + min(max(1.0, elapsed), max(_LOG_INTERVAL, elapsed / 20))
            self._print()

    def close(self) -> None:
        if self.printed not in (None, self.n):
            self._print()

    def _print(self) -> None:
        self.printed, elapsed = self.n, time.monotonic() - self.start
        line = tqdm.format_meter(
            self.n, elapsed=elapsed, prefix=self.style["desc"], bar_format=_LINE, **self.style
        )
        say(line)
