import dask.array as da
import numpy as np
import pytest
import zarr

import tilerank as tr
from support import DTYPES, sample
from tilerank.errors import ArgumentError, DamagedError, WrongProductError


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_product_passes_and_one_wrong_entry_fails(here, dtype):
    a, b = sample((120, 10), dtype, 1), sample((10, 90), dtype, 2)
    values = tr.matmul(a, b).save("c.zarr").compute()
    assert tr.verify("c.zarr", a=a, b=b).product_error <= 1
    values[77, 5] = not values[77, 5] if dtype == "bool" else values[77, 5] + 1
    tr.convert(values, "wrong.zarr")
    with pytest.raises(WrongProductError, match="row 77"):
        tr.verify("wrong.zarr", a=a, b=b)


@pytest.mark.parametrize("inner", [300, 5000, 1_000_000])
@pytest.mark.parametrize("side", [1, 5])
@pytest.mark.parametrize("value", [0.1, 1 / 3, 1e-25, 1e15])
def test_sums_whose_rounding_errors_all_lean_one_way(here, inner, side, value):
    a, b = np.full((side, inner), value, "f4"), np.full((inner, side), value, "f4")
    assert tr.verify(tr.matmul(a, b).save("c.zarr"), a, b).ok


def test_no_row_of_many_is_wrongly_blamed(here):
    a, b = sample((60_000, 10), "f2", 1), sample((10, 90), "f2", 2)
    assert tr.verify(tr.matmul(a, b).save("c.zarr"), a, b).ok


def test_every_kind_of_operand_and_result(here):
    a, x = sample((30, 20), "f4"), sample(20, "f4")
    np.savetxt("a.txt", a)
    for number, (left, right) in enumerate(
        [(a, x), (x, a.T), (x, x), ("a.txt", da.from_array(x)), (tr.matmul(a, a.T), a), (a[:0], x)]
    ):
        for suffix in ("zarr", "txt")[: 1 + (number < 5)]:
            tr.matmul(left, right).save(f"{number}.{suffix}")
            assert tr.verify(f"{number}.{suffix}", left, right).ok


def test_nan_in_an_operand_neither_fails_nor_hides_a_fault(here):
    a, b = sample((40, 30)), sample((30, 20))
    b[3, 4], a[5, 6] = np.nan, np.inf
    values = tr.matmul(a, b).save("c.zarr").compute()
    assert tr.verify("c.zarr", a, b).ok
    values[9, 9] += 1e-6
    np.save("wrong.npy", values)
    with pytest.raises(WrongProductError, match="row 9"):
        tr.verify("wrong.npy", a, b)


def test_wrong_operands_and_stray_nan(here):
    a, b = sample((20, 20)), sample((20, 20), seed=1)
    zarr.create_array("c.zarr", data=a @ b)
    assert tr.verify("c.zarr", a, b).checksums is None
    for operands in ((b, a), (a, b.T), (a, b[:, 1:])):
        with pytest.raises(WrongProductError):
            tr.verify("c.zarr", *operands)
    zarr.open_array("c.zarr")[3, 3] = np.nan
    with pytest.raises(WrongProductError, match="row 3"):
        tr.verify("c.zarr", a, b)
    with pytest.raises(ArgumentError, match="both"):
        tr.verify("c.zarr", a=a)


def test_all_damaged_chunks_are_listed(here):
    tr.convert(sample((20, 20)), "a.zarr", chunks=(5, 5))
    (here / "a.zarr/c/0/1").unlink()
    (here / "a.zarr/c/3/3").write_bytes(b"")
    with pytest.raises(DamagedError, match=r"c/0/1 is missing.*c/3/3 has 0 bytes"):
        tr.verify("a.zarr")


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_a_large_integer_that_is_off_by_one(here, dtype):
    a = np.random.default_rng(0).integers(-(10**8) * (dtype == "i8"), 10**8, (200, 200), dtype)
    values = a @ a
    assert tr.verify(tr.convert(values, "c.zarr"), a, a).ok
    values[3, 4] += 1
    with pytest.raises(WrongProductError, match="row 3"):
        tr.verify(tr.convert(values, "wrong.zarr"), a, a)


def test_roundings_that_the_stored_result_does_not_show(here):
    half, flags = tr.open(sample((300, 300), "f2")), sample((30, 30), bool)
    assert tr.verify((half @ half @ half).save("chain.zarr"), half @ half, half).ok
    single = sample((50, 50), "f4")
    assert tr.verify(tr.matmul(single, single, "f2").save("half.txt"), single, single).ok
    for dtype in ("bool", "int64"):
        assert tr.verify(tr.matmul(flags, flags, dtype).save(f"{dtype}.txt"), flags, flags).ok


def test_a_lazy_product_is_refused():
    with pytest.raises(ValueError, match="Save it first"):
        tr.verify(tr.matmul(np.eye(2), np.eye(2)))
