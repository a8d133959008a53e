"""The geometry of a partial read: which byte ranges of a stored piece hold a region, and where they go."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tfless.storage.source import Tuning
from tfless.tensors.pieces import Array, Region, Shape


class Extent(NamedTuple):
    """`size` bytes at `offset` that fill `target`. With no `strides`, they are exactly its bytes."""

    offset: int
    size: int
    target: Array
    strides: Shape | None


class Meeting(NamedTuple):
    placed: tuple[slice, ...]  # A part of the result.
    inside: Region  # The same elements, in the piece's indices.


def intersect(region: Region, start: Shape, shape: Shape) -> Meeting | None:
    """Where a piece meets a region."""
    placed, inside = [], []
    for wanted, first, length in zip(region, start, shape, strict=True):
        place = slice(bisect_left(wanted, first), bisect_left(wanted, first + length))
        met = wanted[place]
        if not met:
            return None
        placed.append(place)
        inside.append(range(met.start - first, met[-1] + 1 - first, met.step))
    return Meeting(tuple(placed), tuple(inside))


def extents(
    offset: int, shape: Shape, order: Shape | None, region: Region, target: Array, tuning: Tuning, step: int
) -> Iterator[Extent]:
    """The reads that fill `target` with `region` of the raw piece at `offset`; none is over `step` bytes."""
    if order is not None:
        target = target.transpose(order)
        shape, region = tuple(shape[axis] for axis in order), tuple(region[axis] for axis in order)
    strides = []
    stride = target.itemsize
    for length, wanted in zip(reversed(shape), reversed(region), strict=True):
        offset += wanted.start * stride
        if len(wanted) > 1:
            strides.append(wanted.step * stride)
        stride *= length
    strides.reverse()
    return _split(offset, target.squeeze(), strides, tuning, step)


def _split(offset: int, target: Array, strides: Sequence[int], tuning: Tuning, step: int) -> Iterator[Extent]:
    # sizes[axis]: the bytes from the first to the last wanted element of one sub-array from that axis on.
    sizes = [target.itemsize]
    for length, stride in zip(reversed(target.shape), reversed(strides), strict=True):
        sizes.insert(0, (length - 1) * stride + sizes[0])
    if sizes[0] == target.nbytes and target.flags.c_contiguous:
        flat = target.reshape(-1)
        count = max(1, step // target.itemsize)
        for first in range(0, len(flat), count):
            part = flat[first : first + count]
            yield Extent(offset + first * target.itemsize, part.nbytes, part, None)
        return
    limit = min(step, 2 * tuning.request)
    is_sparse = any(stride - size > tuning.gap for stride, size in zip(strides, sizes[1:], strict=True))
    count = 1 if is_sparse else max(1, (limit - sizes[1]) // strides[0] + 1)
    for first in range(0, len(target), count):
        start = offset + first * strides[0]
        if count == 1:
            yield from _split(start, target[first, ...], strides[1:], tuning, step)
        else:
            part = target[first : first + count]
            yield Extent(start, (len(part) - 1) * strides[0] + sizes[1], part, tuple(strides))


def take(array: Array, region: Sequence[range | slice]) -> Array:
    """A view of a region. The ellipsis keeps a 0-d array an array."""
    index: Any = (*(slice(axis.start, axis.stop, axis.step) for axis in region), ...)
    view: Array = array[index]
    return view
