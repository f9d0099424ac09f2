"""What kernels ask of a processor."""

from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from tilerank.buffers import Array, DType, Shape

Resident: TypeAlias = Any
"""An array in the device's own memory. It slices and computes like an ndarray."""


class Device(Protocol):
    """A processor during one task. Only `filling` and `reading` may be called by other threads."""

    @property
    def xp(self) -> Any:
        """The module whose functions take its arrays."""

    def allocate(self, nbytes: int) -> Resident:
        """Uninitialised bytes."""

    def zeros(self, shape: Shape, dtype: DType) -> Resident: ...

    def spare(self, array: Array) -> Resident:
        """Room for an array like this one, whose own values are no longer needed."""

    def upload(self, array: Array) -> Resident:
        """The two may share memory."""

    def download(self, array: Resident) -> Array:
        """The two may share memory."""

    def filling(self, window: Resident) -> AbstractContextManager[Array]:
        """A host array whose values go to this window of a row-major matrix."""

    def reading(self, window: Resident) -> AbstractContextManager[Array]:
        """The values of such a window, in a host array that may be changed."""

    def fence(self) -> None:
        """Order those copies and the arithmetic: what follows waits for all that went before."""

    def turn(self) -> AbstractContextManager[None]:
        """A stretch of arithmetic. Tasks that share a GPU take turns, so that one stores its
        result while the other computes."""

    def gemm(self, a: Resident, b: Resident, c: Resident) -> None:
        """C += A B. C is row-major; A and B are contiguous in either order."""

    def syrk(self, b: Resident, c: Resident) -> None:
        """C += Bᵀ B, on and above the diagonal, without conjugation."""

    def surely_finite(self, matrix: Resident) -> bool:
        """False if it holds NaN or infinity, and perhaps if it comes near overflow."""

    def squared_norms(self, stack: Resident) -> Array:
        """The squared Frobenius norm of each matrix of a stack."""

    def orthonormal(self, stack: Resident) -> Resident:
        """For each matrix, orthonormal columns whose span holds its own."""

    def svd(self, stack: Resident) -> tuple[Resident, Resident, Resident]:
        """U, σ and Vᴴ of the thin decomposition of each matrix."""


class Processor(Protocol):
    """Where a stage computes. It travels inside tasks."""

    @property
    def memory(self) -> int:
        """Bytes of its own memory that a task takes, apart from the host's."""

    def task(self, threads: int) -> AbstractContextManager[Device]:
        """`threads` is the number of cores that the task's BLAS may use."""
