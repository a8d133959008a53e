"""The Keras 2 model in a TensorFlow checkpoint's object graph, with the classes that a SavedModel adds.

A functional or sequential model's children are `layer-0`, `layer-1`, ...; any other object's are its Python
attributes, in the order that they were set.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from tfless.errors import Error, ResourceExhaustedError
from tfless.formats.keras import classes
from tfless.formats.keras.config import described, number_members
from tfless.formats.keras.containers import parse_json
from tfless.formats.keras.model import Layers, Model, Node, require_depth
from tfless.formats.keras.placing import Held, add_held, judge_order
from tfless.formats.keras.saved_model import METRIC_MARK, MODEL_MARKS, Record, SavedModel, is_saved_model
from tfless.proto.schema import Message
from tfless.storage.location import Location
from tfless.tensors.checksums import require_damage
from tfless.tensors.file import Label, TensorFile
from tfless.tensors.pieces import Shape

# A layer that several models share is listed under each. This bounds the listings, for each object.
MAX_LAYER_SHARING = 16

_LAYER = re.compile(r"layer(?:_with_weights)?-(\d{1,9})")
# What saving adds to each layer: second ways to the same variables, and what is no weight.
_ADDED = frozenset(
    {"keras_api", "variables", "trainable_variables", "non_trainable_variables", "layers", "signatures"}
    | {
        "regularization_losses",
        "layer_regularization_losses",
        "metrics",
        "layer_metrics",
        "optimizer",
        "root",
    }
)
_TRANSIENT = ("states", "_random_generator", "_rng")
_KERAS_3_MARKS = ("_operations", "_inbound_nodes", "_functional", "_kernel")
_EXPORT_MARK = "_all_variables"  # What model.export() writes has flat lists of variables, and no layers.


class Graph(Protocol):
    """A checkpoint's object graph."""

    @property
    def children(self) -> Sequence[Mapping[str, int]]: ...

    @property
    def nodes(self) -> Sequence[Message]: ...


def layers_of(file: TensorFile, graph: Graph, folder: Location) -> Layers:
    """The layers in a checkpoint, whose files are in `folder`. Empty unless Keras 2 clearly saved it."""
    try:
        reader = _Reader(file, graph, SavedModel(folder))
        model = reader.read()
    except Error as error:
        raise error.about(path=file.path) from None
    return Layers.of(model, is_listed=reader.is_keras)


def relabel(labels: dict[str, Label], file: TensorFile, graph: Graph, folder: Location) -> dict[str, Label]:
    """Name a SavedModel's variables as those of the same model's other files are named."""
    if not graph.children or "layer-0" not in graph.children[0] or not is_saved_model(folder):
        return labels
    try:
        model = layers_of(file, graph, folder).model
    except Error as error:  # The checkpoint's own names will do.
        require_damage(error)
        return labels
    if model.root.kind:
        for key, label in model.labels().items():
            labels[key] = labels.get(key, label)._replace(variable=label.variable)
    return labels


