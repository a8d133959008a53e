"""A model's functions as Bodies, and Bodies as functions again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tfless.errors import DataLossError, ResourceExhaustedError, UnimplementedError
from tfless.graph.model import Model
from tfless.graph.nodes import attr_values
from tfless.graph.ports import Ports, resolve_ports
from tfless.graph.references import called_names, function_attrs, node_of, output_index, tensor_name
from tfless.graph.rewrite.body import Body, copied
from tfless.ops.call import MAX_OUTPUT_LENGTH
from tfless.proto.schema import Message

# With every call written out. A few small functions that call one another twice can claim any number.
MAX_EXPANDED_NODES = 2_000_000
MAX_CALL_DEPTH = 64


def require_expandable(model: Model, nodes: Iterable[Message]) -> None:
    """Refuse nodes whose calls are too many or too deep to write out, as recursive ones are."""
    sizes: dict[str, int] = {}
    heights: dict[str, int] = {}

    def measure(body: Iterable[Message], depth: int) -> tuple[int, int]:
        size = height = 0
        for node in body:
            size += 1
            for name in called_names(node):
                if name not in model.functions:
                    continue
                if depth + heights.get(name, 1) > MAX_CALL_DEPTH:
                    raise ResourceExhaustedError(
                        f"the function {name!r} calls itself, or calls nest deeper than the limit of "
                        f"{MAX_CALL_DEPTH}."
                    )
                if name not in sizes:
                    sizes[name], heights[name] = measure(model.functions[name].node_def, depth + 1)
                size += sizes[name]
                height = max(height, heights[name])
        return size, height + 1

    size, _ = measure(nodes, 0)
    if size > MAX_EXPANDED_NODES:
        raise ResourceExhaustedError(
            f"with its calls written out the graph has more nodes than the limit of {MAX_EXPANDED_NODES:,}."
        )


def find_function(model: Model, name: str) -> Message:
    if name not in model.functions:
        raise DataLossError(f"the graph calls the function {name!r}, which its library lacks.")
    return model.functions[name]


def output_ports(model: Model, node: Message) -> Ports:
    op_def = model.op_def(node.op)
    if op_def is None:
        raise UnimplementedError(
            f"the outputs of {node.name!r} are unknown, as the file does not define its op, {node.op}."
        )
    return _ports(op_def.output_arg, attr_values(node, op_def), node.name)


def argument_types(function: Message, attrs: Mapping[str, Message]) -> list[int]:
    return _types(_ports(function.signature.input_arg, attrs, function.signature.name))


def result_types(function: Message, attrs: Mapping[str, Message]) -> list[int]:
    return _types(_ports(function.signature.output_arg, attrs, function.signature.name))


def _types(ports: Ports) -> list[int]:
    return [port.type_at(index) for port in ports for index in range(port.size)]


def to_body(model: Model, function: Message, attrs: Mapping[str, Message]) -> Body:
    """A copy of a function. `attrs` are the caller's values for the attributes that it leaves open."""
    signature = function.signature
    ports = _ports(signature.input_arg, attrs, signature.name)
    arguments = {port.name: [tensor_name(port.name, at) for at in range(port.size)] for port in ports}
    body = Body(map(copied, function.node_def), [name for names in arguments.values() for name in names])
    if signature.attr:
        for node in body.nodes.values():
            _fill_placeholders(node.attr, attrs)

    outputs = _Outputs(model, body)

    def flat(reference: str) -> list[str]:
        if reference.startswith("^"):
            return [reference]
        name, *path = reference.split(":")
        if name in arguments:
            tensors = arguments[name]
        else:
            tensors = outputs.of(name).get(path.pop(0), []) if path else []
        if not path and (tensors or name in arguments):
            return tensors
        if len(path) == 1 and path[0].isdecimal() and output_index(f":{path[0]}") < len(tensors):
            return [tensors[output_index(f":{path[0]}")]]
        raise DataLossError(f"the function {signature.name!r} uses {reference!r}, which it does not have.")

    for node in body.nodes.values():
        node.input[:] = [tensor for reference in node.input for tensor in flat(reference)]
    for arg in signature.output_arg:
        body.results += flat(function.ret.get(arg.name, ""))
    body.effects = _effects(model, function, body)
    if len(body.results) != len(result_types(function, attrs)):
        raise DataLossError(f"the function {signature.name!r} does not return what it declares.")
    return body


