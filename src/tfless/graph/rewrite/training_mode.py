"""Finding what only training should run, among the nodes that are about to be frozen.

The graph beside a checkpoint is the one that trained it. Unless it has a switch, as an Estimator's has not,
its dropout always drops and its batch norms use each batch's own statistics. Frozen, it runs without
complaint, and does not give the model's predictions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Set

from tfless.errors import InvalidArgumentError
from tfless.graph.references import data_inputs, node_of, output_index
from tfless.graph.release.kernels import BATCH_NORMS
from tfless.graph.rewrite.body import Body
from tfless.graph.rewrite.scalars import scalar_of
from tfless.proto.schema import Message

_SWITCHES = ("Switch", "RefSwitch")
_CONDITION = 1  # Its place among a Switch's inputs.
_MEAN = 3  # Its place among a fused batch norm's.
_PASS_ON = ("Identity", "Cast", "Squeeze", "Enter")
# TensorFlow draws dropout's mask as `random >= rate`, and before 1.14 as `floor(keep_prob + random)`.
_MASKS = ("GreaterEqual", "Floor")
_ARITHMETIC = ("Add", "AddV2", "Sub", "Mul")
_MOST_MASK_NODES = 32  # A real mask is made from about ten.
_BATCH_STATISTICS = "the batch norm {!r} uses each batch's statistics"


def require_inference(body: Body, variables: Set[str], all_nodes: Set[str]) -> None:
    """`body` is whole, with constants in place of `variables`. `all_nodes` are the source's names."""
    suspects = {}
    for name, node in body.nodes.items():
        if _is_fixed_mask(body, node):
            suspects[name] = f"the dropout {name!r} is always on"
        elif _is_training_norm(body, node, variables):
            suspects[name] = _BATCH_STATISTICS.format(name)
    optional = _optional_nodes(body) if suspects else set()
    faults = [fault for name, fault in suspects.items() if name not in optional]
    faults += map(_BATCH_STATISTICS.format, _norms_without_mean(variables, all_nodes))
    if not faults:
        return
    others = f", and there are {len(faults) - 1:,} more like it" if len(faults) > 1 else ""
    advice = (
        "Build the graph for inference, save it (an Estimator has export_saved_model), and freeze that, with "
        "this checkpoint as --checkpoint."
    )
    if flags := _saved_flags(body, variables):
        advice = (
            f"The variable {flags[0]!r} was saved as True. If that turns training on, pass "
            f"checkpoint=tfless.edit(PATH, replace={{{flags[0]!r}: False}}) to tfless.graph.freeze."
        )
    raise InvalidArgumentError(
        f"the graph is in training mode, so its outputs are not the model's predictions: "
        f"{faults[0]}{others}. {advice} If the model is meant to run this way, give --as-trained (in Python, "
        "as_trained=True)."
    )


def _norms_without_mean(variables: Set[str], all_nodes: Set[str]) -> Iterator[str]:
    """The scopes whose scale or offset the outputs use, though they do not use the moving mean."""
    scopes = {name.rpartition("/")[0] for name in variables if name.endswith(("/gamma", "/beta"))}
    for scope in sorted(scopes):
        mean = f"{scope}/moving_mean"
        if mean in all_nodes and mean not in variables:
            yield scope


def _is_training_norm(body: Body, node: Message, variables: Set[str]) -> bool:
    """From 2.2 on, the fused op takes the moving mean in training too. For a layer norm it takes none."""
    if node.op not in BATCH_NORMS or ("is_training" in node.attr and not node.attr["is_training"].b):
        return False
    mean = _origin(body, node, _MEAN)
    return mean is not None and mean.name in variables


def _is_fixed_mask(body: Body, node: Message) -> bool:
    """Whether it is a dropout mask whose rate no input can change."""
    if node.op not in _MASKS:
        return False
    seen: set[str] = set()
    is_random = False
    pending = data_inputs(node)
    while pending:
        source = body.nodes[node_of(pending.pop())]
        if source.name in seen:
            continue
        seen.add(source.name)
        if len(seen) > _MOST_MASK_NODES:
            return False
        if source.op == "RandomUniform":
            is_random = True
        elif source.op in _PASS_ON or source.op in _ARITHMETIC:
            pending += data_inputs(source)
        elif source.op != "Const":
            return False
    return is_random


def _optional_nodes(body: Body) -> set[str]:
    """The nodes in the branches of TF1 conditions, but for a branch that is always taken."""
    users = defaultdict(list)
    pending = []
    for node in body.nodes.values():
        for reference in node.input:
            source = body.nodes[node_of(reference)]
            users[source.name].append(node)
            if source.op in _SWITCHES and not _is_always_taken(body, source, output_index(reference)):
                pending.append(node)
    optional = set()
    while pending:
        node = pending.pop()
        if node.name not in optional and not _joins_branches(body, node):
            optional.add(node.name)
            pending += users[node.name]
    return optional


def _is_always_taken(body: Body, switch: Message, branch: int) -> bool:
    condition = _origin(body, switch, _CONDITION)
    return condition is not None and (condition.op == "LoopCond" or _truth(condition) == bool(branch))


def _joins_branches(body: Body, node: Message) -> bool:
    """The other kind of Merge is the head of a loop."""
    is_merge = node.op in ("Merge", "RefMerge")
    return is_merge and not any(body.nodes[node_of(name)].op.endswith("Enter") for name in node.input)


def _saved_flags(body: Body, variables: Set[str]) -> list[str]:
    """The variables that choose a branch and are True, such as TFLearn's `is_training`."""
    conditions = [_origin(body, node, _CONDITION) for node in body.nodes.values() if node.op in _SWITCHES]
    return [each.name for each in conditions if each is not None and _truth(each) and each.name in variables]


def _origin(body: Body, user: Message, position: int) -> Message | None:
    """The node that makes one of another's inputs. None if the graph is damaged."""
    inputs = data_inputs(user)[position:]
    for _ in body.nodes:
        if not inputs:
            break
        node = body.nodes[node_of(inputs[0])]
        if node.op not in _PASS_ON:
            return node
        inputs = data_inputs(node)
    return None


def _truth(node: Message) -> bool | None:
    value = scalar_of(node)
    return None if value is None else bool(value)
