"""CuPy's compiled kernels and cuSOLVER, by NumPy, queued in the current stream.

A call must fit the signature of CuPy's own function. Any kernel that is not here fails, for want
of a compiler.
"""

import inspect
import operator
import sys
from contextlib import suppress
from functools import partial
from types import ModuleType

import cupy
import cupyx
import numpy as np

from on_host import libraries, runtime

_FUNCTIONS = "arange argsort concatenate einsum sort stack take_along_axis triu where"
_OPERATORS = "add sub mul truediv and or xor lt le gt ge eq ne matmul"
_METHODS = "all any sum min max clip dot"


class Array(cupy.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, out=(None,)):
        assert method == "__call__"
        return launch(ufunc, *inputs, out=out[0])

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(part, cupy.ndarray | np.ndarray) for part in parts):
            return super().__getitem__(index)
        assert not any(getattr(part, "dtype", int) == np.bool_ for part in parts), "it would wait"
        hosted = [part.copy() if isinstance(part, np.ndarray) else None for part in parts]
        others = [None if isinstance(part, np.ndarray) else part for part in parts]

        def taken(values, *given):  # CuPy does take indices from the host.
            return values[tuple(b if a is None else a for a, b in zip(hosted, given, strict=True))]

        return launch(taken, self, *others)

    def __setitem__(self, index, source):
        parts = index if isinstance(index, tuple) else (index,)
        values, source, parts = _values(self), _values(source), _values(parts)
        libraries.push(lambda: values.__setitem__(parts, source))

    def __neg__(self):
        return launch(np.negative, self)

    def __invert__(self):
        return launch(np.invert, self)

    def fill(self, value):
        self[...] = value

    def reshape(self, *shape):
        return cupy.ndarray.reshape(ascontiguousarray(self), *shape)

    def astype(self, dtype, *, copy=True):
        is_same = dtype == self.dtype and not copy
        return self if is_same else launch(lambda values: values.astype(dtype), self)

    def conj(self):
        return launch(np.conj, self) if self.dtype.kind == "c" else self

    def get(self, *given):
        is_whole = self.flags.c_contiguous
        return cupy.ndarray.get(self if is_whole else ascontiguousarray(self), *given)


def _values(given, blank=False):
    """The arrays of the card as NumPy's, or zeros like them."""
    assert not isinstance(given, np.ndarray), "an array of the host in the card's arithmetic"
    if isinstance(given, list | tuple):
        return tuple(_values(each, blank) for each in given)
    if not isinstance(given, cupy.ndarray):
        return given
    if blank or not given.size:
        return np.broadcast_to(np.zeros((), given.dtype), given.shape)
    return runtime.located(runtime.on_card, given.data.ptr, given.shape, given.strides, given.dtype)


def launch(function, *arguments, out=None, **options):
    """`function` runs twice: now for the shape of its result, and in its turn for the values."""
    if function in (np.matmul, operator.matmul, np.ndarray.dot):
        cupy.cuda.device.get_cublas_handle()
    if out is None:
        with np.errstate(all="ignore"):
            probe = np.asarray(function(*_values(arguments, True), **options))
        out = Array(probe.shape, probe.dtype)
    target, inputs = _values(out), _values(arguments)
    if out.size:
        libraries.push(lambda: np.copyto(target, function(*inputs, **options)))
    return out


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else launch(np.ascontiguousarray, a)


def _awaited(function, a):
    """For what makes the host wait: a result's size, or a solver's status."""
    cupy.cuda.get_current_stream().synchronize()
    results = []
    for values in function(_values(a)):
        results.append(Array(values.shape, values.dtype))
        libraries.push(partial(np.copyto, _values(results[-1]), values) if values.size else list)
    return tuple(results)


def _solved(function, a):
    assert cupyx.geterr()["linalg"] == "raise", "a failure would pass in silence"
    assert a.dtype.char in "fdFD"
    cupy.cuda.device.get_cublas_handle()
    _workspace = Array(a.shape, a.dtype)
    return _awaited(function, a)


def gesvdj(a, full_matrices=True):
    def decomposed(values):
        u, s, v = np.linalg.svd(values, full_matrices)
        return u, s, v.conj().T

    assert a.ndim == 2
    return _solved(decomposed, a)


def _replace(owner, name, function):
    real, signature = getattr(owner, name), None
    with suppress(ValueError, TypeError):  # A compiled function has none.
        signature = inspect.signature(real) if inspect.isfunction(real) else None

    def checked(*arguments, **options):
        if signature:
            signature.bind(*arguments, **options)
        return function(*arguments, **options)

    setattr(owner, name, checked)


def _allocating(real):
    return lambda shape, dtype=float: Array(shape, dtype, real(shape, dtype).data)


def _outside_any_pool(size):
    raise AssertionError("an allocation outside any pool with a limit")


def install():
    for name, real in list(vars(cupy).items()):
        if isinstance(ufunc := vars(np).get(name), np.ufunc) and callable(real):
            _replace(cupy, name, partial(launch, ufunc))
    for name in _FUNCTIONS.split():
        stable = {"kind": "stable"} if "sort" in name else {}  # As all of CuPy's sorts are.
        _replace(cupy, name, partial(launch, getattr(np, name), **stable))
    for name in ("empty", "zeros"):
        _replace(cupy, name, _allocating(getattr(cupy, name)))
    _replace(cupy, "ascontiguousarray", ascontiguousarray)
    _replace(cupy, "nonzero", partial(_awaited, np.nonzero))
    _replace(cupy.linalg, "qr", partial(_solved, np.linalg.qr))
    sys.modules["cupyx.cusolver"] = ModuleType("cupyx.cusolver")
    sys.modules["cupyx.cusolver"].gesvdj = gesvdj
    for name in _METHODS.split():
        method = partial(launch, getattr(np.ndarray, name))
        setattr(Array, name, lambda *given, method=method, **named: method(*given, **named))
    for name in _OPERATORS.split():
        f = getattr(operator, f"__{name}__")
        setattr(Array, f"__{name}__", lambda a, b, f=f: launch(f, a, b))
        setattr(Array, f"__r{name}__", lambda a, b, f=f: launch(f, b, a))
        setattr(Array, f"__i{name}__", lambda a, b, f=f: launch(f, a, b, out=a))
    cupy.cuda.set_allocator(_outside_any_pool)
