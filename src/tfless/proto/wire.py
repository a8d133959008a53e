"""The protobuf wire format, for finding a large field without reading it.

A message is a run of fields. Each starts with the varint `number << 3 | wire type`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfless.errors import DataLossError
from tfless.storage.source import BytesSource, Source

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
MAX_VARINT_BYTES = 10
MAX_NESTING = 100  # Protobuf's own limit, which we hold text to as well.
_GLIMPSED_FIELDS = 20_000
_GLIMPSED_BYTES = 256
_UINT64 = (1 << 64) - 1


class Field(NamedTuple):
    """One field. Its payload is `[start, end)` of the source; `value` is that of a VARINT, else 0."""

    number: int
    wire_type: int
    start: int
    end: int
    value: int


_new = tuple.__new__  # A NamedTuple's own constructor would take a third of a walk's time.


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
        self._glimpses_left = _GLIMPSED_FIELDS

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

    def whole(self) -> Field:
        """The source, as if it were the payload of a field."""
        return Field(0, BYTES, 0, self._size, 0)

    def fields(self, start: int = 0, end: int | None = None, *, clip: bool = False) -> Iterator[Field]:
        """The fields of the message in `[start, end)`, by default the whole source.

        With `clip`, a field that the end of the source cuts off is given as far as it goes.
        """
        end = self._size if end is None else end
        while start < end:
            buffer, index = self._buffer, start - self._start
            # Nearly every field starts with a tag of one byte, and a length or value of one.
            if 0 <= index < len(buffer) - 1 and (tag := buffer[index]) | (value := buffer[index + 1]) < 0x80:
                after_tag, payload = start + 1, start + 2
            else:
                tag, after_tag = self.varint(start)
                value, payload = self.varint(after_tag) if tag & 7 in (BYTES, VARINT) else (0, after_tag)
            number, wire_type = tag >> 3, tag & 7
            if wire_type == BYTES:
                stop, value = payload + value, 0
            elif wire_type == VARINT:
                payload, stop = after_tag, payload
            elif wire_type in (FIXED32, FIXED64):
                payload, stop, value = after_tag, after_tag + (4 if wire_type == FIXED32 else 8), 0
            else:
                number = stop = 0
            if stop > end == self._size:
                stop = end if clip else stop
                self.source.require(stop)
            if not number or stop > end:
                raise DataLossError(f"no valid protobuf field at byte {start:,}", path=self.source.name)
            yield _new(Field, (number, wire_type, payload, stop, value))
            start = stop

    def payloads(self, message: Field, number: int) -> list[Field]:
        """The length-delimited fields of that number."""
        fields = self.fields(message.start, message.end)
        return [field for field in fields if field.number == number and field.wire_type == BYTES]

    def merged(self, parts: Sequence[Field]) -> tuple[Scanner, Field]:
        """A message that occurs several times where one is expected counts as all of them joined."""
        if len(parts) == 1:
            return self, parts[0]
        data = b"".join(self.read(part.start, part.end) for part in parts)
        scanner = Scanner(BytesSource(data, self.source.name), self._buffer_size)
        return scanner, scanner.whole()

    # For telling what a file is: these never raise for its content, and do a bounded amount of work.

    def glimpse(self, message: Field) -> Iterator[Field]:
        """The fields of what may be a message, up to the first that is not valid."""
        try:
            for field in self.fields(message.start, message.end, clip=True):
                self._glimpses_left -= 1
                if self._glimpses_left < 0:
                    return
                yield field
        except DataLossError:
            return

    def glimpse_of(self, message: Field, number: int, *inner: int) -> Iterator[Field]:
        """The length-delimited fields that these numbers lead down to."""
        for field in self.glimpse(message):
            if field.number == number and field.wire_type == BYTES:
                yield from self.glimpse_of(field, *inner) if inner else [field]

    def head_of(self, field: Field) -> bytes:
        return self.read(min(field.start, field.end), min(field.end, field.start + _GLIMPSED_BYTES))