def to_function(model: Model, body: Body, original: Message, name: str) -> Message:
    """`original` with another name and body. Each of its arguments and results must be one tensor."""
    function = type(original)(
        signature=original.signature,
        attr=original.attr,
        arg_attr=original.arg_attr,
        resource_arg_unique_id=original.resource_arg_unique_id,
    )
    function.signature.name = name
    outputs = _Outputs(model, body)

    def named(reference: str) -> str:
        if reference.startswith("^") or node_of(reference) not in body.nodes:
            return reference
        return outputs.long_name(reference)

    for node in body.in_order():
        function.node_def.append(node)
        function.node_def[-1].input[:] = map(named, node.input)
    for arg, result in zip(function.signature.output_arg, body.results, strict=True):
        function.ret[arg.name] = named(result)
    function.signature.control_output[:] = body.effects
    function.control_ret.update({effect: effect for effect in body.effects})
    return function


class _Outputs:
    """The tensors of each node of a Body, by the names of its op's outputs."""

    def __init__(self, model: Model, body: Body) -> None:
        self._model = model
        self._body = body
        self._known: dict[str, dict[str, list[str]]] = {}
        self._long_names: dict[str, str] = {}
        self._fixed_ports: dict[str, Ports] = {}  # Of ops whose outputs are the same in number at any node.

    def of(self, name: str) -> dict[str, list[str]]:
        if name not in self._known:
            self._known[name] = {}
            start = 0
            for port in self._ports(name):
                indices = range(start, start + port.size)
                self._known[name][port.name] = [tensor_name(name, index) for index in indices]
                start += port.size
        return self._known[name]

    def long_name(self, tensor: str) -> str:
        if tensor not in self._long_names:
            name = node_of(tensor)
            for output, tensors in self.of(name).items():
                for index, each in enumerate(tensors):
                    self._long_names[each] = f"{name}:{output}:{index}"
        if tensor not in self._long_names:
            raise DataLossError(f"a function uses {tensor!r}, which it does not have.")
        return self._long_names[tensor]

    def _ports(self, name: str) -> Ports:
        node = self._body.nodes.get(name)
        if node is None:
            return ()
        if node.op in self._fixed_ports:
            return self._fixed_ports[node.op]
        ports = output_ports(self._model, node)
        if not any(port.is_list for port in ports):
            self._fixed_ports[node.op] = ports
        return ports


def _ports(args: Iterable[Message], attrs: Mapping[str, Message], owner: str) -> Ports:
    ports = resolve_ports(args, attrs)
    if ports is None or any(port.size > MAX_OUTPUT_LENGTH for port in ports):
        raise DataLossError(f"{owner!r} lacks a valid attribute for the number or dtypes of its tensors.")
    return ports


def _effects(model: Model, function: Message, body: Body) -> list[str]:
    """What the function says must run, and any write or check that an old one leaves unsaid."""
    effects = sorted(function.control_ret.values())
    if missing := [name for name in effects if name not in body.nodes]:
        raise DataLossError(f"the function {function.signature.name!r} lacks its node {missing[0]!r}.")
    if not effects and function.signature.is_stateful:
        for name, node in body.nodes.items():
            op_def = model.op_def(node.op)
            if op_def is not None and op_def.is_stateful and not op_def.output_arg:
                effects.append(name)
    return list(dict.fromkeys(effects))


def _fill_placeholders(attrs: Message, given: Mapping[str, Message]) -> None:
    for each in [attrs, *(function.attr for function in function_attrs(attrs))]:
        for value in each.values():
            if value.HasField("placeholder") and value.placeholder in given:
                value.CopyFrom(given[value.placeholder])
