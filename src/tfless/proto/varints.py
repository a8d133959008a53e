"""Runs of varints to and from arrays, without a Python step for each number."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfless.errors import DataLossError
from tfless.proto.schema import parse
from tfless.proto.wire import MAX_VARINT_BYTES, bytes_header
from tfless.storage.source import Source

# Bytes decoded at a time: few enough for the temporary arrays to stay in the processor's cache.
_STEP = 64 << 10
_NARROW, _WIDE = 1, 2  # The fields of the Varints message.


def iter_varints(source: Source, count: int) -> Iterator[tuple[NDArray[Any], int]]:
    """The first `count` varints of `source` in batches of unsigned values, each with the offset after it."""
    return _batches(source, count, _WIDE)


def read_varints(source: Source, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The whole of `source` as exactly `count` varints, wrapped to an integer or bool dtype as C would."""
    if count > source.size:
        raise DataLossError(f"{count:,} values cannot fit in {source.size:,} bytes")
    result = np.empty(count, dtype)
    done = position = 0
    for values, position in _batches(source, count, _NARROW if dtype.itemsize == 4 else _WIDE):  # noqa: B007
        result[done : done + len(values)] = values
        done += len(values)
    if position != source.size:
        raise DataLossError(f"more values are stored than the {count:,} that the shape calls for")
    return result


def count_varints(data: bytes | memoryview) -> int:
    """How many varints end in `data`."""
    signed = np.frombuffer(data, np.int8)
    step = 4 * _STEP
    return sum(int(np.count_nonzero(signed[at : at + step] >= 0)) for at in range(0, len(signed), step))


def encode_varints(values: NDArray[Any]) -> bytes:
    """A flat integer or bool array as varints; a negative number takes ten bytes."""
    return b"".join(_encode(values[at : at + _STEP // 4]) for at in range(0, len(values), _STEP // 4))


def _batches(source: Source, count: int, field: int) -> Iterator[tuple[NDArray[Any], int]]:
    position = 0
    step = max(_STEP, source.tuning.gap)
    while count:
        size = min(step, source.size - position, count * MAX_VARINT_BYTES)
        values, used = _decode(source.read(position, size), count, field)
        position += used
        count -= len(values)
        yield values, position


def _decode(data: bytes, count: int, field: int) -> tuple[NDArray[Any], int]:
    """Up to `count` whole varints from the front of `data`, and the bytes that they take."""
    if data and data[:count].isascii():
        values = np.frombuffer(data[:count], np.uint8)
        return values, len(values)
    # What follows the last varint that is wanted may be anything, so the parser must not see it.
    first = 0 if count < len(data) else max(len(data) - MAX_VARINT_BYTES, 0)
    ends = np.flatnonzero(np.frombuffer(data, np.int8)[first:] >= 0)[:count]
    if not len(ends) and len(data) < MAX_VARINT_BYTES:
        raise DataLossError("fewer values are stored than the shape calls for")
    used = first + int(ends[-1]) + 1 if len(ends) else len(data)
    try:
        message = parse("varints", "Varints", bytes_header(field, used) + memoryview(data)[:used])
    except DataLossError:
        raise DataLossError("a variable-length number is too long") from None
    if field == _NARROW:
        return np.asarray(message.narrow, np.uint32), used
    return np.asarray(message.wide, np.uint64), used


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
