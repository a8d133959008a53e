"""Writing calls out: each is replaced by its function's nodes, named "call/node"."""

from __future__ import annotations

from collections.abc import Mapping

from tfless.errors import DataLossError
from tfless.graph.model import Model
from tfless.graph.nodes import attr_values
from tfless.graph.references import control_inputs, data_inputs, node_of, set_inputs, used_functions
from tfless.graph.rewrite.body import Body, identity, make_node, of_type
from tfless.graph.rewrite.functions import argument_types, find_function, result_types, to_body
from tfless.ops.attrs import dtype_from_enum
from tfless.proto.schema import Message

CALL_OPS = frozenset(("PartitionedCall", "StatefulPartitionedCall"))


def inline_calls(model: Model, body: Body) -> None:
    """A call's name passes to an identity of its results, so that the names of tensors stay valid."""
    has_flow = body.has_flow()
    pending = [(node, has_flow) for node in reversed(body.nodes.values())]
    while pending:
        call, may_be_in_flow = pending.pop()
        if call.op in CALL_OPS and "f" in call.attr and not _needs_xla(model, call):
            target = call.attr["f"].func
            function, given = find_function(model, target.name), target
        elif call.op in model.functions:
            function, given = model.functions[call.op], call
        else:
            continue
        attrs = attr_values(given, function.signature)
        inner = to_body(model, function, attrs)
        _insert(body, call, function, attrs, inner, may_be_in_flow)
        may_be_in_flow = may_be_in_flow or inner.has_flow()
        pending += [(node, may_be_in_flow) for node in reversed(inner.nodes.values())]


def _needs_xla(model: Model, call: Message) -> bool:
    """Whether the call is compiled and has ops that only the compiler runs, as JAX's exports do."""
    if "_XlaMustCompile" not in call.attr or not call.attr["_XlaMustCompile"].b:
        return False
    functions = [model.functions[name] for name in used_functions([call], model.functions)]
    return any(node.op.startswith("Xla") for function in functions for node in function.node_def)


def _insert(
    body: Body,
    call: Message,
    function: Message,
    attrs: Mapping[str, Message],
    inner: Body,
    may_be_in_flow: bool,
) -> None:
    given = data_inputs(call)
    if len(given) != len(inner.arguments):
        raise DataLossError(
            f"{call.name!r} gives {len(given)} arguments to a function that takes {len(inner.arguments)}."
        )
    waits_for = control_inputs(call)
    if may_be_in_flow:
        # A constant of the function joins the loop or branch only by waiting for something that is in it.
        for at, number in enumerate(argument_types(function, attrs)):
            given[at] = body.add(identity(f"{call.name}/argument", given[at], dtype_from_enum(number))).name
            waits_for.append(f"^{given[at]}")
    gate = [f"^{body.add(make_node(f'{call.name}/start', waits_for, 'NoOp')).name}"] if waits_for else []

    renamed = {name: body.names.take(f"{call.name}/{name}") for name in inner.nodes}
    arguments = dict(zip(inner.arguments, given, strict=True))

    def outer(reference: str) -> str:
        name = node_of(reference)
        if name in renamed:
            return reference.replace(name, renamed[name], 1)
        if reference in arguments:
            return arguments[reference]
        if name not in arguments:
            raise DataLossError(f"the function that {call.name!r} calls lacks its node {name!r}.")
        return f"^{node_of(arguments[name])}"

    for name, node in inner.nodes.items():
        inputs = list(map(outer, node.input))
        if gate and not any(node_of(reference) in renamed for reference in node.input):
            inputs += gate
        set_inputs(node, inputs)
        node.name = renamed[name]
        if node.op in ("Enter", "RefEnter"):  # Two calls of one function are two loops.
            node.attr["frame_name"].s = call.name.encode() + b"/" + node.attr["frame_name"].s
        body.nodes[node.name] = node

    inputs = [*map(outer, inner.results), *(f"^{renamed[name]}" for name in inner.effects), *gate]
    body.nodes[call.name] = _results_node(call, inputs, result_types(function, attrs))


def _results_node(call: Message, inputs: list[str], types: list[int]) -> Message:
    results = [of_type(dtype_from_enum(number)) for number in types]
    if not results:
        return make_node(call.name, inputs, "NoOp")
    if len(results) == 1:
        node = make_node(call.name, inputs, "Identity", results[0])
    else:
        node = make_node(call.name, inputs, "IdentityN", results)
    if "_output_shapes" in call.attr:
        node.attr["_output_shapes"].CopyFrom(call.attr["_output_shapes"])
    return node
