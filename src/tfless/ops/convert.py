"""Python values to attribute types, by the rules of TensorFlow's `op_def_util`.

The rules are lenient, and kept so on purpose: 3.9 as an int is 3. `attr_from_python` and `ApiInfo.bind`
refuse such a loss.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import InvalidTypeError
from tfless.ops.messages import from_text
from tfless.ops.shape import TensorShape
from tfless.proto.schema import Message, is_message

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of type.__flags__


class AttrType(StrEnum):
    """The types that `convert_attr` knows. Each is its own name, and `AttrType(name)` finds it.

    Any other name, "func" included, gives UNKNOWN.
    """

    UNKNOWN = "<unknown>"
    ANY = "any"
    FLOAT = "float"
    INT = "int"
    STRING = "string"
    BOOL = "bool"
    DTYPE = "type"
    SHAPE = "shape"
    TENSOR = "tensor"
    LIST_ANY = "list(any)"
    LIST_FLOAT = "list(float)"
    LIST_INT = "list(int)"
    LIST_STRING = "list(string)"
    LIST_BOOL = "list(bool)"
    LIST_DTYPE = "list(type)"
    LIST_SHAPE = "list(shape)"
    LIST_TENSOR = "list(tensor)"

    @classmethod
    def _missing_(cls, value: object) -> AttrType:
        return cls.UNKNOWN


def convert_attr(value: Any, attr_type: str) -> Any:
    """`value` as the Python type that stands for `attr_type`, such as "int" or "list(shape)".

    A failure is a TypeError with TensorFlow's text, followed by the cause and the failing item's index.
    """
    try:
        return _CONVERTERS[attr_type](value)
    except Exception as error:  # as in TensorFlow, whatever the value's own __int__ or __iter__ raises
        known = AttrType(attr_type)
        cause = f"{attr_type!r} is not an attribute type" if known is AttrType.UNKNOWN else str(error)
        raise InvalidTypeError(
            f"Failed to convert value of type '{_c_type_name(type(value))}' to type '{known}'. "
            f"{cause[:1].upper()}{cause[1:]}."
        ) from error


def expected(what: str, value: object) -> InvalidTypeError:
    return InvalidTypeError(f"expected {what}, not {brief(value)}")


def brief(value: object) -> str:
    """A short repr, for an error message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a very large number"


def python_scalar(value: Any) -> Any:
    """The Python scalar in a NumPy scalar, a 0-d array or a 0-d eager tensor; anything else as it is."""
    if getattr(value, "ndim", None) != 0:
        return value
    if not hasattr(value, "item") and hasattr(value, "numpy"):
        value = value.numpy()
    return value.item() if hasattr(value, "item") else value


def is_dtype(value: Any) -> bool:
    """Whether `value` is a DType, TensorFlow's or ours, or a NumPy dtype."""
    return hasattr(value, "as_datatype_enum") or (hasattr(value, "isnative") and hasattr(value, "itemsize"))


def _to_float(value: Any) -> float:
    if isinstance(value, float):
        return value
    if type(value) is int:
        return float(value)
    if isinstance(value, (str, bytes)):
        raise expected("a number", value)
    return float(value.item() if _is_one_element_array(value) else value)


def _to_int(value: Any) -> int:
    if isinstance(value, int):
        return value
    if isinstance(value, (str, bytes)):
        raise expected("a number", value)
    return int(value.item() if _is_one_element_array(value) else value)


def _is_one_element_array(value: Any) -> bool:
    """TensorFlow takes these as numbers, because NumPy did until 2.4."""
    return hasattr(value, "ndim") and getattr(value, "size", None) == 1 and value.ndim > 0


def to_string(value: Any) -> str | bytes:
    if isinstance(value, (str, bytes)):
        return value
    raise expected("str or bytes", value)


def _to_bool(value: Any) -> bool:
    if value is True or value is False:
        return value
    raise expected("True or False", value)


def to_dtype(value: Any) -> DType:
    dtype = value if type(value) is DType else dtypes.as_dtype(value)
    if dtype.enum is None:
        raise InvalidTypeError(f"TensorFlow has no {dtype.name} type")
    return dtype


def _to_dtype_leniently(value: Any) -> DType:
    try:
        return to_dtype(value)
    except InvalidTypeError:
        if not hasattr(value, "__array__") or not hasattr(value, "dtype"):
            raise
    return to_dtype(value.dtype)  # an array stands for its dtype


def to_shape(value: Any) -> TensorShape:
    return value if type(value) is TensorShape else TensorShape(value)


def _to_tensor(value: Any) -> Message:
    if isinstance(value, (str, bytes)):
        return from_text("tensor", "TensorProto", value)
    if is_message(value, "TensorProto"):
        return value
    raise expected("a TensorProto or its text", value)


def list_of(convert: Callable[[Any], Any], ready: type | None = None) -> Callable[[Any], list[Any]]:
    """A converter of iterables, from one of items. Items of type `ready` need no converting."""

    def convert_items(items: Any) -> list[Any]:
        converted: list[Any] = []
        for item in items:
            try:
                converted.append(item if type(item) is ready else convert(item))
            except Exception as error:
                raise InvalidTypeError(f"at index {len(converted)}: {error}") from error
        return converted

    return convert_items


def _c_type_name(kind: type) -> str:
    """The name that CPython's C API has for a type: with its module, unless built in or made by `class`."""
    made_by_class = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    if made_by_class or kind.__module__ == "builtins":
        return kind.__name__
    return f"{kind.__module__}.{kind.__name__}"


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "any": lambda value: value,
    "float": _to_float,
    "int": _to_int,
    "string": to_string,
    "bool": _to_bool,
    "type": _to_dtype_leniently,
    "shape": to_shape,
    "tensor": _to_tensor,
}
_READY = {"float": float, "int": int, "string": str, "bool": bool}
_CONVERTERS |= {f"list({name})": list_of(convert, _READY.get(name)) for name, convert in _CONVERTERS.items()}
