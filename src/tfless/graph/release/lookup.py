"""Finding the nodes, tensors and recorded shapes of one body by name."""

from __future__ import annotations

from functools import cached_property

from tfless.graph.model import Model
from tfless.graph.nodes import attr_values
from tfless.graph.ports import Ports, resolve_ports
from tfless.graph.references import node_of, output_index
from tfless.proto.schema import Message

# A size of None is unknown.
Shape = tuple[int | None, ...]

_SHAPED_BY_ATTR = ("Placeholder", "PlaceholderWithDefault", "VariableV2", "VarHandleOp")
_PASS_ON_SHAPE = ("Identity", "ReadVariableOp", "StopGradient")
_LONGEST_CHAIN = 16  # Of those that pass a shape on. It may be a cycle.


class Lookup:
    """Of the top level, if `function` is None. Nothing is indexed until it is asked for."""

    def __init__(self, model: Model, function: Message | None) -> None:
        self.model = model
        self.function = function

    @cached_property
    def nodes(self) -> dict[str, Message]:
        stored = self.model.meta_graph.graph_def.node if self.function is None else self.function.node_def
        return {node.name: node for node in stored}

    def source(self, reference: str) -> Message | None:
        return self.nodes.get(node_of(reference))

    def has(self, element: str) -> bool:
        """Whether a top-level "node" or "node:1" is there, as `Graph.as_graph_element` decides."""
        name, is_tensor, index = element.partition(":")
        if name not in self.nodes or not is_tensor:
            return name in self.nodes
        if not index.isdecimal() or len(index) > 9:
            return False
        ports = self.outputs(self.nodes[name])
        return ports is None or int(index) < sum(port.size for port in ports)

    def attrs(self, node: Message) -> dict[str, Message]:
        """With the op's defaults."""
        return attr_values(node, self.model.op_def(node.op))

    def outputs(self, node: Message) -> Ports | None:
        op_def = self.model.op_def(node.op)
        return None if op_def is None else resolve_ports(op_def.output_arg, self.attrs(node))

    def position(self, reference: str) -> int | None:
        """Which of its node's outputs an input is, counting through them all."""
        if self.function is None:
            return output_index(reference)
        node = self.source(reference)
        if node is None:
            return None
        port_and_index = reference.partition(":")[2]
        start = 0
        for port in self.outputs(node) or ():
            if port.name == node_of(port_and_index):
                return start + output_index(port_and_index)
            start += port.size
        return None

    def shape(self, reference: str) -> Shape | None:
        """What the writer recorded for a tensor; None if not even its rank. Nothing is inferred."""
        for _ in range(_LONGEST_CHAIN):
            node = self.source(reference)
            stored = self._argument_shapes.get(reference) if node is None else self._recorded(node, reference)
            if stored is not None and not stored.unknown_rank:
                return tuple(dim.size if dim.size >= 0 else None for dim in stored.dim)
            if node is None or node.op not in _PASS_ON_SHAPE or not node.input:
                break
            is_read = node.op == "ReadVariableOp"
            reference = node.input[0]
            if is_read and getattr(self.source(reference), "op", None) != "VarHandleOp":
                break  # Any other handle's own shape is that of a scalar.
        return None

    def _recorded(self, node: Message, reference: str) -> Message | None:
        if node.op == "Const" and "value" in node.attr:
            return node.attr["value"].tensor.tensor_shape
        if node.op in _SHAPED_BY_ATTR and "shape" in node.attr:
            shape = node.attr["shape"].shape
            # Before GraphDef version 22, an empty shape also stood for an unknown one.
            return shape if shape.dim or self.model.producer >= 22 else None
        if "_output_shapes" not in node.attr:
            return None
        shapes, position = node.attr["_output_shapes"].list.shape, self.position(reference)
        return shapes[position] if position is not None and position < len(shapes) else None

    @cached_property
    def _argument_shapes(self) -> dict[str, Message]:
        if self.function is None:
            return {}
        names = [arg.name for arg in self.function.signature.input_arg]
        shapes: dict[str, Message] = {}
        if "_input_shapes" in self.function.attr:
            shapes.update(zip(names, self.function.attr["_input_shapes"].list.shape, strict=False))
        for position, stored in self.function.arg_attr.items():
            given = stored.attr.get("_output_shapes")
            if given is not None and given.list.shape and position < len(names):
                shapes[names[position]] = given.list.shape[0]
        return shapes
