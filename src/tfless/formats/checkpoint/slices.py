"""Partitioned tensors: the key under which a slice is stored, and whether slices cover their tensor.

    key = 00, name with 00 -> 00 ff and ff -> ff 00, 00 01, rank, then start and length for each axis

The numbers use an encoding that sorts as they do.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tfless.errors import DataLossError
from tfless.proto.schema import Message
from tfless.tensors.pieces import Region, Shape, whole
from tfless.tensors.tiles import describe

WHOLE_AXIS = -1
# Gaps are found in time that grows with their number times the slices'. Past this, none of it can be read.
MAX_GAPS = 64


class Slice(NamedTuple):
    key: bytes
    start: Shape
    shape: Shape

    def region(self) -> Region:
        return tuple(range(at, at + size) for at, size in zip(self.start, self.shape, strict=True))

    def __str__(self) -> str:
        return describe([self.region()])


def read_slice(name: bytes, shape: Shape, proto: Message) -> Slice:
    """A TensorSliceProto of the tensor with this name and shape."""
    extents = [
        (axis.start, axis.length) if axis.HasField("length") else (0, WHOLE_AXIS) for axis in proto.extent
    ]
    if len(extents) != len(shape):
        raise DataLossError(f"a slice has {len(extents)} axes, and the tensor has {len(shape)}.")
    found = Slice(
        slice_key(name, extents),
        tuple(start for start, _ in extents),
        tuple(full if size == WHOLE_AXIS else size for (_, size), full in zip(extents, shape, strict=True)),
    )
    for start, size, full in zip(found.start, found.shape, shape, strict=True):
        if not 0 <= start <= start + size <= full:
            raise DataLossError(f"the slice {found} lies outside the shape {list(shape)}.")
    return found


def whole_slice(name: bytes, shape: Shape) -> Slice:
    """The one slice of a V1 tensor that is not partitioned."""
    return Slice(_escaped(name) + _whole_extents(len(shape)), (0,) * len(shape), shape)


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    return _escaped(name) + _extents(extents)


def _escaped(name: bytes) -> bytes:
    parts = [part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0")]
    return b"\0" + b"\0\xff".join(parts) + b"\0\1"


def _extents(extents: Sequence[tuple[int, int]]) -> bytes:
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return rank + b"".join(_signed(number) for extent in extents for number in extent)


@lru_cache(maxsize=32)
def _whole_extents(rank: int) -> bytes:
    return _extents([(0, WHOLE_AXIS)] * rank)


@lru_cache(maxsize=256)
def _signed(value: int) -> bytes:
    size = max(value, ~value).bit_length() // 7 + 1
    length_bits = ((1 << size) - 1) << 7 * size
    return (value & ((1 << 8 * size) - 1) ^ length_bits).to_bytes(size, "big")


def find_gaps(shape: Shape, slices: Sequence[Slice]) -> list[Region]:
    """The boxes that no slice holds. Raises if an element is held twice."""
    held, wanted = sum(math.prod(part.shape) for part in slices), math.prod(shape)
    if held == wanted and (len(slices) < 2 or _tile(shape, slices)):
        return []
    if held < wanted:
        gaps = [whole(shape)]
        for part in sorted(slices, key=lambda part: part.start):
            region = part.region()
            gaps = [rest for gap in gaps for rest in _without(gap, region)]
            if len(gaps) > MAX_GAPS:
                raise DataLossError(
                    f"its stored slices hold only {held:,} of its {wanted:,} elements, with more than "
                    f"{MAX_GAPS} gaps. It was saved in part, or a file with the rest is missing."
                )
        if sum(math.prod(map(len, gap)) for gap in gaps) == wanted - held:
            return gaps
    raise DataLossError("its stored slices overlap, so its values are ambiguous.")


def _without(box: Region, hole: Region) -> list[Region]:
    """Boxes that hold what is left of `box`."""
    shared = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, hole, strict=True)]
    if not all(shared):
        return [box]
    rest = []
    for axis, inside in enumerate(shared):
        for side in (range(box[axis].start, inside.start), range(inside.stop, box[axis].stop)):
            if side:
                rest.append((*shared[:axis], side, *box[axis + 1 :]))
    return rest


def _tile(shape: Shape, slices: Sequence[Slice]) -> bool:
    """Compare volumes with each axis's edges moved to random places.

    Only an exact tiling keeps its volume under every such move. This is linear in the number of slices,
    and is fooled with a chance of rank / 2**64.
    """
    moved: dict[tuple[int, int], int] = defaultdict(lambda: int.from_bytes(os.urandom(8)))

    def volume(start: Shape, sizes: Shape) -> int:
        edges = enumerate(zip(start, sizes, strict=True))
        return math.prod(moved[axis, at + size] - moved[axis, at] for axis, (at, size) in edges)

    return sum(volume(part.start, part.shape) for part in slices) == volume((0,) * len(shape), shape)
