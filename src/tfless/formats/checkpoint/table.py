"""The sorted key-value table under every checkpoint (LevelDB's format).

    file   = data blocks, metaindex block, index block, footer
    footer = metaindex handle, index handle, zeros up to 40 bytes, magic
    handle = varint offset, varint size
    block  = its contents (see block_contents.py), a type byte, a masked CRC

The index block has an entry for each data block: its handle, under a key no less than any key in it.
"""

from __future__ import annotations

import re
import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from operator import lt
from typing import Any, NamedTuple, TypeVar

from tfless.errors import ChecksumError, DataLossError, Error, TruncatedError
from tfless.formats.checkpoint import block_contents
from tfless.formats.foreign import identify
from tfless.proto.wire import Scanner, read_varint
from tfless.storage.source import BytesSource, Source, Window
from tfless.tensors.checksums import mismatch
from tfless.tensors.crc import crc32c
from tfless.tensors.pieces import Array, Span

Number = TypeVar("Number", int, Array)

MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_SIZE = 48
TRAILER_SIZE = 5
RAW, SNAPPY = 0, 1
_MASK_DELTA = 0xA282EAD8
_RECENT_BLOCKS = 16
# Scripts open a checkpoint again for each variable, so the last few small tables are not parsed twice.
# They are known by their bytes, which are read every time.
MAX_REMEMBERED_BYTES = 256 << 10
REMEMBERED_TABLES = 4
_MAX_SNAPPY_EXPANSION = 22  # A copy of 64 bytes takes 3.
_VARINT = rb"[\x80-\xff]{0,4}[\x01-\x7f]"
# Snappy puts a length and a literal's tag, with up to 4 bytes of length, before the first bytes.
_LITERAL_TAG = b"[%b]|[\xf0\xf4\xf8\xfc].{1,4}?" % re.escape(bytes(range(12, 0xF0, 4)))
_FIRST_ENTRY = re.compile(b"(?:%b(?:%b))?\0\0%b[\x08\x0a]" % (_VARINT, _LITERAL_TAG, _VARINT), re.DOTALL)


def mask(crc: Number) -> Number:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF  # type: ignore[no-any-return, unused-ignore]


def unmask(masked: Number) -> Number:
    rotated: Number = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF  # type: ignore[no-any-return, unused-ignore]


def is_table(source: Source) -> bool:
    return source.size >= FOOTER_SIZE and source.read(source.size - len(MAGIC), len(MAGIC)) == MAGIC


class Handle(NamedTuple):
    offset: int
    size: int


class Entries(NamedTuple):
    keys: list[bytes]
    values: list[Any]  # Bytes, or where the bytes lie.


class Values(NamedTuple):
    """Where a block's values lie. With a `crc`, nothing has been checked yet: it covers `span`."""

    source: Source
    ranges: dict[bytes, range]
    crc: int | None = None
    span: Span | None = None


class _Outline:
    """What opening a table finds out."""

    last_keys: Sequence[bytes] = ()
    blocks: Sequence[Handle] = ()
    header: bytes | None = None


@lru_cache(maxsize=REMEMBERED_TABLES)
def _remembered(contents: bytes) -> _Outline:
    return _Outline()


