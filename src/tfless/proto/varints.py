"""Runs of varints to and from arrays, without a Python step for each number.

NumPy is quicker than protobuf at decoding many short numbers, and at encoding many of any length. protobuf
does the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfless.errors import DataLossError
from tfless.proto.schema import message_class, parse
from tfless.proto.wire import MAX_VARINT_BYTES, bytes_header, read_varint, varint
from tfless.storage.source import BytesSource, Source

# Numbers and bytes at a time: few enough for the temporary arrays to stay in the processor's cache.
_ENCODE_STEP = 16 << 10
_STRETCH_BYTES = 192 << 10
_MANY = 1000  # Below this many numbers, NumPy's fixed costs outweigh its speed.
_WORD = 4  # The longest varint that NumPy decodes.
_UINT64_VALUES = 17  # TensorProto's field.

_NOT_LAST_BYTES = bytes(range(0x80, 0x100))
# By a varint's size, the value bits of the word that starts with it.
_DIGITS = np.array([0, 0x7F, 0x7F7F, 0x7F7F7F, 0x7F7F7F7F], np.uint32)
# Closing the gaps between 7-bit digits: at each step, the bits that stay put and how far the others move.
_SQUEEZES = ((0x007F007F, 1), (0x00003FFF, 2))


class _Stretch(NamedTuple):
    """Whole varints, and where they end in the source and among the numbers."""

    data: NDArray[np.uint8]
    numbers: int
    bytes_done: int
    numbers_done: int


def iter_varints(source: Source, count: int) -> Iterator[tuple[NDArray[Any], int]]:
    """The first `count` varints of `source` in batches of unsigned values, each with the offset after it."""
    for stretch in _stretches(source, count):
        yield _decode(stretch.data, stretch.numbers), stretch.bytes_done


def read_varints(source: Source, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The whole of `source` as exactly `count` varints, wrapped to an integer or bool dtype as C would."""
    if count > source.size:
        raise DataLossError(f"{count:,} values cannot fit in {source.size:,} bytes")
    result = np.empty(count, dtype)
    position = 0
    for stretch in _stretches(source, count):
        result[stretch.numbers_done - stretch.numbers : stretch.numbers_done] = _decode(
            stretch.data, stretch.numbers
        )
        position = stretch.bytes_done
    if position != source.size:
        raise DataLossError(f"more values are stored than the {count:,} that the shape calls for")
    return result


def count_varints(data: bytes | memoryview) -> int:
    """How many varints end in `data`."""
    signed = np.frombuffer(data, np.int8)
    starts = range(0, len(signed), _STRETCH_BYTES)
    return sum(int(np.count_nonzero(signed[at : at + _STRETCH_BYTES] >= 0)) for at in starts)


def encode_varints(values: NDArray[Any]) -> bytes:
    """A flat integer or bool array as varints; a negative number takes ten bytes."""
    if 0 < len(values) < _MANY:
        message = message_class("tensor", "TensorProto")(uint64_val=values.astype(np.uint64).tolist())
        field: bytes = message.SerializeToString()
        return field[read_varint(field, len(varint(_UINT64_VALUES << 3)))[1] :]
    return b"".join(_encode(values[at : at + _ENCODE_STEP]) for at in range(0, len(values), _ENCODE_STEP))


def _stretches(source: Source, count: int) -> Iterator[_Stretch]:
    position = done = 0
    step = max(_STRETCH_BYTES, source.tuning.gap)
    memory = source.map() if isinstance(source, BytesSource) else None
    while wanted := count - done:
        size = min(step, source.size - position, wanted * MAX_VARINT_BYTES)
        read = source.read(position, size) if memory is None else memory[position : position + size]
        data = np.frombuffer(read, np.uint8)
        if data[:wanted].max(initial=0) < 0x80:
            numbers = size = min(wanted, size)
        elif (numbers := count_varints(read)) < wanted or (numbers == wanted and read[-1] < 0x80):
            # The next stretch starts with the number that this one would cut.
            tail = bytes(read[-MAX_VARINT_BYTES:])
            unfinished = len(tail) - len(tail.rstrip(_NOT_LAST_BYTES))
            _check_size(unfinished + 1)
            size -= unfinished
        else:
            numbers, size = wanted, int(np.flatnonzero(data < 0x80)[wanted - 1]) + 1
        if not numbers:
            raise DataLossError("fewer values are stored than the shape calls for")
        position += size
        done += numbers
        yield _Stretch(data[:size], numbers, position, done)


def _check_size(size: int) -> None:
    if size > MAX_VARINT_BYTES:
        raise DataLossError("a variable-length number is too long")


def _decode(data: NDArray[np.uint8], count: int) -> NDArray[Any]:
    """The `count` varints that fill `data`, unsigned."""
    if count == len(data):
        return data  # Read-only.
    if count >= _MANY and len(data) <= 3 * count and (values := _decode_short(data, count)) is not None:
        return values
    try:
        message = parse("tensor", "TensorProto", bytes_header(_UINT64_VALUES, len(data)) + data.data)
    except DataLossError:
        raise DataLossError("a variable-length number is too long") from None
    return np.array(message.uint64_val, np.uint64)


def _decode_short(data: NDArray[np.uint8], count: int) -> NDArray[np.uint32] | None:
    """Each number is loaded as one word, and its digits are moved together. None if one is longer."""
    padded = np.concatenate((data, np.zeros(_WORD, np.uint8)))
    words = np.ndarray(len(data), "<u4", padded, 0, (1,))
    stride, rest = divmod(len(data), count)
    if not rest and data[stride - 1 :: stride].max() < 0x80:
        values: NDArray[np.uint32] = words[::stride] & _DIGITS[stride]
    else:
        edges = np.empty(count + 1, np.intp)
        edges[0] = 0
        np.add(np.flatnonzero(data < 0x80), 1, out=edges[1:])
        sizes = np.diff(edges)
        if sizes.max() > _WORD:
            return None
        # The mode only saves a bounds check.
        values = words.take(edges[:-1], mode="wrap") & _DIGITS.take(sizes, mode="wrap")
    for stay, shift in _SQUEEZES:
        low = values & stay
        values ^= low
        values >>= shift
        values |= low
    return values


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
