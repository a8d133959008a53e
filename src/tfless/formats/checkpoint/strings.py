"""String and variant tensors in a V2 data file. Their CRCs are not those of the stored bytes.

strings  = a varint length each, uint32 masked CRC of W, the strings;  W = the lengths as uint32
CRC      = of W, those 4 bytes, and the strings
variants = for each: varint length, message, uint32 masked CRC so far
CRC      = of, for each: the length as uint64, the message, those 4 bytes
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from tfless.dtypes import DType
from tfless.errors import DataLossError
from tfless.formats.checkpoint.string_regions import Run, SeekingDecoder
from tfless.formats.checkpoint.table import mask
from tfless.proto.variant import Variant
from tfless.proto.wire import MAX_VARINT_BYTES, Scanner, read_varint, varint
from tfless.storage.source import Source
from tfless.tensors.checksums import mismatch
from tfless.tensors.crc import crc32c
from tfless.tensors.pieces import Array, Decoder, Shape

_BATCH_BYTES = 4 << 20
_BATCH_STRINGS = 1 << 15
_FEW_STRINGS = 100  # Up to here, a Python step for each is quicker than setting NumPy to work.


class _Stretch(NamedTuple):
    position: int
    lengths: Array


class StringDecoder(SeekingDecoder[_Stretch]):
    def __init__(self, crc: int, big_endian: bool) -> None:
        self._crc = crc
        self._order: Literal["big", "little"] = "big" if big_endian else "little"

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        import numpy as np

        count = math.prod(shape)
        if count == 1 or (0 < count <= _FEW_STRINGS and stored.size <= _BATCH_BYTES):
            return np.array(self._few(stored, count, verify), object).reshape(shape)
        position, crc = self._header(stored, count)
        result = np.empty(count, object)
        done = 0
        for lengths, _ in _length_batches(stored, count):
            for part in _bounded(lengths):
                data = stored.read(position, int(part.sum()))
                crc = crc32c(data, crc)
                _split(data, part, result[done : done + len(part)])
                position += len(data)
                done += len(part)
        self._compare(stored, crc if verify else self._crc)
        return result.reshape(shape)

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        position, crc = self._header(stored, math.prod(shape))
        self._check_rest(stored, position, crc)

    def scalar(self, stored: Source, verify: bool) -> bytes:
        """A tensor of one string. It needs no NumPy, so `ls` can read the object graph."""
        return self._few(stored, 1, verify)[0]

    def _few(self, stored: Source, count: int, verify: bool) -> list[bytes]:
        size = stored.size
        if count + 4 > size:
            raise _damaged(stored)
        head = stored.read(0, min(size, max(stored.tuning.gap, count * MAX_VARINT_BYTES + 4)))
        lengths, position = [], 0
        try:
            for _ in range(count):
                length, position = read_varint(head, position)
                lengths.append(length)
        except DataLossError:
            raise _damaged(stored) from None
        start = position + 4
        if start + sum(lengths) != size:
            raise _damaged(stored)
        data = head[start:] if len(head) == size else stored.read(start, size - start)
        if verify:
            hashed = b"".join([_hashed_length(length, self._order) for length in lengths])
            self._compare(stored, crc32c(data, crc32c(hashed + head[position:start], 0)))
        return [data[end - length : end] for length, end in zip(lengths, accumulate(lengths), strict=True)]

    def _survey(self, stored: Source, count: int, verify: bool) -> Iterator[Run[_Stretch]]:
        import numpy as np

        position, crc = self._header(stored, count)
        if verify:
            self._check_rest(stored, position, crc)
        for lengths, _ in _length_batches(stored, count):
            for part in _bounded(lengths):
                yield Run(len(part), _Stretch(position, part.astype(np.min_scalar_type(part.max()))))
                position += int(part.sum())

    def _decode_run(self, stored: Source, stretch: _Stretch) -> Array:
        import numpy as np

        strings = np.empty(len(stretch.lengths), object)
        _split(stored.read(stretch.position, int(stretch.lengths.sum())), stretch.lengths, strings)
        return strings

    def _check_rest(self, stored: Source, position: int, crc: int) -> None:
        for part in stored.scan(position, stored.size - position):
            crc = crc32c(part, crc)
        self._compare(stored, crc)

    def _header(self, stored: Source, count: int) -> tuple[int, int]:
        """Where the strings start, and the CRC up to there."""
        if not count and not stored.size:
            return 0, 0
        if count + 4 > stored.size:
            raise _damaged(stored)
        crc = total = position = 0
        for lengths, position in _length_batches(stored, count):  # noqa: B007
            if int(lengths.max()) > stored.size:
                raise _damaged(stored)
            crc = crc32c(_hashed_lengths(lengths, self._order), crc)
            total += int(lengths.sum())
        if position + 4 + total != stored.size:
            raise _damaged(stored)
        return position + 4, crc32c(stored.read(position, 4), crc)

    def _compare(self, stored: Source, crc: int) -> None:
        if crc != self._crc:
            raise _damaged(stored)


class VariantDecoder(Decoder):
    def __init__(self, crc: int) -> None:
        self._crc = crc

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        import numpy as np

        ranges = self._walk(stored, math.prod(shape), verify)
        return np.array([Variant(stored.read(*where)) for where in ranges], object).reshape(shape)

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        for _ in self._walk(stored, math.prod(shape), True):
            pass

    def _walk(self, stored: Source, count: int, verify: bool) -> Iterator[tuple[int, int]]:
        """The offset and size of each message. The CRC is compared after the last."""
        scanner = Scanner(stored)
        crc = position = 0
        for _ in range(count):
            size, start = scanner.varint(position) if position + 5 <= stored.size else (stored.size, 0)
            position = start + size + 4
            if position > stored.size:
                raise _damaged(stored)
            if verify:
                crc = crc32c(struct.pack("<Q", size), crc)
                for part in stored.scan(start, size + 4):
                    crc = crc32c(part, crc)
            yield start, size
        if position != stored.size or (verify and crc != self._crc):
            raise _damaged(stored)


def encode_strings(strings: Sequence[bytes]) -> tuple[list[bytes], int]:
    """The stored bytes, in parts, and the entry's CRC."""
    # Joining takes 80 bytes for each string while it lasts.
    starts = range(0, len(strings), _BATCH_STRINGS)
    return encode_string_batches(strings[start : start + _BATCH_STRINGS] for start in starts)


