"""A frozen graph for readers that know only the ops that compute, such as OpenCV."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cache

from tfless import ops
from tfless.graph.model import Model
from tfless.graph.references import control_inputs, data_inputs, node_of, set_inputs, tensor_name
from tfless.graph.rewrite.body import FLOW_OPS, Body, constant
from tfless.graph.rewrite.setup import has_effect
from tfless.proto.deferred import DeferredTensors
from tfless.proto.schema import Message
from tfless.proto.tensor import dtype_and_shape, from_array, to_array

_MOST_FOLDED_VALUES = 1 << 16


def make_plain(model: Model, body: Body, kept: Collection[str], deferred: DeferredTensors | None) -> None:
    """Take out identities, except the nodes in `kept`, and control inputs that change nothing.

    Waiting matters for a node that checks or changes something, or is in a TF1 loop or branch, and for
    any node that comes after one of those.
    """
    ordered = body.in_order()
    has_flow = body.has_flow()
    matters: set[str] = set()
    bypassed: dict[str, str] = {}
    for node in ordered:
        inputs = data_inputs(node)
        controls = [name for name in control_inputs(node) if node_of(name) in matters]
        comes_after = not matters.isdisjoint(map(node_of, node.input))
        if comes_after or node.op in FLOW_OPS or has_effect(model, node):
            matters.add(node.name)
        inputs = [bypassed.get(name.removesuffix(":0"), name) for name in inputs]
        set_inputs(node, inputs + controls)
        # An IdentityN passes nothing on until all of its inputs are there, which a branch may rely on.
        is_identity = node.op == "Identity" or (node.op == "IdentityN" and not has_flow)
        if is_identity and not controls and node.name not in kept:
            for index, source in enumerate(inputs):
                bypassed[tensor_name(node.name, index)] = source
        _write_defaults(node)
        if node.op in ("Reshape", "Squeeze") and not controls:
            _fold(body, node, deferred)


def _fold(body: Body, node: Message, deferred: DeferredTensors | None) -> None:
    """Make a constant of a reshaped one. Keras 3 gives a convolution its bias that way."""
    tensors = []
    for name in node.input:
        source = body.nodes[node_of(name)]
        if source.op != "Const" or source.input or "value" not in source.attr:
            return
        tensors.append(source.attr["value"].tensor)
    if not tensors or any(math.prod(dtype_and_shape(it)[1]) > _MOST_FOLDED_VALUES for it in tensors):
        return
    values, *others = (to_array(deferred.whole(it) if deferred else it) for it in tensors)
    try:
        if node.op == "Reshape":
            (shape,) = others
            values = values.reshape(shape.tolist())
        else:
            values = values.squeeze(tuple(node.attr["squeeze_dims"].list.i) or None)
    except (ValueError, TypeError, OverflowError):  # It fails when it is run, as it did before.
        return
    node.CopyFrom(constant(node.name, from_array(values, tensors[0].dtype)))


def _write_defaults(node: Message) -> None:
    """Such a reader has no op definitions, and guesses at an attribute that is left out."""
    for attr in _first_attrs(node.op):
        if attr.HasField("default_value") and attr.name not in node.attr:
            node.attr[attr.name].CopyFrom(attr.default_value)


@cache
def _first_attrs(op: str) -> list[Message]:
    """Those that the op has always had, so that writing them shuts no release out."""
    releases = ops.releases_with(op)
    return list(ops.registry(releases[0])[op].attr) if releases else []
