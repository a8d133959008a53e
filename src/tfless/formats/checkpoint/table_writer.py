"""Building a table, with the same bytes as TensorFlow's writer. table.py has the layout."""

from __future__ import annotations

import struct
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfless.formats.checkpoint.table import FOOTER_SIZE, MAGIC, RAW, Entries, mask
from tfless.proto.wire import varint
from tfless.tensors.crc import crc32c

BLOCK_SIZE = 256 << 10
RESTART_INTERVAL = 16
_SHORT_SIZES = struct.Struct("BBB").pack
_COMPARED_KEYS = 256  # At a time, as each is padded to the longest of them.


class _Block(NamedTuple):
    entries: bytearray
    restarts: list[int]
    end: int = 0  # The position of the first entry that it had no room for.


def build_table(entries: Mapping[bytes, bytes]) -> bytearray:
    """There is at least one entry."""
    table = bytearray()
    index = Entries([], [])
    keys = sorted(entries)
    in_order = Entries(keys, list(map(entries.get, keys)))
    shared = _shared_lengths(keys)
    start = 0
    while start < len(keys):
        block = _fill_block(in_order, shared, start, RESTART_INTERVAL, BLOCK_SIZE)
        start = block.end
        last = keys[start - 1]
        bound = _between(last, keys[start], shared[start]) if start < len(keys) else _after(last)
        index.keys.append(bound)
        index.values.append(_append(table, block))
    metaindex_handle = _append(table, _Block(bytearray(), []))
    index_handle = _append(table, _fill_block(index, [], 0, 1, sys.maxsize))
    table += (metaindex_handle + index_handle).ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC
    return table


def _fill_block(entries: Entries, all_shared: Sequence[int], start: int, interval: int, full: int) -> _Block:
    """The entries from `start`, until they take `full` bytes. A very large one starts a block of its own."""
    block = bytearray()
    restarts: list[int] = []
    room = full - 4  # The count of restarts takes as much as each of them.
    keys, values = entries
    for position in range(start, len(keys)):
        key, value = keys[position], values[position]
        key_size, size = len(key), len(value)
        if block and (len(block) >= room or key_size + size >= 2 * full):
            return _Block(block, restarts, position)
        if (position - start) % interval:
            shared = all_shared[position]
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
    return _Block(block, restarts, len(keys))


def _append(table: bytearray, block: _Block) -> bytes:
    """Add a block with its trailer, and return its handle."""
    restarts = block.restarts or [0]
    stored = block.entries + struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), RAW)
    handle = varint(len(table)) + varint(len(stored) - 1)
    table += stored + struct.pack("<I", mask(crc32c(stored, 0)))
    return handle


def _shared_lengths(keys: Sequence[bytes]) -> list[int]:
    """How many of its first bytes each key has in common with the one before."""
    lengths = [0]
    for start in range(0, len(keys) - 1, _COMPARED_KEYS):
        some = keys[start : start + _COMPARED_KEYS + 1]
        sizes = np.fromiter(map(len, some), np.intp, len(some))
        width = int(sizes.max()) + 1
        rows = np.array(some, f"S{width}").view(np.uint8).reshape(-1, width)
        differs = rows[1:] != rows[:-1]
        differs[np.arange(len(differs)), np.minimum(sizes[1:], sizes[:-1])] = True  # Where the shorter ends.
        lengths += differs.argmax(axis=1).tolist()
    return lengths


def _between(last: bytes, following: bytes, shared: int) -> bytes:
    if shared < len(last) and last[shared] + 1 < following[shared]:
        return last[:shared] + bytes([last[shared] + 1])
    return last


def _after(last: bytes) -> bytes:
    at = len(last) - len(last.lstrip(b"\xff"))
    return last[:at] + bytes([last[at] + 1]) if at < len(last) else last
