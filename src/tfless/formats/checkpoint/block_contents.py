"""The contents of one block of a table. Malformed ones raise ValueError or DataLossError.

    contents = entries, uint32 restart offsets, uint32 restart count
    entry    = varint bytes shared with the last key, varint key bytes, varint value bytes, key, value

An entry at a restart offset shares nothing, so a search can begin there.
"""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from tfless.errors import ResourceExhaustedError
from tfless.proto.wire import Scanner, read_varint

# How much larger than a block its keys may be once their shared prefixes are spelled out. With
# TensorFlow's restart every 16 entries, it cannot be over 16.
MAX_KEY_EXPANSION = 128


class Sliceable:
    """A block that stays in its file, for `all_entries`."""

    def __init__(self, scanner: Scanner) -> None:
        self._read = scanner.read
        self._size = scanner.source.size

    def __getitem__(self, part: slice) -> bytes:
        if part.stop <= self._size:
            return self._read(part.start, part.stop)
        return self._read(min(part.start, self._size), self._size)


def all_entries(block: Any, values: Sequence[Any], size: int) -> tuple[list[bytes], list[Any]]:
    """The keys, and for each the slice of `values` where the block has its value."""
    return _parse(block, values, 0, _entries_end(block, size))


def search(block: bytes, key: bytes) -> bytes | None:
    end = _entries_end(block, len(block))
    restarts = struct.unpack_from(f"<{(len(block) - end) // 4 - 1}I", block, end)
    after = bisect_right(restarts, key, key=lambda at: _first_key(block, at, end))
    if not after:
        return None
    stop = restarts[after] if after < len(restarts) else end
    return dict(zip(*_parse(block, block, restarts[after - 1], stop), strict=True)).get(key)


def value_of_empty_key(block: bytes) -> bytes | None:
    """It can only be the first."""
    end = _entries_end(block, len(block))
    if not end:
        return None
    _, key_size, size, start = _entry_header(block, 0)
    if start + key_size + size > end:
        raise ValueError
    return None if key_size else block[start : start + size]


def _entries_end(block: Any, size: int) -> int:
    end = size - 4 - 4 * int.from_bytes(block[max(size - 4, 0) : size], "little")
    if end < 0:
        raise ValueError
    return end


def _entry_header(block: Any, position: int) -> tuple[int, int, int, int]:
    header = block[position : position + 30]
    if len(header) > 2 and header[0] | header[1] < 0x80:
        shared, unshared, used = header[0], header[1], 2
    else:
        shared, used = read_varint(header, 0)
        unshared, used = read_varint(header, used)
    size, used = read_varint(header, used)
    return shared, unshared, size, position + used


def _first_key(block: bytes, restart: int, end: int) -> bytes:
    if restart >= end:
        return b""
    _, unshared, _, position = _entry_header(block, restart)
    return block[position : position + unshared]


def _parse(block: Any, values: Sequence[Any], position: int, end: int) -> tuple[list[bytes], list[Any]]:
    keys, found = [], []
    key = b""
    budget = MAX_KEY_EXPANSION * (end - position) + (1 << 20)
    while position < end:
        shared, unshared, size = block[position : position + 3]
        if shared | unshared | size < 0x80:
            position += 3
        else:
            shared, unshared, size, position = _entry_header(block, position)
            if (budget := budget - shared) < 0:
                raise ResourceExhaustedError(
                    f"a block's names expand past {MAX_KEY_EXPANSION} times its size."
                )
        middle = position + unshared
        key = key[:shared] + block[position:middle]
        position = middle + size
        keys.append(key)
        found.append(values[middle:position])
    if position != end:
        raise ValueError
    return keys, found
