"""FlatBuffers, read a few bytes at a time and with every offset checked. All is little-endian.

    file:    uint32 position of the root table, 4 bytes that name the schema, ...
    table:   int32 distance back to its vtable, then its fields in any order
    vtable:  uint16 own size, uint16 table size, then each field's uint16 offset in the table; 0 if absent
    vector:  uint32 count, then the elements. A string is a vector of bytes.

A field that holds a table or vector is a uint32 distance forward from the field itself.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tfless.errors import DataLossError, TruncatedError
from tfless.storage.block_cache import BlockCache
from tfless.storage.source import Source

# Tables may share a vector, so a small file could otherwise stand for any amount of structure.
MAX_STRUCTURE_EXPANSION = 8

LINK = ">"  # A field's code, beside `struct`'s: the position of a table or vector; 0 if absent.
UNUSED = "-"
_UINT32 = struct.Struct("<I").unpack_from
_INT32 = struct.Struct("<i").unpack_from
_FIELDS = {code: struct.Struct("<" + code.replace(LINK, "I")) for code in "bBiIQ" + LINK}
_LOCAL_PAGE_BITS, _REMOTE_PAGE_BITS = 14, 12
_BATCH = 256  # Tables read at a time: enough to overlap requests, few enough to keep little of the file.
_KEPT_PAGES = 2 * _BATCH
# A page runs this far into the next, so that a table or a name that starts in it nearly always ends in it.
_OVERLAP = 256

Kind = TypeVar("Kind", bound=NamedTuple)
_CODES: dict[type, str] = {}


def table(codes: str) -> Callable[[type[Kind]], type[Kind]]:
    """Declare a NamedTuple to be a table's first fields, with their defaults. `codes` has one for each."""

    def declare(kind: type[Kind]) -> type[Kind]:
        _CODES[kind] = codes
        return kind

    return declare


class _Layout(NamedTuple):
    """What a vtable says. Many tables share one, so it is checked once."""

    offsets: tuple[int, ...]
    size: int


# Bytes that hold a table, where it starts in them and in the file, and its fields' offsets. A model may have
# 100,000 of these, and named fields would add a third to listing it.
_Located = tuple[bytes, int, int, tuple[int, ...]]


class Columns:
    """Many tables of one kind, read a field at a time: several times faster than a table at a time."""

    def __init__(self, kind: type[Any], tables: list[_Located], present: set[int]) -> None:
        self._kind = kind
        self._tables = tables
        self._present = present  # The numbers of the fields that any table of the kind has had so far.

    def __getitem__(self, field: str) -> list[int]:
        number = self._kind._fields.index(field)
        code, default = _CODES[self._kind][number], self._kind._field_defaults[field]
        if number not in self._present:
            return [default] * len(self._tables)
        unpack = _FIELDS[code].unpack_from
        if code == LINK:
            return [
                position + offset + unpack(data, at + offset)[0] if (offset := offsets[number]) else 0
                for data, at, position, offsets in self._tables
            ]
        return [
            unpack(data, at + offset)[0] if (offset := offsets[number]) else default
            for data, at, _, offsets in self._tables
        ]

    def __len__(self) -> int:
        return len(self._tables)

    def only(self, indexes: Iterable[int]) -> Columns:
        return Columns(self._kind, [self._tables[index] for index in indexes], self._present)


def structure_of(source: Source) -> Source:
    """For all the passes over one file, so that no part of a remote one is fetched twice."""
    return source if source.tuning.threads is None else BlockCache(source)


