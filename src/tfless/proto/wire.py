"""The protobuf wire format, for finding a large field without reading it.

A message is a run of fields. Each starts with the varint `number << 3 | wire type`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tfless.errors import DataLossError
from tfless.storage.source import Source

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
MAX_VARINT_BYTES = 10
_UINT64 = (1 << 64) - 1


class Field(NamedTuple):
    """One field. Its payload is `[start, end)` of the source; `value` is that of a VARINT, else 0."""

    number: int
    wire_type: int
    start: int
    end: int
    value: int


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The unsigned varint at `position`, and the position after it."""
    value = shift = 0
    for byte in data[position : position + MAX_VARINT_BYTES]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value & _UINT64, position + shift // 7
    raise DataLossError("a variable-length number is cut off or too long")


def varint(value: int) -> bytes:
    """Encode one number; a negative one takes ten bytes, as protobuf's int32 and int64 do."""
    value &= _UINT64
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def bytes_header(number: int, size: int) -> bytes:
    """What precedes the `size` bytes of a length-delimited field."""
    return varint(number << 3 | BYTES) + varint(size)


class Scanner:
    """Walks the fields of messages in a source through a small sliding buffer. Use one a thread."""

    def __init__(self, source: Source, buffer_size: int | None = None) -> None:
        self.source = source
        self._size = source.size
        self._buffer_size = buffer_size or source.tuning.gap
        self._buffer = b""
        self._start = 0

    def read(self, start: int, end: int) -> bytes:
        """The bytes `[start, end)`, from the buffer if it has them."""
        if not self._start <= start <= end <= self._start + len(self._buffer):
            if end - start > self._buffer_size or end > self._size:
                return self.source.read(start, end - start)
            self._buffer = self.source.read(start, min(self._buffer_size, self._size - start))
            self._start = start
        return self._buffer[start - self._start : end - self._start]

    def varint(self, position: int) -> tuple[int, int]:
        """The varint at `position`, and the position after it."""
        index = position - self._start
        if 0 <= index < len(self._buffer) and (byte := self._buffer[index]) < 0x80:
            return byte, position + 1
        self.source.require(position + 1)
        value, size = read_varint(self.read(position, min(position + MAX_VARINT_BYTES, self._size)), 0)
        return value, position + size

    def fields(self, start: int = 0, end: int | None = None) -> Iterator[Field]:
        """The fields of the message in `[start, end)`, by default the whole source."""
        end = self._size if end is None else end
        while start < end:
            tag, payload = self.varint(start)
            number, wire_type, value = tag >> 3, tag & 7, 0
            if wire_type == BYTES:
                size, payload = self.varint(payload)
                stop = payload + size
            elif wire_type == VARINT:
                value, stop = self.varint(payload)
            elif wire_type in (FIXED32, FIXED64):
                stop = payload + (4 if wire_type == FIXED32 else 8)
            else:
                number = stop = 0
            if stop > end == self._size:
                self.source.require(stop)
            if not number or stop > end:
                raise DataLossError(f"no valid protobuf field at byte {start:,}", path=self.source.name)
            yield Field(number, wire_type, payload, stop, value)
            start = stop
