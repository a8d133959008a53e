"""Constants that are not stored as plain elements.

packed:   2 or 4 bits an element, the first in the low bits, straight across rows
strings:  int32 count N, N + 1 int32 offsets from the start of the buffer, then the bytes
sparse:   only the stored values; the tensor's `sparsity` table says where they go
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tfless.dtypes import DType
from tfless.errors import DataLossError
from tfless.formats.fixed_width import FixedWidth
from tfless.formats.tflite import schema
from tfless.formats.tflite.flatbuffer import Flatbuffer, damaged
from tfless.storage.source import Source
from tfless.tensors.pieces import MAX_RANK, Array, Decoder, Shape


class Packed(FixedWidth):
    def decode_stretch(self, stored: Source, dtype: DType, first: int, count: int) -> Array:
        bits = schema.PACKED_BITS[dtype.name]
        per_byte = 8 // bits
        start, skipped = divmod(first, per_byte)
        size = (skipped + count + per_byte - 1) // per_byte
        packed = np.frombuffer(stored.read(start, size), np.uint8)
        # ml_dtypes keeps such a number in the low bits of a byte, sign and all.
        elements = np.empty(size * per_byte, np.uint8)
        for place in range(per_byte):
            np.bitwise_and(packed >> (place * bits), (1 << bits) - 1, out=elements[place::per_byte])
        return elements[skipped : skipped + count].view(dtype.numpy)


class Strings(Decoder):
    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        count = math.prod(shape)
        data = stored.read(0, stored.size)
        start = 4 * (count + 2)
        if start > len(data) or int.from_bytes(data[:4], "little") != count:
            raise damaged(f"the buffer does not hold the {count:,} strings of the shape {list(shape)}")
        offsets = np.frombuffer(data, "<u4", count + 1, 4)
        if offsets[0] < start or offsets[-1] > len(data) or (offsets[1:] < offsets[:-1]).any():
            raise damaged("a string lies outside its buffer")
        strings = (data[first:end] for first, end in pairwise(offsets.tolist()))
        return np.fromiter(strings, object, count).reshape(shape)


class _Axis(NamedTuple):
    length: int
    stride: int  # In elements of the dense array.


class Sparse(Decoder):
    """Each level of `dim_metadata` splits every position so far: by a whole axis, or by listed indices."""

    def __init__(self, model: Source, sparsity: int) -> None:
        self._model = model
        self._sparsity = sparsity

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        places = self._places(shape, stored.size // dtype.size)
        values = np.frombuffer(stored.read(0, len(places) * dtype.size), dtype.numpy.newbyteorder("<"))
        result = np.zeros(shape, dtype.numpy)
        result.reshape(-1)[places] = values
        return result

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        self._places(shape, stored.size // dtype.size)

    def _places(self, shape: Shape, stored_count: int) -> Array:
        """Where each stored value goes in the flat dense array."""
        reader = Flatbuffer(self._model)
        sparsity = reader.table(schema.SparsityParameters, self._sparsity)
        if reader.count(sparsity.dim_metadata) > 2 * MAX_RANK:
            raise _bad_pattern()
        levels = reader.tables(schema.DimensionMetadata, sparsity.dim_metadata)
        order = reader.numbers("i", sparsity.traversal_order)
        axes = _axes(shape, reader.numbers("i", sparsity.block_map), order, levels)
        places = np.zeros(1, np.int64)
        for level, axis in zip(levels, axes, strict=True):
            if level.format == schema.SPARSE_CSR:
                segments = _index_vector(reader, level.array_segments_type, level.array_segments)
                indices = _index_vector(reader, level.array_indices_type, level.array_indices)
                places = _split_by_list(places, axis, segments, indices)
                continue
            # Each position ends as a stored value or as a segment, and so takes at least a byte.
            if level.dense_size != axis.length or len(places) * axis.length > reader.size:
                raise _bad_pattern()
            places = np.add.outer(places, np.arange(axis.length, dtype=np.int64) * axis.stride).reshape(-1)
        if len(places) > stored_count:
            raise damaged(f"the sparse tensor needs {len(places):,} values, and has {stored_count:,}")
        return places


def _axes(
    shape: Shape, block_map: Shape, order: Shape, levels: list[schema.DimensionMetadata]
) -> list[_Axis]:
    """The axis of each level. Axis `rank + n` runs within a block of `block_map[n]`."""
    rank = len(shape)
    if len(levels) != rank + len(block_map) or sorted(order) != list(range(len(levels))):
        raise _bad_pattern()
    axes = [_Axis(length, math.prod(shape[axis + 1 :])) for axis, length in enumerate(shape)]
    for inner, outer in enumerate(block_map, rank):
        block = levels[order.index(inner)].dense_size
        if not 0 <= outer < rank or block <= 0 or axes[outer].length % block:
            raise _bad_pattern()
        length, stride = axes[outer]
        axes[outer] = _Axis(length // block, stride * block)
        axes.append(_Axis(block, stride))
    return [axes[axis] for axis in order]


def _index_vector(reader: Flatbuffer, kind: int, position: int) -> Array:
    if kind not in schema.INDEX_TYPES:
        raise _bad_pattern()
    dtype = np.dtype(schema.INDEX_TYPES[kind])
    data = reader.data(reader.table(schema.IndexVector, position).values, dtype.itemsize)
    return np.frombuffer(data, dtype).astype(np.int64)


def _split_by_list(places: Array, axis: _Axis, segments: Array, indices: Array) -> Array:
    if len(segments) != len(places) + 1 or segments[0] != 0 or segments[-1] != len(indices):
        raise _bad_pattern()
    counts = np.diff(segments)
    if (counts < 0).any() or (indices < 0).any() or (indices >= axis.length).any():
        raise _bad_pattern()
    split: Array = np.repeat(places, counts) + indices * axis.stride
    return split


def _bad_pattern() -> DataLossError:
    return damaged("the pattern of a sparse tensor does not fit its shape")
