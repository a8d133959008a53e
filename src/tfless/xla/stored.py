"""Finding a literal's arrays in its serialized form, without reading them or importing NumPy.

A LiteralProto has its shape in field 1 and then either `tuple_literals`, one for each member, or the elements
in layout order, in a field named after their type. Floats, and all that the schema declares as `bytes`, are
little-endian arrays; PRED and the 32- and 64-bit integers are varints. A type of under 8 bits takes a byte.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import NamedTuple

from tfless.errors import DataLossError, Error, InvalidArgumentError, InvalidTypeError, UnimplementedError
from tfless.proto.schema import message_class, parse
from tfless.proto.wire import BYTES, FIXED32, FIXED64, MAX_VARINT_BYTES, VARINT, Field, Scanner, bytes_header
from tfless.storage.source import BytesSource, Source, Window
from tfless.xla.shape import Shape
from tfless.xla.types import PrimitiveType

SHAPE, TUPLE_LITERALS, SPARSE_INDICES, DYNAMIC_SIZES = 1, 10, 14, 34


class Encoding(Enum):
    RAW = "little-endian elements of whole bytes"
    VARINTS = "a varint for each element"
    BITS = "elements of under 8 bits packed together, the first in the lowest bits"


class DataField(NamedTuple):
    """Where a LiteralProto keeps one element type."""

    number: int
    encoding: Encoding
    element_wire_type: int | None  # That of a repeated field's elements when they are not packed.


class StoredArray(NamedTuple):
    """One array of a literal. Its elements fill the shape's bounds, in `[start, end)` of `source`."""

    path: tuple[int, ...]  # Its position in the literal's tuples.
    shape: Shape
    bounds: tuple[int, ...]
    sizes: tuple[int, ...] | None  # The real dimensions; None where an old dump has lost them.
    encoding: Encoding
    source: Source
    start: int
    end: int

    @property
    def elements(self) -> int:
        return math.prod(self.bounds)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the slowest to the fastest."""
        return self.shape.minor_to_major[::-1]

    def window(self) -> Source:
        """The stored bytes alone."""
        if isinstance(self.source, BytesSource):
            return BytesSource(self.source.map()[self.start : self.end], self.source.name)
        return Window(self.source, self.start, self.end - self.start)

    def payload(self) -> bytes | memoryview:
        """The stored bytes: a view if they are in memory already."""
        window = self.window()
        return window.map() if isinstance(window, BytesSource) else window.read(0, window.size)

    def check_count(self) -> None:
        """Raise unless exactly the shape's number of elements is stored. Varints have to be read for this."""
        stored: float
        if self.encoding is Encoding.VARINTS:
            from tfless.proto.varints import count_varints

            payload = self.payload()
            stored = count_varints(payload)
            if payload and payload[-1] > 0x7F:
                raise DataLossError("the last element is cut off")
        else:
            stored = (self.end - self.start) / self.shape.element_type.dtype.size
        if stored != self.elements:
            raise DataLossError(
                f"{self.shape.to_string(layout=False)} has {self.elements:,} elements, but the literal holds "
                f"{stored:,.15g}"
            )


@cache
def data_field(element_type: PrimitiveType) -> DataField:
    field = message_class("xla", "LiteralProto").DESCRIPTOR.fields_by_name[element_type.text + "s"]
    wire_types = {field.TYPE_BYTES: None, field.TYPE_FLOAT: FIXED32, field.TYPE_DOUBLE: FIXED64}
    wire_type = wire_types.get(field.type, VARINT)
    return DataField(field.number, Encoding.VARINTS if wire_type == VARINT else Encoding.RAW, wire_type)


def scan_literal(scanner: Scanner, start: int, end: int) -> tuple[Shape, list[StoredArray]]:
    """The shape of the LiteralProto in `[start, end)`, and its arrays, depth first."""
    fields = list(scanner.fields(start, end))
    shape = _shape_among(scanner, fields)
    return shape, list(_arrays(scanner, fields, shape, ()))


def stored_shape(data: bytes) -> Shape:
    """A ShapeProto from a file, where an invalid shape means damage and not a wrong argument."""
    try:
        return Shape.from_bytes(data)
    except (InvalidArgumentError, InvalidTypeError) as error:
        raise DataLossError(f"a literal's shape is invalid: {error.reason}") from None


