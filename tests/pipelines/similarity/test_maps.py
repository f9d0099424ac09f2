import struct
import zlib
from contextlib import suppress
from itertools import product
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tilerank as tr
from support import names, run, sample, small_tiles
from tilerank.errors import (
    ArgumentError,
    DamagedError,
    DoesNotFitError,
    FormatError,
    InputChangedError,
    MemoryLimitError,
    ShapeError,
)
from tilerank.storage.formats.images import png

pytestmark = pytest.mark.usefixtures("here")


def texture(shape, dtype="u1", seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)


def dots(a, b):
    a, b = (np.atleast_3d(image)[..., :3] / np.iinfo(image.dtype).max for image in (a, b))
    return (a * b).sum(axis=2)


def write_png(path, image, interlaced=False):
    """Pillow writes no 16-bit colours. The lines take each of the five filters in turn."""
    passes = [
        (0, 0, 8, 8),
        (0, 4, 8, 8),
        (4, 0, 8, 4),
        (0, 2, 4, 4),
        (2, 0, 4, 2),
        (0, 1, 2, 2),
        (1, 0, 2, 1),
    ]
    data, size = b"", image.shape[2] * image.itemsize
    for top, start, down, across in passes if interlaced else [(0, 0, 1, 1)]:
        part = image[top::down, start::across].astype(image.dtype.newbyteorder(">"))
        lines = np.pad(part.reshape(len(part), -1).view("u1").astype(int), ((1, 0), (size, 0)))
        left, up, corner = near = np.stack(
            [lines[1:, :-size], lines[:-1, size:], lines[:-1, :-size]]
        )
        paeth = np.choose(np.abs(near - (left + up - corner)).argmin(axis=0), near)
        for k, line in enumerate(lines[1:, size:]):
            guess = (0 * up, left, up, (left + up) // 2, paeth)[k % 5][k]
            data += bytes([k % 5]) + (line - guess).astype("u1").tobytes()
    colour = (0, 4, 2, 6)[image.shape[2] - 1]
    header = struct.pack(
        ">IIBBBBB", *image.shape[1::-1], 8 * image.itemsize, colour, 0, 0, interlaced
    )
    packed = zlib.compress(data)
    chunks = [b"IHDR" + header, b"IDAT" + packed[:100], b"IDAT" + packed[100:], b"IEND"]
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    Path(path).write_bytes(png.SIGNATURE + b"".join(framed))


def test_two_textures_in_chunks_give_the_map_of_one_piece():
    a, b = texture((1024, 1024, 3)), texture((1024, 1024, 4), seed=1)
    whole = tr.similarity_map(a, b).compute()
    assert whole.dtype == np.float32
    assert np.allclose(whole, dots(a, b), rtol=1e-6, atol=0)
    zarr.create_array("a", data=a, chunks=(512, 512, 3))
    chunked = tr.similarity_map("a", da.from_array(b, (512, 512, 2)))
    tr.convert(chunked, "map.zarr", chunks=(512, 512))
    assert np.array_equal(zarr.open_array("map.zarr")[...], whole)


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_keeps_every_bit_and_alpha_is_ignored(channels, dtype, interlaced, monkeypatch):
    monkeypatch.setattr(png, "_STRIP", 500)
    write_png("a.png", a := texture((37, 29, channels), dtype), interlaced)
    b = texture((37, 29, 3), seed=1)
    if interlaced and (channels, dtype) == (2, "u2"):
        with pytest.raises(FormatError, match="8-bit"):
            tr.similarity_map("a.png", b)
        return
    with small_tiles():
        found = tr.similarity_map("a.png", b).compute()
        assert np.array_equal(found, tr.similarity_map(a, b).compute())
    assert np.allclose(found, dots(a[..., : 3 if channels > 2 else 1], b), rtol=1e-6)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *[(mode, "png") for mode in ("P", "1", "LA")],
        *[("RGB", s) for s in ("jpg", "bmp", "webp", "tga")],
        ("CMYK", "tif"),
        ("P", "gif"),
        ("I;16", "tif"),
    ],
)
def test_files_as_pillow_saves_them(mode, suffix):
    picture = Image.fromarray(texture((40, 30), "u2") if mode == "I;16" else texture((40, 30, 3)))
    picture.convert(mode).save(path := f"a.{suffix}")
    with Image.open(path) as saved, small_tiles():
        a = np.asarray(saved if mode == "I;16" else saved.convert("RGB"))
        b = texture((40, 30, 3), seed=1)
        assert np.allclose(tr.similarity_map(path, b).compute(), dots(a, b), rtol=1e-6)
        saved.load()
        assert np.allclose(tr.similarity_map(saved, b).compute(), dots(a, b), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"])
def test_a_tiff_is_read_rightly_or_refused(dtype):
    values, read = texture((20, 30, 3), dtype.replace("f", "u")).astype(dtype), set()
    layouts = {
        "grey": (values[..., 0], {}),
        "inverted": (~values[..., 0] if "u" in dtype else -values[..., 0], {"photometric": 0}),
        "rgb": (values, {"photometric": 2}),
        "planes": (np.moveaxis(values, 2, 0), {"photometric": 2, "planarconfig": 2}),
        "bands": (np.moveaxis(values, 2, 0), {"photometric": 1, "planarconfig": 2}),
    }
    for (name, (data, tags)), order, packing in product(layouts.items(), "<>", [None, "zlib"]):
        tifffile.imwrite("a.tif", data, byteorder=order, compression=packing, **tags)
        meant = values if data.ndim == 3 else values[..., 0]
        with suppress(FormatError):
            found = tr.similarity_map("a.tif", "a.tif").compute()
            assert np.allclose(found, tr.similarity_map(meant, meant).compute()), (name, order)
            read.add(name)
    assert read >= {"u1": {"grey", "rgb", "planes"}, "u2": {"grey", "rgb"}, "f4": {"grey"}}.get(
        dtype, set()
    )


def test_a_photograph_is_turned_as_a_viewer_shows_it():
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(texture((20, 30, 3))).save("a.jpg", exif=exif)
    with Image.open("a.jpg") as saved:
        a = np.rot90(np.asarray(saved), -1)
    assert np.allclose(tr.similarity_map("a.jpg", a).compute(), dots(a, a))


def test_arrays_in_any_layout_and_windows_of_the_map():
    a, b = sample((50, 40, 5)), sample((50, 40, 5), seed=1)
    a[3, 4], a[5, 6, 1], b[7, 8] = 0, np.nan, 1e200 * a[7, 8]
    np.save("a.npy", a)
    np.save("b.npy", np.asfortranarray(b))
    unit = [v / np.abs(v).max(axis=2, keepdims=True).clip(1e-300) for v in (a, b)]
    wanted = np.vecdot(*unit) / np.prod(np.linalg.norm(unit, axis=3), axis=0).clip(1e-300)
    for images in (("a.npy", "b.npy"), (np.load("a.npy", "r"), np.asfortranarray(b))):
        with small_tiles():
            found = tr.similarity_map(*images, "cosine")
            np.testing.assert_allclose(found.compute(), wanted, atol=1e-15)
            np.testing.assert_allclose(
                found[::-3, 5::2].T.compute(), wanted[::-3, 5::2].T, atol=1e-15
            )
    four = tr.similarity_map(a[..., :4], a[..., :4], alpha=False).compute()
    np.testing.assert_allclose(four, (a[..., :4] ** 2).sum(axis=2))
    with pytest.raises(DoesNotFitError):
        tr.similarity_map(b, b).compute()


def test_a_png_states_its_scale():
    write_png("a.png", a := texture((70, 50, 3)))
    write_png("b.png", b := texture((70, 50, 3), "u2", 1))
    said = run("similarity-map", "a.png", "b.png", "-o", "map.png").stdout
    with Image.open("map.png") as picture:
        assert (picture.mode, picture.size) == ("L", (50, 70))
        assert "black is 0 and white is 3" in picture.text["Description"]
        assert picture.text["Description"] in said
        assert np.abs(np.asarray(picture) - dots(a, b) * 85).max() <= 0.5001
    window = tr.similarity_map("a.png", "b.png")[10:].T
    assert window.plan("part.png").tasks == window.save("part.png").report.tasks_run
    field = sample((70, 50, 3))
    squares = np.vecdot(field, field)
    for scale in (None, (1, 2)):
        with small_tiles():
            tr.similarity_map(field, field).save("map.png", scale=scale, overwrite=True)
        levels = np.interp(squares, scale or (squares.min(), squares.max()), (0, 255))
        with Image.open("map.png") as picture:
            assert np.abs(np.asarray(picture) - levels).max() <= 0.5001


def test_an_image_that_changed_after_it_was_opened_is_noticed():
    write_png("a.png", texture((30, 20, 3)))
    found = tr.similarity_map("a.png", "a.png")
    write_png("a.png", texture((20, 30, 3)))
    with pytest.raises(InputChangedError):
        found.compute()


def test_refusals():
    write_png("a.png", a := texture((30, 20, 3)))
    Path("cut.png").write_bytes((whole := Path("a.png").read_bytes())[:-300])
    Path("flipped.png").write_bytes(whole[:-400] + bytes([whole[-400] ^ 1]) + whole[-399:])
    Path("notes.png").write_text("not a picture")
    Image.new("RGB", (4000, 4000)).save("large.jpg")
    for error, message, images in [
        (ShapeError, "30 × 20 pixels .* 20 × 30", ("a.png", a.swapaxes(0, 1))),
        (ShapeError, "differ in channels", (a, sample((30, 20, 5)))),
        (ShapeError, "H × W × C", (a[None], a)),
        (ArgumentError, "dot, cosine", (a, a, "euclidean")),
        (DamagedError, "cut short", ("cut.png", a)),
        (DamagedError, "damaged", ("flipped.png", a)),
        (FormatError, "not an image", ("notes.png", a)),
        (MemoryLimitError, "large.jpg, which .* is decoded whole", ("large.jpg", "large.jpg")),
    ]:
        with pytest.raises(error, match=message):
            tr.similarity_map(*images).save("map.png", memory="128MiB")
    assert not [name for name in names() if name.startswith("map")]


@given(st.lists(st.tuples(st.integers(8, 400), st.integers(0, 255)), max_size=3), st.booleans())
def test_a_changed_png_gives_its_map_or_an_error(changes, interlaced):
    write_png("a.png", a := texture((12, 10, 3)), interlaced)
    data = bytearray(Path("a.png").read_bytes())
    for place, byte in changes:
        data[place] = byte
    Path("a.png").write_bytes(data)
    with suppress(tr.TilerankError):
        assert np.allclose(tr.similarity_map("a.png", a).compute(), dots(a, a))
