"""As much of Thrift's compact protocol as it takes to find one's way in Parquet's metadata."""

from collections.abc import Iterator

INT32, INT64, BINARY, LIST, STRUCT = 5, 6, 8, 9, 12
_FIXED = {1: 1, 2: 1, 3: 1, 7: 8, 13: 16}
"""Bytes in a value of these types. In a struct, a boolean is part of its field's header."""


class ThriftReader:
    """A cursor over Thrift data, which raises `IndexError` or `KeyError` if that is damaged."""

    def __init__(self, data: bytes | bytearray, position: int = 0) -> None:
        self.data, self.position = data, position

    def fields(self) -> Iterator[int]:
        """Yield the number of each field of a struct, and skip any value that the caller leaves."""
        number = 0
        while header := self._byte():
            number = number + (header >> 4) if header >> 4 else self.integer()
            start = self.position
            yield number
            if self.position == start and header & 15 > 2:
                self.skip(header & 15)

    def integers(self, *wanted: int) -> dict[int, int]:
        """Read a struct, and return its integer fields that have the `wanted` numbers."""
        return {number: self.integer() for number in self.fields() if number in wanted}

    def integer(self) -> int:
        value = self._varint()
        return (value >> 1) ^ -(value & 1)

    def binary(self) -> bytes:
        span = self.span()
        return bytes(self.data[span.start : span.stop])

    def span(self) -> range:
        """Pass over a binary value, and return where it lies."""
        size = self._varint()
        self.position += size
        return range(self.position - size, self.position)

    def length(self) -> int:
        """Read the header of a list, and return the list's length."""
        return self._varint() if (short := self._byte() >> 4) == 15 else short

    def skip(self, kind: int = STRUCT) -> None:
        self.position = _after(self.data, self.position, kind)

    def _byte(self) -> int:
        self.position += 1
        return self.data[self.position - 1]

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._byte()) & 127) << shift
            if byte < 128:
                return value
        raise IndexError("a number does not end")


def _after(data: bytes | bytearray, at: int, kind: int) -> int:
    """Return where a value ends. A footer has millions, so the usual types are inlined."""
    if kind == STRUCT:
        while header := data[at]:
            at, kind = at + 1 if header > 15 else _after(data, at + 1, INT32), header & 15
            if 3 < kind < 7:
                while data[at] > 127:
                    at += 1
                at += 1
            elif kind == BINARY and data[at] < 128:
                at += 1 + data[at]
            elif kind > 2:
                at = _after(data, at, kind)
        return at + 1
    if kind == LIST:
        kind, length, at = data[at] & 15, data[at] >> 4, at + 1
        if length == 15:
            length, at = (reader := ThriftReader(data, at - 1)).length(), reader.position
        for _ in range(min(length, len(data))):
            at = _after(data, at, kind)
        return at
    if 3 < kind < 7:
        while data[at] > 127:
            at += 1
        return at + 1
    if kind == BINARY:
        size = (reader := ThriftReader(data, at))._varint()
        return reader.position + size
    return at + _FIXED[kind]


def struct(*fields: tuple[int, int, bytes]) -> bytes:
    """Encode a struct from the number, the type and the encoded value of each field."""
    return b"".join(bytes([kind]) + integer(n) + value for n, kind, value in fields) + b"\0"


def structs(length: int, items: bytes | bytearray) -> bytes:
    return bytes([0xF0 | STRUCT]) + _varint(length) + items


def integer(value: int) -> bytes:
    return _varint(2 * value)


def binary(value: bytes) -> bytes:
    return _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
