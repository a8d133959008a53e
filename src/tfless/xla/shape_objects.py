"""Shapes from the Python objects of XLA's original NumPy bridge, with its checks and its error texts."""

from __future__ import annotations

import operator
from typing import Any, cast

import numpy as np

from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.proto.schema import is_message
from tfless.xla.metadata import safe_text
from tfless.xla.shape_maker import Made, ShapeMaker
from tfless.xla.types import PrimitiveType, is_valid_numpy_type, to_primitive_type


def shape_from_pair(shapes: ShapeMaker[Made], pair: Any, depth: int = 0) -> Made:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], tuple | list)):
        raise InvalidTypeError(f"expected a (dtype, dimensions) pair; got {safe_text(pair, repr)}")
    dtype, members = pair
    if to_primitive_type(dtype) is not PrimitiveType.TUPLE:
        return shapes.array(dtype, members)
    shapes.check_nesting(depth + 1)
    return shapes.tuple_of(shape_from_pair(shapes, member, depth + 1) for member in members)


def shape_from_object(shapes: ShapeMaker[Made], value: object, depth: int = 0) -> Made:
    if isinstance(value, cast(type, shapes)):
        return cast(Made, value)
    if is_message(value, "ShapeProto"):
        return shapes.from_proto(value)

    def refuse(reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{reason}; got {safe_text(value, repr)}")

    def call(method: str) -> Any:
        try:
            return getattr(value, method)()
        except Exception as error:
            raise refuse(f"Failed to call method of shape object:{method}") from error

    def int64(number: Any, what: str) -> int:
        try:
            if -(1 << 63) <= (index := operator.index(number)) < 1 << 63:
                return index
        except TypeError:
            pass
        raise refuse(f"{what} is not an int")

    # jaxlib's Shape has no minor_to_major(), and only its proto has the whole layout.
    if hasattr(type(value), "to_serialized_proto") and not hasattr(type(value), "minor_to_major"):
        return shapes.from_bytes(call("to_serialized_proto"))

    dtype = call("numpy_dtype")
    if not isinstance(dtype, np.dtype):
        raise refuse("Return value of shape method numpy_dtype is not an integer numpy dtype")
    if not is_valid_numpy_type(dtype):
        raise refuse("Return value of shape method numpy_dtype is not a valid integer numpy dtype")
    if dtype.kind == "O":
        members = call("tuple_shapes")
        if not isinstance(members, tuple):
            raise refuse("Return value of Shape method tuple_shapes() is not a tuple")
        shapes.check_nesting(depth + 1)
        return shapes.tuple_of(shape_from_object(shapes, member, depth + 1) for member in members)

    dimensions, order = call("dimensions"), call("minor_to_major")
    if not isinstance(dimensions, tuple):
        raise refuse("Return value of Shape method dimensions() is not a tuple")
    if order is not None and not isinstance(order, tuple):
        raise refuse("Return value of Shape method minor_to_major() is neither a tuple nor None")
    if order is not None and len(order) != len(dimensions):
        raise refuse("Shape methods dimensions() and minor_to_major() return different-length tuples")
    sizes = [int64(size, "Dimension") for size in dimensions]
    axes = order and [int64(axis, "Minor-to-major value") for axis in order]
    try:
        return shapes.array(dtype, sizes, axes)
    except InvalidArgumentError as error:
        raise refuse(error.reason) from None
