"""Following variables that have become constants to every node that uses them.

A resource variable's node gives a handle, which other ops read through and loops and branches pass on. A
reference variable's gives a mutable tensor. Either is now the value itself, so each use changes to suit, and
one that would write is refused.
"""

from __future__ import annotations

from typing import NamedTuple

from tfless import ops
from tfless.dtypes import DType
from tfless.errors import DataLossError, Error, InvalidArgumentError, UnimplementedError
from tfless.graph.model import Model
from tfless.graph.nodes import attr_values
from tfless.graph.ports import PortIndex, resolve_ports
from tfless.graph.references import data_inputs, node_of, tensor_name
from tfless.graph.rewrite.body import FLOW_OPS, Body, constant, identity, make_node, of_type
from tfless.graph.rewrite.functions import find_function, to_body, to_function
from tfless.graph.rewrite.inline import CALL_OPS, inline_calls
from tfless.ops.attrs import dtype_from_enum
from tfless.ops.graph import UniqueNames
from tfless.proto.schema import Message
from tfless.proto.tensor import from_array

_LOOP_OPS = frozenset(("While", "StatelessWhile"))
_BRANCH_OPS = frozenset(("If", "StatelessIf", "Case", "StatelessCase"))
_FUNCTION_ATTRS = ("cond", "body", "then_branch", "else_branch", "branches", "f")
_PASSING_OPS = frozenset(("Identity", "StopGradient", "Snapshot", "Switch", "Enter", "Exit", "NextIteration"))
_WRITING_WORDS = ("Assign", "Apply", "Scatter", "CountUpTo", "Destroy", "Rng", "Stateful")
# What a node says of a handle, and that is not true of the value.
_HANDLE_ATTRS = ("_output_shapes", "_handle_dtypes", "_handle_shapes", "_read_only_resource_inputs")


class Handle(NamedTuple):
    """A tensor that stood for a variable."""

    variable: str
    dtype: DType
    is_resource: bool = True


Handles = dict[int, Handle]  # By position among a node's inputs, or a function's arguments or results.


def handle_of(variable: Message) -> Handle:
    dtype = dtype_from_enum(variable.attr["dtype"].type).base_dtype
    return Handle(variable.name, dtype, variable.op == "VarHandleOp")


