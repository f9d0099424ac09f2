"""Random expressions give what NumPy gives, whatever their dtypes, layouts and limits."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilerank as tr
from support import sample, small_strips, small_tiles

DTYPES = ["bool", "int16", "int64", "uint32", "float32", "float64", "complex128"]
REDUCTIONS = ["sum", "min", "max", "argmin", "argmax", "any", "all"]


class Trees:
    """Draws pairs of a lazy matrix and its values. Those are small integers, so both are exact."""

    def __init__(self, draw, folder):
        self.draw, self.folder, self.made = draw, folder, []

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def leaf(self, shape):
        dtype = np.dtype(self.pick(DTYPES))
        values = sample(shape, "int8", len(self.made) + sum(shape))
        values = (abs(values) if dtype.kind == "u" else values).astype(dtype)
        values = values + 1j * values[::-1] if dtype.kind == "c" else values
        form = self.pick(["array", "fortran", "npy", "native", "zarr"]) if values.size else "array"
        if form in ("array", "fortran"):
            return tr.open(np.asfortranarray(values) if form == "fortran" else values), values
        path = self.folder / f"{len(list(self.folder.iterdir()))}.{'npy' if form == 'npy' else 'z'}"
        chunks = [self.draw(st.integers(max(1, length // 3), length)) for length in shape]
        if form == "native":
            return tr.convert(values, path, chunks=chunks), values
        if form == "npy":
            np.save(path, values)
        else:
            zarr.create_array(path, data=values, chunks=chunks)
        return tr.open(path), values

    def tree(self, shape, depth):
        kinds = ["binary", "binary", "unary", "where", "transpose", "slice", "take", "reduce"]
        kind = (
            self.pick([*kinds, "concatenate", "product", "again", "diagonal"]) if depth else "leaf"
        )
        pair = getattr(self, kind)(shape, *[depth - 1] * bool(depth))
        assert (pair[0].shape, pair[0].dtype) == (shape, pair[1].dtype)
        self.made.append(pair)
        return pair

    def signed(self, shape, depth):
        """With room to grow, so that nothing wraps and nothing is rounded."""
        lazy, values = self.tree(shape, depth)
        wide = np.result_type(values, "i8")
        return lazy.astype(wide), values.astype(wide)

    def again(self, shape, depth):
        alike = [pair for pair in self.made if pair[1].shape == shape]
        return alike[self.draw(st.integers(0, len(alike) - 1))] if alike else self.leaf(shape)

    def binary(self, shape, depth):
        function = self.pick([np.add, np.subtract, np.multiply, np.maximum, np.less, np.equal])
        other = self.pick([shape, shape, (1, shape[1]), (shape[0], 1), (1, 1)])
        a, b = self.signed(shape, depth), self.tree(other, depth)
        b = (b[0][0], b[1][0]) if other[0] == 1 and self.pick([False, True]) else b
        b = self.pick([b, b, (b[1], b[1]), (2, 2), (0.5, 0.5)])
        pairs = self.pick([(a, b), (b, a)])
        return function(*(pair[0] for pair in pairs)), function(*(pair[1] for pair in pairs))

    def unary(self, shape, depth):
        steps = [
            np.negative,
            np.logical_not,
            lambda x: x.conj(),
            lambda x: x.real,
            lambda x: x.imag,
        ]
        function = self.pick([*steps, lambda x: x.real.clip(-1, 2)])
        return tuple(map(function, self.signed(shape, depth)))

    def where(self, shape, depth):
        lazy, values = zip(*(self.tree(shape, min(depth, k)) for k in (1, 9, 0)), strict=True)
        return tr.where(*lazy), np.where(*values)

    def transpose(self, shape, depth):
        return tuple(each.T for each in self.tree(shape[::-1], depth))

    def slice(self, shape, depth):
        steps, skipped = [self.pick([1, -1, 2]) for _ in shape], self.pick([0, 3])
        whole = tuple(
            skipped + length * abs(step) for length, step in zip(shape, steps, strict=True)
        )
        return tuple(
            x[skipped:, skipped:][:: steps[0], :: steps[1]] for x in self.tree(whole, depth)
        )

    def take(self, shape, depth):
        axis, length = self.pick([0, 1]), self.draw(st.integers(1, 14))
        whole = (length, shape[1]) if axis == 0 else (shape[0], length)
        some = st.lists(
            st.integers(-length, length - 1), min_size=shape[axis], max_size=shape[axis]
        )
        index = (slice(None),) * axis + (np.array(self.draw(some), int),)
        return tuple(each[index] for each in self.tree(whole, depth))

    def reduce(self, shape, depth):
        name, length = self.pick(REDUCTIONS), self.draw(st.integers(1, 14))
        whole, axis = self.pick(
            [((length, shape[1]), 0), ((shape[0], length), 1), ((length, 5), None)]
        )
        a, b = self.signed(whole, depth), self.signed(shape, 0)
        return tuple(
            y + getattr(x, name)(axis=axis, keepdims=True) for x, y in zip(a, b, strict=True)
        )

    def concatenate(self, shape, depth):
        axis = self.pick([0, 1])
        first = self.draw(st.integers(0, shape[axis]))
        shapes = [
            (n, shape[1]) if axis == 0 else (shape[0], n) for n in (first, shape[axis] - first)
        ]
        lazy, values = zip(*(self.tree(each, depth) for each in shapes), strict=True)
        return tr.concatenate(lazy, axis), np.concatenate(values, axis)

    def product(self, shape, depth):
        inner = self.draw(st.integers(1, 6))
        a = self.signed((shape[0], inner), min(depth, 2))
        is_symmetric = shape[0] == shape[1] and self.pick([True, False])
        b = (a[0].T, a[1].T) if is_symmetric else self.tree((inner, shape[1]), min(depth, 1))
        return a[0] @ b[0], a[1] @ b[1]

    def diagonal(self, shape, depth):
        offset = self.pick([0, 2])
        a, b = self.tree((shape[1], shape[1] + offset), depth), self.signed(shape, 0)
        return tuple(y - x.diagonal(offset) for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("ending", ["compute", "save", "to_dask"])
@given(data=st.data())
def test_a_random_expression_is_numpys(ending, data):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        trees = Trees(data.draw, folder := Path(name))
        side = st.sampled_from([1, 5, 5, 9, 9, 14, 0])
        lazy, wanted = trees.tree((data.draw(side), data.draw(side)), trees.pick([1, 2, 2, 3, 4]))
        if trees.pick([True, True, False]):
            stack.enter_context(small_tiles(5))
            stack.enter_context(small_strips())
        memory = trees.pick(["64MiB", "1GiB"])
        if ending == "compute":
            other, others = trees.made[data.draw(st.integers(0, len(trees.made) - 1))]
            found, beside = tr.compute(lazy, other, memory=memory)
            np.testing.assert_array_equal(beside, others, strict=True)
        elif ending == "save":
            result = lazy.save(folder / trees.pick(["out.zarr", "out.npy"]), memory=memory)
            assert result.report.plan.peak_memory <= result.report.plan.memory_limit
            found = result.compute()
        else:
            found = lazy.to_dask(memory=memory).compute()
        np.testing.assert_array_equal(found, wanted, strict=True)
