"""Whatever a user may give as an operand, as an expression."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilerank.buffers import Array, DType
from tilerank.cluster.progress import Progress
from tilerank.errors import ArgumentError, DTypeError, MemoryLimitError, ShapeError
from tilerank.pipelines.algebra.concatenation import joined
from tilerank.pipelines.engine.dask_operand import DaskSource
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.results import computed
from tilerank.pipelines.factored.tiling import Factors
from tilerank.pipelines.product.arithmetic import result_dtype
from tilerank.pipelines.product.operation import Product
from tilerank.pipelines.product.sparse_product import SparseProduct, stays_sparse
from tilerank.storage.core.arrays import unmasked
from tilerank.storage.core.node import nodes
from tilerank.storage.core.source import flattened, numeric_dtype
from tilerank.storage.core.view import View, Window
from tilerank.storage.formats.objects import is_a, open_array, opener_of, with_coordinates
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.reading import (
    Reading,
    advising_open,
    with_advice_to_open,
)
from tilerank.storage.formats.shards import is_location, open_shards
from tilerank.storage.stores.bllr.source import FactorSource


class Lazy:
    """An expression, with the number of dimensions that NumPy would give it."""

    def __init__(self, expression: Expression, ndim: int) -> None:
        self._expression = expression  # A vector is one column, and a scalar 1 × 1.
        self._ndim = ndim

    @property
    def ndim(self) -> int:
        """2 for a matrix, 1 for a vector, and 0 for a scalar."""
        return self._ndim

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._expression.shape[: self.ndim]

    @property
    def dtype(self) -> DType:
        """NumPy's type of the values."""
        return self._expression.dtype

    def __getstate__(self) -> list[Any]:
        """Each node is pickled after its children, so that no depth makes that recurse."""
        below = nodes([self._expression]) if "_expression" in vars(self) else []
        return [below, vars(self)]

    def __setstate__(self, state: list[Any]) -> None:
        vars(self).update(state[1])

    def _values(self) -> Array:
        """For a caller that takes no options: under the least limit that suits ordinary chunks."""
        with suppress(MemoryLimitError):
            return computed(self._expression, Options.parse(memory="256MiB")).reshape(self.shape)
        return computed(self._expression, Options.parse()).reshape(self.shape)


def lazy(source: Any, options: Options | None = None) -> Lazy:
    """Open it for a call that takes no options for reading, so that its advice names `open`."""
    if isinstance(source, Lazy):
        return source
    options = options or Options.parse()
    how = Reading(meter=Progress(options.progress).brief.stage)
    with advising_open():
        return opened(source, how, options, with_advice_to_open)


def opened(source: Any, how: Reading, options: Options, worded: Callable[[str], str] = str) -> Lazy:
    if is_location(source):
        parts = open_shards(source, how, options.storage_options, options.scratch)
    elif isinstance(source, Lazy):
        _check_options(how, ())
        return source
    else:
        parts = [_open_object(source, how)]
    for base in (part.window.base for part in parts):
        if base.omits:
            logging.getLogger("tilerank").warning(worded(base.note))
        elif base.note and options.progress:
            Progress(True).say(base.note)
    views = [_multiplied_as_stored(part.window) for part in parts]
    return Lazy(views[0] if len(views) == 1 else joined(views), parts[0].ndim)


def _multiplied_as_stored(window: Window) -> Expression:
    if not isinstance(base := window.base, FactorSource):
        return window
    (factors := Factors(base.store, base.paths)).label_readers = base.label_readers
    return window.over(factors)


def _open_object(source: Any, how: Reading) -> Opened:
    open_it, applying = opener_of(source) or (None, ())
    _check_options(how, ("flatten", *applying))
    is_labelled = is_a(source, "xarray", "DataArray")
    array = source.data if is_labelled and source.chunks is not None else source
    if type(array).__module__.startswith("dask") and hasattr(array, "rechunk"):
        shape = flattened(array.shape, how.flatten)
        window: Window = View.of(
            DaskSource(array.reshape(shape) if shape != array.shape else array)
        )
        return Opened(with_coordinates(source, window) if is_labelled else window, len(shape), "")
    if open_it:
        return open_it(source, how)
    if isinstance(source, list | tuple):
        unmasked(source, "the list")
        try:
            source = np.array(source)
        except ValueError:
            raise ShapeError("The list's rows differ in length. Give them one length.") from None
    if isinstance(source, np.ndarray | np.generic | int | float | complex):
        return open_array(np.asanyarray(source), how)
    raise DTypeError(
        f"A value of type {type(source).__name__} cannot be used as a matrix. Give its file's "
        "path, or an array or table of NumPy, SciPy, pandas, xarray, PyTorch, h5py, Arrow, Zarr "
        "or Dask" + ", such as its .X" * hasattr(source, "obsm") + "."
    )


def _check_options(how: Reading, applying: tuple[str, ...]) -> None:
    plain = Reading(meter=how.meter)
    for name in vars(plain).keys() - applying:
        if getattr(how, name) != getattr(plain, name):
            raise ArgumentError(f"{name}= applies only to a path. Omit it.")


def multiplied(a: Any, b: Any, dtype: DTypeLike | None = None, labels: bool = False) -> Lazy:
    left, right = lazy(a), lazy(b)
    if not (left.ndim and right.ndim):
        raise ShapeError("A scalar is not an operand of a matrix product. Give a vector or matrix.")
    if left.shape[-1] != right.shape[0]:
        raise ShapeError(
            f"Cannot multiply shapes {left.shape} and {right.shape}: the inner dimensions "
            f"{left.shape[-1]} and {right.shape[0]} do not match. Check the order of the operands, "
            "or transpose one with .T (--transpose-a, --transpose-b)."
        )
    first, second = left._expression if left.ndim == 2 else left._expression.T, right._expression
    asked = None if dtype is None else numeric_dtype(dtype)
    result = result_dtype(left.dtype, right.dtype, asked)
    kind = SparseProduct if stays_sparse(first, second) else Product
    product = View.of(kind(first, second, result, asked is not None, None, labels))
    return Lazy(product if left.ndim == 2 else product.T, left.ndim + right.ndim - 2)
