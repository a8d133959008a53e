"""Building a table, with the same bytes as TensorFlow's writer. table.py has the layout."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from tfless.formats.checkpoint.table import FOOTER_SIZE, MAGIC, RAW, mask
from tfless.proto.wire import varint
from tfless.tensors.crc import crc32c

BLOCK_SIZE = 256 << 10
RESTART_INTERVAL = 16


def build_table(entries: Iterable[tuple[bytes, bytes]]) -> bytearray:
    """The keys must ascend."""
    table = bytearray()
    index: list[tuple[bytes, bytes]] = []
    block = _Block(RESTART_INTERVAL)
    for key, value in entries:
        if block.size >= BLOCK_SIZE or (block.count and len(key) + len(value) >= 2 * BLOCK_SIZE):
            index.append((_between(block.last_key, key), _append(table, block)))
            block = _Block(RESTART_INTERVAL)
        block.add(key, value)
    index.append((_after(block.last_key), _append(table, block)))
    metaindex_handle = _append(table, _Block(RESTART_INTERVAL))
    block = _Block(1)
    for key, handle in index:
        block.add(key, handle)
    table += (metaindex_handle + _append(table, block)).ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC
    return table


class _Block:
    def __init__(self, interval: int) -> None:
        self.entries = bytearray()
        self.restarts: list[int] = []
        self.last_key = b""
        self.count = self.size = 0
        self._interval = interval

    def add(self, key: bytes, value: bytes) -> None:
        entries = self.entries
        if self.count % self._interval:
            shared = _shared_length(self.last_key, key)
        else:
            shared = 0
            self.restarts.append(len(entries))
        sizes = shared, len(key) - shared, len(value)
        entries += bytes(sizes) if len(key) | len(value) < 0x80 else b"".join(map(varint, sizes))
        entries += key[shared:] + value
        self.last_key = key
        self.count += 1
        self.size = len(entries) + 4 * len(self.restarts) + 4


def _append(table: bytearray, block: _Block) -> bytes:
    """Add a block with its trailer, and return its handle."""
    restarts = block.restarts or [0]
    stored = block.entries + struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), RAW)
    handle = varint(len(table)) + varint(len(stored) - 1)
    table += stored + struct.pack("<I", mask(crc32c(stored, 0)))
    return handle


def _shared_length(a: bytes, b: bytes) -> int:
    if len(a) != len(b):
        a, b = a[: len(b)], b[: len(a)]
    return len(a) - ((int.from_bytes(a) ^ int.from_bytes(b)).bit_length() + 7 >> 3)


def _between(last: bytes, following: bytes) -> bytes:
    at = _shared_length(last, following)
    return last[:at] + bytes([last[at] + 1]) if at < len(last) and last[at] + 1 < following[at] else last


def _after(last: bytes) -> bytes:
    at = len(last) - len(last.lstrip(b"\xff"))
    return last[:at] + bytes([last[at] + 1]) if at < len(last) else last