class Flatbuffer:
    """One pass over a file's structure, which `structure_of` gives. Not for sharing between threads."""

    def __init__(self, source: Source) -> None:
        self.size = source.size
        self._remote = source if isinstance(source, BlockCache) else None
        self._source = source
        self._page_bits = _REMOTE_PAGE_BITS if self._remote else _LOCAL_PAGE_BITS
        self._pages: dict[int, bytes] = {}
        self._layouts: dict[type, dict[int, _Layout]] = defaultdict(dict)
        self._present: dict[type, set[int]] = defaultdict(set)
        self._allowance = MAX_STRUCTURE_EXPANSION * self.size

    def root(self, kind: type[Kind]) -> Kind:
        return self.table(kind, _UINT32(self.read(0, 4))[0])

    def table(self, kind: type[Kind], position: int) -> Kind:
        """An absent table has every default."""
        values = list(kind._field_defaults.values())
        if not position:
            return kind._make(values)
        [(data, at, _, offsets)] = self._locate(kind, [position])
        for number, (code, offset) in enumerate(zip(_CODES[kind], offsets, strict=True)):
            if offset:
                (value,) = _FIELDS[code].unpack_from(data, at + offset)
                values[number] = position + offset + value if code == LINK else value
        return kind._make(values)

    def tables(self, kind: type[Kind], vector: int) -> list[Kind]:
        found: list[Kind] = []
        for columns in self.batches(kind, self.links(vector)):
            found += map(kind._make, zip(*(columns[field] for field in kind._fields), strict=True))
        return found

    def batches(self, kind: type[Any], positions: Sequence[int]) -> Iterator[Columns]:
        for first in range(0, len(positions), _BATCH):
            yield self.columns(kind, positions[first : first + _BATCH])

    def columns(self, kind: type[Any], positions: Sequence[int]) -> Columns:
        """For no more tables than are in a batch, as it keeps their pages in memory."""
        return Columns(kind, self._locate(kind, positions), self._present[kind])

    def links(self, vector: int) -> list[int]:
        """The positions of a vector's tables."""
        distances = self.numbers("I", vector)
        return [vector + 4 * index + distance for index, distance in enumerate(distances, 1)]

    def numbers(self, code: str, vector: int) -> tuple[Any, ...]:
        width = struct.calcsize(code)
        data = self.data(vector, width)
        return struct.unpack(f"<{len(data) // width}{code}", data)

    def text(self, vector: int) -> str:
        return as_text(self.data(vector))

    def data(self, vector: int, width: int = 1) -> bytes:
        return self.data_of([vector], width)[0]

    def data_of(self, vectors: Sequence[int], width: int = 1) -> list[bytes]:
        """The elements of each vector, which are `width` bytes long. An absent one is empty."""
        self._expect(vectors)
        pages, bits, allowance, found = self._pages, self._page_bits, self._allowance, []
        mask = (1 << bits) - 1
        for vector in vectors:
            if not vector:
                found.append(b"")
                continue
            page, at = pages.get(vector >> bits) or self._page(vector >> bits), vector & mask
            size = _UINT32(page, at)[0] * width
            data = page[at + 4 : at + 4 + size]
            found.append(data if len(data) == size else self.read(vector + 4, size))
            allowance -= size
            if allowance < 0:
                raise damaged(f"its tables add up to over {MAX_STRUCTURE_EXPANSION} times its size")
        self._allowance = allowance
        return found

    def count(self, vector: int) -> int:
        return self.counts([vector])[0]

    def counts(self, vectors: Sequence[int]) -> list[int]:
        self._expect(vectors)
        pages, bits = self._pages, self._page_bits
        mask = (1 << bits) - 1
        return [
            _UINT32(pages.get(vector >> bits) or self._page(vector >> bits), vector & mask)[0]
            if vector
            else 0
            for vector in vectors
        ]

    def read(self, position: int, size: int) -> bytes:
        if position + size > self.size:
            raise past_end(self.size, position + size)
        return self._source.read(position, size)

    def _expect(self, positions: Sequence[int]) -> None:
        """Check that 4 bytes are at each, and fetch a remote file's scattered parts side by side."""
        if positions and max(positions) + 4 > self.size:
            raise past_end(self.size, max(positions) + 4)
        if self._remote and len(positions) > 1:
            bits = self._page_bits
            numbers = {position >> bits for position in positions}
            self._remote.prefetch((number << bits, (1 << bits) + _OVERLAP) for number in numbers)

    def _page(self, number: int) -> bytes:
        if len(self._pages) >= _KEPT_PAGES:
            self._pages.clear()
        start = number << self._page_bits
        size = min((1 << self._page_bits) + _OVERLAP, self.size - start)
        page = self._pages[number] = self._source.read(start, size)
        return page

    def _locate(self, kind: type[Any], positions: Sequence[int]) -> list[_Located]:
        self._expect(positions)
        pages, bits, layouts, found = self._pages, self._page_bits, self._layouts[kind], []
        mask = (1 << bits) - 1
        for position in positions:
            data, at = pages.get(position >> bits) or self._page(position >> bits), position & mask
            vtable = position - _INT32(data, at)[0]
            offsets, size = layouts.get(vtable) or self._layout(kind, vtable)
            if at + size > len(data):
                data, at = self.read(position, size), 0
            found.append((data, at, position, offsets))
        return found

    def _layout(self, kind: type[Any], vtable: int) -> _Layout:
        if vtable < 0:
            raise damaged("a table's layout lies before the start of the file")
        size, table_size = struct.unpack("<HH", self.read(vtable, 4))
        if size < 4 or size % 2:
            raise damaged(f"the layout of a table, at byte {vtable:,}, has an impossible size")
        codes = _CODES[kind]
        count = min(size // 2 - 2, len(codes))
        offsets, end = [0] * len(codes), 4
        for number, offset in enumerate(struct.unpack(f"<{count}H", self.read(vtable + 4, 2 * count))):
            if offset and codes[number] != UNUSED:
                offsets[number] = offset
                self._present[kind].add(number)
                end = max(end, offset + _FIELDS[codes[number]].size)
                if offset < 4 or end > table_size:
                    raise damaged(f"in the layout at byte {vtable:,}, a field lies outside its table")
        layout = self._layouts[kind][vtable] = _Layout(tuple(offsets), end)
        return layout


def as_integers(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 4}i", data)


def as_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def damaged(finding: str) -> DataLossError:
    return DataLossError(f"the model is damaged: {finding}. Fetch it again, in binary mode.")


def past_end(size: int, needed: int) -> TruncatedError:
    return TruncatedError(
        f"the file is truncated or damaged: it has {size:,} bytes, and the model needs at least {needed:,}. "
        "A copy or download probably stopped early; fetch the file again."
    )
