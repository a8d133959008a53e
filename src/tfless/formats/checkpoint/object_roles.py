"""Roles from a TF2 checkpoint's object graph. Keras's keys do not tell an optimizer's state from weights."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tfless.formats.checkpoint.keys import variable_key
from tfless.formats.checkpoint.name_roles import Variables, is_average_name, is_average_slot, is_seed_name
from tfless.formats.checkpoint.object_graph import AVERAGES, TRAINED, ObjectGraph
from tfless.tensors.pieces import Shape, Spec
from tfless.tensors.roles import Roles

_KERAS_2_AVERAGE = "/average/"  # Its variable name is [SCOPE/]average/WEIGHT.
_CONFUSION_COUNTS = {"true_positives", "true_negatives", "false_positives", "false_negatives"}


class _Namesake(NamedTuple):
    """The weight that a copy is named after. Several weights may fit."""

    name: str
    shape: Shape


def refine_from_objects(graph: ObjectGraph, specs: Mapping[str, Spec], roles: Roles) -> None:
    """Overrule the roles that keys gave, wherever the object graph knows better."""
    if graph.nodes:
        _Classifier(graph, specs, roles).run()


class _Classifier:
    def __init__(self, graph: ObjectGraph, specs: Mapping[str, Spec], roles: Roles) -> None:
        self._graph = graph
        self._specs = specs
        self._roles = roles
        self._variables = {node: found for node, found in graph.variables().items() if found.key in specs}
        self._optimizers = graph.optimizers | {slot.optimizer for slot in graph.slots}
        # What has a slot is trained, wherever it hangs.
        self._trained = {slot.variable for slot in graph.slots} - {slot.node for slot in graph.slots}
        for listed in {graph.children[optimizer].get(TRAINED) for optimizer in self._optimizers}:
            if listed is not None:
                self._trained.update(graph.children[listed].values())
        self._outside = self._trained | graph.reachable([0], closed=self._optimizers)

    def run(self) -> None:
        for node in self._outside & self._variables.keys():
            variable = self._variables[node]
            is_setting = variable.key not in self._roles.slots and self._is_loss_scale(node)
            if self._roles.of(variable.key) == "optimizer" and not is_setting:
                self._roles.forget(variable.key)
            if is_seed_name(variable.name.rpartition("/")[2]) and self._specs[variable.key].dtype.is_integer:
                self._roles.add_seed(variable.key)
        self._add_slots()
        self._add_metrics()
        entered: set[int] = set()
        for optimizer in sorted(self._graph.optimizers):
            self._add_keras_optimizer(optimizer, entered)
        self._add_named_copies()
        self._add_orders()
        self._add_expected_keys()

    def _key(self, node: int | None) -> str | None:
        return self._variables[node].key if node in self._variables else None

    def _shape(self, node: int) -> Shape:
        return self._specs[self._variables[node].key].shape

    def _is_loss_scale(self, node: int) -> bool:
        return self._variables[node].name.rpartition("/")[2] in ("current_loss_scale", "good_steps")

    def _add_slots(self) -> None:
        for slot in self._graph.slots:
            key = self._key(slot.node)
            if key is None or slot.node in self._outside:
                continue
            if is_average_slot(slot.name):
                self._roles.add_average(key, self._key(slot.variable))
            else:
                self._roles.add_slot(key, self._key(slot.variable))

    def _add_metrics(self) -> None:
        children = self._graph.children
        lists: set[int] = set()
        metrics: set[int] = set()
        for node, own in enumerate(children):
            if "keras_api" in own and "metrics" in own:
                lists.add(own["metrics"])
            elif own.keys() >= {"keras_api", "total", "count"} and "trainable_variables" not in own:
                metrics.add(node)  # A Mean in a Keras 2 SavedModel. A layer would list what it trains.
            elif len(own) > 1 and own.keys() <= _CONFUSION_COUNTS:
                metrics.add(node)  # Precision, AUC and their kin in Keras 2, wherever they hang.
            elif "train_function" in own:  # A compiled Keras 2 model, which may have a Mean of its own.
                metrics.update(
                    child for child in own.values() if children[child].keys() == {"total", "count"}
                )
            elif own.keys() >= {"_variables", "_metrics"} and "_inbound_nodes" not in own:
                metrics.add(node)  # Keras 3.
        for node in lists:
            metrics.update(children[node].values())
        for node, own in enumerate(children):
            # So a Mean is saved, but so is a running mean of the user's that inference needs.
            if own.keys() == {"total", "count"} and node not in metrics:
                self._roles.possible_metrics.update(filter(None, map(self._key, own.values())))
        for metric in metrics:
            for node in children[metric].values():
                if node not in self._trained and (key := self._key(node)):
                    self._roles.add_metric(key)

    def _add_keras_optimizer(self, optimizer: int, entered: set[int]) -> None:
        graph = self._graph
        trained = graph.items(optimizer, TRAINED)
        slot_lists = []
        for name, child in graph.children[optimizer].items():
            if child in self._outside or child in entered or child in self._optimizers:
                continue
            entered.add(child)
            items = {at: node for at, node in graph.children[child].items() if self._is_state(node)}
            if name == AVERAGES:
                self._add_keras_averages(optimizer, items, trained)
            elif name in ("_variables", "loss_scale") or child in self._variables:
                for node in filter(self._is_state, (child, *items.values())):
                    self._roles.others.setdefault(self._variables[node].key, "optimizer")
            else:
                slot_lists.append(items)
        # These only say whose each slot is: one may be a user's own attribute, with weights in it.
        for items in slot_lists:
            has_slots = any(
                self._roles.of(self._variables[node].key) == "optimizer" for node in items.values()
            )
            for position, node in items.items():
                key = self._variables[node].key
                if has_slots and self._roles.of(key) == "weight" and not self._shape(node):
                    self._roles.add_slot(key, None)  # Adafactor's stand-in for a slot that it does not need.
                elif self._roles.of(key) == "optimizer":
                    weight = trained.get(position) if trained else self._only_namesake(node)
                    self._roles.add_slot(key, self._key(weight))

    def _is_state(self, node: int) -> bool:
        return node in self._variables and node not in self._outside

    def _only_namesake(self, slot: int) -> int | None:
        name = self._weight_names.ending(self._variables[slot].name.partition("/")[2])
        fitting = self._weights.get(_Namesake(name or "", self._shape(slot)), [])
        return fitting[0] if len(fitting) == 1 else None

    def _add_keras_averages(self, optimizer: int, averages: dict[str, int], trained: dict[str, int]) -> None:
        """Keras 3 lists the weights beside their averages. Keras 2 only names the averages after them."""
        groups: dict[_Namesake, list[int]] = defaultdict(list)
        for position, node in averages.items():
            weight = trained.get(position)
            fits = weight in self._variables and self._shape(weight) == self._shape(node)
            self._roles.add_average(self._variables[node].key, self._key(weight) if fits else None)
            if not trained:
                name = ("/" + self._variables[node].name).partition(_KERAS_2_AVERAGE)[2]
                groups[_Namesake(name, self._shape(node))].append(node)
        if groups:
            self._roles.series.append([self._variables[node].key for node in averages.values()])
        for namesake, nodes in groups.items():
            for average, weight_key in self._pairs(nodes, namesake, self._models.get(optimizer)).items():
                self._roles.add_average(average, weight_key)

    def _add_named_copies(self) -> None:
        """tf.train.ExponentialMovingAverage is no object of the graph; its variables are WEIGHT/NAME."""
        groups: dict[tuple[_Namesake, str], list[tuple[int, int]]] = defaultdict(list)
        series: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
        for nodes in self._weights.values():
            for node in nodes:
                scope, _, last = self._variables[node].name.rpartition("/")
                name = self._weight_names.ending(scope) if scope and node not in self._trained else None
                if name is None or not self._specs[self._variables[node].key].dtype.is_floating:
                    continue
                # A repeated name is numbered, in the order of making.
                stem, _, number = last.rpartition("_")
                is_numbered = number.isascii() and number.isdigit() and len(number) < 10
                kind, made = (stem, int(number)) if is_numbered else (last, 0)
                groups[_Namesake(name, self._shape(node)), kind].append((made, node))
                series[name, kind].append((made, self._variables[node].key))
        self._roles.series += [[key for _, key in sorted(made_keys)] for made_keys in series.values()]
        for (namesake, kind), made_nodes in groups.items():
            nodes = [node for _, node in sorted(made_nodes)]
            if namesake not in self._weights and not is_average_name(kind):
                continue
            pairs = self._pairs(nodes, namesake, None)
            for node in nodes:
                key = self._variables[node].key
                if is_average_name(kind):
                    self._roles.add_average(key, pairs.get(key))
                else:
                    self._roles.lookalikes[key] = pairs.get(key)

    def _pairs(self, copies: Sequence[int], namesake: _Namesake, model: int | None) -> dict[str, str]:
        """Each copy's weight, by key. Where the name is repeated, both lists are in the model's order."""
        keys = [self._variables[node].key for node in copies]
        weights = self._weights.get(namesake, [])
        if len(weights) == 1:
            return dict.fromkeys(keys, self._variables[weights[0]].key)
        if model is not None:
            span = self._order[model]
            first, last = (bisect_left(weights, at, key=self._place) for at in (span.start, span.stop))
            if last - first == len(copies):
                weights = weights[first:last]
        if len(weights) != len(copies):
            return {}
        if len(keys) > 1:
            self._roles.rivals.append(keys)
        return {key: self._variables[weight].key for key, weight in zip(keys, weights, strict=True)}

    def _add_orders(self) -> None:
        if not self._roles.rivals:
            return
        pairs = self._roles.lookalikes | self._roles.averages
        nodes = {variable.key: node for node, variable in self._variables.items()}
        for series in self._roles.series:
            weights = [nodes[weight] for key in series if (weight := pairs.get(key)) in nodes]
            places = list(map(self._place, weights))
            if places == sorted(places) and any(len(self._shape(weight)) > 1 for weight in weights):
                self._roles.in_model_order.update(series)

    def _add_expected_keys(self) -> None:
        if not any(TRAINED in self._graph.children[optimizer] for optimizer in self._optimizers):
            return
        paths = self._graph.paths
        for node in sorted(self._outside & self._variables.keys() & paths.keys()):
            key, expected = self._variables[node].key, variable_key(paths[node])
            if key != expected and self._roles.of(key) == "weight":
                self._roles.expected_keys[key] = expected

    @cached_property
    def _models(self) -> dict[int, int]:
        """The innermost object that each optimizer is the `optimizer` of."""
        return {own["optimizer"]: node for node, own in enumerate(self._graph.children) if "optimizer" in own}

    @cached_property
    def _order(self) -> dict[int, range]:
        """Depth first, which is the order of a model's weights: each node's place, and its descendants'."""
        return _spans(
            self._graph.children, [*sorted(self._models.values(), reverse=True), 0], self._optimizers
        )

    def _place(self, node: int) -> int:
        return self._order[node].start if node in self._order else len(self._order)

    @cached_property
    def _weights(self) -> dict[_Namesake, list[int]]:
        weights: dict[_Namesake, list[int]] = {}
        for node, variable in self._variables.items():
            if variable.name and node in self._outside:
                weights.setdefault(_Namesake(variable.name, self._shape(node)), []).append(node)
        for nodes in weights.values():
            if len(nodes) > 1:
                nodes.sort(key=self._place)
        return weights

    @cached_property
    def _weight_names(self) -> Variables:
        return Variables({namesake.name for namesake in self._weights})


def _spans(children: Sequence[Mapping[str, int]], roots: Iterable[int], closed: set[int]) -> dict[int, range]:
    """For each node, the numbers that a depth-first walk gives it and the nodes first reached through it."""
    spans: dict[int, range] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_finished = stack.pop()
        if is_finished:
            spans[node] = range(spans[node].start, len(spans))
        elif node not in spans:
            spans[node] = range(len(spans), len(spans))
            stack.append((node, True))
            if node not in closed:
                stack += [(child, False) for child in reversed(list(children[node].values()))]
    return spans
