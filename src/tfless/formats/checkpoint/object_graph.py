"""The object graph of a TF2 checkpoint: readable names, Keras optimizers, and pruning after an edit.

Node 0 is the root. A node has named children, attributes that point at checkpoint keys, and, if it is an
optimizer, slot variables. TensorFlow restores by walking the children's names, never by key.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from tfless.errors import DataLossError
from tfless.proto.schema import Message, parse
from tfless.tensors.file import Followup, Label
from tfless.tensors.roles import SLOT_MARK, VARIABLE_SUFFIX, Roles
from tfless.tensors.units import some

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
MAX_PATH_LENGTH = 256  # A deeper object is labelled from its key.
MAX_SHARING = 16  # How many attributes may claim a tensor by a prefix of its key, on average.
_ATTRIBUTES = "/.ATTRIBUTES/"
_WEIGHTS = "_trainable_variables"
_AVERAGES = "_model_variables_moving_average"
# A node is a Keras optimizer if it has all the children of one of these.
_OPTIMIZER_MARKS = (
    {"_variables", "_iterations"},
    {"_variables", "iterations", _WEIGHTS},
    {_AVERAGES},  # All that is left after --drop-optimizer.
)
# Keras 2's older optimizers have ordinary names, as a user's own trainer may. So one must also have
# slots, or nothing but SGD's settings.
_OLDER_MARKS = {"iter", "learning_rate", "decay"}
_SGD_SETTINGS = {*_OLDER_MARKS, "momentum", "weight_decay", "loss_scale", "base_optimizer"}


class ObjectGraph:
    """`keys` are the checkpoint's tensor names, sorted."""

    def __init__(self, data: bytes, keys: Sequence[str]) -> None:
        self._data = data
        self._keys = keys
        self.nodes: Sequence[Message] = list(parse("checkpoint", "TrackableObjectGraph", data).nodes)
        self.children = [{child.local_name: child.node_id for child in node.children} for node in self.nodes]
        self._slots = [
            (slot.original_variable_node_id, number, slot.slot_name, slot.slot_variable_node_id)
            for number, node in enumerate(self.nodes)
            for slot in node.slot_variables
        ]
        linked = [child.node_id for node in self.nodes for child in node.children]
        linked += [number for variable, _, _, slot in self._slots for number in (variable, slot)]
        if linked and not 0 <= min(linked) <= max(linked) < len(self.nodes):
            raise DataLossError("the object graph points at a node that it does not have.")
        spare = MAX_SHARING * len(keys)
        for attribute in (attribute for node in self.nodes for attribute in node.attributes):
            if (spare := spare - len(self.keys_of(attribute)[1:])) < 0:
                raise DataLossError("the object graph gives the same tensors to very many objects.")

    def keys_of(self, attribute: Message) -> list[str]:
        """The tensors behind an attribute. A hash table's or iterator's key is only a prefix of theirs."""
        prefix = attribute.checkpoint_key
        first = last = bisect_left(self._keys, prefix)
        if first < len(self._keys) and self._keys[first] == prefix:
            return [prefix]
        while _ATTRIBUTES in prefix and last < len(self._keys) and self._keys[last].startswith(prefix):
            last += 1
        return list(self._keys[first:last])

    def _stored(self, node: int) -> list[str]:
        return [key for attribute in self.nodes[node].attributes for key in self.keys_of(attribute)]

    @cached_property
    def _optimizers(self) -> set[int]:
        return {
            number
            for number, children in enumerate(self.children)
            if any(marks <= children.keys() for marks in _OPTIMIZER_MARKS)
            or (
                children.keys() >= _OLDER_MARKS
                and (self.nodes[number].slot_variables or children.keys() <= _SGD_SETTINGS)
            )
        }

    def _walk(
        self, roots: Iterable[int], seen: set[int], closed: Collection[int]
    ) -> Iterator[tuple[int, str, int]]:
        """Breadth first: each newly reached node, as (parent, name, node). `closed` nodes are not entered."""
        queue = deque(roots)
        while queue:
            parent = queue.popleft()
            for name, child in self.children[parent].items() if parent not in closed else ():
                if child not in seen:
                    seen.add(child)
                    queue.append(child)
                    yield parent, name, child

    def labels(self) -> dict[str, Label]:
        """Paths avoid optimizers where they can, though Keras 3 keys its weights by way of them."""
        labels = {key: _label_from_key(key) for key in self._keys if _ATTRIBUTES in key}
        paths: dict[int, tuple[str, ...]] = {0: ()} if self.nodes else {}
        seen = set(paths)
        for closed in (self._optimizers, ()):
            for parent, name, child in self._walk(list(paths), seen, closed):
                if parent in paths and len(paths[parent]) < MAX_PATH_LENGTH:
                    paths[child] = (*paths[parent], name)
        for variable, optimizer, name, slot in self._slots:
            if len(paths.get(variable, ())) + len(paths.get(optimizer, ())) < MAX_PATH_LENGTH:
                paths.setdefault(slot, (*paths.get(variable, ()), *paths.get(optimizer, ()), name))
        for number, path in paths.items():
            for attribute in self.nodes[number].attributes:
                for key in self.keys_of(attribute):
                    last = () if key.endswith(VARIABLE_SUFFIX) else (key.rpartition(_ATTRIBUTES)[2],)
                    labels[key] = Label((*path, *last), attribute.full_name)
        return labels

    def refine_roles(self, roles: Roles) -> None:
        """Add the state of Keras optimizers, which keys alone do not tell from weights."""
        if not self.nodes:
            return
        optimizers = self._optimizers | {optimizer for _, optimizer, _, _ in self._slots}
        # What has a slot is trained, wherever it hangs.
        weights = {0} | {variable for variable, _, _, _ in self._slots} - {slot for *_, slot in self._slots}
        for optimizer in optimizers:
            weights.update(self._items(optimizer, _WEIGHTS).values())
        deque(self._walk([0], weights, optimizers), maxlen=0)
        for node in weights:
            for key in self._stored(node):
                if roles.of(key) == "optimizer":
                    del roles.others[key]
        for optimizer in self._optimizers:
            own = set(self.children[optimizer].values()) | set(self._items(optimizer, "_variables").values())
            for node in own - weights:
                roles.others.update(dict.fromkeys(self._stored(node), "optimizer"))
            for average, weight in self._averages(optimizer, weights):
                for key in self._stored(average):
                    roles.others[key] = "ema"
                    for weight_key in self._stored(weight) if weight is not None else ():
                        roles.averages[key] = weight_key

    def _items(self, node: int, name: str) -> dict[str, int]:
        container = self.children[node].get(name)
        return {} if container is None else self.children[container]

    def _averages(self, optimizer: int, weights: set[int]) -> Iterator[tuple[int, int | None]]:
        """Each moving average and its weight: by position in Keras 3, by variable name in Keras 2."""
        averages, trained = self._items(optimizer, _AVERAGES), self._items(optimizer, _WEIGHTS)
        named = defaultdict(list)
        for node in weights if averages and not trained else ():
            named["average/" + self._variable_name(node)].append(node)
        for position, average in averages.items():
            fitting = named.get(self._variable_name(average), [])
            if average not in weights:
                yield average, trained.get(position, fitting[0] if len(fitting) == 1 else None)

    def _variable_name(self, node: int) -> str:
        return "".join(attribute.full_name for attribute in self.nodes[node].attributes[:1])

    def follow_edit(self, kept: Mapping[str, str], altered: Collection[str]) -> Followup:
        """The graph for the remaining tensors, and what a TF2 restore will make of the edit."""
        graph = parse("checkpoint", "TrackableObjectGraph", self._data)
        renamed: list[str] = []
        stranded: list[str] = []
        restored, had, has = set(), set(), set()
        for number, node in enumerate(graph.nodes):
            for position in reversed(range(len(node.attributes))):
                had.add(number)
                attribute = node.attributes[position]
                old, keys = attribute.checkpoint_key, self.keys_of(attribute)
                new = _new_prefix(old, keys, kept)
                if new is None:
                    stranded += [kept[key] for key in keys if key in kept]
                    del node.attributes[position]
                    continue
                has.add(number)
                restored.update(keys)
                if new != old:
                    attribute.checkpoint_key = new
                    is_findable = new.rpartition(_ATTRIBUTES)[1:] == old.rpartition(_ATTRIBUTES)[1:]
                    (renamed if is_findable else stranded).append(new)
            if node.registered_saver.name:
                has.add(number)
        changed = renamed or stranded or graph != parse("checkpoint", "TrackableObjectGraph", self._data)
        data = _without(graph, self._ancestors(had) - self._ancestors(has) - {0}) if changed else self._data
        notes = _restore_notes(renamed, stranded, sorted(restored & set(altered)))
        if self.nodes and self.children[0].get("save_counter") in had - has:
            notes.append(
                "Without save_counter, the assert methods of Checkpoint.restore fail; use Checkpoint.read, "
                "or keep it."
            )
        return Followup({GRAPH_KEY: data}, notes)

    def _ancestors(self, nodes: set[int]) -> set[int]:
        parents = defaultdict(list)
        for number, children in enumerate(self.children):
            for child in children.values():
                parents[child].append(number)
        for _, optimizer, _, slot in self._slots:
            parents[slot].append(optimizer)
        found, queue = set(nodes), list(nodes)
        while queue:
            fresh = set(parents[queue.pop()]) - found
            found |= fresh
            queue += fresh
        return found


def _label_from_key(key: str) -> Label:
    path, _, attribute = key.replace(SLOT_MARK, "/").partition(_ATTRIBUTES)
    names = [".".join(run.replace(".S", "/") for run in name.split("..")) for name in path.split("/") if name]
    return Label((*names, *([] if key.endswith(VARIABLE_SUFFIX) else [attribute])))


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
    numbers = {
        old: new for new, old in enumerate(n for n in range(len(graph.nodes)) if n not in dead or not n)
    }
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