class _Reader:
    def __init__(self, file: TensorFile, graph: Graph, saved: SavedModel) -> None:
        self._file = file
        self._children = graph.children
        self._graph = graph
        self._saved = saved
        self._records = saved.records
        self._visits_left = MAX_LAYER_SHARING * len(graph.children)
        self._transient: set[str] = set()
        self._scopes: dict[Node, str] = {}
        self._variables = {
            number: (attribute.checkpoint_key, attribute.full_name)
            for number, node in enumerate(graph.nodes)
            for attribute in node.attributes
            if attribute.name == "VARIABLE_VALUE" and attribute.checkpoint_key in file
        }
        self.is_keras = False

    def read(self) -> Model:
        top = self._top()
        if top is None:
            return Model(Node("", is_model=True, is_ordered=False), 2)
        self.is_keras = top in self._records or "layer-0" in self._children[top]
        root = self._layer(top, "model", (0,))
        root.is_model = True
        model = Model(root, 2, transient=self._transient)
        if top in self._records:
            entry = self._entry(self._records[top])
            optimizer = classes.as_mapping(
                classes.as_mapping(entry.get("training_config")).get("optimizer_config")
            )
            model.version = classes.as_text(entry.get("keras_version"))
            model.optimizer = classes.as_text(optimizer.get("class_name")).rpartition(">")[2]
        else:
            for layer in root.children:
                layer.step = None  # Even an attribute's name is no path, without the classes below it.
            judge_order(root, self._file, self._trained_keys())
        if top:  # A training loop keeps its step and its metrics beside the model.
            beside = [
                it for child in self._children[0].values() for it in (child, *self._children[child].values())
            ]
            self._leave_out(it for it in beside if it in self._variables and not self._shape(it))
        return model

    def _top(self) -> int | None:
        """The model's node: the root, or the one model in a tf.train.Checkpoint or a tf.Module."""
        if not self._children or any(mark in it for it in self._children for mark in _KERAS_3_MARKS):
            return None
        root = self._children[0]
        if _EXPORT_MARK in root:
            return None
        if 0 in self._records or "layer-0" in root or ("root" in root and "save_counter" not in root):
            return 0
        holders = {child for child in root.values() if child and self._holds_weights(child)}
        if len(holders) == 1 and ("save_counter" in root or "layer-0" in self._children[min(holders)]):
            return min(holders)
        return None if "save_counter" in root or self._records else 0

    def _holds_weights(self, start: int) -> bool:
        """Whether it is an object with weights below it, and no optimizer."""
        numbers, seen = [start], {0, start}
        for number in numbers:
            if self._weight_key(number) and number != start and self._shape(number):
                return True
            fresh = set(self._children[number].values()) - seen
            numbers += fresh
            seen |= fresh
        return False

    def _shape(self, number: int) -> Shape:
        return self._file.spec(self._variables[number][0]).shape

    def _weight_key(self, number: int) -> str | None:
        key = self._variables[number][0] if number in self._variables else None
        return key if key and self._file.roles.of(key) == "weight" else None

    def _layer(self, number: int, fallback: str, ancestors: tuple[int, ...]) -> Node:
        require_depth(len(ancestors))
        record = self._records.get(number)
        node = described(self._entry(record)) if record else Node(fallback)
        listed = self._listed(number)
        node.is_model = bool(listed) or (record is not None and record.identifier in MODEL_MARKS)
        ancestors = (*ancestors, number)
        for place, child in enumerate(listed):
            if child not in ancestors:
                node.children.append(self._layer(child, f"layer-{place}", ancestors))
        if node.kind == "Sequential":
            node.children = [child for child in node.children if child.kind != "InputLayer"]
        number_members(node.children, "layers")
        own: list[int] = []
        held = list(self._attributes(number, ancestors, own, {*listed, *ancestors}))
        self._add_weights(node, own)
        add_held(node, held, self._file)
        if record is None:
            self._name_from_variables(node, own)
        return node

    def _entry(self, record: Record) -> dict[str, Any]:
        entry = parse_json(record.metadata, "the metadata of a Keras layer")
        if record.identifier in MODEL_MARKS:  # Its layers have records of their own.
            entry["config"] = {"name": entry.get("name")}
        return entry

    def _listed(self, number: int) -> list[int]:
        self._visit(number)
        places = {
            int(match[1]): child
            for name, child in self._children[number].items()
            if name.startswith("layer-") and (match := _LAYER.fullmatch(name))
        }
        return [places[place] for place in sorted(places)]

    def _visit(self, number: int) -> None:
        self._visits_left -= 1 + len(self._children[number]) // MAX_LAYER_SHARING
        if self._visits_left < 0:
            raise ResourceExhaustedError(
                f"its layers are shared past the limit of {MAX_LAYER_SHARING} times each."
            )

    def _attributes(
        self, number: int, ancestors: tuple[int, ...], own: list[int], seen: set[int]
    ) -> Iterator[Held]:
        """The layers in an object's attributes. Its variables, in lists too, are added to `own`."""
        pending: list[tuple[str, str, int, tuple[int, ...]]] = [
            (name, name, child, ()) for name, child in reversed(list(self._children[number].items()))
        ]
        layers: dict[int, Node] = {}
        while pending:
            attribute, name, child, lists = pending.pop()
            if child in layers and attribute not in _ADDED:  # Such as in an attribute and in a list.
                yield Held(attribute, lists, layers[child])
            if child in seen or attribute in _ADDED:
                continue
            seen.add(child)
            members = self._children[child]
            if child in self._variables:
                if attribute in _TRANSIENT:
                    self._leave_out([child])
                elif self._weight_key(child):
                    own.append(child)
            elif self._is_metric(child):
                self._leave_out(members.values())
            elif child in self._records or (not self._records and members and "0" not in members):
                layers[child] = self._layer(child, name, ancestors)
                yield Held(attribute, lists, layers[child])
            else:
                self._visit(child)
                require_depth(len(lists))
                pending += [
                    (attribute, f"{name}/{step}", member, (*lists, child))
                    for step, member in reversed(list(members.items()))
                    if step not in _ADDED
                ]

    def _is_metric(self, number: int) -> bool:
        if number in self._records:
            return self._records[number].identifier == METRIC_MARK
        return self._children[number].keys() - _ADDED == {"total", "count"}

    def _leave_out(self, numbers: Iterable[int]) -> None:
        self._transient.update(self._variables[number][0] for number in numbers if number in self._variables)

    def _add_weights(self, node: Node, own: list[int]) -> None:
        names = [self._variables[number][1].rpartition("/")[2] for number in own]
        if node.kind.startswith("DepthwiseConv") or (not node.kind and "pointwise_kernel" not in names):
            names = ["kernel" if name == "depthwise_kernel" else name for name in names]
        if len(set(names) - {""}) < len(own):
            names = list(map(str, range(len(own))))
        numbers = dict(zip(names, own, strict=True))
        if node.kind in classes.SLOTS:
            expected = classes.expected_weights(node.kind, node.config)
            if set(expected) == set(names):
                names = expected
            elif names:
                node.doubt = f"has weights that Keras 3's {node.kind} does not"
        elif self._records:
            node.untrained = {name for name in names if not self._saved.is_trainable(numbers[name])}
            names.sort(key=node.untrained.__contains__)
        node.weights = {name: self._variables[numbers[name]][0] for name in names}

    def _name_from_variables(self, node: Node, own: list[int]) -> None:
        """A bare checkpoint has no layer names, but its variables are named after them."""
        scope = self._variables[own[0]][1].rpartition("/")[0] if own else ""
        inner = [child for child in node.children if child in self._scopes]
        if not scope and inner and not node.is_model:
            scope = self._scopes[inner[0]].rpartition("/")[0] or self._scopes[inner[0]]
        if scope:
            self._scopes[node] = scope
            node.name = scope.rpartition("/")[2]

    def _trained_keys(self) -> set[str]:
        """The weights that have a slot in the optimizer, by its list of them or by the slot's name."""
        roles = self._file.roles
        keys = {*roles.slots.values(), *roles.averages.values()}
        for node in self._graph.nodes:
            numbers = (slot.original_variable_node_id for slot in node.slot_variables)
            keys.update(self._variables[number][0] for number in numbers if number in self._variables)
        named = {
            name.split("/", 2)[-1] for key, name in self._variables.values() if roles.of(key) == "optimizer"
        }
        return keys | {
            key for key, name in self._variables.values() if name in named and roles.of(key) == "weight"
        }
