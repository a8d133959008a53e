"""Attribute values as short text and as JSON."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from tfless.errors import Error
from tfless.formats.graphdef.outline import LARGE_FIELD_BYTES
from tfless.graph.ports import type_name
from tfless.graph.signatures import format_shape
from tfless.ops import TensorShape
from tfless.ops.attrs import shortest_float32, text_or_bytes
from tfless.proto.deferred import is_reference
from tfless.proto.schema import Message
from tfless.proto.tensor import to_array

# Larger tensors are shown by dtype and shape, and longer strings are cut.
MAX_SHOWN_VALUES = 8
MAX_SHOWN_BYTES = 100


def format_value(value: Message) -> str:
    """An AttrValue as short text."""
    field, items = _items(value)
    text = ", ".join(_format_item(field, item) for item in items)
    return text if field == value.WhichOneof("value") else f"[{text}]"


def plain_value(value: Message) -> Any:
    """An AttrValue as JSON values. A tensor has its "value" only when it is small."""
    field, items = _items(value)
    plain = [_plain_item(field, item) for item in items]
    return plain[0] if field == value.WhichOneof("value") else plain


def _items(value: Message) -> tuple[str, Iterable[Any]]:
    field = value.WhichOneof("value")
    if field not in (None, "list"):
        return field, [getattr(value, field)]
    for descriptor, items in value.list.ListFields():
        return descriptor.name, items
    return "", ()


def _format_item(field: str, item: Any) -> str:
    if field == "tensor":
        small = _small_values(item, text_or_bytes)
        return f"<{type_name(item.dtype)}{format_shape(item.tensor_shape)}>" if small is None else repr(small)
    if field == "func":
        attrs = ", ".join(f"{name}={format_value(item.attr[name])}" for name in sorted(item.attr))
        return f"{item.name}({attrs})" if attrs else str(item.name)
    if field == "s":
        shown = repr(text_or_bytes(item[:MAX_SHOWN_BYTES]))
        return f"{shown}..." if len(item) > MAX_SHOWN_BYTES else shown
    return str(_plain_item(field, item))


def _plain_item(field: str, item: Any) -> Any:
    if field == "s":
        return _text(item)
    if field == "f":
        return shortest_float32(item)
    if field == "type":
        return type_name(item)
    if field == "shape":
        return shape_list(TensorShape.from_proto(item))
    if field == "placeholder":
        return f"${item}"
    if field == "func":
        return {
            "name": item.name,
            "attrs": {name: plain_value(item.attr[name]) for name in sorted(item.attr)},
        }
    if field == "tensor":
        plain = {"dtype": type_name(item.dtype), "shape": _plain_item("shape", item.tensor_shape)}
        small = _small_values(item, _text)
        return plain if small is None else plain | {"value": small}
    return item


def shape_list(shape: TensorShape) -> list[int | None] | None:
    return None if shape.dims is None else list(shape.dims)


def _small_values(tensor: Message, read_string: Callable[[bytes], Any]) -> Any:
    """A small tensor's values as nested lists; None for any other, or one that does not decode."""
    # Empty axes count as 1, or [2**40, 0] would become that many empty lists.
    count = math.prod(max(dim.size, 1) for dim in tensor.tensor_shape.dim)
    if count > MAX_SHOWN_VALUES or tensor.ByteSize() >= LARGE_FIELD_BYTES or is_reference(tensor):
        return None
    try:
        array = to_array(tensor)
    except Error:
        return None
    kind = type_name(tensor.dtype)
    if kind in ("variant", "resource"):
        return None
    converters = {"string": read_string, "float32": shortest_float32, "complex64": str, "complex128": str}
    if kind in converters:
        return _map_nested(converters[kind], array.tolist())
    return array.tolist()


def _map_nested(convert: Any, value: Any) -> Any:
    return [_map_nested(convert, item) for item in value] if isinstance(value, list) else convert(value)


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
