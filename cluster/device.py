"""What kernels ask of a processor."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

from tilerank.buffers import Array, DType, Shape

Found = TypeVar("Found")
Resident: TypeAlias = Any
"""An array in the device's own memory. It slices and computes like an ndarray."""


class Device(Protocol):
    """A processor during one task. Only `filling` and `reading` may be called by other threads."""

    @property
    def xp(self) -> Any:
        """The array module of this device: NumPy or CuPy."""

    def allocate(self, nbytes: int) -> Resident:
        """Return that many uninitialised bytes of the device's memory."""

    def empty(self, shape: Shape, dtype: DType) -> Resident: ...

    def zeros(self, shape: Shape, dtype: DType) -> Resident: ...

    def spare(self, array: Array) -> Resident:
        """Return an uninitialised array of this shape and type, which may reuse its memory."""

    def upload(self, array: Array) -> Resident:
        """Bring a host array to the device. The result may share its memory."""

    def download(self, array: Resident) -> Array:
        """Bring an array to the host. The result may share its memory."""

    def filling(self, window: Resident) -> AbstractContextManager[Array]:
        """Yield a host array to fill, which is then copied to a window of a row-major matrix."""

    def reading(self, window: Resident) -> AbstractContextManager[Array]:
        """Yield a window of a row-major matrix as a host array, which may be changed."""

    def fence(self) -> None:
        """Make all later copies and arithmetic wait for all earlier ones."""

    def turn(self) -> AbstractContextManager[None]:
        """Enclose a task's arithmetic. Tasks that share a GPU take turns, so that one stores
        its result while the other computes."""

    def gemm(self, a: Resident, b: Resident, c: Resident, adds: bool = True) -> None:
        """C += A B, or unless it `adds`, C = A B. C is row-major; A and B lie in either order."""

    def syrk(self, b: Resident, c: Resident) -> None:
        """C += Bᵀ B, on and above the diagonal, without conjugation."""

    def surely_finite(self, matrix: Resident) -> bool:
        """Return False if the matrix holds NaN or infinity, and perhaps if it nears overflow."""

    def squared_norms(self, stack: Resident) -> Array:
        """The squared Frobenius norm of each matrix of a stack."""

    def orthonormal(self, stack: Resident) -> Resident:
        """Return the Q of the thin QR decomposition of each matrix of a stack."""

    def update_qr(self, top: Array, rows: Array) -> None:
        """Add rows to a QR decomposition as `lapack.tpqrt` does. Both arrays are on the host."""

    def svd(self, stack: Resident) -> tuple[Resident, Resident, Resident]:
        """U, σ and Vᴴ of the thin decomposition of each matrix."""


class Processor(Protocol):
    """A picklable description of where a stage computes."""

    @property
    def memory(self) -> int:
        """Bytes of device memory that a task takes, in addition to host memory."""

    def run(self, work: Callable[[], Found]) -> Found:
        """Call `work`, which enters `task`, on a thread that may use the device."""

    def task(self, threads: int) -> AbstractContextManager[Device]:
        """Yield the device for one task, whose BLAS may use `threads` cores."""
