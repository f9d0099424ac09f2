"""Every expected failure. Each message names the cause and the remedy."""


class TilerankError(Exception):
    """Base of every error that tilerank raises on purpose."""


class RefusedError(TilerankError):
    """The input or the request is at fault. The command line exits with status 2."""


class ArgumentError(RefusedError, ValueError):
    """An option or argument has a value that cannot be used."""


class OptionError(ArgumentError, TypeError):
    """An option was given to a call that it does not belong to."""


class ShapeError(RefusedError, ValueError):
    """An operand is not a matrix or vector, or two shapes do not match."""


class DTypeError(RefusedError, TypeError, ValueError):
    """An element type, or a conversion between two, is not supported."""


class IndexingError(RefusedError, IndexError):
    """An index is out of range or of an unsupported kind."""


class AxisError(RefusedError, ValueError, IndexError):
    """A matrix does not have the axis that was named."""


class FormatError(RefusedError, ValueError):
    """A file is malformed, or of a format or version that cannot be read."""


class NotFiniteError(RefusedError, ValueError):
    """NaN or infinity stands where only finite numbers make sense."""


class NotSymmetricError(RefusedError, ValueError):
    """A matrix differs from its conjugate transpose by more than rounding."""


class NotPositiveDefiniteError(RefusedError, ValueError):
    """A Cholesky factorization has met a pivot that is not positive."""


class ConvergenceError(TilerankError, RuntimeError):
    """An iteration has not met its tolerance in the passes that were allowed."""


class UnreachableError(RefusedError, ValueError):
    """No compression with these options can meet the goal."""


class NotFoundError(RefusedError, FileNotFoundError):
    """There is no matrix at the path."""


class IncompleteError(NotFoundError):
    """A job has begun to write the path, and has not finished."""


class OutputExistsError(RefusedError, FileExistsError):
    """The output path holds something that may not be replaced."""


class OutputBusyError(RefusedError, BlockingIOError):
    """Another job is writing the same output."""


class MemoryLimitError(RefusedError, MemoryError):
    """The job cannot run under the memory limit."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self.args  # Dask's own way of pickling fails for a `MemoryError`.


class ProcessLimitError(TilerankError, OSError):
    """A limit that the system sets, such as `ulimit -v`, is too low for the job."""


class DiskSpaceError(RefusedError, OSError):
    """The job needs more disk space than is free."""


class MissingPackageError(RefusedError, ImportError):
    """An optional package that the call needs is not installed."""


class DeviceError(RefusedError, RuntimeError):
    """The requested device is not available."""


class ClusterError(TilerankError, RuntimeError):
    """The Dask cluster cannot run the job."""


class JobCancelledError(TilerankError, RuntimeError):
    """`cancel` has stopped the job. The command line exits with status 130."""


class SupersededError(TilerankError, RuntimeError):
    """The job has lost its hold on the output, and another may be writing it."""


class StorageError(TilerankError, OSError):
    """Reading or writing failed."""


class DamagedError(StorageError):
    """Stored data is missing or is not what was written."""


class InputChangedError(TilerankError, RuntimeError):
    """An input changed after it was opened or while a job was reading it."""


class DoesNotFitError(TilerankError, OverflowError):
    """A value cannot be held by the result's dtype."""


class WrongProductError(TilerankError, ValueError):
    """A stored matrix is not the product of the given operands."""
