"""AttrValue messages to Python values and back, without loss."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.ops.convert import (
    convert_attr,
    expected,
    is_dtype,
    list_of,
    python_scalar,
    to_dtype,
    to_shape,
    to_string,
)
from tfless.ops.messages import AttrValue
from tfless.ops.shape import TensorShape
from tfless.proto.schema import Message, adopt, is_message
from tfless.proto.tensor import from_array, text_to_bytes, to_array

# The field of AttrValue, and of its list, that holds each kind; in the order that TensorFlow looks at them.
FIELD_OF_KIND = {
    "string": "s",
    "int": "i",
    "float": "f",
    "bool": "b",
    "type": "type",
    "shape": "shape",
    "tensor": "tensor",
    "func": "func",
}
KIND_OF_FIELD = {field: kind for kind, field in FIELD_OF_KIND.items()}


class Function:
    """The value of a `func` attribute: the name of a function, and the attributes to call it with."""

    __slots__ = ("attrs", "name")

    def __init__(self, name: str, attrs: Mapping[str, Any] | None = None) -> None:
        if not isinstance(attrs, Mapping | None):
            raise expected("a dict of the function's attributes", attrs)
        self.name = name
        self.attrs = dict(attrs or {})

    def __eq__(self, other: object) -> bool:
        # As messages, because attributes may be arrays.
        return isinstance(other, Function) and _function_to_proto(self) == _function_to_proto(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Function({self.name!r}, {self.attrs!r})" if self.attrs else f"Function({self.name!r})"


class Placeholder(NamedTuple):
    """In a function's body, an attribute that takes the value of the function's own attribute `name`."""

    name: str


def attr_to_python(attr_value: Message) -> Any:
    """The Python value of an AttrValue (ours, TensorFlow's or serialized).

    A string is `str` if it is UTF-8 and `bytes` if not. A tensor is an array; a quantized one has
    TensorFlow's one-field record dtype, so that it converts back. The other kinds are int, float, bool,
    DType, TensorShape, Function, Placeholder, and lists.
    """
    value = attr_value if type(attr_value) is AttrValue else adopt("op", "AttrValue", attr_value)
    field = value.WhichOneof("value")
    if field is None:
        raise InvalidArgumentError("the AttrValue holds no value")
    if field != "list":
        return _READERS[field](getattr(value, field))
    for descriptor, items in value.list.ListFields():
        return list(map(_READERS[descriptor.name], items))
    return []


def attr_from_python(value: Any, attr_type: str = "any") -> Message:
    """The AttrValue of type `attr_type` for a Python value. With "any", the value's own type decides.

    Takes what `attr_to_python` gives and more, such as dtype names and lists for shapes, but raises
    TypeError for a value that would change: 3.9 as an int, or "ab" as a list of strings.
    """
    if type(value) is Placeholder:
        return AttrValue(placeholder=_write_name(value.name))
    if type(value).__name__ == "AttrValue":
        return AttrValue.FromString(value.SerializeToString())
    kind, is_list = split_type(str(attr_type))
    if kind != "any" and kind not in FIELD_OF_KIND:
        raise InvalidTypeError(f"{attr_type!r} is not an attribute type, such as 'int' or 'list(shape)'")
    if is_list or (kind == "any" and isinstance(value, list | tuple)):
        items = _items(value)
        if kind == "any":
            kinds = list(map(_natural_kind, items)) or ["int"]
            kind = "float" if set(kinds) == {"int", "float"} else kinds[0]
        result = AttrValue()
        result.list.SetInParent()
        getattr(result.list, FIELD_OF_KIND[kind]).extend(_LIST_WRITERS[kind](items))
        return result
    kind = _natural_kind(value) if kind == "any" else kind
    return AttrValue(**{FIELD_OF_KIND[kind]: _WRITERS[kind](value)})


def split_type(attr_type: str) -> tuple[str, bool]:
    """The kind of an attribute type, and whether it is a list: ("int", True) for "list(int)"."""
    if attr_type[:5] == "list(" and attr_type[-1] == ")":
        return attr_type[5:-1], True
    return attr_type, False


def shortest_float32(value: float) -> float:
    """0.1, where the float32 nearest to it is 0.10000000149011612."""
    roundings = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((short for short in roundings if array("f", [short])[0] == value), value)


def text_or_bytes(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def dtype_from_enum(number: int) -> DType:
    if number not in dtypes.BY_ENUM:
        raise InvalidTypeError(f"DataType {number} is not a dtype that tfless knows")
    return dtypes.BY_ENUM[number]


def _read_tensor(proto: Message) -> Any:
    values, dtype = to_array(proto), dtype_from_enum(proto.dtype).base_dtype
    return values.view([(dtype.name, dtype.numpy)]) if dtype.is_quantized else values


def _read_function(proto: Message) -> Function:
    return Function(proto.name, {name: attr_to_python(proto.attr[name]) for name in sorted(proto.attr)})


_READERS: dict[str, Callable[[Any], Any]] = {
    "s": text_or_bytes,
    "i": int,
    "f": float,
    "b": bool,
    "type": dtype_from_enum,
    "shape": TensorShape.from_proto,
    "tensor": _read_tensor,
    "func": _read_function,
    "placeholder": Placeholder,
}


def _items(value: Any) -> list[Any] | tuple[Any, ...]:
    if isinstance(value, list | tuple):
        return value
    # These iterate, but over characters, keys, or in no fixed order.
    if not isinstance(value, str | bytes | bytearray | Mapping | set | frozenset):
        try:
            return list(value)
        except TypeError:
            pass
    raise expected("a list", value)


def _natural_kind(value: Any) -> str:
    if is_message(value, "TensorProto") or (hasattr(value, "__array__") and hasattr(value, "__len__")):
        return "tensor"
    if is_dtype(value):
        return "type"
    if type(value).__name__ in ("TensorShape", "TensorShapeProto"):
        return "shape"
    if isinstance(value, Function) or is_message(value, "NameAttrList"):
        return "func"
    for python_type, kind in ((bool, "bool"), (int, "int"), (float, "float"), (str | bytes, "string")):
        if isinstance(python_scalar(value), python_type):
            return kind
    raise expected("a number, string, bool, DType, TensorShape, array or Function", value)


def _write_string(value: Any) -> bytes:
    text = to_string(value)
    return text_to_bytes(text) if isinstance(text, str) else text


def _write_name(value: Any) -> str:
    name = text_or_bytes(_write_string(value))
    if isinstance(name, bytes):
        raise expected("a name in UTF-8", value)
    return name


def _write_int(value: Any) -> int:
    if type(value) is not int:
        try:
            whole = int(value)
        except (TypeError, ValueError, ArithmeticError):
            whole = None
        if whole is None or whole != value:
            raise expected("an integer", value)
        value = whole
    if not -(1 << 63) <= value < 1 << 63:
        raise expected("an integer that fits in 64 bits", value)
    return int(value)


def _write_float(value: Any) -> float:
    number = value
    if type(value) is not float:
        number = python_scalar(value)
        if not hasattr(number, "__float__") or hasattr(number, "__len__"):
            raise expected("a real number", value)
    try:
        stored: float = struct.unpack("<f", struct.pack("<f", float(number)))[0]
    except OverflowError:
        stored = math.inf
    # A float may round, but not overflow or vanish. An integer must stay exact.
    if stored != number and (stored == 0 or math.isinf(stored) or type(number) is int):
        raise expected("a number that float32 can hold", value)
    return stored


def _write_bool(value: Any) -> bool:
    flag = python_scalar(value)
    if flag is True or flag is False:
        return flag
    raise expected("True or False", value)


def _write_shape(value: Any) -> Message:
    if is_message(value, "TensorShapeProto"):
        return adopt("tensor", "TensorShapeProto", value)
    if isinstance(value, str | bytes):
        raise expected("a shape", value)
    try:
        return to_shape(value).as_proto()
    except InvalidArgumentError as error:
        raise InvalidTypeError(error.reason) from None


def _write_tensor(value: Any) -> Message:
    if is_message(value, "TensorProto") or type(value) in (str, bytes):
        return adopt("tensor", "TensorProto", convert_attr(value, "tensor"))
    from tfless.ops.operands import as_array

    return from_array(*as_array(value))


def _function_to_proto(value: Any) -> Message:
    if is_message(value, "NameAttrList"):
        return adopt("op", "NameAttrList", value)
    function = Function(value) if isinstance(value, str) else value
    if not isinstance(function, Function):
        raise expected("a function's name or a Function", value)
    proto = AttrValue().func
    proto.name = _write_name(function.name)
    for name, attr in function.attrs.items():
        proto.attr[_write_name(name)].CopyFrom(attr_from_python(attr))
    return proto


_WRITERS: dict[str, Callable[[Any], Any]] = {
    "string": _write_string,
    "int": _write_int,
    "float": _write_float,
    "bool": _write_bool,
    "type": lambda value: to_dtype(value).enum,
    "shape": _write_shape,
    "tensor": _write_tensor,
    "func": _function_to_proto,
}
_LIST_WRITERS = {kind: list_of(write) for kind, write in _WRITERS.items()}