class Follower:
    """Rewrites a Body and the functions of its loops and branches. `functions` has the new ones."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.functions: dict[str, Message] = {}
        self._names = UniqueNames(model.functions)
        self._rewritten: dict[object, tuple[str, Handles]] = {}

    def follow(self, body: Body, handles: dict[str, Handle]) -> None:
        """`handles` has the tensors that stood for variables, and gains those that they reach."""
        has_flow = body.has_flow()
        merges = []
        for node in body.in_order():
            given = _handles_among(data_inputs(node), handles)
            if node.op in _LOOP_OPS or node.op in _BRANCH_OPS or node.op in CALL_OPS:
                passed = self._through_functions(node, _resources(given))
            elif not given:
                continue
            elif resources := _resources(given):
                passed = _use_resources(body, node, resources, has_flow)
                if node.op == "Merge":
                    merges.append((node, passed[0]))
            else:
                passed = self._use_references(node, given)
            for index, handle in passed.items():
                handles[tensor_name(node.name, index)] = handle
        for node, handle in merges:  # Only now is a loop's way back known.
            inputs = data_inputs(node)
            dtypes = [each.dtype for each in _handles_among(inputs, handles).values()]
            if dtypes != [handle.dtype] * len(inputs):
                raise _cannot_follow(node, handle)

    def _use_references(self, node: Message, given: Handles) -> Handles:
        first = next(iter(given.values()))
        if node.op == "RefIdentity" or (node.op in FLOW_OPS and node.op.startswith("Ref")):
            node.op = node.op.removeprefix("Ref")
            return {0: first, 1: first} if node.op == "Switch" else {0: first}
        if node.op == "IsVariableInitialized":
            _become(node, _true(node))
            return {}
        op_def = self._model.op_def(node.op)
        if op_def is not None and any(arg.is_ref for arg in op_def.input_arg):
            ports = PortIndex(resolve_ports(op_def.input_arg, attr_values(node, op_def)) or ())
            for position, handle in given.items():
                number = ports.type_at(position)
                if number is None or dtype_from_enum(number).is_ref:
                    raise _writes(node, handle)
        return {}

    def _through_functions(self, node: Message, given: Handles) -> Handles:
        """A loop, a branch or a call that stays gets functions of its own, which take values."""
        if node.op in _BRANCH_OPS:
            if 0 in given:
                raise _cannot_follow(node, given[0])
            given = {position - 1: handle for position, handle in given.items()}  # Input 0 picks the branch.
        returned = []
        for name in _FUNCTION_ATTRS:
            if name in node.attr:
                value = node.attr[name]
                for target in [value.func] if value.HasField("func") else value.list.func:
                    target.name, results = self._rewrite(target.name, given)
                    if name != "cond":
                        returned.append(results)
        if node.op in _LOOP_OPS:
            returned.append(given)
        if not any(returned) and not given:
            return {}
        if not returned or any(_dtypes(results) != _dtypes(returned[0]) for results in returned):
            involved = [handle for handles in [given, *returned] for handle in handles.values()]
            raise _cannot_follow(node, involved[0])
        if node.op in _LOOP_OPS:
            _retype_list(node, "T", given)
        else:
            _retype_list(node, "Tin", given)
            _retype_list(node, "Tout", returned[0])
        _forget_shapes(node.attr, "output_shapes", returned[0])
        _forget_handles(node)
        return returned[0]

    def _rewrite(self, name: str, given: Handles) -> tuple[str, Handles]:
        """The name of a function's counterpart for these arguments, and which of its results were handles."""
        key = (name, tuple(_dtypes(given).items()))
        if key in self._rewritten:
            return self._rewritten[key]
        original = find_function(self._model, name)
        if original.signature.attr:
            if given:
                raise UnimplementedError(
                    f"the variable {next(iter(given.values())).variable!r} is passed to {name!r}, a function "
                    "whose dtypes are left open, and tfless cannot follow it there."
                )
            return name, {}
        body = to_body(self._model, original, {})
        if any(position >= len(body.arguments) for position in given):
            raise DataLossError(f"the function {name!r} is given more arguments than it takes.")
        inline_calls(self._model, body)
        body.keep_upstream(body.results + body.effects)
        handles = {body.arguments[position]: handle for position, handle in given.items()}
        self.follow(body, handles)
        results = _handles_among(body.results, handles)

        function = to_function(self._model, body, original, self._names.take(f"{name}_frozen"))
        _retype_signature(function, given, results)
        self.functions[function.signature.name] = function
        self._rewritten[key] = function.signature.name, results
        return self._rewritten[key]


def _handles_among(tensors: list[str], handles: dict[str, Handle]) -> Handles:
    found = {}
    for position, tensor in enumerate(tensors):
        if handle := handles.get(tensor.removesuffix(":0")):
            found[position] = handle
    return found


def _resources(handles: Handles) -> Handles:
    return {position: handle for position, handle in handles.items() if handle.is_resource}


def _dtypes(handles: Handles) -> dict[int, DType]:
    return {position: handle.dtype for position, handle in handles.items()}


def _use_resources(body: Body, node: Message, given: Handles, has_flow: bool) -> Handles:
    """Change one node to take values. The result has those of its outputs that were handles."""
    first = next(iter(given.values()))
    if node.op == "IdentityN":
        _retype_list(node, "T", given)
        _forget_handles(node)
        return given
    if node.op == "Merge" or (node.op in _PASSING_OPS and list(given) == [0]):
        node.attr["T"].type = first.dtype.enum
        _forget_handles(node)
        return {0: first, 1: first} if node.op == "Switch" else {0: first}
    reader = _reader(body, node, first, has_flow) if list(given) == [0] else None
    if reader is not None:
        _become(node, reader)
        return {}
    if any(word in node.op for word in _WRITING_WORDS):
        raise _writes(node, first)
    raise _cannot_follow(node, first)


