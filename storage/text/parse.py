"""Lines of text to numbers, or an error that gives the line and column."""

import math
import re

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import FormatError
from tilerank.storage.paths import Place
from tilerank.storage.text.scan import Segment, Survey, without_comment
from tilerank.units import count

_INTEGER = re.compile(rb"[-+]?\d{1,400}")
_SUSPECT = re.compile(rb"(?<![.\d])\d{16,}(?![.\deE])|[eE]\+?0*[1-9]\d{2}|\d{200}")
"""Numbers that float64 might round although they are integers, or might not hold at all."""


def parse(data: bytes, segment: Segment, survey: Survey, path: Place) -> Array:
    lines = [without_comment(line) for line in data.splitlines()]
    try:
        values = _numbers([line for line in lines if line], survey)
    except ValueError:
        values = None
    if values is not None and values.shape == (segment.rows, survey.columns):
        large = values.dtype.kind in "fc" and (np.abs(values.view(np.float64)) >= 2**53).any()
        if not large or not _SUSPECT.search(data):
            return values
    for number, line in enumerate(lines, segment.first_line):
        if line and (problem := _problem(line, survey)):
            raise FormatError(f"{path}, line {number}{problem}")
    if values is None:
        raise FormatError(
            f"{path} cannot be read near line {segment.first_line}. Check it for control "
            "characters, and that it did not change while it was being read."
        )
    return values


def _numbers(lines: list[bytes], survey: Survey) -> Array:
    delimiter = survey.delimiter and survey.delimiter.decode()
    return np.loadtxt(
        lines, survey.dtype, comments=None, delimiter=delimiter or None, ndmin=2, encoding="latin1"
    )


def _problem(line: bytes, survey: Survey) -> str | None:
    words = [word.strip() for word in line.split(survey.delimiter)]
    try:
        parsed = _numbers([line], survey).size == len(words)
    except ValueError:
        parsed = False
    for column, word in enumerate(words, 1):
        if (not parsed or _SUSPECT.search(word)) and (problem := _bad_word(word, survey)):
            shown = word[:40].decode(errors="replace")
            return f", column {column}: {shown!r} {problem}"
    if len(words) != survey.columns:
        return (
            f" has {count(len(words), 'value')}, but the first row has {survey.columns:,}. "
            "Give every row the same length, and write nan for a missing value."
        )
    return None


def _bad_word(word: bytes, survey: Survey) -> str | None:
    if not word:
        return "is empty. Write nan for a missing value."
    try:
        value = _numbers([word], survey).item()
    except ValueError:
        if _INTEGER.fullmatch(word):
            return f"does not fit {survey.dtype}. Write it with a decimal point to have it rounded."
        return (
            "is not a number. Remove row names, start header lines with #, and write numbers "
            "unquoted, with a decimal point and no thousands separator."
        )
    if (math.isinf(value.real) or math.isinf(value.imag)) and b"inf" not in word.lower():
        return "is too large for float64. Rescale the matrix, or write inf."
    if _INTEGER.fullmatch(word) and int(word) != value:
        return (
            "is an integer that float64 would round, in a file that also holds fractions. "
            "Write it with a decimal point to allow that."
        )
    return None
