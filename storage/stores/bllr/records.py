"""One block as bytes: a record, and the entry of the index that describes it.

A low-rank record is a list of terms σ u vᵀ in descending order of σ. Smaller terms need fewer
digits, so the list runs from double through single to half precision, and any start of it is a
record too.
"""

from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tilerank.buffers import Array, DType, Shape, as_bytes, pieces, real_view

WIDTHS = (8, 4, 2)
"""Bytes of the float types, in the order of a record and of an entry's first columns."""
DENSE, EXPONENT, COLUMNS = 3, 4, 5
"""An entry also holds the width of a dense record's floats, and a power of two for any record."""
ORIGINAL = 1
"""The width that marks a dense record in the matrix's own dtype."""
LARGEST_RANK = 2**15 - 1


class Terms(NamedTuple):
    """The block uᵀ diag(s) v, or a stack of them."""

    u: Array
    s: Array
    v: Array


def parts(dtype: DType) -> int:
    """Return the number of floats in one value: 2 if it is complex, and otherwise 1."""
    return 2 if dtype.kind == "c" else 1


def term_bytes(rows: Any, cols: Any, dtype: DType, width: Any) -> Any:
    return 8 + (rows + cols) * parts(dtype) * width


def dense_bytes(numbers: Any, dtype: DType, width: Any) -> Any:
    return numbers * np.where(width == ORIGINAL, dtype.itemsize, width * parts(dtype))


def dense_numbers(rows: Any, cols: Any, triangle: Any) -> Any:
    return np.where(triangle, rows * (rows + 1) // 2, rows * cols)


def encode_terms(terms: Terms, widths: Array) -> tuple[list[bytes], Terms]:
    """Return the records of a stack of blocks, and the terms as they were rounded.

    `widths` has the bytes of each term's floats, or 0 to leave the term out.
    """
    (_, _, rows), cols, dtype = terms.u.shape, terms.v.shape[2], terms.u.dtype
    u, v = (real_view(np.array(vectors, order="C")) for vectors in (terms.u, terms.v))
    records = [b""] * len(widths)
    for width in WIDTHS:
        if (chosen := widths == width).any():
            group = np.empty(np.count_nonzero(chosen), _term((rows, cols), dtype, width))
            group["s"], group["u"], group["v"] = terms.s[chosen], u[chosen], v[chosen]
            u[chosen], v[chosen] = group["u"], group["v"]
            ends = [0, *chosen.sum(axis=1).cumsum().tolist()]
            for k, (start, stop) in enumerate(pairwise(ends)):
                records[k] += as_bytes(group[start:stop]).tobytes()
    return records, Terms(u.view(dtype), terms.s * (widths > 0), v.view(dtype))


def decode_terms(record: Array, counts: tuple[int, ...], shape: Shape, dtype: DType) -> Terms:
    """Decode a low-rank record, widening u and v to `dtype`, which is complex if the record is."""
    rank = sum(counts)
    terms = Terms(
        np.empty((rank, shape[0]), dtype), np.empty(rank), np.empty((rank, shape[1]), dtype)
    )
    start = offset = 0
    for width, count in zip(WIDTHS, counts, strict=True):
        if count:
            group = np.frombuffer(record, _term(shape, dtype, width), count, offset)
            span = slice(start, start + count)
            terms.s[span] = group["s"]
            real_view(terms.u)[span], real_view(terms.v)[span] = group["u"], group["v"]
            start, offset = start + count, offset + group.nbytes
    return terms


def encode_dense(block: Array, width: int, triangle: bool) -> Array:
    values = block[_upper(len(block))] if triangle else np.ascontiguousarray(block)
    if width == ORIGINAL:
        return as_bytes(values.astype(values.dtype.newbyteorder("<")))
    return as_bytes(real_view(values).astype(f"<f{width}"))


def decode_dense(
    record: Array, width: int, triangle: bool, shape: Shape, original: DType, dtype: DType
) -> Array:
    """Decode a dense record. A triangle becomes the upper one, with zeros below it."""
    if width == ORIGINAL:
        values = np.frombuffer(record, original.newbyteorder("<")).astype(dtype)
    else:
        values = np.frombuffer(record, f"<f{width}").astype(np.finfo(dtype).dtype).view(dtype)
    if not triangle:
        return values.reshape(shape)
    block = np.zeros(shape, dtype)
    block[_upper(shape[0])] = values
    return block


def decode_many(data: Array, entries: Array, starts: Array, out: Terms) -> None:
    """Put the terms of the records at those `starts` in one list. No exponent is applied.

    The blocks have one shape. A dense one gives a term for each of its rows.
    """
    (u, s, v), shape, dtype = out, (out.u.shape[1], out.v.shape[1]), out.u.dtype
    firsts = (ranks := term_counts(entries, shape[0])).cumsum() - ranks
    for k in np.flatnonzero(entries[:, DENSE]).tolist():
        width, to = entries.item(k, DENSE), slice(firsts[k], firsts[k] + shape[0])
        record = data[starts[k] :][: dense_bytes(shape[0] * shape[1], dtype, width)]
        block = decode_dense(record, width, False, shape, dtype, dtype)
        u[to], s[to] = np.eye(shape[0]), np.linalg.norm(block, axis=1)
        v[to] = block / np.where(s[to], s[to], 1)[:, None]
    for counts, width in zip(entries.T.astype(int), WIDTHS, strict=False):
        if len(owners := np.arange(len(counts)).repeat(counts)):
            term = _term(shape, dtype, width)
            within = np.arange(len(owners)) - owners.searchsorted(owners)
            anywhere = np.lib.stride_tricks.sliding_window_view(data, term.itemsize)
            offsets, places = starts[owners] + within * term.itemsize, firsts[owners] + within
            for some, _ in pieces((len(owners), term.itemsize), max(2**18, term.itemsize)):
                group, at = anywhere[offsets[some]].view(term)[:, 0], places[some]
                s[at], real_view(u)[at], real_view(v)[at] = group["s"], group["u"], group["v"]
            starts, firsts = starts + counts * term.itemsize, firsts + counts


def term_counts(entries: Array, height: int) -> Array:
    """How many terms `decode_many` gives for each entry of an index."""
    counts: Array = entries[..., :DENSE].sum(axis=-1) + height * (entries[..., DENSE] > 0)
    return counts


@lru_cache(2)
def _upper(side: int) -> Array:
    return ~np.tri(side, k=-1, dtype=bool)


@lru_cache(64)
def _term(shape: Shape, dtype: DType, width: int) -> DType:
    rows, cols = (side * parts(dtype) for side in shape)
    return np.dtype([("s", "<f8"), ("u", f"<f{width}", (rows,)), ("v", f"<f{width}", (cols,))])
