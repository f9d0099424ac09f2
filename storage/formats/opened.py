"""What opening a path gives."""

from dataclasses import dataclass

from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View, Window


@dataclass(frozen=True)
class Opened:
    window: Window
    ndim: int
    format: str
    chunks: tuple[int, ...] | None = None


def oriented(source: Source, column_major: bool) -> Window:
    return View.of(source).T if column_major else View.of(source)
