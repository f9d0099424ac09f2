"""`matrix[...]`: integers, slices, arrays of indices, masks and labels, as in NumPy."""

import logging
import operator
from typing import Any

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import IndexingError, ShapeError
from tilerank.pipelines.algebra.selection import diagonal, take
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.label_check import disagreement
from tilerank.pipelines.engine.operation import labels, names
from tilerank.pipelines.operands import Lazy
from tilerank.storage.core.arrays import unmasked


def indexed(matrix: Lazy, index: Any) -> Lazy:
    items, view = _one_per_axis(index, matrix.ndim), matrix._expression
    given = [item for item in items if item is not None]
    chosen = [_chosen(item, view.T if axis else view) for axis, item in enumerate(given)]
    arrays = [each for each in chosen if isinstance(each, np.ndarray)]
    shapes = [each.shape for each in arrays]
    is_paired = len(arrays) == 2 and all(len(shape) == 1 for shape in shapes)
    is_outer = len(arrays) == 2 and shapes[0][1:] == (1,) and shapes[1][:-1] in ((), (1,))
    if arrays and len(items) > len(given) > 1:
        raise IndexingError("Cannot mix None with an array and another index. Add the axis after.")
    if is_paired and (shapes[0] == shapes[1] or (1,) in shapes):
        chosen = list(np.broadcast_arrays(*arrays))
    elif is_paired or (not is_outer and any(len(shape) != 1 for shape in shapes)):
        raise IndexingError(
            f"Cannot index with arrays of shape {' and '.join(map(str, shapes))}. For some rows "
            "and some columns, write A[rows][:, columns]; for a mask of entries, use tr.where."
        )
    for axis, each in enumerate(chosen):
        view = _rows(view.T, each).T if axis else _rows(view, each)
    if is_paired:
        return Lazy(diagonal(view), 1)
    axes = iter(enumerate(chosen))
    kept = [(None, None) if item is None else next(axes) for item in items]
    order = [axis for axis, each in kept if not isinstance(each, int)]
    if len(order) > 2:
        raise IndexingError(f"That index gives {len(order)} dimensions. A matrix has at most two.")
    return Lazy(view.T if order[:1] == [1] or order[1:] == [0] else view, len(order))


def _rows(view: Expression, chosen: int | slice | Array) -> Expression:
    if isinstance(chosen, np.ndarray):
        return take(view, np.ascontiguousarray(chosen.ravel()))
    return view[slice(chosen, chosen + 1) if isinstance(chosen, int) else chosen, :]


def _one_per_axis(index: Any, ndim: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [position for position, item in enumerate(items) if item is Ellipsis]
    missing = ndim - sum(item is not None for item in items) + len(gaps)
    if len(gaps) > 1 or missing < 0:
        raise IndexingError(f"Too many indices for {ndim} dimensions. Give one for each.")
    at = gaps[0] if gaps else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _chosen(item: Any, view: Expression) -> int | slice | Array:
    """Turn one item of an index into an integer, a slice, or an array of non-negative row
    numbers."""
    length = view.shape[0]
    try:
        if isinstance(item, slice):
            item.indices(length)
            return item
        if isinstance(item, Lazy) and item.dtype.kind == "b":
            if item.shape != (length,):
                raise _mask_of(item.shape, length)
            ours, theirs = names(view, 0), names(item._expression, 0)
            if ours and theirs and ours != theirs and (warning := disagreement(ours, theirs)):
                logging.getLogger("tilerank").warning(warning)
        array = (
            item._values() if isinstance(item, Lazy) else np.asarray(unmasked(item, "the index"))
        )
        if array.dtype.kind == "b" and array.ndim:
            if array.shape != (length,):
                raise _mask_of(array.shape, length)
            return np.flatnonzero(array)
        if array.size and all(isinstance(each, str) for each in array.flat):
            array = _positions(array, view)
        elif array.dtype.kind == "b":
            raise TypeError
        elif array.dtype.kind not in "iu" and array.size:
            array = np.array(operator.index(item), object)
    except (TypeError, ValueError):
        raise IndexingError(
            f"Cannot index with this {type(item).__name__}. Use integers, slices with a step other "
            "than zero, masks or labels."
        ) from None
    for end in (np.min(array), np.max(array)) if array.size else ():
        if not -length <= int(end) < length:
            raise IndexingError(f"Index {end} is out of range for length {length}.")
    indices: Array = array.astype(np.int64) % max(1, length)
    return indices if indices.ndim else int(indices)


def _mask_of(shape: tuple[int, ...], length: int) -> IndexingError:
    return IndexingError(
        f"A mask of shape {shape} does not suit an axis of length {length}. Give one entry for "
        "each row or column; for a mask of entries, use tr.where."
    )


def _positions(wanted: Array, view: Expression) -> Array:
    found: dict[str, list[int]] = {name: [] for name in wanted.flat}
    if (own := labels(view, 0)) is None:
        raise IndexingError("That axis has no labels. Index it with integers or a mask.")
    for position, label in enumerate(own):
        found.get(label, []).append(position)
    for name, positions in found.items():
        if len(positions) != 1:
            raise IndexingError(
                f"The label {str(name)!r} is {'repeated' if positions else 'not'} on that axis. "
                "See .row_labels and .column_labels, or index by position."
            )
    return np.reshape([found[name][0] for name in wanted.flat], wanted.shape)


def diagonal_of(matrix: Lazy, offset: int) -> Lazy:
    if matrix.ndim != 2:
        raise ShapeError(f"Only a matrix has a diagonal, and this has shape {matrix.shape}.")
    view = matrix._expression[max(0, -offset) :, max(0, offset) :]
    return Lazy(diagonal(view[: min(view.shape), : min(view.shape)]), 1)
