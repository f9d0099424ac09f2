"""A strict stand-in for the part of CuPy that tilerank calls, on NumPy.

It refuses host arrays in device arithmetic, allocations outside a pool and work on the default
stream. It counts pool bytes, and runs a stream's work as late as CUDA would be allowed to.
`tests/cluster/gpu/test_signatures.py` holds its signatures to the real CuPy's.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

from cupy import cuda, libraries
from cupy.arrays import (
    add,
    ascontiguousarray,
    concatenate,
    divide,
    empty,
    matmul,
    multiply,
    ndarray,
    stack,
    subtract,
    where,
    zeros,
)

__all__ = [
    "add", "ascontiguousarray", "concatenate", "cuda", "divide", "empty", "linalg", "matmul",
    "multiply", "ndarray", "stack", "subtract", "where", "zeros",
]  # fmt: skip
__version__ = "0+double"
linalg = SimpleNamespace(qr=libraries.qr)

for name, members in {
    "cupyx": {"errstate": libraries.errstate},
    "cupyx.cusolver": {"gesvdj": libraries.gesvdj},
    "cupy_backends": {},
    "cupy_backends.cuda": {},
    "cupy_backends.cuda.libs": {"cublas": libraries},
}.items():
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __path__=[], __spec__=ModuleSpec(name, None))
