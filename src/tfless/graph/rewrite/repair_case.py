"""Turning a Case into Ifs, for the releases whose loader cannot take one.

    Case(index, args, [a, b, c])  ->  If(index == 0, a, If(index == 1, b, c))

Both sides of an If take the same arguments, so each inner If gets its `index` as a last argument, and each
branch gets a wrapper that ignores it. An index out of range takes the last branch, as it does in a Case.
"""

from __future__ import annotations

from tfless import dtypes, ops
from tfless.graph.references import control_inputs, set_inputs
from tfless.graph.rewrite.builder import Builder
from tfless.graph.rewrite.repair_target import Target
from tfless.proto.schema import Message


def has_plain_branches(target: Target) -> bool:
    """Whether each branch is a function of the model, of the dtypes that the node says."""
    takes, gives = list(target.attr("Tin").list.type), list(target.attr("Tout").list.type)
    branches = target.attr("branches").list.func
    if not branches or len(target.inputs) != len(takes) + 1 or not dtypes.BY_ENUM.keys() >= {*takes, *gives}:
        return False
    for branch in branches:
        function = target.model.functions.get(branch.name)
        if function is None or branch.attr:
            return False
        signature = function.signature
        if [arg.type for arg in signature.input_arg] != takes:
            return False
        if [arg.type for arg in signature.output_arg] != gives:
            return False
    return True


def use_ifs(target: Target) -> None:
    node, (index, *arguments) = target.node, target.inputs
    branches = [target.model.functions[branch.name] for branch in target.attr("branches").list.func]
    wrappers = [_wrapper(target, branch) for branch in branches]
    otherwise = wrappers[-1]
    for number in reversed(range(1, len(branches) - 1)):
        otherwise = _chooser(target, branches[number], number, wrappers[number], otherwise)

    after = target.body.same_loop_as(index)
    is_first = target.body.builder.add(
        "Equal", ops.TensorRef(index, "int32"), 0, name=f"{node.name}/is_first", after=after
    )
    set_inputs(node, [is_first.name, *arguments, index, *control_inputs(node)])
    target.retype("If")
    node.attr["Tcond"].type = "DT_BOOL"
    node.attr["Tin"].list.type.append("DT_INT32")
    node.attr["then_branch"].func.name = wrappers[0]
    node.attr["else_branch"].func.name = otherwise


def _wrapper(target: Target, branch: Message) -> str:
    function, (*arguments, _) = _new_function(target, branch, "indexed")
    builder = Builder(function)
    call = "StatefulPartitionedCall"
    results = builder.add(call, arguments, Tout=_result_types(branch), f=branch.signature.name)
    return _finish(function, results)


def _chooser(target: Target, branch: Message, number: int, chosen: str, otherwise: str) -> str:
    function, arguments = _new_function(target, branch, "or_later")
    builder = Builder(function)
    is_chosen = builder.add("Equal", arguments[-1], number)
    results = builder.add(
        "If", is_chosen, arguments, Tout=_result_types(branch), then_branch=chosen, else_branch=otherwise
    )
    return _finish(function, results)


def _result_types(function: Message) -> list[int]:
    return [arg.type for arg in function.signature.output_arg]


def _new_function(target: Target, like: Message, suffix: str) -> tuple[Message, list[ops.TensorRef]]:
    """An empty one with the signature of `like` and a last argument for the index; and its arguments."""
    function = target.model.meta_graph.graph_def.library.function.add()
    signature = function.signature
    signature.name = target.bodies.function_names.take(f"{like.signature.name}_{suffix}")
    signature.is_stateful = True
    signature.input_arg.extend(like.signature.input_arg)
    signature.output_arg.extend(like.signature.output_arg)
    signature.input_arg.add(name=Builder(function).names.take("case_index"), type="DT_INT32")
    for position, attrs in like.arg_attr.items():
        function.arg_attr[position].CopyFrom(attrs)
    if "_input_shapes" in like.attr:
        function.attr["_input_shapes"].CopyFrom(like.attr["_input_shapes"])
        function.attr["_input_shapes"].list.shape.add()
    return function, [ops.TensorRef(arg.name, arg.type) for arg in signature.input_arg]


def _finish(function: Message, results: list[ops.TensorRef]) -> str:
    for arg, result in zip(function.signature.output_arg, results, strict=True):
        function.ret[arg.name] = result.name
    # So that a branch's side effects happen even if nothing uses its results.
    last = function.node_def[-1].name
    function.signature.control_output.append(last)
    function.control_ret[last] = last
    return str(function.signature.name)