def encode_string_batches(batches: Iterable[Sequence[bytes]]) -> tuple[list[bytes], int]:
    """The same for a tensor that comes a little at a time. Only the stored bytes are kept."""
    import numpy as np

    from tfless.proto.varints import encode_varints

    headers, bodies, crc = [], [], 0
    for strings in batches:
        lengths = np.fromiter(map(len, strings), np.int64, len(strings))
        crc = crc32c(_hashed_lengths(lengths, "little"), crc)
        headers.append(encode_varints(lengths))
        bodies.append(b"".join(strings))
    rest = [struct.pack("<I", mask(crc)), *bodies]
    for part in rest:
        crc = crc32c(part, crc)
    return headers + rest, crc


def encode_variants(variants: Sequence[Variant]) -> tuple[list[bytes], int]:
    """The stored bytes, in parts, and the entry's CRC."""
    parts, crc = [], 0
    for variant in variants:
        crc = crc32c(variant.data, crc32c(struct.pack("<Q", len(variant.data)), crc))
        check = struct.pack("<I", mask(crc))
        crc = crc32c(check, crc)
        parts += [varint(len(variant.data)), variant.data, check]
    return parts, crc


def _damaged(stored: Source) -> DataLossError:
    return mismatch(stored, 0, stored.size, whose="its stored bytes")


def _length_batches(stored: Source, count: int) -> Iterator[tuple[Array, int]]:
    from tfless.proto.varints import iter_varints

    try:
        yield from iter_varints(stored, count)
    except DataLossError:
        raise _damaged(stored) from None


def _hashed_length(length: int, order: Literal["big", "little"]) -> bytes:
    return length.to_bytes(8 if length >> 32 else 4, order)


def _hashed_lengths(lengths: Array, order: Literal["big", "little"]) -> bytes:
    if len(lengths) and int(lengths.max()) >> 32:
        return b"".join(_hashed_length(length, order) for length in lengths.tolist())
    return lengths.astype(">u4" if order == "big" else "<u4").tobytes()


def _bounded(lengths: Array) -> Iterator[Array]:
    """`lengths` in parts of a few megabytes of strings, or of one longer string."""
    if len(lengths) == 1 or (len(lengths) <= _BATCH_STRINGS and lengths.sum() <= _BATCH_BYTES):
        yield lengths
    else:
        yield from _bounded(lengths[: len(lengths) // 2])
        yield from _bounded(lengths[len(lengths) // 2 :])


def _split(data: bytes, lengths: Array, out: Array) -> None:
    import numpy as np

    ends = np.cumsum(lengths, dtype=np.intp)
    shortest, longest = int(lengths.min()), int(lengths.max())
    if 64 * (longest - shortest + 1) > len(lengths) or longest > 255:
        stops = ends.tolist()
        out[:] = [data[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
        return
    # NumPy makes bytes objects from fixed-width records far faster than Python slices them.
    order = np.argsort(lengths.astype(np.uint8), kind="stable")
    first = 0
    for length, count in enumerate(np.bincount(lengths.astype(np.intp)).tolist()):
        if count:
            where = order[first : first + count]
            first += count
            records: Array = np.ndarray(len(data) - length + 1, f"V{length}", data, strides=(1,))
            out[where] = records[ends[where] - length].astype(object) if length else b""
