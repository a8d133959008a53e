"""Which tensors a SavedModel's loader will look for in its checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfless.formats.checkpoint.object_graph import ObjectGraph
from tfless.graph.model import Model
from tfless.graph.nodes import Node
from tfless.graph.references import node_of, upstream, used_functions
from tfless.ops import TensorShape
from tfless.proto.schema import Message

_ANY_SHAPE = TensorShape(None)


class Expected(NamedTuple):
    """`key` is None when the checkpoint's object graph lacks the variable. A `dtype` of 0 is any."""

    name: str
    key: str | None
    dtype: int = 0
    shape: TensorShape = _ANY_SHAPE
    is_shape_checked: bool = True


def has_top_level_variables(model: Model) -> bool:
    """Whether a loader that imports the top level opens the checkpoint at all."""
    meta = model.meta_graph
    return bool(meta.saver_def.restore_op_name) or "variables" in meta.collection_def


def expected_by_top_level(model: Model) -> Iterator[Expected]:
    if not model.meta_graph.saver_def.restore_op_name:
        yield from _from_collection(model)
        return
    nodes = {node.name: node for node in model.meta_graph.graph_def.node}
    names = upstream(nodes, [model.meta_graph.saver_def.restore_op_name])
    reached = {name: node for name, node in nodes.items() if name in names}
    yield from _from_restore_ops(model, reached)
    for name in sorted(used_functions(reached.values(), model.functions)):
        yield from _from_restore_ops(model, {node.name: node for node in model.functions[name].node_def})


def expected_by_objects(model: Model, stored: ObjectGraph | None) -> Iterator[Expected]:
    """`stored` is the checkpoint's object graph."""
    objects = model.meta_graph.object_graph_def.nodes
    matches = _match_objects(objects, stored) if stored else {}
    for number, saved in enumerate(objects):
        if not saved.HasField("variable"):
            continue
        variable, match = saved.variable, matches.get(number)
        keys = {item.name: item.checkpoint_key for item in match.attributes} if match else {}
        key = keys.get("VARIABLE_VALUE") if stored else variable.name
        has_own_saver = keys or (match and match.registered_saver.name)  # It chooses the keys.
        if key or not has_own_saver:
            shape = TensorShape.from_proto(variable.shape)
            yield Expected(variable.name or key or f"#{number}", key, variable.dtype, shape)


def _match_objects(objects: Sequence[Message], stored: ObjectGraph) -> dict[int, Message]:
    """The checkpoint's object for each of the model's, found as the loader does: by following names."""
    matches = {0: 0} if objects and stored.nodes else {}
    queue = list(matches)

    def match(ours: int, theirs: int | None) -> None:
        if theirs is not None and ours not in matches and 0 <= ours < len(objects):
            matches[ours] = theirs
            queue.append(ours)

    for number in queue:
        for child in objects[number].children:
            match(child.node_id, stored.children[matches[number]].get(child.local_name))
    for number in queue.copy():
        slots = {
            (slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
            for slot in stored.nodes[matches[number]].slot_variables
        }
        for slot in objects[number].slot_variables:
            owner = matches.get(slot.original_variable_node_id)
            match(slot.slot_variable_node_id, slots.get((owner, slot.slot_name)))
    return {ours: stored.nodes[theirs] for ours, theirs in matches.items()}


def _from_restore_ops(model: Model, nodes: dict[str, Message]) -> Iterator[Expected]:
    """Read off the restore ops that the Saver runs: they name the keys, whatever the variables are called."""
    targets = {}  # The variable that each restored tensor goes into, and whether its shape must fit.
    for node in nodes.values():
        if node.op in ("Assign", "AssignVariableOp") and len(node.input) > 1:
            value = node.input[1]
            source = nodes.get(node_of(value))
            if source is not None and source.op == "Identity" and source.input:
                value = source.input[0]
            if variable := nodes.get(node_of(node.input[0])):
                validates = bool(Node(model, node, None).attrs.get("validate_shape"))
                targets[value if ":" in value else f"{value}:0"] = variable, validates
    for node in nodes.values():
        if node.op not in ("RestoreV2", "RestoreSlice", "Restore"):
            continue
        keys, slices = (_strings(model, nodes, node, position) for position in (1, 2))
        given = node.attr.get("dtypes") or node.attr.get("dt")
        types = (given.list.type or [given.type]) if given else []
        for index, (key, dtype) in enumerate(zip(keys, types, strict=False)):
            variable, validates = targets.get(f"{node.name}:{index}", (None, False))
            shape = variable.attr.get("shape") if variable else None
            # A slice is written as the whole shape and then the part of it: "4 2 0,2:-".
            if index < len(slices) and slices[index]:
                sizes = [
                    int(size) for size in slices[index].split()[:-1] if size.isdecimal() and len(size) < 20
                ]
                yield Expected(key, key, dtype, TensorShape(sizes))
            elif shape and shape.shape.dim:
                yield Expected(key, key, dtype, TensorShape.from_proto(shape.shape), validates)
            else:
                yield Expected(key, key, dtype)


def _from_collection(model: Model) -> Iterator[Expected]:
    """Without a Saver, as in a Hub module, each variable is stored under its own name."""
    nodes = {node.name: node for node in model.meta_graph.graph_def.node}
    for item in model.meta_graph.collection_def["variables"].bytes_list.value:
        variable = model.parse("VariableDef", item)
        name, whole = node_of(variable.variable_name), variable.save_slice_info_def.full_name
        attrs = nodes[name].attr if name in nodes else {}
        expected = Expected(whole or name, whole or name, attrs["dtype"].type if "dtype" in attrs else 0)
        has_shape = not whole and "shape" in attrs
        yield expected._replace(shape=TensorShape.from_proto(attrs["shape"].shape)) if has_shape else expected


def _strings(model: Model, nodes: dict[str, Message], node: Message, position: int) -> list[str]:
    """The strings of the constant that is one of a node's inputs; empty if it is anything else."""
    source = nodes.get(node_of(node.input[position])) if position < len(node.input) else None
    value = source.attr.get("value") if source and source.op == "Const" else None
    if value is None:
        return []
    tensor = model.file.outline.whole(value.tensor) if model.file.outline else value.tensor
    return [text.decode(errors="surrogateescape") for text in tensor.string_val]
