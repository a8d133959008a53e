"""Runs of varints to and from arrays, without a Python step for each number."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfless.errors import DataLossError
from tfless.proto.wire import MAX_VARINT_BYTES
from tfless.storage.source import Source

# Bytes decoded at a time: few enough for the temporary arrays to stay in the processor's cache.
_STEP = 128 << 10


def iter_varints(source: Source, count: int) -> Iterator[tuple[NDArray[Any], int]]:
    """The first `count` varints of `source` in batches of unsigned values, each with the offset after it."""
    position = 0
    step = max(_STEP, source.tuning.gap)
    while count:
        size = min(step, source.size - position, count * MAX_VARINT_BYTES)
        data = np.frombuffer(source.read(position, size), np.uint8)
        values, used = _decode(data, count)
        position += used
        count -= len(values)
        yield values, position


def read_varints(source: Source, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The whole of `source` as exactly `count` varints, wrapped to an integer or bool dtype as C would."""
    if count > source.size:
        raise DataLossError(f"{count:,} values cannot fit in {source.size:,} bytes")
    result = np.empty(count, dtype)
    done = position = 0
    for values, position in iter_varints(source, count):  # noqa: B007
        result[done : done + len(values)] = values
        done += len(values)
    if position != source.size:
        raise DataLossError(f"more values are stored than the {count:,} that the shape calls for")
    return result


def encode_varints(values: NDArray[Any]) -> bytes:
    """A flat integer or bool array as varints; a negative number takes ten bytes."""
    return b"".join(_encode(values[at : at + _STEP // 8]) for at in range(0, len(values), _STEP // 8))


def _decode(data: NDArray[np.uint8], count: int) -> tuple[NDArray[Any], int]:
    """Up to `count` whole varints from the front of `data`, and the bytes that they take."""
    if len(data) and data[:count].max() < 0x80:
        return data[:count], min(count, len(data))
    ends = np.flatnonzero(data < 0x80)[:count]
    if not len(ends):
        raise DataLossError("fewer values are stored than the shape calls for")
    starts = np.concatenate(([0], ends[:-1] + 1))
    sizes = ends - starts + 1
    longest = int(sizes.max())
    if longest > MAX_VARINT_BYTES:
        raise DataLossError("a variable-length number is too long")
    values = (data[starts] & 0x7F).astype(np.uint64)
    for index in range(1, longest):
        digits = data.take(starts + index, mode="clip") & 0x7F
        digits *= sizes > index
        values |= digits.astype(np.uint64) << np.uint64(7 * index)
    return values, int(ends[-1]) + 1


def _encode(values: NDArray[Any]) -> bytes:
    rest = values.astype(np.uint64)
    longest = max(1, -(-int(rest.max()).bit_length() // 7))
    if longest == 1:
        return rest.astype(np.uint8).tobytes()
    digits = np.empty((len(rest), longest), np.uint8)
    used = np.ones((len(rest), longest), bool)
    for index in range(longest):
        low = rest.astype(np.uint8) & 0x7F
        rest >>= np.uint64(7)
        more = rest != 0
        digits[:, index] = low | more.view(np.uint8) << 7
        if index + 1 < longest:
            used[:, index + 1] = more
    return digits[used].tobytes()
