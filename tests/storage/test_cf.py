"""Packed and missing values, against the libraries that wrote them."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import tilerank as tr
from support import assert_product, interrupted_after, run, sample, small_tiles
from tilerank.errors import DoesNotFitError, FormatError

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(Consolidated|saving variable|numpy.ndarray size)"
)

VALUES = np.round(50 + 10 * sample((37, 21)))
GAPPED = np.where(sample(VALUES.shape, bool), np.nan, VALUES)
SINGLE = np.float32
ENCODINGS = {
    "packed": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 10.0, "_FillValue": -9999},
    "single": {
        "dtype": "i2",
        "scale_factor": SINGLE(0.1),
        "add_offset": SINGLE(3),
        "_FillValue": 0,
    },
    "offset": {"dtype": "i1", "add_offset": 50.0, "_FillValue": -128},
    "long": {"dtype": "i4", "scale_factor": SINGLE(0.5), "add_offset": SINGLE(1), "_FillValue": -1},
    "float fill": {"dtype": "f4", "_FillValue": -999.9},
    "integer fill": {"dtype": "i2", "_FillValue": -1},
    "missing value": {"dtype": "f8", "missing_value": 1e20, "_FillValue": None},
    "unsigned": {"dtype": "i1", "_Unsigned": "true", "scale_factor": 0.4, "_FillValue": -1},
    "plain": {},
}


def write(form, encoding, values=GAPPED):
    """Returns the path, and the values as xarray reads them."""
    dataset = xr.Dataset({"t": (("y", "x"), values)}, {"y": np.arange(len(values))})
    if form.startswith("zarr"):
        dataset.to_zarr(
            "t", zarr_format=int(form[-1]), encoding={"t": encoding | {"chunks": (8, 8)}}
        )
    else:
        chunked = {"zlib": True, "chunksizes": (8, 8)} if form == "chunked" else {}
        dataset.to_netcdf("t", encoding={"t": encoding | chunked})
    with xr.open_dataset("t", engine="zarr" if "zarr" in form else "netcdf4") as stored:
        return "t", stored.t.values


@pytest.mark.parametrize("form", ["contiguous", "chunked", "zarr 2", "zarr 3"])
@pytest.mark.parametrize("name", ENCODINGS)
def test_values_are_those_of_xarray(here, caplog, form, name):
    path, wanted = write(form, ENCODINGS[name])
    assert_array_equal(np.isnan(wanted), np.isnan(GAPPED))
    matrix = tr.open(path)
    assert_array_equal(matrix.compute(), wanted, strict=True)
    assert_array_equal(matrix[::-2, 3::5].T.compute(), wanted[::-2, 3::5].T)
    for dtype in ("f8", "c16"):  # A product reads its operands in its own type.
        assert_array_equal((matrix[:, :1] @ np.ones((1, 1), dtype)).compute().real, wanted[:, :1])
    assert ("decoded" in tr.convert(path, "copy.zarr").report.notes[0]) == (name != "plain")
    assert not caplog.text


@pytest.mark.parametrize("form", ["contiguous", "zarr 2", "zarr 3"])
def test_the_stored_values_can_be_had(here, form):
    path, _ = write(form, ENCODINGS["packed"])
    stored = np.nan_to_num(np.round((GAPPED - 10) / 0.01), nan=-9999).astype("i2")
    assert_array_equal(tr.open(path, decode=False).compute(), stored, strict=True)
    if form == "contiguous":
        run("convert", path, "raw.npy", "--no-decode")
        assert_array_equal(np.load("raw.npy"), stored)
    else:
        assert_array_equal(tr.open(zarr.open("t/t"), decode=False).compute(), stored)
        assert tr.open(zarr.open("t/t")).dtype == "f8"


@pytest.mark.parametrize("form", ["chunked", "zarr 2", "zarr 3"])
def test_plain_integers_keep_their_type(here, form):
    values = np.array([[-32767, 0] * 4] * 8, "i2")
    assert_array_equal(tr.open(write(form, {}, values)[0]).compute(), values, strict=True)


@pytest.mark.parametrize("version", [2, 3])
def test_zarrs_own_fill_value_is_a_number(here, version):
    zarr.create_array("z", data=np.array([[7, 1]]), fill_value=7, zarr_format=version)
    assert tr.open("z").compute().tolist() == [[7, 1]]
    held = zarr.create_array({}, data=np.array([[7, 1]]), attributes={"missing_value": "7"})
    assert_array_equal(tr.open(held).compute(), [[np.nan, 1]])


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [("f4", {}), ("f8", {"missing_value": [1.0, 3.0]}), ("i2", {"scale_factor": 0.5})],
)
def test_what_was_never_written_is_missing_as_in_netcdf4(here, dtype, attributes):
    with netCDF4.Dataset("t.nc", "w") as file:
        variable = file.createVariable("t", dtype, [file.createDimension(n, 3) for n in "yx"])
        variable.setncatts(attributes)
        variable[1] = [1, 2, 3]
        wanted = variable[:].filled(np.nan)
    assert_array_equal(tr.open("t.nc").compute(), wanted)


def test_a_missing_value_in_double_precision_matches_single_values(here):
    zarr.create_array("z", data=np.float32([[1e20, 1]]), attributes={"missing_value": 1e20})
    assert_array_equal(tr.open("z").compute(), [[np.nan, 1]])


@pytest.mark.parametrize(
    ("attributes", "error"),
    [
        ({"scale_factor": [1, 2]}, FormatError),
        ({"add_offset": "none"}, FormatError),
        ({"_FillValue": -1}, DoesNotFitError),
        ({"scale_factor": 1e300}, DoesNotFitError),
    ],
)
def test_what_cannot_be_decoded_can_be_read_as_stored(here, attributes, error):
    zarr.create_array("z", data=np.array([[2**53 + 1, -1]]), attributes=attributes)
    with pytest.raises(error, match="decode=False"):
        tr.open("z").compute()
    assert tr.open("z", decode=False).compute().tolist() == [[2**53 + 1, -1]]


def test_a_product_resumes_only_with_the_same_decoding(here):
    path, wanted = write("chunked", ENCODINGS["packed"], 50 + sample((96, 40)))
    with small_tiles():
        with interrupted_after(2):
            (tr.open(path, decode=False) @ wanted.T).save("c.zarr")
        with interrupted_after(3):
            (tr.open(path) @ wanted.T).save("c.zarr")
        stored = (tr.open(path) @ wanted.T).save("c.zarr")
    assert stored.report.tasks_resumed == 3
    assert_product(stored.compute(), wanted, wanted.T)


@pytest.mark.parametrize("form", ["contiguous", "chunked"])
def test_the_default_fill_among_packed_integers_is_not_silent(here, caplog, form):
    values = np.linspace(250, 310, 64).reshape(8, 8)
    packing = {"dtype": "i2", "scale_factor": 60 / 65534, "add_offset": 280.0}
    path, wanted = write(form, packing, values)
    assert_array_equal(tr.open(path)[1:].compute(), wanted[1:])
    assert not caplog.text
    assert np.isnan(tr.open(path).compute()[0, 0])
    assert caplog.text.count("holds -32767") == caplog.text.count("another _FillValue") == 1
    path, wanted = write(form, packing | {"_FillValue": -32768}, values)
    assert_array_equal(tr.open(path).compute(), wanted)


@pytest.mark.parametrize("longer", ["t", "other"])
def test_a_variable_shorter_than_its_dimension_is_not_silent(here, caplog, longer):
    with netCDF4.Dataset("t.nc", "w") as file:
        axes = [file.createDimension("t", None), file.createDimension("x", 2)]
        file.createVariable("a", "f8", axes)[:2] = [[1, 2], [3, 4]]
        file.createVariable(longer, "f8", axes[:1])[:] = [0, 1, 2]
    assert tr.open("t.nc").compute().tolist() == [[1, 2], [3, 4]]
    assert "dimensions are 3 × 2" in caplog.text
    caplog.clear()
    assert tr.open("t.nc", key=longer).shape == (3,)
    with netCDF4.Dataset("t.nc", "r+") as file:
        file["a"][-1, -1] = np.ma.masked
    assert_array_equal(tr.open("t.nc").compute(), [[1, 2], [3, 4], [np.nan] * 2])
    assert not caplog.text


@pytest.mark.parametrize("attribute", ["missing_value", "_FillValue"])
@pytest.mark.parametrize("marker", ["NA", "", h5py.Empty("f8"), np.bytes_("n/a"), ["NA", "2"]])
def test_a_marker_that_is_no_number_is_ignored(here, attribute, marker):
    with h5py.File("m.h5", "w") as file:
        file.create_dataset("m", data=[[1, 2]]).attrs[attribute] = marker
    wanted = np.array([[1, np.nan if isinstance(marker, list) else 2]])
    assert_array_equal(tr.open("m.h5").compute(), wanted, strict=True)


@pytest.mark.parametrize(("attribute", "value"), [("_FillValue", "NaN"), ("add_offset", "5.0")])
def test_absent_chunks_are_reported_as_they_are_decoded(here, attribute, value):
    with h5py.File("m.h5", "w") as file:
        dataset = file.create_dataset("m", (2, 2), "f8", chunks=(1, 2))
        dataset[0], dataset.attrs[attribute] = 1, 0.0 if value == "NaN" else 5.0
    assert_array_equal(tr.open("m.h5").compute()[1], float(value))
    assert f"1 of 2 chunks absent, and read as {value}," in tr.info("m.h5").status