def bounds_of(shape: Shape) -> tuple[int, ...]:
    """The dimensions of an array shape, which must say enough to place every element."""
    bounds = tuple(size for size in shape.dimensions if size is not None)
    if len(bounds) != shape.rank:
        raise DataLossError(f"a literal cannot have the unbounded shape {shape}")
    if shape.layout is None and shape.rank > 1:
        raise DataLossError(f"the {shape} literal has no layout, so the order of its elements is unknown")
    return bounds


def checked_sizes(shape: Shape, sizes: tuple[int, ...]) -> tuple[int, ...]:
    if not fits(shape, sizes):
        raise DataLossError(f"the dynamic sizes {sizes} do not fit {shape.to_string(layout=False)}")
    return sizes


def fits(shape: Shape, sizes: tuple[int, ...]) -> bool:
    """Whether an array of these dimensions is a value of `shape`."""
    return len(sizes) == shape.rank and all(
        bound is not None and (0 <= size <= bound if dynamic else size == bound)
        for size, bound, dynamic in zip(sizes, shape.dimensions, shape.dynamic_dimensions, strict=True)
    )


def lost_sizes(shape: Shape) -> Error:
    return DataLossError(
        f"its shape {shape.to_string(layout=False)} is dynamic, and the XLA that wrote it did not record "
        "the real size. Past that size the values are uninitialised padding. To get them all regardless, "
        "pass padding=True (on the command line, --padding)."
    )


def _shape_among(scanner: Scanner, fields: list[Field]) -> Shape:
    parts = [scanner.read(f.start, f.end) for f in fields if f.number == SHAPE and f.wire_type == BYTES]
    if not parts:
        raise DataLossError("the literal has no shape")
    return stored_shape(b"".join(parts))


def _arrays(
    scanner: Scanner, fields: list[Field], shape: Shape, path: tuple[int, ...]
) -> Iterator[StoredArray]:
    if shape.is_array:
        yield _array(scanner, fields, shape, path)
        return
    if not (shape.is_tuple or shape.is_token):
        raise UnimplementedError(f"a literal of type {shape.element_type.name} has no values to read")
    members = [field for field in fields if field.number == TUPLE_LITERALS and field.wire_type == BYTES]
    if len(members) != len(shape.tuple_shapes):
        raise DataLossError(
            f"a tuple has {len(shape.tuple_shapes)} members, but the literal holds {len(members)}"
        )
    for index, (member, expected) in enumerate(zip(members, shape.tuple_shapes, strict=True)):
        inner = list(scanner.fields(member.start, member.end))
        if (found := _shape_among(scanner, inner)) != expected:
            raise DataLossError(f"member {index} of a tuple should be {expected}, but is {found}")
        yield from _arrays(scanner, inner, expected, (*path, index))


def _array(scanner: Scanner, fields: list[Field], shape: Shape, path: tuple[int, ...]) -> StoredArray:
    if any(field.number == SPARSE_INDICES for field in fields):
        raise UnimplementedError("sparse literals are not supported")
    bounds = bounds_of(shape)
    sizes = _dynamic_sizes(scanner, fields, shape) if any(shape.dynamic_dimensions) else bounds
    number, encoding, element_wire_type = data_field(shape.element_type)
    runs = [f for f in fields if f.number == number and f.wire_type in (BYTES, element_wire_type)]
    source, start, end = scanner.source, 0, 0
    if len(runs) > 1 and element_wire_type is not None:
        # XLA writes one packed run, but protobuf allows any number of runs and of lone elements.
        source = BytesSource(b"".join(scanner.read(run.start, run.end) for run in runs), source.name)
        end = source.size
    elif runs:
        start, end = runs[-1].start, runs[-1].end
    array = StoredArray(path, shape, bounds, sizes, encoding, source, start, end)
    if encoding is Encoding.RAW or not array.elements <= end - start <= array.elements * MAX_VARINT_BYTES:
        array.check_count()
    return array


def _dynamic_sizes(scanner: Scanner, fields: list[Field], shape: Shape) -> tuple[int, ...] | None:
    data = b"".join(scanner.read(field.start, field.end) for field in fields if field.number == DYNAMIC_SIZES)
    if not data:
        return None
    message = parse("xla", "LiteralProto", bytes_header(DYNAMIC_SIZES, len(data)) + data)
    return checked_sizes(shape, tuple(message.dynamic_sizes))
