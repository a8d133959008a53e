"""Runs of varints to and from arrays, without a Python step for each number.

On one core, NumPy is quicker than protobuf for many short numbers, and at least as quick for a run of
megabytes, which threads can also share. protobuf does the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfless.errors import DataLossError
from tfless.proto.schema import message_class, parse
from tfless.proto.wire import MAX_VARINT_BYTES, bytes_header, read_varint, varint
from tfless.storage.source import BytesSource, Source

# Bytes decoded at a time. With fewer, threads spend their time handing over the GIL.
_STRETCH_BYTES = 512 << 10
# A short run goes in smaller steps on one thread, or faulting in the temporary arrays would dominate.
_SHORT_RUN_BYTES, _SHORT_STRETCH_BYTES = 1 << 20, 192 << 10
_MANY = 1000  # Below this many numbers, NumPy's fixed costs outweigh its speed.
_SHORT_NUMBER = 3  # Bytes, on average.
_UINT64_VALUES = 17  # TensorProto's field.
_STRETCHES_IN_HAND = 32
# Numbers encoded at a time: few enough for the temporary arrays to stay in the processor's cache.
_ENCODE_STEP = 16 << 10

_NOT_LAST_BYTES = bytes(range(0x80, 0x100))
# By a varint's size, the value bits among its first eight bytes.
_DIGITS = np.array([0x7F7F7F7F7F7F7F7F >> 8 * max(8 - size, 0) for size in range(11)], np.uint64)
# Closing the gaps between 7-bit digits: at each step, the bits that stay put and how far the others move.
_SQUEEZES = {
    4: ((0x007F007F, 1), (0x00003FFF, 2)),
    8: ((0x007F007F007F007F, 1), (0x00003FFF00003FFF, 2), (0x0FFFFFFF, 4)),
}


class _Stretch(NamedTuple):
    """Whole varints, and where they end in the source and among the numbers."""

    data: NDArray[np.uint8]
    numbers: int
    bytes_done: int
    numbers_done: int


def iter_varints(source: Source, count: int) -> Iterator[tuple[NDArray[Any], int]]:
    """The first `count` varints of `source` in batches of unsigned values, each with the offset after it."""
    for stretch in _stretches(source, count):
        yield _decode(stretch, source.size, 8), stretch.bytes_done


def read_varints(
    source: Source, count: int, dtype: np.dtype[Any], mapper: Callable[..., Iterable[None]] = map
) -> NDArray[Any]:
    """The whole of `source` as exactly `count` varints, wrapped to an integer or bool dtype as C would.

    `mapper` is like `map`, and may use threads.
    """
    if count > source.size:
        raise DataLossError(f"{count:,} values cannot fit in {source.size:,} bytes")
    result = np.empty(count, dtype)
    width = 8 if dtype.kind == "b" else dtype.itemsize

    def fill(stretch: _Stretch) -> None:
        end = stretch.numbers_done
        result[end - stretch.numbers : end] = _decode(stretch, source.size, width)

    mapper = mapper if source.size > _SHORT_RUN_BYTES else map
    stretches, position = _stretches(source, count), 0
    while in_hand := list(islice(stretches, _STRETCHES_IN_HAND)):
        list(mapper(fill, in_hand))
        position = in_hand[-1].bytes_done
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
        _, start = read_varint(field, len(varint(_UINT64_VALUES << 3)))
        return field[start:]
    return b"".join(_encode(values[at : at + _ENCODE_STEP]) for at in range(0, len(values), _ENCODE_STEP))


def _stretches(source: Source, count: int) -> Iterator[_Stretch]:
    position = done = 0
    step = max(_STRETCH_BYTES if source.size > _SHORT_RUN_BYTES else _SHORT_STRETCH_BYTES, source.tuning.gap)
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


def _decode(stretch: _Stretch, run_bytes: int, width: int) -> NDArray[Any]:
    """Its numbers, unsigned, and right in at least their lowest `width` bytes."""
    data, count = stretch.data, stretch.numbers
    if count == len(data):
        return data  # Read-only.
    if count >= _MANY and (run_bytes > _SHORT_RUN_BYTES or len(data) <= _SHORT_NUMBER * count):
        return _decode_words(data, count, width)
    try:
        message = parse("tensor", "TensorProto", bytes_header(_UINT64_VALUES, len(data)) + data.data)
    except DataLossError:
        raise DataLossError("a variable-length number is too long") from None
    return np.array(message.uint64_val, np.uint64)


def _decode_words(data: NDArray[np.uint8], count: int, width: int) -> NDArray[Any]:
    """Each number's first bytes are loaded as one word, and its digits are then moved together within it."""
    padded = np.concatenate((data, np.zeros(MAX_VARINT_BYTES, np.uint8)))
    stride, rest = divmod(len(data), count)
    if not rest and data[stride - 1 :: stride].max() < 0x80:
        starts, sizes = None, np.array([stride])
    else:
        ends = np.flatnonzero(data < 0x80)
        edges = np.empty(count + 1, np.intp)
        edges[0] = 0
        np.add(ends, 1, out=edges[1:])
        starts, sizes = edges[:-1], np.subtract(edges[1:], edges[:-1], out=ends)
    longest = int(sizes.max())
    _check_size(longest)

    def load(offset: int, size: int) -> NDArray[Any]:
        """The word of `size` bytes at this offset in each varint."""
        words = np.ndarray(len(data), f"<u{size}", padded, offset, (1,))
        # The mode only saves a bounds check.
        return words[::stride].copy() if starts is None else words.take(starts, mode="wrap")

    word = 4 if min(width, longest) <= 4 else 8
    values = load(0, word)
    values &= _DIGITS.astype(values.dtype).take(sizes, mode="wrap")
    for stay, shift in _SQUEEZES[word]:
        low = values & stay
        values ^= low
        values >>= shift
        values |= low
    # A word of 4 bytes gives 28 bits and one of 8 gives 56, so the top bits take further digits.
    for index in range(word, min(longest, -(-8 * word // 7))):
        digits = load(index, 1) & 0x7F
        digits *= sizes > index
        values |= np.left_shift(digits, 7 * index, dtype=values.dtype)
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
