"""XLA's Literal: a value of a Shape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tfless.errors import InvalidArgumentError, InvalidTypeError, ResourceExhaustedError
from tfless.proto.schema import Message, is_message, parse
from tfless.proto.wire import Scanner, bytes_header, varint
from tfless.storage.source import BytesSource
from tfless.xla import stored
from tfless.xla.layout import Layout
from tfless.xla.shape import Shape, check_nesting
from tfless.xla.stored import Encoding, StoredArray
from tfless.xla.types import to_primitive_type

# Protobuf's limit for one message: XLA could not read a larger literal.
MAX_LITERAL_BYTES = (1 << 31) - 1
_MAX_REPR_ELEMENTS = 1000

_array_shape = lru_cache(1024)(Shape.array)

Payload = tuple[bytes | memoryview, tuple[int, ...]]  # An array's data field and its real dimensions.


class Literal:
    """An immutable array, token or nested tuple of them. Build one with a `from_` method.

    It holds its value in serialized form, so a trip from bytes to NumPy or back copies the data once.
    """

    def __init__(self, shape: Shape, arrays: Sequence[StoredArray], encoded: bytes | None = None) -> None:
        self._shape = shape
        self._arrays = arrays
        self._encoded = encoded

    @classmethod
    def from_numpy(cls, value: Any, shape: Shape | str | None = None) -> Literal:
        """Copy an array, or nested tuples of arrays, whatever their strides and byte order.

        `shape` chooses layouts other than C order, dynamic bounds and tokens (whose value is None). Its types
        must be those of the arrays: nothing is cast.
        """
        from tfless.xla.arrays import encode

        if shape is None:
            shape = _shape_of(value, 0)
        else:
            shape = _with_layouts(Shape.parse(shape) if isinstance(shape, str) else Shape.from_object(shape))
        arrays = list(_match(value, shape))
        _check_size(sum(_least_size(leaf) for _, leaf in arrays))
        encoded = _serialize(shape, ((encode(array, leaf), array.shape) for array, leaf in arrays))
        return cls(*stored.scan_literal(Scanner(BytesSource(encoded)), 0, len(encoded)), encoded)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview, *, padding: bool = False) -> Literal:
        """Decode a serialized LiteralProto.

        Older XLA does not record the size of a dynamic dimension. Such a literal is an error, unless
        `padding` asks for all of its data, the uninitialised part included.
        """
        if is_message(data, "LiteralProto"):
            return cls.from_proto(data, padding=padding)
        try:
            data = data if isinstance(data, bytes) else bytes(memoryview(data))
        except TypeError:
            raise InvalidTypeError(
                f"expected a LiteralProto or its bytes, not {type(data).__name__}"
            ) from None
        shape, arrays = stored.scan_literal(Scanner(BytesSource(data)), 0, len(data))
        for array in arrays:
            if array.sizes is None and not padding:
                raise stored.lost_sizes(array.shape)
            if array.encoding is Encoding.VARINTS:
                array.check_count()
        return cls(_with_layouts(shape), arrays)

    @classmethod
    def from_proto(cls, message: Message, *, padding: bool = False) -> Literal:
        """Convert a LiteralProto, ours or XLA's own."""
        data = message.SerializeToString() if is_message(message, "LiteralProto") else message
        return cls.from_bytes(data, padding=padding)

    @property
    def shape(self) -> Shape:
        return self._shape

    def to_numpy(self) -> Any:
        """Fresh C-order arrays, cut to their dynamic sizes, in nested tuples. A token gives None."""
        from tfless.xla.arrays import decode

        return _nest(self._shape, map(decode, self._arrays))

    def to_bytes(self) -> bytes:
        """The serialized LiteralProto."""
        payloads = ((array.payload(), array.sizes or array.bounds) for array in self._arrays)
        return self._encoded or _serialize(self._shape, payloads)

    def to_proto(self) -> Message:
        return parse("xla", "LiteralProto", self.to_bytes())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if not self._shape.is_array:
            raise InvalidTypeError(f"a literal of shape {self._shape} is not one array; call to_numpy")
        if copy is False:
            raise InvalidArgumentError("a literal's array is always a copy")
        return self.to_numpy() if dtype is None else self.to_numpy().astype(dtype, copy=False)

    def __eq__(self, other: object) -> bool:
        """Whether the shapes, layouts included, and the bits of the values are the same."""
        from tfless.xla.arrays import decode

        if not isinstance(other, Literal):
            return NotImplemented
        pairs = zip(map(decode, self._arrays), map(decode, other._arrays), strict=True)
        return self._shape == other._shape and all(
            ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes() for ours, theirs in pairs
        )

    def __hash__(self) -> int:
        return hash(self._shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Literal.from_bytes, (self.to_bytes(),)

    def __str__(self) -> str:
        """The text that XLA prints, with every element."""
        from tfless.xla.printing import literal_text

        return literal_text(self._shape, self.to_numpy())

    def __repr__(self) -> str:
        # An empty array still prints a pair of braces for each row.
        printed = sum(math.prod(size or 1 for size in array.bounds) for array in self._arrays)
        return (
            str(self) if printed <= _MAX_REPR_ELEMENTS else f"{self._shape.to_string(layout=False)} {{...}}"
        )


def _as_array(value: Any) -> Any:
    import numpy as np

    if not hasattr(value, "__array__") or isinstance(value, type):
        raise InvalidTypeError(
            f"Non-tuple or Numpy array encountered in conversion to XLA literal: got {type(value).__name__}. "
            "Give it a dtype with np.asarray."
        )
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # A traced tensor, say, which has no values.
        raise InvalidTypeError(f"the {type(value).__name__} cannot be made an array: {error}") from error


def _shape_of(value: Any, depth: int) -> Shape:
    if isinstance(value, tuple):
        check_nesting(depth + 1)
        return Shape.tuple_of(_shape_of(member, depth + 1) for member in value)
    array = _as_array(value)
    return _array_shape(array.dtype, array.shape)


def _with_layouts(shape: Shape) -> Shape:
    """XLA refuses a literal without a layout, even a scalar."""
    if shape.is_tuple:
        return Shape.tuple_of(map(_with_layouts, shape.tuple_shapes))
    return replace(shape, layout=Layout.default(shape.rank)) if shape.is_array and not shape.layout else shape


def _match(value: Any, shape: Shape) -> Iterator[tuple[Any, Shape]]:
    """Each array of `value`, depth first, with the part of `shape` that it is a value of."""
    if isinstance(value, tuple):
        if not shape.is_tuple or len(value) != len(shape.tuple_shapes):
            raise InvalidArgumentError(f"a tuple of {len(value)} is not a value of {shape}")
        for member, member_shape in zip(value, shape.tuple_shapes, strict=True):
            yield from _match(member, member_shape)
    elif not (value is None and shape.is_token):
        array = _as_array(value)
        same_type = shape.is_array and to_primitive_type(array.dtype) is shape.element_type
        if not (same_type and stored.fits(shape, array.shape)):
            raise InvalidArgumentError(
                f"a {array.dtype.name} array of shape {array.shape} is not a value of {shape}"
            )
        yield array, shape


def _nest(shape: Shape, arrays: Iterator[Any]) -> Any:
    if shape.is_tuple:
        return tuple([_nest(member, arrays) for member in shape.tuple_shapes])
    return next(arrays) if shape.is_array else None


def _least_size(shape: Shape) -> int:
    is_raw = stored.data_field(shape.element_type).encoding is Encoding.RAW
    return math.prod(stored.bounds_of(shape)) * (shape.element_type.dtype.size if is_raw else 1)


def _check_size(size: int) -> None:
    if size > MAX_LITERAL_BYTES:
        raise ResourceExhaustedError(
            f"the literal needs {size:,} bytes or more, and a LiteralProto holds at most "
            f"{MAX_LITERAL_BYTES:,}; split it into several"
        )


def _serialize(shape: Shape, payloads: Iterator[Payload]) -> bytes:
    parts = _parts(shape, payloads)
    _check_size(sum(map(len, parts)))
    return b"".join(parts)


def _parts(shape: Shape, payloads: Iterator[Payload]) -> list[bytes | memoryview]:
    """The stretches of a LiteralProto, with its fields in order of number as XLA writes them."""
    fields: list[tuple[int, list[bytes | memoryview]]] = [(stored.SHAPE, [shape.to_bytes()])]
    fields += [(stored.TUPLE_LITERALS, _parts(member, payloads)) for member in shape.tuple_shapes]
    if shape.is_array:
        data, sizes = next(payloads)
        if data:
            fields.append((stored.data_field(shape.element_type).number, [data]))
        if shape.is_dynamic:
            fields.append((stored.DYNAMIC_SIZES, list(map(varint, sizes))))
    fields.sort(key=lambda field: field[0])
    return [part for number, body in fields for part in (bytes_header(number, sum(map(len, body))), *body)]
