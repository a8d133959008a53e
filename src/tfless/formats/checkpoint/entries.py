"""Short cuts through a V2 index, for entries that are spelled exactly as TensorFlow spells them.

    08 dtype, 12 length shape, [18 shard], [20 offset], 28 size, 35 CRC

Protobuf allows other orders, repeats and unknown fields. Such an entry does not match, and is parsed in full.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from tfless.errors import Error
from tfless.formats.checkpoint.header import read_spec
from tfless.formats.checkpoint.table import unmask
from tfless.proto.schema import parse
from tfless.tensors.pieces import Spec

_NUMBER = rb"[\x80-\xff]{0,8}+[\x00-\x7f]"  # Too short to be negative.
_HEAD = rb"\x08[\x01-\x7f]\x12[\x00-\x7f](?:\x12[\x02-\x0a]\x08%b)*+(?:\x18%b|)" % (_NUMBER, _NUMBER)
_OFFSET = rb"\x20[\x80-\xff]{0,8}+[\x01-\x7f]"  # Not zero.
_USUAL = re.compile(rb"(%b)(?:%b|)\x28%b\x35...." % (_HEAD, _OFFSET, _NUMBER), re.DOTALL).fullmatch
_WORTH_NUMPY = 2000
_ZERO_OFFSET = b"\x20\x00"
_BLANK = b"\x28\x00\x35\0\0\0\0"  # A size and a CRC, to hold the place of an entry that is not usual.


class Head(NamedTuple):
    """What an entry says before its offset. Models repeat a few of these thousands of times."""

    spec: Spec
    shard: int


class Columns(NamedTuple):
    """A row for each entry. Where the head is None, the rest of the row means nothing."""

    heads: list[Head | None]
    offsets: list[int]
    crcs: list[int]  # Unmasked.


def usual_head(entry: bytes) -> Head | None:
    """None unless this is the usual entry of a tensor of numbers that is not partitioned or empty."""
    match = _USUAL(entry)
    return _read_head(match[1]) if match else None


def usual_heads(entries: Iterable[bytes]) -> list[Head | None]:
    spellings = [match[1] if match else b"" for match in map(_USUAL, entries)]
    heads = {spelling: _read_head(spelling) for spelling in set(spellings) if spelling}
    return list(map(heads.get, spellings))


@lru_cache(maxsize=4096)
def _read_head(head: bytes) -> Head | None:
    # A head that parses ends between two fields, so the pattern has seen the rest as protobuf would.
    try:
        fields = parse("checkpoint", "BundleEntryProto", head)
        spec = read_spec(fields.dtype, fields.shape, 0)
    except Error:
        return None
    usual = type(fields)(dtype=fields.dtype, shard_id=fields.shard_id)
    usual.shape.CopyFrom(fields.shape)
    if not spec.nbytes or usual.SerializeToString() != head:
        return None
    return Head(spec, fields.shard_id)


def columns(entries: Sequence[bytes], heads: Sequence[Head | None]) -> Columns:
    """Where each usual entry's bytes are, from one parse. One whose size is wrong loses its head.

    Messages that are joined end to end parse as one, so a schema with the same numbers but repeated fields
    gives a column for each. An offset of zero is not stored at all, so one is put before every entry.
    """
    rows = [entry if head else _BLANK for entry, head in zip(entries, heads, strict=True)]
    fields = parse("checkpoint", "BundleEntryColumns", _ZERO_OFFSET.join([b"", *rows, b""]))
    # After each of those zeros comes the entry's offset, or the next zero.
    offsets = [after for marker, after in pairwise(fields.offset[:]) if not marker]
    sized = zip(heads, fields.size[:], strict=True)
    fitting = [head if head and head.spec.nbytes == size else None for head, size in sized]
    return Columns(fitting, offsets, _unmasked(fields.crc32c))


def _unmasked(crcs: Sequence[int]) -> list[int]:
    if len(crcs) < _WORTH_NUMPY:
        return list(map(unmask, crcs[:]))
    import numpy as np

    unmasked: list[int] = unmask(np.array(crcs, np.int64)).tolist()
    return unmasked
