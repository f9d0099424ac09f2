import numpy as np
import pytest
import zarr

import tilerank as tr
from support import names, sample, small_tiles
from tilerank.errors import DoesNotFitError, RefusedError


def test_through_every_format(here):
    values = sample((70, 45))
    np.savetxt("a.txt", values)
    with small_tiles():
        for source, dest in zip(
            ["a.txt", "b.zarr", "c.npy"], ["b.zarr", "c.npy", "d.csv"], strict=True
        ):
            assert np.array_equal(tr.convert(source, dest).compute(), values)
    assert np.array_equal(np.loadtxt("d.csv", delimiter=","), values)
    assert names() == ["a.txt", "b.zarr", "c.npy", "d.csv"]


def test_chunks_and_dtype_of_a_product(here):
    a = sample((50, 20), "i8")
    tr.convert(tr.matmul(a, a.T), "c.zarr", chunks=(7, 11))
    tr.convert(tr.matmul(a, a.T), "d.zarr", dtype="f4")
    assert zarr.open_array("c.zarr").chunks == (7, 11)
    assert np.array_equal(zarr.open_array("c.zarr")[...], a @ a.T)
    np.testing.assert_array_equal(zarr.open_array("d.zarr"), (a @ a.T).astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.1, "f2"),
        (65519.0, "f2"),
        (np.inf, "f2"),
        (np.nan, "f4"),
        (-128.0, "i1"),
        (2**53, "f8"),
        (-(2**63), "f4"),
        (1, "bool"),
        (True, "c8"),
    ],
)
def test_values_that_fit(here, value, dtype):
    values = np.array([[value, False]])
    found = tr.convert(values, "a.zarr", dtype=dtype).compute()
    np.testing.assert_array_equal(found, values.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (65520.0, "f2"),
        (1e300j, "c8"),
        (1.5, "i4"),
        (np.nan, "i8"),
        (2.0**63, "i8"),
        (-1, "u8"),
        (2, "bool"),
        (2**53 + 1, "f8"),
        (2**63 - 1, "f8"),
        (-70_000, "f2"),
    ],
)
def test_values_that_do_not(here, value, dtype):
    with pytest.raises(DoesNotFitError):
        tr.convert(np.array([[0, value]]), "a.zarr", dtype=dtype)
    assert names() == []


@pytest.mark.parametrize(
    ("source", "dest", "options"),
    [
        (np.eye(2) * 1j, "a.zarr", {"dtype": "f8"}),
        (np.eye(2), "a.npy", {"chunks": (1, 1)}),
        (np.eye(2), "a.zarr", {"chunks": (0, 1)}),
        (np.eye(2), "a.zarr", {"chunks": 2}),
        (tr.random((10**5, 10**5)), "a.zarr", {"chunks": (2, 2)}),
        (np.zeros((0, 3)), "a.txt", {}),
    ],
)
def test_refusals(here, source, dest, options):
    with pytest.raises(RefusedError):
        tr.convert(source, dest, **options)
    assert names() == []
