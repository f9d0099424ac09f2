"""Turn bytes into text: UTF-8, UTF-16, UTF-32 or Windows-1252."""

import math
import re

_WIDE = ["utf_32", "utf_16", "utf_16_le", "utf_16_be"]
_NO_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"\xa0" * 8)
_UNMARKED = re.compile(r"[\t-\r -~]{2}[^\0]*")
"""Most binary data is valid UTF-16, so text without a byte-order mark must begin in ASCII."""


def wide_encoding(data: bytes) -> str | None:
    """Name the form of UTF-16 or UTF-32 that the data begins in, or return None."""
    if b"\0" not in data[:2] and data[:1] < b"\xfe":
        return None
    from charset_normalizer import from_bytes

    # The library rejects a sample that ends within a character, and takes tables for noise.
    head = data[: min(4096, len(data) // 4 * 4 or 2)].translate(_NO_SURROGATES)
    matches = from_bytes(head, cp_isolation=_WIDE, threshold=math.inf)
    found = (match for match in matches if match.bom or _UNMARKED.fullmatch(str(match)))
    return next((match.encoding.replace("_", "-") for match in found), None)


def decoded(data: bytes, errors: str = "replace") -> str:
    """Decode UTF-8, or else Windows-1252. A statistical guess would garble short texts like −1."""
    try:
        return data.decode()
    except UnicodeError:
        return data.decode("cp1252", errors)


def file_text(data: bytes) -> str:
    """Decode a whole file, without its byte-order mark, or raise `UnicodeError`."""
    wide = wide_encoding(data)
    return data.decode(wide) if wide else decoded(data, "strict").removeprefix("\ufeff")
