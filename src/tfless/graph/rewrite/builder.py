"""Adding nodes to a graph or function that exists already."""

from __future__ import annotations

from tfless import ops
from tfless.graph.nodes import attr_values
from tfless.graph.ports import resolve_ports
from tfless.ops.graph import UniqueNames
from tfless.proto.schema import Message


class Builder(ops.Graph):
    """An `ops.Graph` whose nodes are those of `body`: a GraphDef or a FunctionDef."""

    def __init__(self, body: Message, release: str | ops.Registry | None = None) -> None:
        super().__init__(release)
        self._is_function = body.DESCRIPTOR.name == "FunctionDef"
        self.nodes = body.node_def if self._is_function else body.node
        taken = [node.name for node in self.nodes]
        if self._is_function:
            taken += [arg.name for arg in body.signature.input_arg]
        self.names = UniqueNames(taken)

    def _outputs(self, call: ops.BoundCall, node: Message) -> list[ops.TensorRef]:
        if not self._is_function:
            return super()._outputs(call, node)
        op_def = self.registry[node.op]
        ports = resolve_ports(op_def.output_arg, attr_values(node, op_def)) or ()
        names = [f"{node.name}:{port.name}:{index}" for port in ports for index in range(port.size)]
        return list(map(ops.TensorRef, names, call.output_dtypes))

    def _constant_reference(self, name: str) -> str:
        return f"{name}:output:0" if self._is_function else name
