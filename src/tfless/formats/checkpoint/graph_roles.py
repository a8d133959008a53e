"""Roles from the training graph that a TF1 Saver puts beside its checkpoint.

The graph says which key each variable is saved under, which variables an optimizer's ops update beside a
weight, and which are moved towards one. None of that depends on what the user named them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from tfless.errors import DataLossError
from tfless.formats.checkpoint.header import to_name
from tfless.proto.schema import Message, parse
from tfless.tensors.pieces import Spec
from tfless.tensors.roles import Roles

_VARIABLE_OPS = ("VariableV2", "Variable", "VarHandleOp")
_PASSING_OPS = ("Switch", "RefSwitch", "Enter", "RefEnter", "RefIdentity")
_READING_OPS = ("Identity", "ReadVariableOp", "Cast")
_SAVE_OPS = ("SaveV2", "SaveSlices")
_FIRST_SAVED_INPUT = 3  # After the prefix, the keys and the slices.
_APPLY_OP = re.compile(r"(?:Resource)?(?:Sparse)?Apply[A-Z]\w+")
# The scalars that a Keras optimizer keeps under its own name.
_SETTINGS = ("iter", "learning_rate", "decay", "beta_1", "beta_2", "momentum", "rho")
_LONGEST_READ = 16  # Ops between a variable and its use. It ends a cycle in a damaged graph.


def refine_from_graph(meta_graph: Message, specs: Mapping[str, Spec], roles: Roles) -> None:
    """Overrule the roles that names gave, wherever the graph knows better."""
    graph = _TrainingGraph(meta_graph)
    keys = {variable: key for variable, key in graph.saved() if key in specs}
    updates = list(graph.updates())
    averages = dict(graph.averages())
    slots = dict(graph.colocated())
    trained = {weight for weight, _ in updates} | set(slots.values())
    for weight, its_slots in updates:
        slots.update(dict.fromkeys(its_slots, weight))

    for variable, key in keys.items():
        if variable in trained or (variable in graph.trainable and key in roles.lookalikes):
            roles.forget(key)
    for slot, weight in slots.items():
        if slot in keys and slot not in trained and slot not in averages and roles.of(keys[slot]) != "ema":
            roles.add_slot(keys[slot], keys.get(weight))
    for average, weight in averages.items():
        if average not in keys or weight not in keys or average in trained:
            continue
        if keys[weight] == average or keys[average] == weight:
            # A swapping saver has put the average under the weight's key, and the raw value under its own.
            roles.forget(keys[average])
            roles.add_slot(keys[weight], keys[average])
        elif specs[keys[average]].shape == specs[keys[weight]].shape:
            roles.add_average(keys[average], keys[weight])
    for scope in graph.keras_optimizers():
        for setting in _SETTINGS:
            if f"{scope}/{setting}" in keys:
                roles.add_slot(keys[f"{scope}/{setting}"], None)


class _TrainingGraph:
    """Variables go by their nodes' names here. Each part of a partitioned one is a node."""

    def __init__(self, meta_graph: Message) -> None:
        self._meta_graph = meta_graph
        self._nodes: dict[str, Message] = {}
        self._variables: list[Message] = []
        self._applies: list[Message] = []
        self._subtractions: list[Message] = []
        for node in meta_graph.graph_def.node:
            self._nodes[node.name] = node
            op = node.op
            if op in _VARIABLE_OPS:
                self._variables.append(node)
            elif op in ("AssignSub", "AssignSubVariableOp"):
                self._subtractions.append(node)
            elif "Apply" in op and _APPLY_OP.fullmatch(op) and node.input:
                self._applies.append(node)
        self.trainable = self._collection("trainable_variables")

    def saved(self) -> Iterator[tuple[str, str]]:
        """Each variable and its key. A graph may have several savers; this is the one that wrote it."""
        pending = [self._meta_graph.saver_def.save_tensor_name]
        seen = set()
        has_saver = False
        while pending:
            node = self._node(pending.pop())
            if node is None or node.name in seen:
                continue
            seen.add(node.name)
            if node.op not in _SAVE_OPS:
                pending += node.input
            elif len(node.input) > _FIRST_SAVED_INPUT and (names := self._node(node.input[1])):
                has_saver = True
                keys = names.attr["value"].tensor.string_val
                for key, value in zip(keys, node.input[_FIRST_SAVED_INPUT:], strict=False):
                    if variable := self._value_of(value):
                        yield variable, to_name(key)
        if not has_saver:
            yield from ((node.name, node.name) for node in self._variables)

    def updates(self) -> Iterator[tuple[str, list[str]]]:
        """Each weight that an optimizer's op updates, and the other variables that the op writes."""
        for node in self._applies:
            weight, *others = map(self._handle_of, node.input)
            if weight:
                yield weight, [slot for slot in others if slot and slot not in self.trainable]

    def colocated(self) -> Iterator[tuple[str, str]]:
        """Each slot and its weight, by the marks that TensorFlow's slot creator leaves.

        Sparse updates are built from plain ops, so these slots may have no apply op.
        """
        for node in self._variables:
            if node.name in self.trainable or "_class" not in node.attr:
                continue
            for location in node.attr["_class"].list.s:
                weight = to_name(location).removeprefix("loc:@")
                is_named_after = f"/{node.name.rpartition('/')[0]}".endswith(f"/{weight}")
                if weight in self.trainable and is_named_after:
                    yield node.name, weight

    def averages(self) -> Iterator[tuple[str, str]]:
        """Each average and its weight, from the update `average -= (average - weight) * rate`."""
        for node in self._subtractions:
            if len(node.input) < 2:
                continue
            average, step = self._handle_of(node.input[0]), self._source(node.input[1], _PASSING_OPS)
            if not average or average in self.trainable or step is None or step.op != "Mul":
                continue
            for factor in step.input[:2]:
                gap = self._source(factor, _PASSING_OPS)
                if gap is None or gap.op != "Sub" or len(gap.input) < 2:
                    continue
                weight = self._value_of(gap.input[1])
                if weight and weight != average and self._value_of(gap.input[0]) == average:
                    yield average, weight

    def keras_optimizers(self) -> set[str]:
        """The scopes of the learning rates that apply ops read, where a step count is kept too."""
        scopes = set()
        for node in self._applies:
            for variable in map(self._value_of, node.input[1:]):
                if variable and variable.endswith("/learning_rate") and variable not in self.trainable:
                    scopes.add(variable.removesuffix("/learning_rate"))
        return {scope for scope in scopes if f"{scope}/iter" in self._nodes}

    def _collection(self, name: str) -> set[str]:
        variables = set()
        for item in self._meta_graph.collection_def[name].bytes_list.value:
            with suppress(DataLossError):
                variables.add(parse("graph", "VariableDef", item).variable_name.partition(":")[0])
        return variables

    def _node(self, reference: str) -> Message | None:
        return self._nodes.get(reference.removeprefix("^").partition(":")[0])

    def _source(self, reference: str, through: tuple[str, ...]) -> Message | None:
        node = self._node(reference)
        for _ in range(_LONGEST_READ):
            if node is None or node.op not in through or not node.input:
                break
            node = self._node(node.input[0])
        return node

    def _variable(self, reference: str, through: tuple[str, ...]) -> str | None:
        node = None if reference.startswith("^") else self._source(reference, through)
        return node.name if node is not None and node.op in _VARIABLE_OPS else None

    def _handle_of(self, reference: str) -> str | None:
        """The variable that an input can write to."""
        return self._variable(reference, _PASSING_OPS)

    def _value_of(self, reference: str) -> str | None:
        """The variable that an input is the value of."""
        return self._variable(reference, _PASSING_OPS + _READING_OPS)
