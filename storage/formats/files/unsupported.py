"""Formats that are known and cannot be read. As raw values or as text, they would be misread."""

import re

from tilerank.errors import FormatError
from tilerank.storage.formats.files.stream import Stream

_OWN_LIBRARY = "Load it with its own library, and save the matrix as .npy"
_IMAGE = "an image. Compare it with similarity_map, or load it with Pillow and save it as .npy"
_BY_CONTENT = {
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb"CDF[\x01\x02\x05]": "netCDF 3. Convert it with nccopy -k nc4",
    rb"\x0e\x03\x13\x01": "HDF4. Convert it with h4toh5",
    rb"GRIB...[\x01\x02]": "GRIB. Convert it with grib_to_netcdf -k 3",
    rb"\x80[\x02-\x05]": "a pickle, which could run any code. Save the matrix as .npy",
    rb".{257}ustar": "a tar archive. Extract it",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 archive. Extract it",
    rb"version https://git-lfs": "a pointer of Git LFS. Fetch the file with git lfs pull",
    rb"(RD[XA]\d\n)?X\n\0\0\0[\x02\x03]": "R's data. Save the matrix with write.csv",
    rb"SQLite format 3\0": "an SQLite database. Export the table as CSV",
    rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xee]|II[*+]\0|MM\0[*+]|GIF8[79]a": _IMAGE,
    rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x04]\0": f"in the IDX format of MNIST. {_OWN_LIBRARY}",
    rb"SIMPLE  = ": f"FITS. {_OWN_LIBRARY}",
    rb".{344}n[+i]1\0": f"NIfTI. {_OWN_LIBRARY}",
    rb"GGUF.\0\0\0": f"GGUF. {_OWN_LIBRARY}",
    rb"\0\x12\x7b[\x4e\x50]": f"in PETSc's binary format. {_OWN_LIBRARY}",
    rb"##fileformat=VCF|BCF\x02": f"VCF or BCF. {_OWN_LIBRARY}",
    rb"<stata_dta>|\$FL[23]@": f"Stata's or SPSS's data. {_OWN_LIBRARY}",
}
_BINS = {".fbin": "<f4", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1"}
"""The dtypes of formats that only their suffix reveals. Their files begin with the shape."""


def refuse_known_format(stream: Stream, head: bytes) -> None:
    for pattern, problem in _BY_CONTENT.items():
        if re.match(pattern, head, re.S):
            raise FormatError(f"{stream} is {problem}.")


def unknown_binary(stream: Stream, head: bytes) -> FormatError:
    if not stream.is_plain:
        return FormatError(f"{stream} holds an unknown binary format. Unpack it, and try again.")
    if dtype := _BINS.get(suffix := stream.path.suffix.lower()):
        rows, cols = (int.from_bytes(head[start : start + 4], "little") for start in (0, 4))
        return FormatError(
            f"{stream} is a {suffix} file: raw values after their shape. Pass shape=({rows}, "
            f"{cols}), dtype='{dtype}', offset=8 (--shape {rows}x{cols} --dtype '{dtype}' "
            "--offset 8)."
        )
    return FormatError(
        f"{stream} is in an unknown binary format. If it is raw values, with nothing between its "
        "rows, give shape= and dtype= (--shape, --dtype); otherwise save it as Zarr, .npy, HDF5, "
        "Parquet or text."
    )