def _reader(body: Body, node: Message, handle: Handle, has_flow: bool) -> Message | None:
    """The node that does with a value what this one does with a handle; None if there is none."""
    inputs, value = data_inputs(node), of_type(handle.dtype)
    if node.op == "ReadVariableOp":
        return identity(node.name, inputs[0], handle.dtype)
    if node.op == "VarIsInitializedOp":
        return _true(node)
    if node.op == "DisableCopyOnRead":
        return make_node(node.name, [f"^{node_of(inputs[0])}"], "NoOp")
    if node.op == "VariableShape":
        out_type = node.attr["out_type"].type or None
        return make_node(node.name, inputs, "Shape", value, out_type=out_type)
    if node.op not in ("ResourceGather", "ResourceGatherNd") or len(inputs) != 2:
        return None
    indices = of_type(dtype_from_enum(node.attr["Tindices"].type))
    if node.op == "ResourceGatherNd":
        return make_node(node.name, inputs, "GatherNd", value, indices)
    batch_dims = node.attr["batch_dims"].i
    if not 0 <= batch_dims < 1 << 31:
        return None
    axis = body.add(constant(f"{node.name}/axis", ops.attr_from_python(batch_dims, "tensor").tensor))
    if has_flow and node_of(inputs[1]) in body.nodes:
        axis.input.append(f"^{node_of(inputs[1])}")  # That puts it in the same loop.
    axis_type = of_type(dtype_from_enum(axis.attr["dtype"].type))
    return make_node(node.name, [*inputs, axis.name], "GatherV2", value, indices, axis_type, batch_dims)


def _true(node: Message) -> Message:
    """In place of a test of whether a variable has a value. It keeps the test's place in a loop."""
    true = constant(node.name, from_array(True))
    true.input.append(f"^{node_of(node.input[0])}")
    return true


def _become(node: Message, other: Message) -> None:
    """Give a node another op, attributes and data inputs. Its outputs keep their shapes."""
    other.input.extend(name for name in node.input if name.startswith("^") and name not in other.input)
    if "_output_shapes" in node.attr:
        other.attr["_output_shapes"].CopyFrom(node.attr["_output_shapes"])
    node.CopyFrom(other)


def _retype_list(node: Message, name: str, handles: Handles) -> None:
    types = node.attr[name].list.type
    for position, handle in handles.items():
        if position >= len(types):
            raise DataLossError(
                f"the attribute {name} of {node.name!r} is too short, so the graph is damaged."
            )
        types[position] = handle.dtype.enum


def _forget_handles(node: Message) -> None:
    node.ClearField("experimental_type")
    for name in _HANDLE_ATTRS:
        if name in node.attr:
            del node.attr[name]


def _forget_shapes(attrs: Message, name: str, handles: Handles) -> None:
    """A handle is a scalar, which its value need not be."""
    if name not in attrs:
        return
    for position, shape in enumerate(attrs[name].list.shape):
        if position in handles:
            shape.Clear()
            shape.unknown_rank = True


def _retype_signature(function: Message, arguments: Handles, results: Handles) -> None:
    signature = function.signature
    for args, handles in ((signature.input_arg, arguments), (signature.output_arg, results)):
        for position, handle in handles.items():
            args[position].type = handle.dtype.enum
            args[position].ClearField("handle_data")
            args[position].ClearField("experimental_full_type")
    for position in arguments:
        for by_position in (function.arg_attr, function.resource_arg_unique_id):
            if position in by_position:
                del by_position[position]
    _forget_shapes(function.attr, "_input_shapes", arguments)


def _writes(node: Message, handle: Handle) -> Error:
    return InvalidArgumentError(
        f"the outputs depend on {node.name!r} ({node.op}), which changes the variable {handle.variable!r}. "
        "A constant cannot change, so the frozen graph would give other results. Freeze outputs that only "
        "read, or a graph that was built for inference (training=False)."
    )


def _cannot_follow(node: Message, handle: Handle) -> Error:
    return UnimplementedError(
        f"{node.name!r} ({node.op}) takes the variable {handle.variable!r} itself, and tfless knows no way "
        "to give it a constant instead. Freeze outputs that do not need this node."
    )
