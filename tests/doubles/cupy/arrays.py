"""Device arrays, which never mix with host arrays."""

from math import prod
from types import SimpleNamespace

import numpy as np

from cupy import cuda


class ndarray:
    __array_ufunc__ = None

    def __init__(self, values, allocation):
        self.values, self.allocation = values, allocation

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
            return getattr(self.values, name)
        if name in ("T", "mT"):
            return ndarray(getattr(self.values, name), self.allocation)
        raise AttributeError(name)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))

    @property
    def data(self):
        return SimpleNamespace(ptr=self.values.ctypes.data)

    def __getitem__(self, index):
        if isinstance(index, ndarray):  # Probing with unwritten indices must not fail.
            return queued(lambda values, at: values.take(at, 0, mode="wrap"), self, index)
        if isinstance(index, np.ndarray):  # CuPy does take indices from the host.
            index = index.copy()
            return queued(lambda values: values[index], self)
        return ndarray(self.values[index], self.allocation)

    def __setitem__(self, index, source):
        assert not isinstance(index, ndarray | np.ndarray)
        queued(lambda values: values, source, out=self[index])

    def view(self, dtype=None):
        return ndarray(self.values.view(dtype), self.allocation)

    def reshape(self, *shape):
        whole = ascontiguousarray(self)
        return ndarray(whole.values.reshape(*shape), whole.allocation)

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        is_same = dtype == self.dtype and not copy
        return self if is_same else queued(lambda values: values.astype(dtype), self)

    def conj(self):
        return queued(np.conj, self) if self.dtype.kind == "c" else self

    def dot(self, b, out=None):
        assert out is None or out.flags.c_contiguous
        return queued(np.dot, self, b, out=out)

    def __matmul__(self, other):
        return matmul(self, other)

    def __iadd__(self, other):
        return queued(np.add, self, other, out=self)

    def __isub__(self, other):
        return subtract(self, other, out=self)

    def __itruediv__(self, scalar):
        return queued(lambda values: values / scalar, self, out=self)

    def set(self, arr, stream=None):
        assert (type(arr), arr.dtype, arr.shape) == (np.ndarray, self.dtype, self.shape)
        assert self.flags.c_contiguous
        values = self.values
        cuda.current_stream().push(lambda: np.copyto(values, arr))

    def get(self):
        cuda.current_stream().synchronize()
        return self.values.copy()


def queued(function, *operands, out=None):
    """`function` runs twice: now for the shape of its result, and in its turn for the values."""
    if strangers := [type(x).__name__ for x in operands if not isinstance(x, ndarray)]:
        raise TypeError(f"Unsupported type {strangers[0]}")
    inputs = [operand.values for operand in operands]
    if out is None:
        with np.errstate(all="ignore"):
            probe = function(*inputs)
        out = empty(probe.shape, probe.dtype)
    target = out.values
    cuda.current_stream().push(lambda: np.copyto(target, function(*inputs)))
    return out


def empty(shape, dtype=float):
    shape, dtype = tuple(np.atleast_1d(shape).tolist()), np.dtype(dtype)
    allocation = cuda.alloc(prod(shape) * dtype.itemsize)
    return ndarray(allocation.bytes.view(dtype).reshape(shape), allocation)


def zeros(shape, dtype=float):
    return queued(lambda: np.zeros((), dtype), out=empty(shape, dtype))


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else queued(np.ascontiguousarray, a)


def matmul(x1, x2, out=None):
    return queued(np.matmul, x1, x2, out=out)


def multiply(x1, x2, out=None):
    return queued(np.multiply, x1, x2, out=out)


def subtract(x1, x2, out=None):
    return queued(np.subtract, x1, x2, out=out)


def where(condition, x=None, y=None):
    return queued(np.where, condition, x, y)


def add(x1, x2):
    return queued(np.add, x1, x2)


def divide(x1, x2):
    return queued(np.errstate(all="ignore")(np.divide), x1, x2)


def concatenate(tup, axis=0):
    return queued(lambda *arrays: np.concatenate(arrays, axis), *tup)


def stack(tup):
    return queued(lambda *arrays: np.stack(arrays), *tup)
