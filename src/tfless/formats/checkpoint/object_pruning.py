"""The object graph of an edited checkpoint, and what a TF2 restore will make of the edit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from tfless.formats.checkpoint.keys import ATTRIBUTES, GRAPH_KEY
from tfless.formats.checkpoint.object_graph import ObjectGraph
from tfless.proto.schema import Message, parse
from tfless.tensors.file import Followup
from tfless.tensors.units import some


def follow_edit(
    data: bytes, stored: Sequence[str], kept: Mapping[str, str], altered: Collection[str]
) -> Followup:
    """For a checkpoint with this graph and these keys. The rest is as in `TensorFile.follow_edit`."""
    if all(kept.get(key) == key for key in stored):
        return Followup({GRAPH_KEY: data}, _restore_notes([], [], sorted(altered)))
    objects = ObjectGraph(data, stored)
    graph = parse("checkpoint", "TrackableObjectGraph", data)
    renamed: list[str] = []
    stranded: list[str] = []
    restored: set[str] = set()
    had_values, has_values = set(), set()
    is_changed = False
    for number, node in enumerate(graph.nodes):
        for position in reversed(range(len(node.attributes))):
            had_values.add(number)
            attribute = node.attributes[position]
            old, keys = attribute.checkpoint_key, objects.keys_of(attribute)
            new = _new_prefix(old, keys, kept)
            is_changed = is_changed or new != old
            if new is None:
                stranded += [kept[key] for key in keys if key in kept]
                del node.attributes[position]
                continue
            has_values.add(number)
            restored.update(keys)
            if new == old:
                continue
            attribute.checkpoint_key = new
            if new.rpartition(ATTRIBUTES)[1:] == old.rpartition(ATTRIBUTES)[1:]:
                renamed.append(new)
            else:
                stranded.append(new)
        if node.registered_saver.name:
            has_values.add(number)
    if is_changed:
        data = _without(graph, _ancestors(objects, had_values) - _ancestors(objects, has_values) - {0})
    notes = _restore_notes(renamed, stranded, sorted(restored & set(altered)))
    if objects.nodes and objects.children[0].get("save_counter") in had_values - has_values:
        notes.append(
            "Without save_counter, the assert methods of Checkpoint.restore fail; use Checkpoint.read, "
            "or keep it."
        )
    return Followup({GRAPH_KEY: data}, notes)


def _ancestors(objects: ObjectGraph, nodes: set[int]) -> set[int]:
    parents = defaultdict(list)
    for number, children in enumerate(objects.children):
        for child in children.values():
            parents[child].append(number)
    for slot in objects.slots:
        parents[slot.node].append(slot.optimizer)
    found, queue = set(nodes), list(nodes)
    while queue:
        fresh = set(parents[queue.pop()]) - found
        found |= fresh
        queue += fresh
    return found


def _new_prefix(old: str, keys: list[str], kept: Mapping[str, str]) -> str | None:
    """What an attribute's key becomes; None unless all its tensors remain, and are renamed alike."""
    if not keys or not all(key in kept and kept[key].endswith(key[len(old) :]) for key in keys):
        return None
    prefixes = {kept[key].removesuffix(key[len(old) :]) for key in keys}
    return prefixes.pop() if len(prefixes) == 1 else None


def _without(graph: Message, dead: set[int]) -> bytes:
    """Drop the nodes that no longer lead to a value. Left in, they would pass as restored."""
    for node in graph.nodes:
        dead |= {
            slot.slot_variable_node_id
            for slot in node.slot_variables
            if slot.original_variable_node_id in dead
        }
    living = [number for number in range(len(graph.nodes)) if number == 0 or number not in dead]
    numbers = {old: new for new, old in enumerate(living)}
    pruned = type(graph)()
    for old in numbers:
        source, node = graph.nodes[old], pruned.nodes.add()
        node.CopyFrom(source)
        del node.children[:], node.slot_variables[:]
        for child in source.children:
            if child.node_id in numbers:
                node.children.add(node_id=numbers[child.node_id], local_name=child.local_name)
        for slot in source.slot_variables:
            if slot.slot_variable_node_id in numbers and slot.original_variable_node_id in numbers:
                node.slot_variables.add(
                    original_variable_node_id=numbers[slot.original_variable_node_id],
                    slot_name=slot.slot_name,
                    slot_variable_node_id=numbers[slot.slot_variable_node_id],
                )
    return bytes(pruned.SerializeToString())


def _restore_notes(renamed: list[str], stranded: list[str], altered: list[str]) -> list[str]:
    notes = []
    if renamed or stranded:
        notes.append(
            "A TF2 restore matches by object path, not by key, so renaming does not change which variable "
            "gets a value."
        )
    if stranded:
        notes.append(
            f"A TF2 restore cannot use {some(stranded)}: it needs all of an object's tensors, with keys that "
            "keep their /.ATTRIBUTES/... ending."
        )
    if altered:
        notes.append(
            f"A TF2 restore casts and reshapes nothing: the model must have the new dtype and shape of "
            f"{some(altered)}."
        )
    return notes
