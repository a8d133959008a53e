"""XLA's Shape: an array type, a token, or a tuple of shapes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from tfless import dtypes
from tfless.errors import DataLossError, InvalidArgumentError, InvalidTypeError, ResourceExhaustedError
from tfless.proto.schema import Message, adopt, is_message, message_class
from tfless.proto.wire import BYTES, Scanner
from tfless.storage.source import BytesSource
from tfless.xla.layout import Layout, from_proto_sizes, optional_integers, sequence, to_proto_sizes
from tfless.xla.types import PrimitiveType, to_numpy_dtype, to_primitive_type

if TYPE_CHECKING:
    import numpy as np

# Tuples within tuples. Protobuf parsers stop at 100 messages, and a dump wraps a shape in several more.
MAX_NESTING = 64

_CONTAINERS = (PrimitiveType.TUPLE, PrimitiveType.BUFFER)
_TUPLE_SHAPES = 4  # The field of ShapeProto.


@dataclass(frozen=True, repr=False)
class Shape:
    """An immutable, valid shape. Build one with `array`, `tuple_of`, `token`, `parse` or a `from_` method.

    A dynamic dimension holds its upper bound, or None if it has none. `layout` is None for all but
    arrays, and for an array whose proto has none.
    """

    element_type: PrimitiveType
    dimensions: tuple[int | None, ...] = ()
    dynamic_dimensions: tuple[bool, ...] = ()
    layout: Layout | None = None
    tuple_shapes: tuple[Shape, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.element_type, PrimitiveType):
            raise InvalidTypeError(
                f"{self.element_type!r} is no PrimitiveType; use Shape.parse or Shape.array"
            )
        kind, rank = self.element_type.text, self.rank
        if not self.is_array and (self.dimensions or self.layout):
            raise InvalidArgumentError(f"a {kind} shape has no dimensions or layout")
        if self.tuple_shapes and self.element_type not in _CONTAINERS:
            raise InvalidArgumentError(f"a {kind} shape cannot hold other shapes")
        if self.element_type is PrimitiveType.BUFFER and [s.is_array for s in self.tuple_shapes] != [True]:
            raise InvalidArgumentError("a buffer shape holds exactly one array shape")
        if len(self.dynamic_dimensions) != rank:
            raise InvalidArgumentError(f"{len(self.dynamic_dimensions)} dynamic flags for {rank} dimensions")
        if self.layout and len(self.minor_to_major) != rank:
            raise InvalidArgumentError(f"minor_to_major {self.minor_to_major} does not fit {rank} dimensions")
        for size, dynamic in zip(self.dimensions, self.dynamic_dimensions, strict=True):
            if size is None and not dynamic:
                raise InvalidArgumentError("a dimension without a bound must be dynamic")
            if size is not None and not 0 <= size < 1 << 63:
                raise InvalidArgumentError(f"dimension {size} is {'negative' if size < 0 else 'past int64'}")
        check_nesting(self._nesting)

    @classmethod
    def array(
        cls,
        dtype: Any,
        dimensions: Iterable[int | None] = (),
        layout: Layout | Sequence[int] | None = None,
        dynamic_dimensions: Iterable[bool] | None = None,
    ) -> Shape:
        """An array shape. `dtype` is a PrimitiveType or NumPy dtype; `layout` may be just minor_to_major."""
        element_type = dtype if isinstance(dtype, PrimitiveType) else to_primitive_type(dtype)
        if element_type not in dtypes.BY_XLA_ENUM:
            raise InvalidTypeError(
                f"an XLA array cannot hold {dtype!r}, which stands for {element_type.name}"
            )
        sizes = optional_integers(dimensions, "dimensions")
        if dynamic_dimensions is None:
            dynamic_dimensions = (size is None for size in sizes)
        if not isinstance(layout, Layout):
            layout = Layout.default(len(sizes)) if layout is None else Layout(sequence(layout, "layout"))
        flags = tuple(map(bool, sequence(dynamic_dimensions, "dynamic_dimensions")))
        return cls(element_type, sizes, flags, layout)

    @classmethod
    def tuple_of(cls, shapes: Iterable[Shape]) -> Shape:
        members = sequence(shapes, "a tuple's shapes")
        if not all(isinstance(member, Shape) for member in members):
            raise InvalidTypeError("a tuple shape holds Shape objects; convert others with Shape.from_object")
        return cls(PrimitiveType.TUPLE, tuple_shapes=members)

    @staticmethod
    def check_nesting(depth: int) -> None:
        check_nesting(depth)

    @classmethod
    def token(cls) -> Shape:
        return cls(PrimitiveType.TOKEN)

    @classmethod
    def parse(cls, text: str) -> Shape:
        """Read XLA's text, such as `(f32[2,<=3]{0,1}, token[])`. A layout left out is the default one."""
        from tfless.xla.shape_parser import parse_shape

        return parse_shape(cls, text)

    @classmethod
    def from_object(cls, value: object) -> Shape:
        """Convert jaxlib's Shape, or any object with the methods of XLA's original Python shape.

        Those are `numpy_dtype()` and then either `tuple_shapes()`, for the object dtype, or `dimensions()`
        and `minor_to_major()`.
        """
        from tfless.xla.shape_objects import shape_from_object

        return shape_from_object(cls, value)

    @classmethod
    def from_pair(cls, pair: tuple[Any, Sequence[Any]]) -> Shape:
        """The inverse of `to_pair`, with default layouts."""
        from tfless.xla.shape_objects import shape_from_pair

        return shape_from_pair(cls, pair)

    @classmethod
    def from_proto(cls, message: Message) -> Shape:
        """Convert a ShapeProto, ours or XLA's own."""
        return cls.from_bytes(message.SerializeToString() if is_message(message, "ShapeProto") else message)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Shape:
        """Decode a serialized ShapeProto."""
        if isinstance(data, bytes) and len(data) < 256:
            return _decode_cached(data)
        return _decode(data)

    def to_pair(self) -> tuple[np.dtype[Any], tuple[Any, ...]]:
        """`(dtype, dimensions)`, or `(dtype('O'), pairs)` for a tuple. Layouts and dynamic flags are lost."""
        if self.is_tuple:
            return self.numpy_dtype, tuple(member.to_pair() for member in self.tuple_shapes)
        return self.numpy_dtype, self.dimensions

    def to_proto(self) -> Message:
        return message_class("xla", "ShapeProto")(**self._proto_fields())

    def to_bytes(self) -> bytes:
        """The serialized ShapeProto."""
        return self._encoded

    def to_string(self, *, layout: bool = True) -> str:
        """XLA's text, with or without layouts."""
        members = [member.to_string(layout=layout) for member in self.tuple_shapes]
        if self.is_tuple:
            for index in range(5, len(members), 5):
                members[index] = f"/*index={index}*/{members[index]}"
            return f"({', '.join(members)})"
        if members:
            return f"b({members[0]})"
        sizes = ",".join(
            "?" if size is None else "<=" * dynamic + str(size)
            for size, dynamic in zip(self.dimensions, self.dynamic_dimensions, strict=True)
        )
        suffix = str(self.layout) if layout and self.layout else ""
        return f"{self.element_type.text}[{sizes}]{suffix.removesuffix('{}')}"

    @property
    def is_array(self) -> bool:
        return self.element_type in dtypes.BY_XLA_ENUM

    @property
    def is_tuple(self) -> bool:
        return self.element_type is PrimitiveType.TUPLE

    @property
    def is_token(self) -> bool:
        return self.element_type is PrimitiveType.TOKEN

    @property
    def is_dynamic(self) -> bool:
        """Whether any dimension, at any depth, is dynamic."""
        return any(self.dynamic_dimensions) or any(member.is_dynamic for member in self.tuple_shapes)

    @property
    def rank(self) -> int:
        return len(self.dimensions)

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        """The axes from the fastest to the slowest; C order where there is no layout."""
        return (self.layout or Layout.default(self.rank)).minor_to_major

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return to_numpy_dtype(self.element_type)

    def leaves(self) -> Iterator[tuple[tuple[int, ...], Shape]]:
        """Each shape that is no tuple, depth first, with the tuple positions that lead to it."""
        if not self.is_tuple:
            yield (), self
            return
        for index, member in enumerate(self.tuple_shapes):
            for path, leaf in member.leaves():
                yield (index, *path), leaf

    def __str__(self) -> str:
        return self.to_string()

    def __repr__(self) -> str:
        return f"Shape.parse({str(self)!r})"

    @cached_property
    def _encoded(self) -> bytes:
        return bytes(self.to_proto().SerializeToString())

    @cached_property
    def _nesting(self) -> int:
        return self.is_tuple + max((member._nesting for member in self.tuple_shapes), default=0)

    def _proto_fields(self) -> dict[str, Any]:
        return {
            "element_type": int(self.element_type),
            "dimensions": to_proto_sizes(self.dimensions),
            "tuple_shapes": [member._proto_fields() for member in self.tuple_shapes],
            "layout": self.layout and self.layout.proto_fields(),
            "is_dynamic_dimension": self.dynamic_dimensions,
        }


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ResourceExhaustedError(f"tuples are nested more than {MAX_NESTING} deep, which is the limit")


