"""Keras 3's recurrent layers draw a dropout mask at every call, and in inference throw it away.

That advances a seed, which is a write to a variable. Where no result can depend on the seed, the write goes.
"""

from __future__ import annotations

from tfless.graph.model import Model
from tfless.graph.references import data_inputs, node_of
from tfless.graph.rewrite.body import Body, make_node
from tfless.graph.rewrite.handles import handle_of
from tfless.graph.rewrite.restored import source_of
from tfless.graph.rewrite.setup import has_effect
from tfless.proto.schema import Message


def drop_unused_seed_updates(model: Model, body: Body, roots: list[str]) -> None:
    updates = {}
    for node in body.nodes.values():
        if node.op == "AssignVariableOp" and node.input:
            variable, _ = source_of(body, node.input[0])
            if variable is not None and _is_seed(variable):
                updates[node.name] = variable.name
    if not updates:
        return
    # The nodes whose values reach an output, or anything else that can be noticed.
    pending = list(map(node_of, roots))
    for name, node in body.nodes.items():
        if (
            name not in updates
            and node.op not in ("VarHandleOp", "ReadVariableOp")
            and has_effect(model, node)
        ):
            pending.append(name)
    noticed = set()
    while pending:
        name = pending.pop()
        if name not in noticed and name in body.nodes:
            noticed.add(name)
            pending += map(node_of, data_inputs(body.nodes[name]))
    # One seed may be set from another, so either all go or none.
    if noticed.isdisjoint(updates.values()):
        for name in updates:
            body.replace(make_node(name, [], "NoOp"))


def _is_seed(variable: Message) -> bool:
    """A pair of integers. Its name depends on the release of Keras."""
    if variable.op != "VarHandleOp" or not handle_of(variable).dtype.is_integer:
        return False
    return [dim.size for dim in variable.attr["shape"].shape.dim] == [2]
