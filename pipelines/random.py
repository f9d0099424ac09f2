"""Random matrices whose values depend on the shape, dtype and seed, and on nothing else."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from tilerank.buffers import Array, DType, Shape, copy_into
from tilerank.errors import ShapeError
from tilerank.pipelines.engine.signatures import lazy_call
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.core.chunked import ChunkedSource
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile, matrix_shape, numeric_dtype
from tilerank.storage.core.view import View
from tilerank.units import MiB, ceil_div, format_shape, whole_number

_SIDE = 256
_LONGEST = 2**40


@lazy_call
def random(shape: int | Sequence[int], dtype: DTypeLike = "float32", seed: int = 0) -> Matrix:
    """Make a random matrix or vector, whose values depend on nothing but these arguments.

    Parameters
    ----------
    shape
        The rows and the columns, or the length of a vector.
    dtype
        Floats, and both parts of complex numbers, are uniform on [0, 1). Integers are uniform on 0
        to 9, and booleans are fair.
    seed
        A whole number.

    Returns
    -------
    Matrix
        It is lazy, so it may have any size.

    Examples
    --------
    >>> tr.random((1_000_000, 1_000_000))[:2, :3].compute().shape
    (2, 3)
    """
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        lengths = (-1,)
    if not all(0 <= length <= _LONGEST for length in lengths):
        raise ShapeError(f"shape={shape!r} is not a shape. Give whole numbers from 0 to 2**40.")
    seed = whole_number(seed, "seed", 0)
    source = RandomSource(matrix_shape(lengths, "The shape"), numeric_dtype(dtype), seed)
    return Matrix(View.of(source), len(lengths))


class RandomSource(ChunkedSource):
    """Fixed blocks take consecutive stretches of one PCG64DXSM stream, which can jump to any.

    Values are made from its raw bits, because NumPy keeps those the same across releases.
    """

    def __init__(self, shape: Shape, dtype: DType, seed: int) -> None:
        self.shape, self.dtype, self.seed = shape, dtype, seed
        self.name, self.key = f"random({format_shape(shape)}, seed {seed})", (shape, dtype, seed)
        rows, cols = (max(1, length) for length in shape)
        height = min(rows, _SIDE**2 // min(cols, _SIDE))
        self.chunks = height, min(cols, _SIDE**2 // height)
        self.profile = ReadProfile(self.chunks, self.chunks, overhead=3 * MiB, byte_seconds=0.4e-9)

    def identity(self) -> str:
        return f"random:{self.shape}:{self.dtype.name}:{self.seed}"

    def fill(self, i: int, j: int, rows: range, cols: range, out: Array, workspace: Array) -> None:
        kind, values = self.dtype.kind, self.chunks[0] * self.chunks[1]
        real = np.finfo(self.dtype) if kind in "fc" else None
        width, numbers = real.bits // 8 if real else 4, values * (2 if kind == "c" else 1)
        draws = ceil_div(numbers * width, 8)
        stream = np.random.PCG64DXSM(self.seed)
        stream.advance(draws * (i * ceil_div(self.shape[1], self.chunks[1]) + j))
        bits = stream.random_raw(draws).astype("<u8", copy=False).view(f"<u{width}")[:numbers]
        if real:
            digits = real.nmant + 1
            bits >>= real.bits - digits
            block = bits.view(f"<i{width}").astype(np.result_type(real.dtype, np.float32))
            block *= 2.0**-digits
            block = block.view(self.dtype) if kind == "c" else block
        else:
            block = bits % (2 if kind == "b" else 10)
        copy_into(out, block.reshape(self.chunks)[as_slice(rows), as_slice(cols)])
