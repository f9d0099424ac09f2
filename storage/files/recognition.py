"""Which format a file is in, by its content. Each format's library loads when it is needed."""

import re
from dataclasses import replace

from tilerank.errors import ArgumentError, FormatError
from tilerank.storage.files import npy, npz, safetensors
from tilerank.storage.files.binary import open_binary
from tilerank.storage.files.stream import Stream
from tilerank.storage.opened import Opened, chosen
from tilerank.storage.paths import Place
from tilerank.storage.reading import Reading
from tilerank.storage.view import View

_HDF5 = b"\x89HDF\r\n\x1a\n"
_UNSUPPORTED = {
    rb"MATLAB 5\.0": "is in MATLAB's older format. Save it with -v7.3, or use scipy.io.loadmat",
    rb"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    rb"CDF[\x01\x02\x05]": "is netCDF 3. Convert it with nccopy -k nc4",
    rb"\x80[\x02-\x05]": "is a pickle, which could run any code. Save the matrix as .npy",
    rb"ARROW1\0": "is an Arrow or Feather file. Save it as Parquet",
    rb".{257}ustar": "is a tar archive. Extract it",
    rb"version https://git-lfs": "is a pointer of Git LFS. Fetch the file with git lfs pull",
    rb"\d+ \d+\n\S+ [^\n]*[\0-\x08]": "is word2vec's binary format. Save it with binary=False",
}
_WIDE = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"(?:[\t-\r -~]\0){2}(?:[^\0].|\0[^\0])*\Z": "utf-16-le",
    rb"(?:\0[\t-\r -~]){2}(?:[^\0].|\0[^\0])*\Z": "utf-16-be",
}


def open_file(path: Place, reading: Reading) -> Opened:
    if reading.shape is not None:
        return open_binary(path, reading)
    stream = Stream(path)
    head = stream.head()
    if head.startswith(npz.MAGIC):
        members = npz.members(path)
        if any(name.endswith(".npy") for name in members):
            return npz.open_npz(path, members, reading.key)
        name = chosen(f"{path} is a zip archive", dict.fromkeys(members, (2, 2)), reading.key)
        return _open_stream(npz.member_stream(path, name), replace(reading, key=None))
    if _is_hdf5(head):
        from tilerank.storage.files.hdf5 import open_hdf5

        return open_hdf5(path, reading.key)
    if _is_parquet(head):
        from tilerank.storage.files.parquet import open_parquet

        return open_parquet(path, reading)
    if safetensors.is_safetensors(head):
        return safetensors.open_safetensors(path, reading.key)
    if safetensors.is_index(head):
        return safetensors.open_index(path, reading.key)
    return _open_stream(stream, reading)


def _open_stream(stream: Stream, reading: Reading) -> Opened:
    """The formats that can be read from front to back."""
    stream = stream.decompressed()
    if reading.key is not None:
        raise ArgumentError(
            f"{stream} holds one matrix, so it has no key {reading.key!r}. Omit it."
        )
    if (head := stream.head()).startswith(npy.MAGIC):
        return npy.open_npy(stream)
    if _is_hdf5(head) or _is_parquet(head) or safetensors.is_safetensors(head):
        raise FormatError(
            f"{stream} is read by offset, which compression forbids. Unpack it first."
        )
    for pattern, advice in _UNSUPPORTED.items():
        if re.match(pattern, head, re.S):
            raise FormatError(f"{stream} {advice}.")
    wide = (name for pattern, name in _WIDE.items() if re.match(pattern, head, re.S))
    if encoding := reading.encoding or next(wide, None):
        stream = Stream(stream.path, stream.member, stream.compression, encoding, stream.memory)
        head = stream.head()
    if b"\0" in head:
        raise FormatError(
            f"{stream} is in an unknown binary format. If it is raw values, give shape= and dtype= "
            "(--shape, --dtype); otherwise save it as Zarr, .npy, HDF5, Parquet or text."
        )
    if re.match(rb"(\xef\xbb\xbf)?\s*%%?MatrixMarket", head, re.I):
        from tilerank.storage.files.market import open_market

        return open_market(stream, reading)
    from tilerank.storage.text.source import TextSource

    return Opened(View.of(TextSource(stream, reading)), 2, "text")


def _is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_HDF5, start) for start in (0, 512, 1024, 2048))


def _is_parquet(head: bytes) -> bool:
    """Not a table of text whose first column is called PAR1."""
    return head.startswith(b"PAR1") and bool(re.search(rb"[\0-\x08\x15]", head))
