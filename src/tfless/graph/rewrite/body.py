"""Body: the nodes of a graph or of a function, in one form that a rewrite can edit.

A function's nodes name a tensor as "node:output:1", which changes with the node's op. Here every input is in
the top level's style, "node:1", and `functions.py` translates at the border.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tfless import ops
from tfless.dtypes import DType
from tfless.errors import DataLossError
from tfless.graph.references import control_inputs, node_of, set_inputs, upstream
from tfless.ops.graph import UniqueNames, strip_defaults
from tfless.proto.schema import Message

# TF1's loops and conditions. A node in one runs only when, and as often as, its inputs arrive.
_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration")
FLOW_OPS = frozenset([*_FLOW, *(f"Ref{op}" for op in _FLOW)])


class Body:
    """`arguments` and `results` are tensors. `effects` are the nodes that must run besides."""

    def __init__(self, nodes: Iterable[Message], arguments: Iterable[str] = ()) -> None:
        self.arguments = list(arguments)
        self.results: list[str] = []
        self.effects: list[str] = []
        self.nodes: dict[str, Message] = {}
        self._argument_names = set(map(node_of, self.arguments))
        for node in nodes:
            if node.name in self.nodes or node.name in self._argument_names:
                raise DataLossError(f"two nodes are called {node.name!r}, so the graph is damaged.")
            self.nodes[node.name] = node
        self.names = UniqueNames([*self.nodes, *self._argument_names])

    def add(self, node: Message) -> Message:
        """Give a new node a name of its own, and keep it."""
        node.name = self.names.take(node.name)
        self.nodes[node.name] = node
        return node

    def replace(self, node: Message) -> None:
        """Put a node in the place of the one of its name. It waits for whatever that one did."""
        set_inputs(node, [*node.input, *control_inputs(self.nodes[node.name])])
        self.nodes[node.name] = node

    def keep_upstream(self, roots: Iterable[str]) -> None:
        needed = upstream(self.nodes, roots)
        self.nodes = {name: node for name, node in self.nodes.items() if name in needed}

    def own_nodes(self) -> None:
        """Replace each node with a copy, so that edits do not reach the model that it came from."""
        self.nodes = {name: copied(node) for name, node in self.nodes.items()}

    def has_flow(self) -> bool:
        return any(node.op in FLOW_OPS for node in self.nodes.values())

    def in_order(self) -> list[Message]:
        """Each node after its inputs, except that a TF1 loop's head comes before its way back."""
        ordered = []
        is_done = dict.fromkeys(self._argument_names, True)
        for root in self.nodes:
            stack = [(root, False)]
            while stack:
                name, has_inputs = stack.pop()
                if has_inputs:
                    is_done[name] = True
                    ordered.append(self.nodes[name])
                elif name not in is_done:
                    is_done[name] = False
                    stack.append((name, True))
                    stack += [(source, False) for source in reversed(self._forward_sources(name))]
                elif not is_done[name]:
                    raise DataLossError(f"the node {name!r} depends on itself, so the graph is damaged.")
        return ordered

    def _forward_sources(self, name: str) -> list[str]:
        sources = []
        for source in map(node_of, self.nodes[name].input):
            node = self.nodes.get(source)
            if node is None and source not in self._argument_names:
                raise DataLossError(f"the node {name!r} has the input {source!r}, which the graph lacks.")
            if node is None or not node.op.endswith("NextIteration"):
                sources.append(source)
        return sources


def copied(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def of_type(dtype: DType) -> ops.TensorRef:
    """An argument for `make_node`: some tensor of this dtype."""
    return ops.TensorRef("input", dtype)


def make_node(name: str, inputs: Iterable[str], op: str, /, *args: Any, **kwargs: Any) -> Message:
    """A node with the attributes of this call of `op`, but for those that hold their default."""
    api = ops.ApiInfo.from_op(op)
    node = api.bind(*args, **kwargs).to_node_def()
    strip_defaults(node, api.op_def)
    node.name = name
    set_inputs(node, inputs)
    return node


def identity(name: str, source: str, dtype: DType) -> Message:
    return make_node(name, [source], "Identity", of_type(dtype))


def constant(name: str, tensor: Message) -> Message:
    """A Const node of a TensorProto. Binding a call would copy the values several times."""
    node: Message = ops.NodeDef(name=name, op="Const")
    node.attr["dtype"].type = tensor.dtype
    node.attr["value"].tensor.CopyFrom(tensor)
    return node
