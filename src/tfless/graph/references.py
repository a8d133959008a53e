"""How nodes name one another and their functions.

At the top level an input is "node" or "node:1". In a function's body it is "argument" or "node:output:1",
where "output" is a name from the op's definition. In both, "^node" is a control input: it only waits.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tfless.proto.schema import Message

# Nearly every node of a SavedModel has this list, and looking into it would be half of a search's time.
_OUTPUT_SHAPES = "_output_shapes"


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


def function_attrs(attrs: Mapping[str, Message]) -> list[Message]:
    """Each NameAttrList among some attributes, those in lists and in one another too."""
    found = []
    for name in attrs:
        if name == _OUTPUT_SHAPES:
            continue
        value = attrs[name]
        field = value.WhichOneof("value")
        if field in ("func", "list"):
            for function in [value.func] if field == "func" else value.list.func:
                found += [function, *function_attrs(function.attr)]
    return found


def called_names(node: Message) -> list[str]:
    """A node's op, which may be a function, and the functions that its attributes name."""
    names = [node.op]
    for function in function_attrs(node.attr):
        names.append(function.name)
    return names


def used_functions(nodes: Iterable[Message], functions: Mapping[str, Message]) -> set[str]:
    """The functions that `nodes` call or name in an attribute, directly or through one another."""
    used = set()
    pending = list(nodes)
    while pending:
        for name in called_names(pending.pop()):
            if name in functions and name not in used:
                used.add(name)
                pending += functions[name].node_def
    return used
