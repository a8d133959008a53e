"""Where very many V2 tensors lie, from one protobuf parse rather than one for each entry.

Messages that are joined end to end parse as one, so a schema with the same numbers but repeated fields
gives a column for each. A zero is not stored at all, so a marker after each entry keeps the rows in line.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfless.errors import DataLossError
from tfless.formats.checkpoint.table import unmask
from tfless.proto.schema import message_class, parse
from tfless.tensors.pieces import Array

_END = -1


def places(entries: Sequence[bytes]) -> tuple[Array, Array, Array, Array]:
    """The shard, offset, size and unmasked CRC of each BundleEntryProto. Any oddity is a DataLossError."""
    marker = message_class("checkpoint", "BundleEntryColumns")(
        shard_id=[_END], offset=[_END], size=[_END], crc32c=[_END]
    )
    separator = marker.SerializeToString()
    fields = parse("checkpoint", "BundleEntryColumns", separator.join([*entries, b""]))
    shards, offsets, sizes, crcs = (
        _column(values, len(entries))
        for values in (fields.shard_id, fields.offset, fields.size, fields.crc32c)
    )
    return shards, offsets, sizes, unmask(crcs & 0xFFFFFFFF)


def _column(values: Sequence[int], count: int) -> Array:
    stored = np.array(values, np.int64)
    ends = np.flatnonzero(stored == _END)
    if len(ends) != count:
        raise DataLossError("an index entry is malformed.")
    last = stored[ends - 1]  # Before the first marker, this wraps round to the final one.
    return np.where(last == _END, 0, last)
