"""The arithmetic that kernels ask of a processor."""

from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from tilerank.buffers import Array, DType, Shape

Resident = TypeVar("Resident")


class Device(Protocol[Resident]):
    """`Resident` is a matrix in the device's own memory. A device travels inside tasks."""

    @property
    def name(self) -> str: ...

    def task(self, threads: int) -> AbstractContextManager[None]:
        """The context that a task computes in, on `threads` cores."""

    def panel_buffer(self, nbytes: int) -> Array:
        """Host bytes that `upload` is fastest from."""

    def zeros(self, shape: Shape, dtype: DType) -> Resident: ...

    def window(self, matrix: Resident, rows: slice, cols: slice) -> Resident: ...

    def upload(self, panel: Array) -> Resident:
        """A contiguous panel, in either order. Its buffer may be reused after the next step."""

    def download(self, matrix: Resident) -> Array:
        """The matrix in host memory, C-contiguous. The device may give up its own copy."""

    def gemm(self, a: Resident, b: Resident, c: Resident) -> None:
        """C += A B."""

    def syrk(self, b: Resident, c: Resident) -> None:
        """C += Bᵀ B, on and above the diagonal, without conjugation."""

    def orthonormal(self, a: Resident) -> Resident:
        """For each matrix of a stack, orthonormal columns whose span holds its own."""

    def svd(self, a: Resident) -> tuple[Resident, Resident, Resident]:
        """U, σ and Vᴴ of the thin decomposition of each matrix of a stack."""
