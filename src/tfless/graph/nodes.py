"""Node: one use of an op, with its attributes as Python values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from tfless.errors import Error, NotFoundError
from tfless.formats.graphdef.file import GraphFile
from tfless.graph.references import function_attrs
from tfless.graph.values import format_value
from tfless.ops import AttrValue, attr_to_python
from tfless.proto.schema import Message


class Owner(Protocol):
    """What a node needs of its Model."""

    file: GraphFile
    path: str | None

    @property
    def functions(self) -> Mapping[str, Message]: ...

    def op_def(self, op: str) -> Message | None: ...


class NameNotFoundError(NotFoundError, KeyError):
    """A model has no signature, or a node no attribute, of that name."""


def not_among(what: str, name: object, known: Iterable[str]) -> NameNotFoundError:
    return NameNotFoundError(f"there is no {what} {name!r}; there are: {', '.join(known) or 'none'}")


class Node:
    """`function` names the function whose body the node is in; it is None at the top level."""

    __slots__ = ("function", "model", "proto")

    def __init__(self, model: Owner, proto: Message, function: str | None) -> None:
        self.model = model
        self.proto = proto
        self.function = function

    @property
    def name(self) -> str:
        return str(self.proto.name)

    @property
    def op(self) -> str:
        return str(self.proto.op)

    @property
    def inputs(self) -> list[str]:
        """As stored: "node", "node:1" or, in a function, "node:output:1". A control input is "^node"."""
        return list(self.proto.input)

    @property
    def device(self) -> str:
        return str(self.proto.device)

    @property
    def attrs(self) -> Attrs:
        return Attrs(self)

    def __repr__(self) -> str:
        if self.function:
            return f"<Node {self.name!r}: {self.op} in {self.function!r}>"
        return f"<Node {self.name!r}: {self.op}>"


class Attrs(Mapping[str, Any]):
    """A node's attributes, with its op's defaults filled in. Each is converted when it is looked up."""

    __slots__ = ("_node", "stored")

    def __init__(self, node: Node) -> None:
        self._node = node
        self.stored = attr_values(node.proto, node.model.op_def(node.op))

    def __getitem__(self, name: str) -> Any:
        if name not in self.stored:
            raise not_among("attribute", name, self)
        value = self.stored[name]
        if value.WhichOneof("value") is None:  # How graphs from before 2016 store an empty list.
            return []
        try:
            return attr_to_python(self._whole(value))
        except Error as error:
            raise error.about(path=self._node.model.path, tensor=self._node.name) from None

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.stored))

    def __len__(self) -> int:
        return len(self.stored)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: {format_value(self.stored[name])}" for name in self) + "}"

    def _whole(self, value: Message) -> Message:
        """`value`, with any tensor that was left in the file read back."""
        outline = self._node.model.file.outline
        if outline is None:
            return value
        whole = AttrValue()
        whole.CopyFrom(value)
        for tensor in _tensors(whole):
            tensor.CopyFrom(outline.whole(tensor))
        return whole


def attr_values(node: Message, op_def: Message | None) -> dict[str, Message]:
    """A NodeDef's AttrValues and its op's defaults. As in TensorFlow, an empty value takes the default."""
    values = dict(node.attr)
    if op_def is None:
        return values
    for attr in op_def.attr:
        if attr.HasField("default_value"):
            given = values.get(attr.name)
            if given is None or given.WhichOneof("value") is None:
                values[attr.name] = attr.default_value
    return values


def _tensors(value: Message) -> Iterator[Message]:
    values = [value]
    for function in function_attrs({"": value}):
        values += function.attr.values()
    for each in values:
        if each.HasField("tensor"):
            yield each.tensor
        yield from each.list.tensor
