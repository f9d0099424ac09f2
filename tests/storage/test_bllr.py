"""The store of factors: plain Zarr, few files, and no damage unnoticed."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr

import tilerank as tr
from support import covariance, rebuild, relative_error, sample, smooth
from tilerank.errors import DamagedError, FormatError, InputChangedError
from tilerank.storage.stores import native

pytestmark = pytest.mark.usefixtures("here")

POINTS, W = covariance(200)


def files(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def test_a_store_of_version_1_opens():
    path, (_, w) = Path(__file__).with_name("version-1.bllr"), covariance(64)
    factors = tr.open(path)
    assert (factors.symmetric, factors.ranks.shape) == (True, (4, 4))
    assert relative_error(factors.compute(), rebuild(path)) < 1e-15
    assert relative_error(factors.compute(), w) == pytest.approx(factors.error)
    assert tr.verify(path).checksums == 4


def test_zarr_lists_the_group_and_the_digest_is_as_specified():
    tr.compress(W, "f", tol=1e-4, points=POINTS)
    group = zarr.open_group("f", mode="r")
    assert sorted(group.array_keys()) == ["column_order", "factors", "index", "row_order"]
    about = dict(group.attrs["tilerank"])
    digest, text = about.pop("digest"), json.dumps(about, sort_keys=True, separators=(",", ":"))
    assert digest == hashlib.sha256(text.encode()).hexdigest()
    zarr.open_group("f").attrs["mine"] = 1
    assert tr.verify("f").ok


def test_files_follow_bytes_and_not_blocks():
    tr.compress(W, "one", tol=1e-4, blocks=1)
    tr.compress(W, "many", tol=1e-4, blocks=40)
    assert len(files("one")) == len(files("many")) == 7


def test_one_block_reads_only_its_own_chunks():
    factors = tr.compress(sample((1200, 1200)), "f", tol=1e-12, block=100)
    with mock.patch.object(native, "read_chunk", wraps=native.read_chunk) as reading:
        factors.block(7, 3)
    assert reading.call_count <= 2 < len(files("f/factors/c"))


@pytest.mark.parametrize("harm", ["remove", "cut", "flip"])
def test_damage_to_any_file_is_an_error_on_every_read(harm):
    tr.compress(W, "good", tol=1e-4, points=POINTS)
    for path in files("good"):
        shutil.rmtree("f", ignore_errors=True)
        shutil.copytree("good", "f")
        victim, data = Path("f", *path.parts[1:]), bytearray(path.read_bytes())
        if harm == "remove":
            victim.unlink()
        else:
            data[data.find(b"digest") + 20 if path.suffix == ".json" else 3] ^= harm == "flip"
            victim.write_bytes(data[:-3] if harm == "cut" else data)
        for read in (tr.verify, np.asarray, lambda f: f.apply(W), lambda f: (W @ f).compute()):
            with pytest.raises(DamagedError):
                read(tr.open("f"))


def test_info_and_verify_name_the_chunk():
    tr.compress(W, "f", tol=1e-4)
    Path("f/factors/c/0").unlink()
    assert "factors/c/0" in tr.info("f").status
    with pytest.raises(DamagedError, match="factors is damaged: chunk c/0 is missing"):
        tr.verify("f")


def test_an_array_from_another_store_and_edited_metadata_are_damage():
    for name, tol in (("f", 1e-4), ("g", 1e-3)):
        tr.compress(W, name, tol=tol)
    shutil.rmtree("f/index")
    shutil.copytree("g/index", "f/index")
    with pytest.raises(DamagedError, match="another store"):
        tr.open("f")
    metadata = Path("g/zarr.json")
    metadata.write_text(metadata.read_text().replace('"symmetric":true', '"symmetric":false'))
    with pytest.raises(DamagedError, match="digest"):
        tr.open("g")
    metadata.write_text(metadata.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(FormatError, match="version 2"):
        tr.open("g")


def test_a_store_that_was_replaced_is_not_mixed_with_the_old():
    old = tr.compress(smooth(200, 200), "f", tol=1e-4)
    tr.compress(W, "f", tol=1e-4, overwrite=True)
    for read in (old.compute, lambda: old.apply(W), lambda: old.block(0, 0)):
        with pytest.raises(InputChangedError):
            read()
