"""A V1 slice's values, in SavedTensorSlices{2: SavedSlice{1: name, 2: slice, 3: TensorProto}}."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import cache, lru_cache

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import DataLossError
from tfless.formats.checkpoint.slices import Slice
from tfless.formats.checkpoint.string_regions import Run, SeekingDecoder
from tfless.formats.checkpoint.table import Values
from tfless.proto.schema import parse
from tfless.proto.tensor import VALUE_FIELDS, to_array
from tfless.proto.wire import BYTES, Field, Scanner, bytes_header
from tfless.storage.source import Source
from tfless.tensors.pieces import Array, Decoder, Piece, Shape
from tfless.tensors.threads import gather

_DATA, _NAME, _SLICE, _TENSOR = 2, 1, 2, 3  # Field numbers.
_RUN_BYTES = 256 << 10
_header = lru_cache(maxsize=1024)(bytes_header)


def locate_values(
    values: Values, part: Slice, dtype: DType, name: bytes, extents: bytes, is_whole: bool
) -> Piece:
    """`extents` is the slice's TensorSliceProto."""
    stored = values.ranges[part.key]
    start, end = stored.start, stored.stop
    wanted, count = VALUE_FIELDS[dtype], math.prod(part.shape)
    corner, shape = (None, None) if is_whole else (part.start, part.shape)

    def piece(offset: int, stop: int, decoder: Decoder | None = None) -> Piece:
        size = stop - offset
        return Piece(values.source, offset, size, values.crc, values.span, False, decoder, corner, shape)

    if wanted.encoding == "raw" and (size := count * dtype.size):
        usual = _usual_prefix(name, extents, wanted.number, size)
        if len(usual) + size == end - start and values.source.read(start, len(usual)) == usual:
            return piece(end - size, end)
    scanner = Scanner(values.source, buffer_size=512)
    message = Field(0, BYTES, start, end, 0)
    for number in (_DATA, _TENSOR):
        found = scanner.payloads(message, number)
        if len(found) > 1:
            return piece(start, end, _MergingDecoder())
        message = found[0] if found else message._replace(start=message.end)
    inner_start, inner_end = message.start, message.end
    if dtype is dtypes.STRING:
        return piece(inner_start, inner_end, _StringDecoder())
    first = next(scanner.fields(inner_start, inner_end), None)
    is_packed = first and (first.number, first.wire_type, first.end) == (wanted.number, BYTES, inner_end)
    if first is None or not is_packed or wanted.encoding == "bytes":
        return piece(inner_start, inner_end, _MessageDecoder())
    if wanted.encoding == "varint":
        return piece(first.start, first.end, _VarintDecoder())
    if first.end - first.start != count * dtype.size:
        raise _wrong_count((first.end - first.start) // dtype.size, count)
    return piece(first.start, first.end)


def _usual_prefix(name: bytes, extents: bytes, number: int, size: int) -> bytes:
    """Every byte that TensorFlow writes before `size` bytes of packed values."""
    packed = _header(number, size)
    tensor = _header(_TENSOR, len(packed) + size) + packed
    inner = _header(_NAME, len(name)) + name + _header(_SLICE, len(extents)) + extents + tensor
    return _header(_DATA, len(inner) + size) + inner


def _wrong_count(stored: int, wanted: int) -> DataLossError:
    return DataLossError(f"{stored:,} values are stored where its shape calls for {wanted:,}.")


class _VarintDecoder(Decoder):
    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        from tfless.proto.varints import read_varints

        carrier = dtypes.BY_NAME["uint16"] if dtype.is_floating else dtype  # 16-bit floats as bit patterns.
        return read_varints(stored, math.prod(shape), carrier.numpy, gather).view(dtype.numpy).reshape(shape)

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        from tfless.proto.varints import iter_varints

        if max((end for _, end in iter_varints(stored, math.prod(shape))), default=0) != stored.size:
            raise DataLossError("more values are stored than its shape calls for.")


class _MessageDecoder(Decoder):
    """Empty tensors, and numbers that a writer did not pack into one field."""

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        proto = parse("tensor", "TensorProto", self._message(stored))
        count = len(getattr(proto, VALUE_FIELDS[dtype].name)) // (2 if dtype.is_complex else 1)
        if count != math.prod(shape):
            raise _wrong_count(count, math.prod(shape))
        proto.ClearField("tensor_content")
        proto.ClearField("tensor_shape")
        proto.tensor_shape.dim.add(size=count)
        proto.dtype = dtype.enum
        return to_array(proto).reshape(shape)

    def _message(self, stored: Source) -> bytes:
        return stored.read(0, stored.size)


class _MergingDecoder(_MessageDecoder):
    """A whole SavedTensorSlices in which a message occurs twice. Protobuf reads the two as if joined."""

    def _message(self, stored: Source) -> bytes:
        scanner = Scanner(stored)
        message = scanner.whole()
        for number in (_DATA, _TENSOR):
            scanner, message = scanner.merged(scanner.payloads(message, number))
        return scanner.read(message.start, message.end)


class _StringDecoder(SeekingDecoder[range]):
    """A TensorProto of strings, cut between its fields so that protobuf parses a little at a time."""

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        strings = self._decode_run(stored, range(stored.size))
        if len(strings) != math.prod(shape):
            raise _wrong_count(len(strings), math.prod(shape))
        return strings.reshape(shape)

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        for _ in self._survey(stored, math.prod(shape), True):
            pass

    def _survey(self, stored: Source, count: int, verify: bool) -> Iterator[Run[range]]:
        total = 0
        for stretch in _stretches(stored):
            length = len(parse("tensor", "TensorProto", stored.read(stretch.start, len(stretch))).string_val)
            total += length
            yield Run(length, stretch)
        if total != count:
            raise _wrong_count(total, count)

    def _decode_run(self, stored: Source, stretch: range) -> Array:
        import numpy as np

        strings = parse("tensor", "TensorProto", stored.read(stretch.start, len(stretch))).string_val[:]
        return np.fromiter(strings, object, len(strings))


def _stretches(stored: Source) -> Iterator[range]:
    """Ranges of whole fields."""
    scanner = Scanner(stored)
    start = 0
    while stored.size - start > _RUN_BYTES:
        data = stored.read(start, _RUN_BYTES)
        end = 0
        while end < len(data):
            short = _short_strings().match(data, end)
            end = short.end() if short else next(scanner.fields(start + end)).end - start
        yield range(start, start + end)
        start += end
    yield range(start, stored.size)


@cache
def _short_strings() -> re.Pattern[bytes]:
    """Matches `string_val` fields whose length takes one byte, without a Python step for each."""
    lengths = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(128))
    return re.compile(rb"(?:\x42(?:%b))++" % lengths, re.DOTALL)
