"""Columns like 870, 2.150 and 11.700, whose points may group thousands."""

import numpy as np

from tilerank.buffers import Array
from tilerank.storage.formats.text.table import Table


class ThousandsDetector:
    """For each column, the ways in which its numbers have been written so far."""

    def __init__(self) -> None:
        self.columns, self.seen = np.empty(0, np.intp), np.zeros((5, 1), bool)

    def add(self, table: Table) -> None:
        plain, (starts, ends) = np.frombuffer(table.fields.data, np.uint8), table.bounds
        first = plain[starts := starts + (plain[starts] == ord("-"))]
        sizes, is_digit = ends - starts, (first >= ord("0")) & (first <= ord("9"))
        leads = is_digit & (first != ord("0"))
        whole = leads & (sizes <= 3) & ~_has(plain, ends - 2, ".") & ~_has(plain, ends - 1, ".")
        grouped = leads & (sizes >= 5) & (sizes <= 7) & _has(plain, ends - 4, ".")
        other = (is_digit | (first == ord("."))) & (sizes > 1) & ~whole & ~grouped
        ways = whole, whole & (sizes == 3), grouped, grouped & _has(plain, ends - 1, "0"), other
        self.columns = table.columns
        self.seen = self.seen | [way.reshape(-1, len(self.columns)).any(axis=0) for way in ways]

    def suspect(self, has_fractions: bool) -> int | None:
        """Return the first column whose points may group thousands, as in 2.150 beside 870."""
        whole, hundreds, grouped, padded, other = self.seen
        found = ~other & ((whole & padded) | (hundreds & grouped & (not has_fractions)))
        return int(self.columns[found.argmax()]) if found.any() else None


def _has(plain: Array, positions: Array, character: str) -> Array:
    found: Array = plain.take(positions, mode="clip") == ord(character)
    return found
