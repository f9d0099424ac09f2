"""The rule of dashes in a Markdown table, which says where its header is."""

import re

from tilerank.storage.formats.text.sample import Row

_DASHES = re.compile(rb":?-+:?")


def divided(rows: list[Row], header: bool | None) -> tuple[list[Row], Row, list[Row]] | None:
    """Return the header if there is one, the rule and the rows under it, or None for other text."""
    for position, rule in enumerate(rows[:-1]):
        if not _is_rule(rule):
            continue
        above = [row for row in rows[:position] if row.count == rule.count and not _is_rule(row)]
        if len(above) > 1 or (header is False and any(row.has_numbers for row in above)):
            break
        if above or rows[position + 1].has_numbers:  # Otherwise it is a border over the header.
            return above * (header is not False), rule, rows[position + 1 :]
    return None


def _is_rule(row: Row) -> bool:
    cells = list(filter(None, row.cells.values()))
    is_drawn = not row.cells[0] or any(len(cell) > 2 for cell in cells)  # Not missing values.
    return bool(row.count > 1 and cells and is_drawn and all(map(_DASHES.fullmatch, cells)))
