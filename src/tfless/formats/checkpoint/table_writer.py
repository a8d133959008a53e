"""Building a table, with the same bytes as TensorFlow's writer. table.py has the layout."""

from __future__ import annotations

import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tfless.formats.checkpoint.table import FOOTER_SIZE, MAGIC, RAW, mask
from tfless.proto.wire import varint
from tfless.tensors.crc import crc32c

BLOCK_SIZE = 256 << 10
RESTART_INTERVAL = 16
_SHORT_SIZES = struct.Struct("BBB").pack
_as_number = int.from_bytes  # Looking it up takes as long as calling it.


class _Block(NamedTuple):
    entries: bytearray
    restarts: list[int]
    end: int = 0  # The position of the first entry that it had no room for.


def build_table(entries: Sequence[tuple[bytes, bytes]]) -> bytearray:
    """There is at least one entry, and the keys ascend."""
    table = bytearray()
    index: list[tuple[bytes, bytes]] = []
    start = 0
    while start < len(entries):
        block = _fill_block(entries, start, RESTART_INTERVAL, BLOCK_SIZE)
        start = block.end
        last_key, _ = entries[start - 1]
        bound = _between(last_key, entries[start][0]) if start < len(entries) else _after(last_key)
        index.append((bound, _append(table, block)))
    metaindex_handle = _append(table, _Block(bytearray(), []))
    index_handle = _append(table, _fill_block(index, 0, 1, sys.maxsize))
    table += (metaindex_handle + index_handle).ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC
    return table


def _fill_block(entries: Sequence[tuple[bytes, bytes]], start: int, interval: int, full: int) -> _Block:
    """The entries from `start`, until they take `full` bytes. A very large one starts a block of its own."""
    block = bytearray()
    restarts: list[int] = []
    room = full - 4  # The count of restarts takes as much as each of them.
    last_key = b""
    for position in range(start, len(entries)):
        key, value = entries[position]
        key_size, size = len(key), len(value)
        if block and (len(block) >= room or key_size + size >= 2 * full):
            return _Block(block, restarts, position)
        if (position - start) % interval:
            shared = _shared_length(last_key, key)
        else:
            shared = 0
            restarts.append(len(block))
            room -= 4
        if key_size | size < 0x80:
            block += _SHORT_SIZES(shared, key_size - shared, size)
        else:
            block += varint(shared) + varint(key_size - shared) + varint(size)
        block += key[shared:]
        block += value
        last_key = key
    return _Block(block, restarts, len(entries))


def _append(table: bytearray, block: _Block) -> bytes:
    """Add a block with its trailer, and return its handle."""
    restarts = block.restarts or [0]
    stored = block.entries + struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), RAW)
    handle = varint(len(table)) + varint(len(stored) - 1)
    table += stored + struct.pack("<I", mask(crc32c(stored, 0)))
    return handle


def _shared_length(a: bytes, b: bytes) -> int:
    size = len(a)
    if size != len(b):
        size = min(size, len(b))
        a, b = a[:size], b[:size]
    differing_bits = (_as_number(a) ^ _as_number(b)).bit_length()
    return size - (differing_bits + 7) // 8


def _between(last: bytes, following: bytes) -> bytes:
    at = _shared_length(last, following)
    return last[:at] + bytes([last[at] + 1]) if at < len(last) and last[at] + 1 < following[at] else last


def _after(last: bytes) -> bytes:
    at = len(last) - len(last.lstrip(b"\xff"))
    return last[:at] + bytes([last[at] + 1]) if at < len(last) else last
