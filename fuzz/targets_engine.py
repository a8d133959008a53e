"""The checkpoint readers' short cuts, each against the long way."""

import math

import numpy as np

from tfless import Error
from tfless.formats.checkpoint.entries import columns, usual_head, usual_heads
from tfless.formats.checkpoint.header import read_spec
from tfless.formats.checkpoint.slices import MAX_GAPS, find_gaps, read_slice
from tfless.formats.checkpoint.table import unmask
from tfless.proto.schema import parse

import seeds
from builders import CHECKPOINTS, table_items
from repair import SEPARATOR
from targets import target


def _entries():
    for index in sorted(CHECKPOINTS.glob("*.index")):
        values = [value for _, value in table_items(index)]
        for start in range(0, len(values), 3):
            yield SEPARATOR.join(values[start : start + 3])


@target(seeds=_entries)
def usual_entries(data):
    """An entry that takes the short cuts parses, and to the same fields."""
    entries = [entry for entry in data.split(SEPARATOR) if usual_head(entry)]
    try:
        parsed = [parse("checkpoint", "BundleEntryProto", entry) for entry in entries]
        found = columns(entries, usual_heads(entries))
    except Error as error:
        raise AssertionError("a usual entry does not parse") from error
    for entry, fields, head, offset, crc in zip(entries, parsed, *found, strict=True):
        spec = read_spec(fields.dtype, fields.shape, 0)
        assert usual_head(entry) == (spec, fields.shard_id)
        assert (offset, crc, head is not None) == (
            fields.offset,
            unmask(fields.crc32c),
            fields.size == spec.nbytes,
        )
        assert fields.offset >= 0 and not fields.slices


@target(seeds=seeds.slices)
def slices(data):
    """Slice keys, and the gaps against counting each element."""
    entry = parse("checkpoint", "BundleEntryProto", data)
    shape = tuple(dim.size for dim in entry.shape.dim)
    if len(shape) > 8 or min(shape, default=0) < 0:
        return
    parts = [read_slice(data[:8], shape, proto) for proto in entry.slices]
    assert len({part.key for part in parts}) >= len({(part.start, part.shape) for part in parts})
    if math.prod(filter(None, shape)) > 10_000:
        find_gaps(shape, parts)
        return
    counts = np.zeros(shape, int)
    for part in parts:
        counts[_index(part.region())] += 1
    try:
        gaps = find_gaps(shape, parts)
    except Error as error:
        assert (counts > 1).any() or f"{MAX_GAPS} gaps" in error.reason
        return
    for gap in gaps:
        counts[_index(gap)] += 1
    assert (counts == 1).all()


def _index(region):
    return tuple(slice(axis.start, axis.stop) for axis in region)
