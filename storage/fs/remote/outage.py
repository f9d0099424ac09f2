"""How long the requests to one store wait for it, so that an outage costs one deadline in all."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from tilerank.storage.fs import retry
from tilerank.storage.fs.remote.clients import is_transient

Result = TypeVar("Result")

SILENCE = 15.0
"""Seconds without a byte in either direction, after which an attempt has failed."""
COPY_FACTOR = 8
"""A copy inside the store may be silent this many times as long."""
_WARNING_INTERVAL = 300.0


@dataclass
class Outages:
    """What this process knows of one store's failures.

    Once a request has been given up, the others and the clean-up get one brief attempt each. That
    lasts until the store serves that kind of request again, or is left alone for a deadline.
    """

    store: str
    given_up: dict[bool, float] = field(default_factory=dict)
    """When a write (True) and a read (False) last failed for good."""
    warned: float = -math.inf
    mutex: threading.Lock = field(default_factory=threading.Lock)

    def request(self, action: str, call: Callable[[], Result], silence: float) -> Result:
        """Run `call` with a limit on its silence, and retry the errors that may pass."""
        from tilerank.storage.fs.remote.watchdog import watched  # Local jobs need no asyncio.

        is_write, failures = action in ("write", "copy", "remove"), []

        def is_too_long(seconds: float) -> bool:
            self._warn(seconds)
            if self._is_down():
                return seconds > silence / 8
            return seconds > silence * (COPY_FACTOR if action == "copy" else 1)

        def attempt() -> Result:

            with watched(is_too_long):
                return call()

        def is_worth_repeating(error: Exception) -> bool:
            if not is_transient(error) or self._is_down():
                return False
            failures.append(time.monotonic())
            self._warn(failures[-1] - failures[0])
            return True

        try:
            result = retry.retried(attempt, is_worth_repeating)
        except Exception as error:
            if is_transient(error):
                self.given_up[is_write] = time.monotonic()
            else:  # Absence and refusal are answers too.
                self.given_up.pop(is_write, None)
            raise
        self.given_up.pop(is_write, None)
        return result

    def _is_down(self) -> bool:
        latest = max(self.given_up.copy().values(), default=-math.inf)
        return time.monotonic() - latest < retry.DEADLINE

    def _warn(self, waited: float) -> None:
        with self.mutex:
            if waited < SILENCE / 3 or time.monotonic() - self.warned < _WARNING_INTERVAL:
                return
            self.warned = time.monotonic()
        logging.getLogger("tilerank").warning(
            f"Waiting for {self.store}, which is silent or failing. If that lasts, the command "
            "ends with an error and can be run again."
        )


_known: dict[tuple[str, str], Outages] = {}


def outages_of(store: str, account: str) -> Outages:
    """Return the record that all threads share."""
    return _known.setdefault((store, account), Outages(store))
