"""Spelling a data file's BundleEntryProtos as TensorFlow does. entries.py has the layout.

They are put together a column at a time: building each message would take most of the time of a save.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tfless.dtypes import VARIANT
from tfless.formats.checkpoint.table import mask
from tfless.proto.schema import message_class
from tfless.tensors.pieces import Array, Shape, Spec

_OFFSET_TAG, _SIZE_TAG, _CRC_TAG = 0x20, 0x28, 0x35


def build_entries(
    shard: int, specs: Sequence[Spec], sizes: Sequence[int], crcs: Sequence[int]
) -> list[bytes]:
    """For tensors that lie end to end in data file number `shard`. The CRCs are unmasked."""
    size_column, crc_column = np.array(sizes, np.int64), np.array(crcs, np.int64)
    offsets = np.cumsum(size_column) - size_column
    # An empty array of variants looked like strings, whose 4 bytes stay in the file unused.
    unused = [row for row, spec in enumerate(specs) if spec.dtype is VARIANT and 0 in spec.shape]
    size_column[unused] = crc_column[unused] = 0
    columns = (
        [_head(spec.dtype.enum, spec.shape, shard) for spec in specs],
        _varint_fields(_OFFSET_TAG, offsets),
        _varint_fields(_SIZE_TAG, size_column),
        _fixed32_fields(_CRC_TAG, mask(crc_column)),
    )
    return list(map(b"".join, zip(*columns, strict=True)))


@lru_cache(maxsize=1024)
def _head(dtype: int, shape: Shape, shard: int) -> bytes:
    """The fields before the offset."""
    dims = [{"size": length} for length in shape]
    entry = message_class("checkpoint", "BundleEntryProto")(dtype=dtype, shape={"dim": dims}, shard_id=shard)
    entry.shape.SetInParent()
    head: bytes = entry.SerializeToString()
    return head


def _varint_fields(tag: int, values: Array) -> list[bytes]:
    """Protobuf leaves out a field that is zero."""
    width = -(-int(values.max(initial=0)).bit_length() // 7)
    fields = np.zeros((len(values), 1 + width), np.uint8)
    fields[values > 0, 0] = tag
    for place in range(1, 1 + width):
        rest = values >> 7
        fields[:, place] = values & 0x7F | np.where(rest, 0x80, 0)
        values = rest
    # NumPy's text drops the zeros at its end, and no varint ends in one.
    return list(fields.view(f"S{1 + width}").ravel().tolist())


def _fixed32_fields(tag: int, values: Array) -> list[bytes]:
    records = np.empty(len(values), [("tag", "u1"), ("value", "<u4")])
    records["tag"], records["value"] = tag, values
    fields: list[bytes] = records.view("V5").tolist()
    for row in np.flatnonzero(values == 0):
        fields[row] = b""
    return fields
