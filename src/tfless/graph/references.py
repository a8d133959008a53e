"""How nodes name one another and their functions.

At the top level an input is "node" or "node:1". In a function's body it is "argument" or "node:output:1",
where "output" is a name from the op's definition. In both, "^node" is a control input: it only waits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from tfless.proto.schema import Message


def node_of(reference: str) -> str:
    """The node, or function argument, that any kind of input names."""
    return reference.removeprefix("^").partition(":")[0]


def output_index(reference: str) -> int:
    """Which of its node's outputs a top-level input is."""
    index = reference.partition(":")[2]
    return int(index) if index.isdecimal() and len(index) < 10 else 0


def tensor_name(node: str, index: int) -> str:
    """The top-level input that names an output, as TensorFlow writes it."""
    return f"{node}:{index}" if index else node


def data_inputs(node: Message) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def control_inputs(node: Message) -> list[str]:
    return [name for name in node.input if name.startswith("^")]


def set_inputs(node: Message, inputs: Iterable[str]) -> None:
    """Control inputs go last, as loaders demand, and once each."""
    inputs = list(inputs)
    data = [name for name in inputs if not name.startswith("^")]
    controls = dict.fromkeys(name for name in inputs if name.startswith("^"))
    node.input[:] = [*data, *controls]


def upstream(nodes: Mapping[str, Message], roots: Iterable[str]) -> set[str]:
    """The names of `roots`, which may be any kind of input, and of all the nodes that they need."""
    reached = set()
    pending = list(roots)
    while pending:
        name = node_of(pending.pop())
        if name not in reached and name in nodes:
            reached.add(name)
            pending += nodes[name].input
    return reached


def function_attrs(attrs: Mapping[str, Message]) -> Iterator[Message]:
    """Each NameAttrList among some attributes, those in lists and in one another too."""
    for name in attrs:
        value = attrs[name]
        functions = [value.func] if value.HasField("func") else value.list.func
        for function in functions:
            yield function
            yield from function_attrs(function.attr)


def used_functions(nodes: Iterable[Message], functions: Mapping[str, Message]) -> set[str]:
    """The functions that `nodes` call or name in an attribute, directly or through one another."""
    used = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        for name in [node.op, *(function.name for function in function_attrs(node.attr))]:
            if name in functions and name not in used:
                used.add(name)
                pending += functions[name].node_def
    return used
