"""The dtypes of a product: of its result, of the BLAS calls, and of its intermediates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilerank.buffers import DType
from tilerank.errors import DTypeError

_RANK = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def result_dtype(left: DType, right: DType, asked: DType | None) -> DType:
    if asked is None:
        return np.result_type(left, right)
    if _RANK[asked.kind] < max(_RANK[left.kind], _RANK[right.kind]):
        raise DTypeError(
            f"The product of {left} and {right} cannot be stored as {asked} without losing part "
            f"of each value. Use {np.result_type(left, right)} or a wider dtype."
        )
    return asked


def same_algebra(one: DType, other: DType) -> bool:
    """Tell whether two dtypes are both boolean, both integer or both inexact.

    Only then may their products be reordered.
    """
    return min(2, _RANK[one.kind]) == min(2, _RANK[other.kind])


def carried_dtype(operands: Sequence[DType], result: DType) -> DType:
    """Return the dtype for partial sums and a chain's intermediates, so that only the result is
    rounded."""
    if result.kind == "b":
        return result
    if result.kind in "iu":
        return np.dtype("i8" if any(dtype.kind == "i" for dtype in operands) else "u8")
    return np.result_type(*operands, np.finfo(result).dtype, np.float32)


@dataclass(frozen=True)
class Arithmetic:
    work: DType
    """The dtype of the accumulator."""
    result: DType
    guarded: bool = False
    """Whether the operands are integers whose dtypes alone do not prove float sums exact."""
    halves: bool = False
    """Whether panels stay in half precision, for a GPU's tensor cores."""
    is_small: bool = False
    """Whether the operands are integers of one byte, which `SmallIntegers` multiplies."""

    @staticmethod
    def of(left: DType, right: DType, result: DType, inner: int, gpu: bool = False) -> "Arithmetic":
        if result.kind in "fc":
            work = carried_dtype([left, right], result)
            halves = gpu and left == right == np.float16 and work == np.float32
            return Arithmetic(work, result, halves=halves)
        if result.kind == "b":  # However it is rounded, a sum with a one in it is not zero.
            return Arithmetic(np.dtype("f4"), result)
        bound = _largest(left) * _largest(right) * inner
        return Arithmetic(np.dtype("f4" if bound <= 2**24 else "f8"), result, bound > 2**53)

    @property
    def panel(self) -> DType:
        return np.dtype("f2" if self.halves else "f4" if self.is_small else self.work)

    @property
    def shown(self) -> str:
        return "float32, exactly" if self.is_small else str(self.work)

    @property
    def may_round(self) -> bool:
        """Whether TF32 can stand in: never for integers, which must be exact."""
        return self.result.kind in "fc" and np.finfo(self.work).bits == 32 and not self.halves

    @property
    def entry_bytes(self) -> int:
        """What a task holds for each entry of its tile."""
        if self.guarded:
            return 16
        return self.work.itemsize + (self.result.itemsize > self.work.itemsize) * 8

    @property
    def flops(self) -> int:
        """The number of floating-point operations in one multiply-add."""
        return 8 if self.work.kind == "c" else 2


def _largest(dtype: DType) -> int:
    return 1 if dtype.kind == "b" else max(-int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
