"""How a format describes a tensor: a Spec for what it is, and Pieces for where its values are."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tfless.dtypes import DType
from tfless.errors import DataLossError, ResourceExhaustedError
from tfless.storage.source import Source, Window

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
Shape = tuple[int, ...]
# The wanted indices of each axis, ascending.
Region = tuple[range, ...]
# A tensor's name and the wanted region; None for all of it.
Part = tuple[str, Region | None]

BIG_ENDIAN_HOST = sys.byteorder == "big"
MAX_RANK = 32  # The most that every supported NumPy can hold.
# A tensor with no elements takes no bytes, whatever its other dimensions, but text spells out each row.
MAX_EMPTY_ROWS = 1 << 20


class Spec(NamedTuple):
    """`nbytes` is the size as an array; for strings and variants, the size as stored."""

    dtype: DType
    shape: Shape
    nbytes: int


def make_spec(dtype: DType, dims: Iterable[int], stored_size: int = 0) -> Spec:
    """A Spec from what a file claims, refusing shapes that no array can have."""
    shape = tuple(dims)
    if len(shape) > MAX_RANK:
        raise ResourceExhaustedError(f"rank {len(shape)} is past the limit of {MAX_RANK}.")
    count = math.prod(shape)
    if (shape and min(shape) < 0) or (count or math.prod(filter(None, shape))) * (dtype.size or 8) >> 63:
        raise DataLossError(f"the shape {list(shape)} is impossible, so the file is damaged.")
    return Spec(dtype, shape, stored_size if dtype.is_object else count * dtype.size)


def require_printable(shape: Shape) -> None:
    if 0 in shape and math.prod(shape[: shape.index(0)]) > MAX_EMPTY_ROWS:
        raise ResourceExhaustedError(
            f"the shape {list(shape)} has no values, and more empty rows than the {MAX_EMPTY_ROWS:,} that "
            "can be printed."
        )


class Decoder(ABC):
    """Turns stored bytes that are not plain elements (strings, varints, compressed data) into an array."""

    can_seek = False

    @abstractmethod
    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        """A fresh, writable, C-order array. Check sizes against `stored` before allocating.

        `verify` concerns checksums inside the encoding; the engine checks the Piece's own.
        """

    def decode_region(
        self, stored: Source, dtype: DType, shape: Shape, region: Region, verify: bool
    ) -> Array:
        """A part of the array, or a view of one. Override this, and `can_seek`, to decode no more."""
        index: Any = tuple(slice(axis.start, axis.stop, axis.step) for axis in region)
        part: Array = self.decode(stored, dtype, shape, verify)[index]
        return part

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        """Raise what `decode` would. Override this to do so in bounded memory."""
        self.decode(stored, dtype, shape, True)


class Span(NamedTuple):
    """The bytes that a checksum covers, when they are more than the piece's own."""

    offset: int
    size: int
    is_zip: bool = False  # zip's CRC-32 rather than CRC-32C.


class Piece(NamedTuple):
    """A box of a tensor's elements, stored in `size` bytes at `offset`.

    Without a `decoder` the bytes are the elements themselves, and the format has checked that `size` fits
    the shape. A tensor's pieces cover it exactly once; whatever reaches beyond its shape is ignored.
    """

    source: Source
    offset: int
    size: int
    crc: int | None = None  # Unmasked.
    span: Span | None = None
    big_endian: bool = False
    decoder: Decoder | None = None
    start: Shape | None = None  # None: the origin.
    shape: Shape | None = None  # None: the tensor's.
    order: Shape | None = None  # Raw pieces: the axes from slowest to fastest. None: C order.

    def shape_in(self, spec: Spec) -> Shape:
        """Its own shape, as a piece of the tensor that `spec` describes."""
        return spec.shape if self.shape is None else self.shape

    def is_whole(self) -> bool:
        """Whether it is all of its tensor, in this machine's order, and not empty."""
        if self.shape is not None or self.order is not None:
            return False
        return self.big_endian == BIG_ENDIAN_HOST and self.size > 0

    def stored(self) -> Source:
        """Its bytes, addressed from their start."""
        return Window(self.source, self.offset, self.size)


# A whole tensor of plain elements in this machine's order: its source, offset, CRC-32C and Spec.
# It is not empty. One is made for each tensor, and named fields would add a tenth to reading a small one.
SimplePiece = tuple[Source, int, int | None, Spec]


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))
