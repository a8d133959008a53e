"""An object graph for tensors that have a TF2 checkpoint's keys and have lost its graph, as in an export.

Without one, a TF2 restore sets nothing and raises nothing. A key spells the path by which TensorFlow found
its variable, so the paths make a tree that the program that saved them can walk again.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfless.errors import InvalidArgumentError
from tfless.formats.checkpoint.keys import (
    ATTRIBUTES,
    GRAPH_KEY,
    SLOT_MARK,
    VARIABLE_SUFFIX,
    VARIABLE_VALUE,
    steps_of,
)
from tfless.formats.checkpoint.object_graph import FLAT_LISTS, TRAINED
from tfless.proto.schema import message_class
from tfless.tensors.derived import borrowed
from tfless.tensors.file import TensorFile
from tfless.tensors.overlay import Overlay
from tfless.tensors.units import some
from tfless.tensors.views import ArrayFile

# A weight that is keyed by way of one of these also belongs to a layer, and its key does not say which.
_LISTS_OF_WEIGHTS = {*FLAT_LISTS, TRAINED, "_all_variables"}


def with_object_graph(file: TensorFile) -> TensorFile:
    """`file` itself, unless it has TF2 variables and no object graph."""
    if GRAPH_KEY in file:
        return file
    keys = [name for name in file.names if ATTRIBUTES in name]
    if not any(key.endswith(VARIABLE_SUFFIX) for key in keys):
        return file
    _require_whole_paths(file, keys)
    tree = _Tree()
    for key in keys:
        tree.add_variable(key)
    graph = ArrayFile({GRAPH_KEY: np.array(tree.graph.SerializeToString(), object)})
    return _WithGraph(file, {GRAPH_KEY: borrowed(graph, GRAPH_KEY)})


def _require_whole_paths(file: TensorFile, keys: Sequence[str]) -> None:
    if others := [key for key in keys if not key.endswith(VARIABLE_SUFFIX)]:
        doubt = f"which kind of object saved {some(others)}"
    elif listed := [key for key in keys if _LISTS_OF_WEIGHTS.intersection(key.split("/"))]:
        doubt = f"which layers own {some(listed)}"
    else:
        return
    raise InvalidArgumentError(
        "these are a TF2 checkpoint's keys without its object graph, which TensorFlow needs to restore them, "
        f"and the keys do not say {doubt}. Convert the original checkpoint instead, and give these tensors "
        f"to --values-from (replace=). Or, to read them only by name, add --rename {VARIABLE_SUFFIX} ''.",
        path=file.path or None,
    )


class _Tree:
    def __init__(self) -> None:
        self.graph = message_class("checkpoint", "TrackableObjectGraph")()
        self._children: dict[tuple[int, str], int] = {}  # By the parent's node and the name there.
        self._root = self._new_node()

    def add_variable(self, key: str) -> None:
        path, _, slot = key.removesuffix(VARIABLE_SUFFIX).partition(SLOT_MARK)
        node = self._node_at(steps_of(path))
        if slot_steps := steps_of(slot):
            *optimizer, name = slot_steps
            variable, node = node, self._new_node()
            self.graph.nodes[self._node_at(optimizer)].slot_variables.add(
                original_variable_node_id=variable, slot_name=name, slot_variable_node_id=node
            )
        self.graph.nodes[node].attributes.add(name=VARIABLE_VALUE, checkpoint_key=key)

    def _node_at(self, steps: Sequence[str]) -> int:
        node = self._root
        for step in steps:
            if (node, step) not in self._children:
                child = self._children[node, step] = self._new_node()
                self.graph.nodes[node].children.add(node_id=child, local_name=step)
            node = self._children[node, step]
        return node

    def _new_node(self) -> int:
        self.graph.nodes.add(has_checkpoint_values={"value": True})
        return len(self.graph.nodes) - 1


class _WithGraph(Overlay):
    def restore_notes(self) -> list[str]:
        notes = [*super().restore_notes(), "The source has no object graph, so one was made from its keys."]
        if plain := [name for name in self.source.names if ATTRIBUTES not in name]:
            notes.append(f"A TF2 restore ignores {some(plain)}. They can be read by key.")
        return notes
