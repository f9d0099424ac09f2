"""Arrays whose memory goes back to the operating system when they are dropped.

`malloc` keeps freed blocks of up to 32 MiB in an arena per thread, where they still count as
resident. Tasks therefore map their large buffers themselves, once, and carve arrays from them.
"""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tilerank.units import KiB, MiB, round_up

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, int]

PIECE = 32 * KiB
"""Elements in one step of an element-wise pass, so that its temporaries stay small and cached."""
_HUGE_PAGE = 2 * MiB


def allocate(nbytes: int) -> Array:
    """Uninitialised bytes."""
    if nbytes < MiB:
        return np.empty(nbytes, np.uint8)
    # Linux aligns a mapping to its huge pages only if it is a whole number of them.
    size, flags = round_up(nbytes, _HUGE_PAGE), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    mapping = mmap.mmap(-1, size, flags=flags)
    with suppress(AttributeError, OSError):  # Only Linux has it, and not every kernel.
        mapping.madvise(mmap.MADV_HUGEPAGE, 0, nbytes // _HUGE_PAGE * _HUGE_PAGE)
    return np.frombuffer(mapping, np.uint8, nbytes)


def kept_by_malloc(size: int) -> int:
    """What a thread's arena may hold on to after it has freed blocks of this size."""
    return 2 * size if size <= 32 * MiB else 16 * MiB  # Larger blocks are mapped, and go back.


def carve(buffer: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """A C-ordered array over the start of a byte buffer."""
    return buffer[: prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def empty(shape: Shape, dtype: DType) -> Array:
    return carve(allocate(prod(shape) * dtype.itemsize), shape, dtype)


def as_bytes(array: Array) -> Array:
    """The bytes of a C-contiguous array, without a copy."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def carve_like(buffer: Array, matrix: Array) -> Array:
    """Carve a matrix of the same shape, dtype and order from the start of a byte buffer."""
    if is_column_major(matrix):
        return carve(buffer, matrix.shape[::-1], matrix.dtype).T
    return carve(buffer, matrix.shape, matrix.dtype)


def is_column_major(array: Array) -> bool:
    return min(array.shape) > 1 and abs(array.strides[0]) < abs(array.strides[1])


def pieces(shape: tuple[int, ...], size: int = PIECE) -> Iterator[tuple[slice, slice]]:
    """Cover a matrix in row-major order with windows of at most `size` elements."""
    rows, cols = shape
    width = max(1, min(cols, size))
    height = max(1, size // width)
    for top in range(0, rows, height):
        for left in range(0, cols, width):
            yield slice(top, top + height), slice(left, left + width)


def copy_into(out: Array, source: Array, side: int = 256) -> None:
    """`out[...] = source`, by way of a small square where the two are laid out differently."""
    thin = out.size <= PIECE or min(out.shape) <= 16
    if thin or is_column_major(out) == is_column_major(source):
        out[...] = source
        return
    if is_column_major(out):
        out, source = out.T, source.T
    # Padded, since with a stride that is a power of two its lines would evict each other.
    square = np.empty((side, side + 8), source.dtype).T
    for top in range(0, out.shape[0], side):
        for left in range(0, out.shape[1], side):
            place = slice(top, top + side), slice(left, left + side)
            staged = square[: out[place].shape[0], : out[place].shape[1]]
            staged[...] = source[place]
            out[place] = staged


def mirrored(square: Array, side: int = 256) -> Array:
    """Complete a symmetric matrix from its upper triangle."""
    for top in range(0, len(square), side):
        band = slice(top, top + side)
        corner = square[band, band]
        np.copyto(corner, corner.T.copy(), where=np.tri(len(corner), k=-1, dtype=bool))
        for left in range(0, top, side):
            copy_into(square[band, left : left + side], square[left : left + side, band].T)
    return square


def real_view(array: Array) -> Array:
    """An array with contiguous rows, each complex number shown as two real ones."""
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array


def scale(array: Array, exponent: int) -> Array:
    """Multiply in place by 2 to that power, which itself need not be a finite number."""
    if exponent:
        np.ldexp(real_view(array), exponent, out=real_view(array))
    return array
