"""TensorShape: a shape whose rank or dimensions may be unknown."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Iterator
from typing import Any, overload

from tfless.errors import Error, InvalidArgumentError, InvalidIndexError, InvalidTypeError
from tfless.ops.messages import TensorShapeProto
from tfless.proto.schema import Message, adopt, is_message

MAX_DIMENSION = (1 << 63) - 1

Dims = tuple[int | None, ...]


class TensorShape:
    """An immutable shape that is built, compared and printed like `tf.TensorShape`.

    `dims` is an iterable of sizes (None where unknown), one size, None for an unknown rank, a
    TensorShapeProto, or another TensorShape, TensorFlow's included.
    """

    __slots__ = ("_dims",)
    _dims: Dims | None

    def __init__(self, dims: Any) -> None:
        if type(dims) is not list and type(dims) is not tuple:
            dims = _sizes_of(dims)
            if dims is None:
                self._dims = None
                return
        for size in dims:
            if size is not None and (type(size) is not int or size < 0):
                dims = map(_dimension, dims)
                break
        self._dims = tuple(dims)

    @classmethod
    def from_proto(cls, proto: Message) -> TensorShape:
        """Read a stored shape, where any negative size is unknown: optimizers number them from -2 down."""
        if not hasattr(proto, "unknown_rank"):
            proto = adopt("tensor", "TensorShapeProto", proto)
        return cls(None if proto.unknown_rank else [None if d.size < 0 else d.size for d in proto.dim])

    def as_proto(self) -> Message:
        proto = TensorShapeProto(unknown_rank=self._dims is None)
        if self._dims is None:
            return proto
        for size in self._dims:
            if size is not None and size > MAX_DIMENSION:
                raise InvalidArgumentError("a dimension of the shape does not fit in 64 bits")
            proto.dim.add(size=-1 if size is None else size)
        return proto

    @property
    def dims(self) -> Dims | None:
        return self._dims

    @property
    def rank(self) -> int | None:
        return None if self._dims is None else len(self._dims)

    ndims = rank

    def as_list(self) -> list[int | None]:
        return list(self._known_rank())

    def is_fully_defined(self) -> bool:
        return self._dims is not None and None not in self._dims

    def num_elements(self) -> int | None:
        return math.prod(self._dims) if self.is_fully_defined() else None  # type: ignore[arg-type]

    def is_compatible_with(self, other: object) -> bool:
        """Whether some fully defined shape fits both."""
        ours, theirs = self._dims, TensorShape(other)._dims
        if ours is None or theirs is None:
            return True
        return len(ours) == len(theirs) and all(
            a == b or a is None or b is None for a, b in zip(ours, theirs, strict=True)
        )

    def _known_rank(self) -> Dims:
        if self._dims is None:
            raise InvalidArgumentError("the shape's rank is unknown; test `shape.rank is None` first")
        return self._dims

    def __len__(self) -> int:
        return len(self._known_rank())

    def __iter__(self) -> Iterator[int | None]:
        return iter(self._known_rank())

    def __bool__(self) -> bool:
        return self._dims is not None

    @overload
    def __getitem__(self, key: int) -> int | None: ...
    @overload
    def __getitem__(self, key: slice) -> TensorShape: ...
    def __getitem__(self, key: int | slice) -> int | TensorShape | None:
        if self._dims is None:
            return self if isinstance(key, slice) else None
        try:
            return TensorShape(self._dims[key]) if isinstance(key, slice) else self._dims[key]
        except IndexError:
            raise InvalidIndexError(f"the shape {self} has no dimension {key}") from None
        except (TypeError, ValueError):
            raise InvalidTypeError(f"a shape's index is an integer or a slice of them, not {key!r}") from None

    def __eq__(self, other: object) -> bool:
        try:
            return self._dims == TensorShape(other)._dims
        except Error:
            return NotImplemented

    def __hash__(self) -> int:
        return hash(self._dims)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorShape, (self._dims,)

    def __repr__(self) -> str:
        return f"TensorShape({None if self._dims is None else list(self._dims)})"

    def __str__(self) -> str:
        return "<unknown>" if self._dims is None else str(self._dims)


def _sizes_of(value: Any) -> list[Any] | Dims | None:
    if value is None:
        return None
    if isinstance(value, TensorShape):
        return value.dims
    if is_message(value, "TensorShapeProto"):
        return None if value.unknown_rank else [None if dim.size == -1 else dim.size for dim in value.dim]
    if type(value).__name__ == "TensorShape":
        return None if value.ndims is None else list(value.as_list())
    try:
        return list(value)
    except TypeError:
        return [value]


def _dimension(size: Any) -> int | None:
    if type(size).__name__ == "Dimension":  # TensorFlow's, which may be unknown
        size = size.value
    if size is None:
        return None
    try:
        number = int(operator.index(size))
    except TypeError:
        raise InvalidTypeError(f"a dimension is an integer or None, not {reprlib.repr(size)}") from None
    if number < 0:
        raise InvalidArgumentError(f"a dimension cannot be {number}; write None for an unknown one")
    return number
