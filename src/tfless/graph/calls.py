"""Nodes as Python calls, for reading."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

from tfless.errors import Error, InvalidTypeError
from tfless.formats.graphdef.outline import LARGE_FIELD_BYTES, is_reference
from tfless.graph.nodes import Node
from tfless.graph.ports import Ports, resolve_ports, type_name
from tfless.graph.signatures import format_shape
from tfless.ops import TensorShape
from tfless.ops.attrs import shortest_float32, text_or_bytes
from tfless.proto.schema import Message
from tfless.proto.tensor import to_array

# Larger tensors are shown by dtype and shape, and longer strings are cut.
MAX_SHOWN_VALUES = 8
MAX_SHOWN_BYTES = 100


def format_nodes(nodes: Iterable[Node]) -> Iterator[str]:
    """A line for each node, those of a function under its `def`.

    Attributes that hold their default, follow from the inputs or start with `_` are left out; the comment
    gives the output dtypes.
    """
    if not isinstance(nodes, Iterable):
        raise InvalidTypeError(f"give a list of nodes, such as model.nodes, not {type(nodes).__name__}")
    for function, members in groupby(map(_checked, nodes), lambda node: node.function):
        body = list(members)
        if function is None:
            yield from map(_format_call, body)
            continue
        stored = body[0].model.functions[function]
        parameters = (
            f"{arg.name}: {arg.type_attr or type_name(arg.type)}" for arg in stored.signature.input_arg
        )
        yield ""
        yield f"def {function}({', '.join(parameters)}):"
        yield from ("    " + _format_call(node) for node in body)
        if len(body) == len(stored.node_def) and stored.signature.output_arg:
            yield "    return " + ", ".join(
                stored.ret.get(arg.name, "?") for arg in stored.signature.output_arg
            )


def describe_node(node: Node) -> dict[str, Any]:
    """A node as JSON values, with all its attributes."""
    attrs = {name: plain_value(value) for name, value in sorted(_checked(node).attrs.stored.items())}
    fields = ("name", "op", "function", "inputs", "device")
    return {field: getattr(node, field) for field in fields} | {"attrs": attrs}


def _checked(node: object) -> Node:
    if not isinstance(node, Node):
        raise InvalidTypeError(f"expected one of a model's nodes, not {type(node).__name__}")
    return node


def _format_call(node: Node) -> str:
    op_def, values = node.model.op_def(node.op), node.attrs.stored
    inputs = node.inputs
    data = [name for name in inputs if not name.startswith("^")]
    ports = op_def and resolve_ports(op_def.input_arg, values)
    hidden = {name for name in values if name.startswith("_")}
    if op_def and ports is not None and sum(port.size for port in ports) == len(data):
        arguments = list(_named_inputs(ports, data))
        hidden.update(*((arg.type_attr, arg.type_list_attr, arg.number_attr) for arg in op_def.input_arg))
    else:
        arguments = data.copy()
    for attr in op_def.attr if op_def else ():
        if attr.HasField("default_value") and values[attr.name] == attr.default_value:
            hidden.add(attr.name)
    arguments += (f"{name}={format_value(values[name])}" for name in sorted(values.keys() - hidden))
    if len(data) < len(inputs):
        arguments.append(f"after=[{', '.join(name[1:] for name in inputs if name.startswith('^'))}]")
    if node.device:
        arguments.append(f"device={node.device!r}")
    outputs = (op_def and resolve_ports(op_def.output_arg, values)) or ()
    types = [
        ", ".join(map(type_name, port.types)) + f" x {port.size}" * (port.size != len(port.types))
        for port in outputs
        if port.size
    ]
    return f"{node.name} = {node.op}({', '.join(arguments)})" + f"  # {', '.join(types)}" * bool(types)


def _named_inputs(ports: Ports, inputs: list[str]) -> Iterator[str]:
    start = 0
    for port in ports:
        given = ", ".join(inputs[start : start + port.size])
        yield f"{port.name}=[{given}]" if port.is_list else f"{port.name}={given}"
        start += port.size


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
    return next(((found.name, items) for found, items in value.list.ListFields()), ("", ()))


def _format_item(field: str, item: Any) -> str:
    if field == "tensor":
        small = _small_values(item, text_or_bytes)
        return f"<{type_name(item.dtype)}{format_shape(item.tensor_shape)}>" if small is None else repr(small)
    if field == "func":
        attrs = ", ".join(f"{name}={format_value(item.attr[name])}" for name in sorted(item.attr))
        return str(item.name) + f"({attrs})" * bool(attrs)
    if field == "s":
        return repr(text_or_bytes(item[:MAX_SHOWN_BYTES])) + "..." * (len(item) > MAX_SHOWN_BYTES)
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
        return plain if (small := _small_values(item, _text)) is None else plain | {"value": small}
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
    convert = {"string": read_string, "float32": shortest_float32, "complex64": str, "complex128": str}.get(
        kind
    )
    return _map_nested(convert, array.tolist()) if convert else array.tolist()


def _map_nested(convert: Any, value: Any) -> Any:
    return [_map_nested(convert, item) for item in value] if isinstance(value, list) else convert(value)


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
