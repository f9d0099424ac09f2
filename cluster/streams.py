"""Standard streams that may be closed, full or without a reader, which must never stop work."""

import io
import os
import sys
import warnings
from contextlib import suppress
from typing import Any

_UNUSABLE = (OSError, ValueError, AttributeError)
"""What a stream raises if it is broken, closed or None."""


class Forgiving(io.TextIOBase):
    """Passes text on to a stream at once, and drops what the stream does not take."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.failure: Exception | None = None

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self.stream, "encoding", None) or "utf-8"

    def fileno(self) -> int:
        return int(self.stream.fileno()) if self.stream else super().fileno()

    def isatty(self) -> bool:
        with suppress(*_UNUSABLE):
            return bool(self.stream.isatty())
        return False

    def write(self, text: str) -> int:
        stream = self.stream
        kept = "surrogateescape" if getattr(stream, "errors", "") == "surrogateescape" else None
        encoded = text.encode(self.encoding, kept or "backslashreplace")
        try:
            if stream in (sys.__stdout__, sys.__stderr__):
                # Text that was left in its buffer would fail again at exit, with status 120.
                stream.flush()
                with open(stream.fileno(), "wb", closefd=False) as file:
                    file.write(encoded)
            else:
                stream.write(text)
                stream.flush()
        except _UNUSABLE as error:
            self.failure = error
        return len(text)


def in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def notices() -> Forgiving:
    """Standard error, except in a notebook, which shows that in the colour of failures."""
    return Forgiving(sys.stdout if in_notebook() else sys.stderr)


def say(message: str) -> None:
    """Write a line of notice, if it can be written."""
    notices().write(f"{message}\n")


def warn(message: str, stacklevel: int = 1) -> None:
    """Warn like `warnings.warn`, but do not raise if `sys.stderr` is closed."""
    with suppress(ValueError):
        warnings.warn(message, stacklevel=stacklevel + 1)


def occupy_closed_descriptors() -> None:
    """Put the null device on 0, 1 and 2 if they are closed, so that no data file gets messages."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
