"""The object graph of a TF2 checkpoint: its nodes, and the readable names that they give its tensors.

Node 0 is the root. A node has named children, attributes that point at checkpoint keys, and, if it is an
optimizer, slot variables. TensorFlow restores by walking the children's names, never by key.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from tfless.errors import DataLossError
from tfless.formats.checkpoint.keys import ATTRIBUTES, VARIABLE_SUFFIX, label_from_key
from tfless.proto.schema import Message, parse
from tfless.tensors.file import Label

MAX_PATH_LENGTH = 256  # A deeper object is labelled from its key.
MAX_SHARING = 16  # How many attributes may claim a tensor by a prefix of its key, on average.
# A Keras optimizer's lists of the weights that it trains, and of their moving averages.
TRAINED = "_trainable_variables"
AVERAGES = "_model_variables_moving_average"
# A node is a Keras optimizer if it has all the children of one of these.
_OPTIMIZER_MARKS = (
    {"_variables", "_iterations"},
    {"_variables", "iterations", TRAINED},
    {AVERAGES},  # All that is left after --drop-optimizer.
)
# Keras 2's older optimizers have ordinary names, as a user's own trainer may. So one must also have
# slots, or nothing but SGD's settings.
_OLDER_MARKS = {"iter", "learning_rate", "decay"}
_SGD_SETTINGS = {*_OLDER_MARKS, "momentum", "weight_decay", "loss_scale", "base_optimizer"}
# Keras lists every variable in these too, under numbers that say nothing.
_FLAT_LISTS = ("variables", "trainable_variables", "non_trainable_variables")


class Slot(NamedTuple):
    """All but `name` are nodes."""

    variable: int
    optimizer: int
    name: str
    node: int


class Variable(NamedTuple):
    key: str
    name: str


class ObjectGraph:
    """`keys` are the checkpoint's tensor names, sorted."""

    def __init__(self, data: bytes, keys: Sequence[str]) -> None:
        self.data = data
        self.keys = keys
        self.nodes: Sequence[Message] = list(parse("checkpoint", "TrackableObjectGraph", data).nodes)
        self.children = [{child.local_name: child.node_id for child in node.children} for node in self.nodes]
        self.slots = [
            Slot(slot.original_variable_node_id, number, slot.slot_name, slot.slot_variable_node_id)
            for number, node in enumerate(self.nodes)
            for slot in node.slot_variables
        ]
        linked = [child.node_id for node in self.nodes for child in node.children]
        linked += [number for slot in self.slots for number in (slot.variable, slot.node)]
        if linked and not 0 <= min(linked) <= max(linked) < len(self.nodes):
            raise DataLossError("the object graph points at a node that it does not have.")
        spare = MAX_SHARING * len(keys)
        whole_keys = set(keys)
        for node in self.nodes:
            for attribute in node.attributes:
                if attribute.checkpoint_key not in whole_keys:
                    spare -= len(self.keys_of(attribute)[1:])
                if spare < 0:
                    raise DataLossError("the object graph gives the same tensors to very many objects.")

    @property
    def is_keras_2_model(self) -> bool:
        """Whether the root is a functional or sequential one."""
        return bool(self.children) and "layer-0" in self.children[0]

    def keys_of(self, attribute: Message) -> list[str]:
        """The tensors behind an attribute. A hash table's or iterator's key is only a prefix of theirs."""
        prefix = attribute.checkpoint_key
        first = last = bisect_left(self.keys, prefix)
        if first < len(self.keys) and self.keys[first] == prefix:
            return [prefix]
        while ATTRIBUTES in prefix and last < len(self.keys) and self.keys[last].startswith(prefix):
            last += 1
        return list(self.keys[first:last])

    def variables(self) -> dict[int, Variable]:
        """The nodes that are variables."""
        return {
            number: Variable(attribute.checkpoint_key, attribute.full_name)
            for number, node in enumerate(self.nodes)
            for attribute in node.attributes
            if attribute.name == "VARIABLE_VALUE"
        }

    def items(self, node: int, name: str) -> dict[str, int]:
        """What is in a node's list or dict of that name."""
        container = self.children[node].get(name)
        return {} if container is None else self.children[container]

    @cached_property
    def optimizers(self) -> set[int]:
        """The nodes that are Keras optimizers."""
        return set(filter(self._is_optimizer, range(len(self.nodes))))

    def _is_optimizer(self, node: int) -> bool:
        names = self.children[node].keys()
        if not names:
            return False
        if any(marks <= names for marks in _OPTIMIZER_MARKS):
            return True
        return names >= _OLDER_MARKS and (bool(self.nodes[node].slot_variables) or names <= _SGD_SETTINGS)

    def reachable(self, roots: Collection[int], closed: Collection[int]) -> set[int]:
        """The roots and their descendants. `closed` nodes are reached but not entered."""
        return {*roots, *self._routes(roots, closed)}

    def _routes(self, roots: Iterable[int], closed: Collection[int]) -> dict[int, tuple[int, str]]:
        """Breadth first: each descendant's parent, and its name there."""
        queue = deque(roots)
        seen = set(queue)
        routes = {}
        while queue:
            parent = queue.popleft()
            if parent in closed:
                continue
            for name, child in self.children[parent].items():
                if child not in seen:
                    seen.add(child)
                    queue.append(child)
                    routes[child] = parent, name
        return routes

    @cached_property
    def paths(self) -> dict[int, tuple[str, ...]]:
        """Paths avoid optimizers and flat lists where they can, though Keras keys weights by way of both."""
        paths: dict[int, tuple[str, ...]] = {0: ()} if self.nodes else {}
        lists = {own[name] for own in self.children for name in _FLAT_LISTS if name in own}
        for closed in (self.optimizers | lists, self.optimizers, ()):
            for child, (parent, name) in self._routes(paths, closed).items():
                if parent in paths and len(paths[parent]) < MAX_PATH_LENGTH:
                    paths[child] = (*paths[parent], name)
        for slot in self.slots:
            variable, optimizer = paths.get(slot.variable, ()), paths.get(slot.optimizer, ())
            if len(variable) + len(optimizer) < MAX_PATH_LENGTH:
                paths.setdefault(slot.node, (*variable, *optimizer, slot.name))
        return paths

    def labels(self) -> dict[str, Label]:
        labels = {}
        for number, path in self.paths.items():
            for attribute in self.nodes[number].attributes:
                for key in self.keys_of(attribute):
                    last = () if key.endswith(VARIABLE_SUFFIX) else (key.rpartition(ATTRIBUTES)[2],)
                    labels[key] = Label((*path, *last), attribute.full_name)
        for key in self.keys:
            if key not in labels and ATTRIBUTES in key:
                labels[key] = label_from_key(key)
        return dict(sorted(labels.items()))
