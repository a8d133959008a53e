"""Nodes as Python calls, for reading."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from tfless.errors import InvalidTypeError
from tfless.graph.nodes import Node
from tfless.graph.ports import Port, Ports, resolve_ports, type_name
from tfless.graph.references import control_inputs, data_inputs
from tfless.graph.values import format_value, plain_value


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
    arguments, controls = data_inputs(node.proto), control_inputs(node.proto)
    hidden = {name for name in values if name.startswith("_")}
    types = []
    if op_def is not None:
        ports = resolve_ports(op_def.input_arg, values)
        if ports is not None and sum(port.size for port in ports) == len(arguments):
            arguments = list(_named_inputs(ports, arguments))
            for arg in op_def.input_arg:
                hidden.update((arg.type_attr, arg.type_list_attr, arg.number_attr))
        for attr in op_def.attr:
            if attr.HasField("default_value") and values[attr.name] == attr.default_value:
                hidden.add(attr.name)
        outputs = resolve_ports(op_def.output_arg, values)
        if outputs is not None:
            types = [_format_types(port) for port in outputs if port.size]
    arguments += (f"{name}={format_value(values[name])}" for name in sorted(values.keys() - hidden))
    if controls:
        arguments.append(f"after=[{', '.join(name[1:] for name in controls)}]")
    if node.device:
        arguments.append(f"device={node.device!r}")
    call = f"{node.name} = {node.op}({', '.join(arguments)})"
    return f"{call}  # {', '.join(types)}" if types else call


def _format_types(port: Port) -> str:
    names = ", ".join(map(type_name, port.types))
    return names if port.size == len(port.types) else f"{names} x {port.size}"


def _named_inputs(ports: Ports, inputs: list[str]) -> Iterator[str]:
    start = 0
    for port in ports:
        given = ", ".join(inputs[start : start + port.size])
        yield f"{port.name}=[{given}]" if port.is_list else f"{port.name}={given}"
        start += port.size
