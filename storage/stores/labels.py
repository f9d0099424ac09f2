"""The names of a stored matrix's rows and columns, in pages of JSON (docs/format.md)."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from tempfile import SpooledTemporaryFile

from tilerank.storage.core.node import Node, View
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.folder import Folder
from tilerank.storage.stores.manifest import damaged
from tilerank.units import MiB

AXES = "rows", "columns"
PAGE = r"tilerank\.(rows|columns)\.\d+\.json"
_PAGING = 20 * MiB
"""The memory for one page being read and one being written, each as text and as a list."""

Pages = Mapping[str, Sequence[str]]
"""For each axis that has labels, the SHA-256 of each page."""


def labels_of(window: View[Node], axis: int) -> Iterator[str] | None:
    """Return a lazy iterator over a window's labels along an axis, or None if it has none."""
    span, found = window.spans[axis], window.base.labels(axis ^ window.transposed)
    if found is None or not span:
        return None
    if span.step > 0:
        return islice(found, span.start, span[-1] + 1, span.step)
    return _reversed(islice(found, span[-1], span.start + 1, -span.step))


def label_memory(window: View[Node], axis: int) -> int:
    """The bytes that it takes to read the labels of an axis, and to write them a page at a time."""
    if labels_of(window, axis) is None:
        return 0
    return window.base.label_memory(axis ^ window.transposed) + _PAGING


def _reversed(labels: Iterable[str]) -> Iterator[str]:
    """Yield labels in reverse, by way of a temporary file if they are many."""
    with storage_errors("spool labels"), SpooledTemporaryFile(2 * MiB) as file:
        ends = [0, *accumulate(map(file.write, _paged(labels)))]
        for end, start in pairwise(reversed(ends)):
            file.seek(start)
            yield from reversed(json.loads(file.read(end - start)))


def write_labels(folder: Folder, axes: Sequence[Iterable[str] | None]) -> Pages:
    pages: dict[str, list[str]] = {}
    for axis, labels in zip(AXES, axes, strict=False):
        for number, page in enumerate(_paged(labels or ())):
            folder.put([(page_name(axis, number), [page])])
            pages.setdefault(axis, []).append(hashlib.sha256(page).hexdigest())
    return pages


def read_labels(folder: Folder, pages: Pages, axis: str) -> Iterator[str]:
    for number, digest in enumerate(pages.get(axis, ())):
        page = folder.get(name := page_name(axis, number))
        if page is None or hashlib.sha256(page).hexdigest() != digest:
            raise damaged(folder, f"{name} is missing or does not match its checksum")
        yield from json.loads(page)


def page_name(axis: str, number: int) -> str:
    return f"tilerank.{axis}.{number}.json"


def page_names(pages: Pages) -> list[str]:
    return [page_name(axis, number) for axis in pages for number in range(len(pages[axis]))]


def _paged(labels: Iterable[str]) -> Iterator[bytes]:
    page, size = [], 0
    for label in labels:
        page.append(label)
        if (size := size + len(label) + 16) >= MiB:
            yield json.dumps(page).encode()
            page, size = [], 0
    if page:
        yield json.dumps(page).encode()
