"""A graph with its functions put in place of their calls, so that a variable can be followed to its uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfless.errors import ResourceExhaustedError
from tfless.graph import Model, Node
from tfless.proto.schema import Message

MAX_FOLLOWED_NODES = 2_000_000
_DEEPEST_CALL = 64

# The attribute that names the function, and how many of the op's inputs are not passed to it.
_CALLS = {
    "PartitionedCall": ("f", 0),
    "StatefulPartitionedCall": ("f", 0),
    "While": ("body", 0),
    "StatelessWhile": ("body", 0),
    "If": ("else_branch", 1),
    "StatelessIf": ("else_branch", 1),
}


class Output(NamedTuple):
    op: Op
    number: int


class Op:
    """One use of a node. A function that is called twice has two for each of its nodes."""

    __slots__ = ("consumers", "inputs", "key", "kind", "node")

    def __init__(self, node: Node, kind: str, key: str) -> None:
        self.node = node
        self.kind = kind
        self.key = key  # What `tfless.open` calls it, if it is a constant.
        self.inputs: list[Output | None] = []
        self.consumers: list[Op] = []

    def input(self, position: int) -> Op | None:
        found = self.inputs[position] if position < len(self.inputs) else None
        return found.op if found else None


def flatten(model: Model) -> list[Op]:
    """The ops in the order in which they were added to the graph."""
    return _Flattener(model).ops


class _Flattener:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._room = MAX_FOLLOWED_NODES
        self.ops: list[Op] = []
        self._add_body(model.meta_graph.graph_def.node, None, {}, 0)

    def _add_body(
        self,
        protos: Sequence[Message],
        function: str | None,
        arguments: Mapping[str, Output | None],
        depth: int,
    ) -> _Body:
        self._room -= len(protos) + len(arguments) + 1
        if self._room < 0 or depth > _DEEPEST_CALL:
            raise ResourceExhaustedError(
                f"with its functions in place, it has over {MAX_FOLLOWED_NODES:,} nodes, or calls itself.",
                path=self._model.path,
            )
        body = _Body({}, {}, arguments)
        own = []
        for proto in protos:
            name = proto.name
            op = Op(Node(self._model, proto, function), proto.op, f"{name}@{function}" if function else name)
            body.ops[name] = op
            own.append(op)
        for op in own:
            op.inputs = [body.find(name) for name in op.node.proto.input if not name.startswith("^")]
            if op.kind in _CALLS or op.kind in self._model.functions:
                self._add_call(op, body, depth)
                continue
            self.ops.append(op)
            for source in op.inputs:
                if source:
                    source.op.consumers.append(op)
        return body

    def _add_call(self, op: Op, caller: _Body, depth: int) -> None:
        name, skipped = op.kind, 0
        if op.kind in _CALLS:
            attribute, skipped = _CALLS[op.kind]
            attrs = op.node.proto.attr
            name = attrs[attribute].func.name if attribute in attrs else ""
        function = self._model.functions.get(name)
        if function is None:
            return
        names = [argument.name for argument in function.signature.input_arg]
        arguments = dict(zip(names, op.inputs[skipped:], strict=False))
        body = self._add_body(function.node_def, name, arguments, depth + 1)
        returned = [function.ret.get(argument.name, "") for argument in function.signature.output_arg]
        caller.results[op.node.name] = [body.find(name) for name in returned]


class _Body(NamedTuple):
    ops: dict[str, Op]
    results: dict[str, list[Output | None]]  # Of each call.
    arguments: Mapping[str, Output | None]

    def find(self, reference: str) -> Output | None:
        """What "node", "node:1" or "node:output:1" stands for."""
        if reference in self.arguments:
            return self.arguments[reference]
        name, _, rest = reference.partition(":")
        digits = rest.rpartition(":")[2]
        number = int(digits) if digits.isdecimal() and len(digits) < 9 else 0
        if name in self.results:
            return self.results[name][number] if number < len(self.results[name]) else None
        return Output(self.ops[name], number) if name in self.ops else None