def _decode(data: bytes | bytearray | memoryview) -> Shape:
    try:
        message = adopt("xla", "ShapeProto", data)
    except DataLossError:
        # Protobuf gives the same error for damage and for nesting past its own limit.
        _check_stored_nesting(Scanner(BytesSource(data)), 0, len(data), 0)
        raise
    return _from_message(message)


# A dump has many literals and few distinct shapes.
_decode_cached = lru_cache(1024)(_decode)


def _check_stored_nesting(scanner: Scanner, start: int, end: int, depth: int) -> None:
    check_nesting(depth)
    for field in scanner.fields(start, end):
        if (field.number, field.wire_type) == (_TUPLE_SHAPES, BYTES):
            _check_stored_nesting(scanner, field.start, field.end, depth + 1)


def _from_message(message: Message) -> Shape:
    element_type = PrimitiveType(message.element_type)
    sizes = from_proto_sizes(message.dimensions)
    # Old releases leave out the flags, and give tuples an empty layout.
    dynamic = tuple(message.is_dynamic_dimension) or (False,) * len(sizes)
    has_layout = message.HasField("layout") and element_type in dtypes.BY_XLA_ENUM
    layout = Layout.from_proto(message.layout) if has_layout else None
    return Shape(element_type, sizes, dynamic, layout, tuple(map(_from_message, message.tuple_shapes)))
