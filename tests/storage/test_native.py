"""The stored format, and the damage that it reveals."""

import hashlib
import json
import shutil
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import xxhash
import zarr

import tilerank as tr
from support import DTYPES, sample
from tilerank.errors import DamagedError, FormatError, InputChangedError

VALUES = sample((20, 30))


@pytest.fixture
def store(here):
    tr.convert(VALUES, "a.zarr", chunks=(8, 8))
    return here / "a.zarr"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(20, 30), (9,), (0, 4)])
def test_zarr_and_dask_read_it_and_may_add_attributes(here, dtype, shape):
    values = sample(shape, dtype)
    tr.convert(values, "a.zarr", chunks=(8,) * len(shape))
    np.testing.assert_array_equal(zarr.open_array("a.zarr")[...], values, strict=True)
    np.testing.assert_array_equal(da.from_zarr("a.zarr").compute(), values, strict=True)
    zarr.open_array("a.zarr", mode="r+").attrs["units"] = "m"
    assert tr.verify("a.zarr").checksums is not None


def test_it_is_as_the_format_page_says(store):
    table = b"".join(
        xxhash.xxh3_64_intdigest((store / f"c/{i}/{j}").read_bytes()).to_bytes(8, "little")
        for i in range(3)
        for j in range(4)
    )
    assert (store / "tilerank.checksums").read_bytes() == table
    digest = hashlib.sha256(b"float64 20 30 8 8\n" + table).hexdigest()
    mark = json.loads((store / "zarr.json").read_text())["attributes"]["tilerank"]
    assert mark == {"format": 1, "kind": "matrix", "digest": digest}


def test_version_1_still_opens():
    stored = tr.open(Path(__file__).with_name("version-1.zarr"))
    assert np.array_equal(stored.compute(), np.arange(15, dtype="f4").reshape(3, 5))


def flip(position):
    def damage(chunk):
        data = bytearray(chunk.read_bytes())
        data[position] ^= 1
        chunk.write_bytes(data)

    return damage


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda chunk: chunk.write_bytes(b""),
    "truncated": lambda chunk: chunk.write_bytes(chunk.read_bytes()[:-1]),
    "extended": lambda chunk: chunk.write_bytes(chunk.read_bytes() + b"\0"),
    "flipped": flip(100),
    "flipped in the CRC": flip(-1),
    "swapped": lambda chunk: shutil.copy(chunk.with_name("0"), chunk),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_read_names_a_damaged_chunk(store, damage):
    DAMAGE[damage](store / "c/1/2")
    a = tr.open(store)
    for read in (
        a[9, 17].compute,
        (a @ a.T).compute,
        a.to_dask().compute,
        tr.open(zarr.open_array(store)).compute,
        lambda: a.save("b.npy"),
        lambda: tr.verify(store),
    ):
        with pytest.raises(DamagedError, match="chunk c/1/2"):
            read()
    assert np.array_equal(a[:8].compute(), VALUES[:8])
    assert tr.info(store).complete == ("flipped" in damage or damage == "swapped")


def edit(old, new):
    def damage(store):
        text = (store / "zarr.json").read_text()
        assert old in text
        (store / "zarr.json").write_text(text.replace(old, new))

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda store: (store / "tilerank.checksums").unlink(),
        lambda store: flip(3)(store / "tilerank.checksums"),
        lambda store: (store / "zarr.json").unlink(),
        edit('"tilerank"', '"tileranj"'),
        edit("float64", "int64"),
        edit("little", "big"),
        edit("    30\n", "    31\n"),
    ],
)
def test_damaged_metadata_is_not_taken_for_a_foreign_store(store, damage):
    damage(store)
    with pytest.raises(DamagedError):
        tr.open(store)
    assert np.array_equal(tr.open(VALUES).save(store, overwrite=True).compute(), VALUES)


def test_an_unknown_version_is_refused(store):
    edit('"format": 1', '"format": 2')(store)
    with pytest.raises(FormatError, match=r"version 2.*Upgrade"):
        tr.open(store)


def test_a_replaced_store_is_not_read_through_an_old_handle(store):
    old = tr.open(store)
    tr.convert(VALUES + 1, store, chunks=(8, 8), overwrite=True)
    for read in (old.compute, old.to_dask().compute):
        with pytest.raises(InputChangedError, match="Open it again"):
            read()