class Table:
    """Reads blocks as they are needed, so a damaged block hurts only its own keys."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.contents: bytes | None = None  # Of a small file, as a key for what has been worked out from it.
        if source.size <= source.tuning.request:
            contents = source.read(0, source.size)
            source = BytesSource(contents, source.name)
            self.contents = contents if len(contents) <= MAX_REMEMBERED_BYTES else None
        self._bytes = source
        self._recent: dict[Handle, bytes] = {}
        self._outline = _Outline() if self.contents is None else _remembered(self.contents)
        if not self._outline.blocks:
            self._outline.last_keys, self._outline.blocks = self._read_index()
        self._last_keys, self.blocks = self._outline.last_keys, self._outline.blocks

    def _read_index(self) -> tuple[list[bytes], list[Handle]]:
        source = self._bytes
        footer = source.read(source.size - FOOTER_SIZE, FOOTER_SIZE) if source.size >= FOOTER_SIZE else b""
        if not footer.endswith(MAGIC):
            raise _not_a_table(source)
        try:
            _, after_metaindex = _handle(footer, 0)
            index, _ = _handle(footer, after_metaindex)
            last_keys, handles = self.entries(index)
            data_blocks = [_handle(handle, 0)[0] for handle in handles]
        except Error as error:
            raise error.about(path=source.name) from None
        end = 0
        for block in data_blocks:
            if block.offset < end:
                raise self._malformed(index)
            end = block.offset + block.size + TRAILER_SIZE
        return last_keys, data_blocks

    def _recent_block(self, handle: Handle) -> bytes:
        block = self._recent.get(handle)
        if block is None:
            if len(self._recent) >= _RECENT_BLOCKS:
                self._recent = {}
            block = self._recent[handle] = _read_block(self._bytes, handle)
        return block

    def block_of(self, key: bytes) -> Handle | None:
        """The one block that could hold `key`."""
        position = bisect_left(self._last_keys, key)
        return self.blocks[position] if position < len(self.blocks) else None

    def get(self, key: bytes) -> bytes | None:
        """One value, by binary search over its block's restart points."""
        if key:
            return self._search(key)
        if self._outline.header is None:
            self._outline.header = self._header()
        return self._outline.header

    def _header(self) -> bytes | None:
        if not self.blocks:
            return None
        block = self._recent_block(self.blocks[0])
        with self._parsing(self.blocks[0]):
            return block_contents.value_of_empty_key(block)

    def _search(self, key: bytes) -> bytes | None:
        handle = self.block_of(key)
        if handle is None:
            return None
        block = self._recent_block(handle)
        with self._parsing(handle):
            return block_contents.search(block, key)

    def entries(self, handle: Handle) -> Entries:
        """A block's keys and values."""
        block = self._recent.get(handle) or _read_block(self._bytes, handle)
        return self._all_entries(handle, block, block, len(block))

    def values_in_place(self, handle: Handle) -> Values:
        """For blocks that hold tensors: finds the values without reading a large one."""
        offset, size = handle
        kind, stored_crc = struct.unpack("<BI", _stored(self._bytes, handle, skip=size))
        if kind != RAW:
            block = _read_block(self._bytes, handle)
            keys, ranges = self._all_entries(handle, block, range(len(block)), len(block))
            return Values(BytesSource(block, self.source.name), dict(zip(keys, ranges, strict=True)))
        sliceable = block_contents.Sliceable(Scanner(Window(self._bytes, offset, size)))
        keys, ranges = self._all_entries(handle, sliceable, range(offset, offset + size), size)
        return Values(
            self.source, dict(zip(keys, ranges, strict=True)), unmask(stored_crc), Span(offset, size + 1)
        )

    def check(self, handle: Handle) -> None:
        """Stream a block through its checksum."""
        _, stored_crc = struct.unpack("<BI", _stored(self._bytes, handle, skip=handle.size))
        crc = 0
        for part in self._bytes.scan(handle.offset, handle.size + 1):
            crc = crc32c(part, crc)
        if mask(crc) != stored_crc:
            raise _damaged(self._bytes, handle)

    def _all_entries(self, handle: Handle, block: Any, values: Any, size: int) -> Entries:
        with self._parsing(handle):
            keys, found = block_contents.all_entries(block, values, size)
        if not all(map(lt, keys, islice(keys, 1, None))):
            raise DataLossError(
                "the table's keys are not sorted; a faulty tool wrote it.", path=self.source.name
            )
        return Entries(keys, found)

    @contextmanager
    def _parsing(self, handle: Handle) -> Iterator[None]:
        try:
            yield
        except (ValueError, DataLossError):
            raise self._malformed(handle) from None

    def _malformed(self, handle: Handle) -> DataLossError:
        return DataLossError(
            f"the table block at byte {handle.offset:,} is malformed; a faulty tool wrote it.",
            path=self.source.name,
        )


def _handle(data: bytes, position: int) -> tuple[Handle, int]:
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return Handle(offset, size), position


def _stored(source: Source, handle: Handle, skip: int = 0) -> bytes:
    """A block's bytes after the first `skip`, with its trailer."""
    missing = handle.offset + handle.size + TRAILER_SIZE + FOOTER_SIZE - source.size
    if missing > 0:
        raise DataLossError(
            "the table points past its own end: its footer is damaged, or bytes were lost from the middle, "
            "as in a text-mode transfer. Fetch the file again.",
            path=source.name,
        )
    return source.read(handle.offset + skip, handle.size + TRAILER_SIZE - skip)


def _read_block(source: Source, handle: Handle) -> bytes:
    stored = _stored(source, handle)
    kind, stored_crc = struct.unpack_from("<BI", stored, handle.size)
    if mask(crc32c(memoryview(stored)[: handle.size + 1], 0)) != stored_crc:
        raise _damaged(source, handle)
    block = stored[: handle.size]
    if kind == RAW:
        return block
    import cramjam

    try:
        if kind == SNAPPY and read_varint(block, 0)[0] <= _MAX_SNAPPY_EXPANSION * len(block):
            return bytes(cramjam.snappy.decompress_raw(block))
    except (cramjam.DecompressionError, DataLossError):
        pass
    raise DataLossError(
        f"the table block at byte {handle.offset:,} cannot be decompressed.", path=source.name
    )


def _damaged(source: Source, handle: Handle) -> ChecksumError:
    cause = mismatch(source, handle.offset, handle.size + 1).reason
    return ChecksumError(f"a block of the table is damaged: {cause}", path=source.name)


def _not_a_table(source: Source) -> DataLossError:
    if found := identify(source):
        return DataLossError(found, path=source.name)
    if starts_like_table(source):
        return TruncatedError(
            f"the file starts like a checkpoint's table, but its {source.size:,} bytes do not end with the "
            "table's footer. It is truncated or its end is damaged; fetch the file again.",
            path=source.name,
        )
    return DataLossError(
        "the file is not a checkpoint's table, or is damaged at both ends.", path=source.name
    )


def starts_like_table(source: Source) -> bool:
    """Whether the file starts with an entry that has the empty key and a V1 or V2 header."""
    return _FIRST_ENTRY.match(source.head(32)) is not None
