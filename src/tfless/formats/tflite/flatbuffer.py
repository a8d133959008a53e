"""FlatBuffers, read a few bytes at a time and with every offset checked. All is little-endian.

    file:    uint32 position of the root table, 4 bytes that name the schema, ...
    table:   int32 distance back to its vtable, then its fields in any order
    vtable:  uint16 own size, uint16 table size, then a uint16 offset into the table for each field; 0 if absent
    vector:  uint32 count, then the elements. A string is a vector of bytes.

A field that holds a table or vector is a uint32 distance forward from the field itself.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from tfless.errors import DataLossError, TruncatedError
from tfless.storage.block_cache import BlockCache
from tfless.storage.source import Source

# Tables may share a vector, so a small file could otherwise stand for any amount of structure.
MAX_STRUCTURE_EXPANSION = 8

LINK = ">"  # A field's code, beside `struct`'s: the position of a table or vector; 0 if absent.
UNUSED = "-"
_UINT32 = struct.Struct("<I").unpack
_INT32 = struct.Struct("<i").unpack
_USUAL_BYTES = 256  # Enough for a table and what follows it closely, or for a name.

Kind = TypeVar("Kind", bound=NamedTuple)
_FORMATS: dict[type, str] = {}


def table(codes: str) -> Callable[[type[Kind]], type[Kind]]:
    """Declare a NamedTuple to be a table's first fields, with their defaults. `codes` has one for each."""

    def declare(kind: type[Kind]) -> type[Kind]:
        _FORMATS[kind] = codes
        return kind

    return declare


class _Layout(NamedTuple):
    """What a vtable says. Many tables share one, so it is worked out once."""

    fields: struct.Struct  # Those that are present, in stored order.
    places: list[tuple[int, int]]  # For each, its number and, if it is a link, its offset.
    defaults: list[Any]


class Flatbuffer:
    """One pass over a file's structure. Not for sharing between threads."""

    def __init__(self, source: Source) -> None:
        self.size = source.size
        self._cache = BlockCache(source)
        self._is_remote = source.tuning.threads is not None
        self._layouts: dict[tuple[type, int], _Layout] = {}
        self._allowance = MAX_STRUCTURE_EXPANSION * self.size

    def root(self, kind: type[Kind]) -> Kind:
        return self.table(kind, _UINT32(self.read(0, 4))[0])

    def table(self, kind: type[Kind], position: int) -> Kind:
        """An absent table has every default."""
        if not position:
            return kind._make(kind._field_defaults.values())
        vtable = position - _INT32(self.read(position, 4))[0]
        fields, places, defaults = self._layouts.get((kind, vtable)) or self._layout(kind, vtable)
        values = defaults.copy()
        for (number, link), value in zip(
            places, fields.unpack(self.read(position, fields.size)), strict=True
        ):
            values[number] = position + link + value if link else value
        return kind._make(values)

    def tables(self, kind: type[Kind], vector: int) -> list[Kind]:
        return self.tables_at(kind, self.links(vector))

    def tables_at(self, kind: type[Kind], positions: Sequence[int]) -> list[Kind]:
        self.expect(positions)
        return [self.table(kind, position) for position in positions]

    def links(self, vector: int) -> list[int]:
        """The positions of a vector's tables."""
        distances = self.numbers("I", vector)
        return [vector + 4 * index + distance for index, distance in enumerate(distances, 1)]

    def numbers(self, code: str, vector: int) -> tuple[Any, ...]:
        width = struct.calcsize(code)
        data = self.data(vector, width)
        return struct.unpack(f"<{len(data) // width}{code}", data)

    def text(self, vector: int) -> str:
        return self.data(vector).decode(errors="backslashreplace")

    def data(self, vector: int, width: int = 1) -> bytes:
        if not vector:
            return b""
        size = self.count(vector) * width
        data = self.read(vector + 4, size)
        self._allowance -= size
        if self._allowance < 0:
            raise damaged(f"its tables add up to over {MAX_STRUCTURE_EXPANSION} times its size")
        return data

    def count(self, vector: int) -> int:
        count: int = _UINT32(self.read(vector, 4))[0] if vector else 0
        return count

    def read(self, position: int, size: int) -> bytes:
        if position + size > self.size:
            raise past_end(self.size, position + size)
        return self._cache.read(position, size)

    def expect(self, positions: Iterable[int]) -> None:
        """Say what is read next, so that a remote file's scattered parts come side by side."""
        if self._is_remote:
            self._cache.prefetch((position, _USUAL_BYTES) for position in positions if position)

    def forget(self) -> None:
        """Let go of bytes that are cheap to read again."""
        if not self._is_remote:
            self._cache.discard()

    def _layout(self, kind: type[Any], vtable: int) -> _Layout:
        if vtable < 0:
            raise damaged("a table's layout lies before the start of the file")
        size, table_size = struct.unpack("<HH", self.read(vtable, 4))
        if size < 4 or size % 2:
            raise damaged(f"the layout of a table, at byte {vtable:,}, has an impossible size")
        count = min(size // 2 - 2, len(_FORMATS[kind]))
        offsets = struct.unpack(f"<{count}H", self.read(vtable + 4, 2 * count))
        codes, places, end = "<4x", [], 4
        for offset, number in sorted(zip(offsets, range(count), strict=True)):
            code = _FORMATS[kind][number]
            if not offset or code == UNUSED:
                continue
            if offset < end:
                raise damaged(f"in the layout at byte {vtable:,}, a table's fields overlap")
            codes += f"{offset - end}x{'I' if code == LINK else code}"
            places.append((number, offset if code == LINK else 0))
            end = struct.calcsize(codes)
        if end > table_size:
            raise damaged(f"in the layout at byte {vtable:,}, a field lies outside its table")
        layout = self._layouts[kind, vtable] = _Layout(struct.Struct(codes), places, list(kind()))
        return layout


def damaged(finding: str) -> DataLossError:
    return DataLossError(f"the model is damaged: {finding}. Fetch it again, in binary mode.")


def past_end(size: int, needed: int) -> TruncatedError:
    return TruncatedError(
        f"the file is truncated or damaged: it has {size:,} bytes, and the model needs at least {needed:,}. "
        "A copy or download probably stopped early; fetch the file again."
    )
