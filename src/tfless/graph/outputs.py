"""Guessing which nodes of a graph with no signature are its outputs.

A training graph is mostly machinery: gradients, updates, summaries, checks and the saver. With those set
aside, what is left runs from the inputs through the layers, and then meets the labels. The outputs are
near that meeting, or are used by nothing.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tfless.formats.graphdef.file import VARIABLE_OPS
from tfless.graph.census import is_training_graph
from tfless.graph.model import Model, load
from tfless.graph.references import node_of

_GRADIENT_SCOPE = re.compile(r"(?:^|/)(?:gradients|gradient_tape)(?:_\d+)?/")
# Conv2DBackpropInput is not here, as it is also the transposed convolution.
_GRADIENT_OP = re.compile(r"Grad(?:V\d)?$|BackpropFilter|^SymbolicGradient$")
_WRITE_OP = re.compile(
    r"Assign|Apply|^(?:Resource)?Scatter(?!Nd$|NdNon)|Enqueue|^InitializeTable|TableImport"
)
_SIDE_OP = re.compile(r"Summary|^Assert$|^Save|^Restore|^MergeV2|^Sharded|IsInitialized|^IsVariable|^NoOp$")
_SIDE_SCOPE = re.compile(r"(?i)(?:^|/)(?:assert\w*|save(?:_\d+)?|report_uninitialized\w*)/")
PIPELINE_OP = re.compile(r"^IteratorGetNext(?:Sync)?$|^QueueDequeue|^ReaderRead|^Unstage$")
_INPUT_OP = re.compile(rf"^Placeholder|^IteratorGetNextAsOptional|^Random|{PIPELINE_OP.pattern}")
_CONDITION_OP = re.compile(r"All$|Any$|Logical|Less|Greater|Equal|NotEqual|IsFinite|IsNan|IsInf")
_SHAPE_OPS = frozenset(("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"))
_FLOW_OPS = frozenset(("Switch", "RefSwitch", "Enter", "RefEnter", "NextIteration", "LoopCond"))
# What a weight may pass through on its way to a layer.
_WEIGHT_OPS = _FLOW_OPS | {"Identity", "ReadVariableOp", "Cast", "Reshape", "Transpose", "ConcatV2"}

# Points for a likely output.
_OP_POINTS = {"Softmax": 3, "Sigmoid": 2, "LogSoftmax": 1, "ArgMax": 1, "TopKV2": 1}
_OUTPUT_WORD = re.compile(r"(?i)output|prob|pred(?!_id)|logit|score|result|detection|(?:^|_)(?:out|y)(?:_|$)")
_LOSS_WORD = re.compile(r"(?i)loss|cost|entropy|accura|metric|error|correct|regulariz|summar")
_TENSORFLOW_COLLECTIONS = re.compile(r"summar|loss|_ops?$|_op_|init|asset|global_step|saver|iterators")


class Output(NamedTuple):
    name: str
    op: str


def likely_outputs(model: Any) -> list[Output]:
    """Best first. Of a graph with no variables, the nodes whose results nothing uses."""
    model = load(model)
    if not is_training_graph(model):
        return _unused_results(model)
    graph = _Graph(model)
    points = graph.candidates()
    return [Output(name, graph.ops[name]) for name in sorted(points, key=points.__getitem__, reverse=True)]


def _unused_results(model: Model) -> list[Output]:
    nodes = model.meta_graph.graph_def.node
    used = {name.lstrip("^").partition(":")[0] for node in nodes for name in node.input}
    unused = [node for node in nodes if node.name not in used and node.input]
    return [
        Output(node.name, node.op)
        for node in unused
        if _has_outputs(model, node.op) and not _SIDE_OP.search(node.op)
    ]


def _has_outputs(model: Model, op: str) -> bool:
    op_def = model.op_def(op)
    return op_def is None or bool(op_def.output_arg)


def _reach(edges: Mapping[str, list[str]], starts: Iterable[str], passes: Callable[[str], bool]) -> set[str]:
    """`starts`, and whatever `edges` lead to through nodes that pass."""
    reached = set(starts)
    pending = list(reached)
    while pending:
        for name in edges[pending.pop()]:
            if name not in reached and passes(name):
                reached.add(name)
                pending.append(name)
    return reached


class _Parts(NamedTuple):
    """Sets of nodes."""

    live: set[str]  # They depend on an input, and are not machinery.
    layers: set[str]  # They take a weight too.
    after_layers: set[str]
    before_layers: set[str]
    labelled: set[str]  # They depend on an input that no layer sees.


class _Graph:
    """The top-level nodes, joined by their data inputs. Each output of an input op counts as a node."""

    def __init__(self, model: Model) -> None:
        self._model = model
        nodes = model.meta_graph.graph_def.node
        self.ops: dict[str, str] = {node.name: node.op for node in nodes}
        self._inputs = self._with_op(_INPUT_OP)
        self._sources: dict[str, list[str]] = {name: [] for name in self.ops}
        self._users: dict[str, list[str]] = {name: [] for name in self.ops}
        waiters: dict[str, list[str]] = {name: [] for name in self.ops}
        for node in nodes:
            for reference in node.input:
                source = node_of(reference)
                if source in self.ops:
                    waiters[source].append(node.name)
                    if not reference.startswith("^"):
                        self._join(reference if source in self._inputs else source, node.name)

        seeds = self._with_op(_GRADIENT_OP) | set(filter(_GRADIENT_SCOPE.search, waiters))
        # A TF1 loop waits for the stacks that its gradient fills, so waiting does not make a node a gradient.
        self._gradients = _reach(self._users, seeds, lambda name: True)
        updates = {name for name in self._gradients if _WRITE_OP.search(self.ops[name])}
        self._gradients |= _reach(waiters, updates, lambda name: True)
        self._side = self._with_op(_SIDE_OP) | set(filter(_SIDE_SCOPE.search, waiters))

    def candidates(self) -> dict[str, float]:
        """Each node that may be an output, with its points."""
        variables = {name for name, op in self.ops.items() if op in VARIABLE_OPS and "Gather" not in op}
        variables.discard("global_step")
        weights = _reach(self._users, variables, self._may_be_weight)
        # A graph whose input is a constant has only its weights to start from.
        return self._points(self._parts(self._inputs, weights)) or self._points(self._parts(weights, set()))

    def _parts(self, inputs: set[str], weights: set[str]) -> _Parts:
        fed = _reach(self._users, inputs, self._carries_values)
        weights = weights - fed
        layers = {name for name in fed if not weights.isdisjoint(self._sources[name])}
        layers -= self._support(set())
        live = fed - inputs - self._support(layers)
        if not layers:
            return _Parts(live, layers, live, set(), set())
        before_layers = _reach(self._sources, self._sources_of(layers), fed.__contains__)
        labels = {name for name in inputs - before_layers if not self.ops[name].startswith("Random")}
        labelled = _reach(self._users, labels, live.__contains__)
        labelled |= {name for name in live - labelled if self._prepares_for(name, labelled, live)}
        return _Parts(live, layers, _reach(self._users, layers, live.__contains__), before_layers, labelled)

    def _prepares_for(self, name: str, labelled: set[str], live: set[str]) -> bool:
        """Whether a node is the first step of a loss or metric, such as "cross_entropy/Reshape"."""
        scope, _, last = name.rpartition("/")
        if self.ops[name] not in ("Reshape", "Log") or not last.startswith(self.ops[name]):
            return False
        users = live.intersection(self._users[name])
        if not users or not users <= labelled:
            return False
        # This op's Python wrapper always flattens the logits, and in early releases it opened no scope.
        if all(self.ops[user] == "SoftmaxCrossEntropyWithLogits" for user in users):
            return True
        return bool(scope) and all(user == scope or user.startswith(f"{scope}/") for user in users)

    def _points(self, parts: _Parts) -> dict[str, float]:
        depths = self._depths(parts.layers, parts.live)
        deepest = max(depths.values(), default=0) or 1
        collected = self._collected()
        points = {}
        for name, op in self.ops.items():
            if name not in parts.after_layers or not self._can_be_output(name):
                continue
            users = parts.live.intersection(self._users[name])
            is_labelled = name in parts.labelled
            is_named = bool(_OUTPUT_WORD.search(name.rpartition("/")[2]))
            meets_labels = not is_labelled and not parts.labelled.isdisjoint(users)
            stands_out = name not in parts.before_layers and (is_named or meets_labels or op in _OP_POINTS)
            is_end = not users and (is_labelled or not self._is_statistic(name))
            if not (is_end or stands_out or name in collected):
                continue
            score = 4 * depths.get(name, 0) / deepest + _OP_POINTS.get(op, 0)
            score += 3 if is_named else 0
            score += 4 if name in collected else 0
            score += 1 if meets_labels or not self._users[name] else 0
            score -= 3 if op in ("Exit", "Merge") else 0
            score -= 5 if _LOSS_WORD.search(name) else 0
            score -= 20 if is_labelled else 0
            points[name] = score
        return points

    def _is_statistic(self, name: str) -> bool:
        """Whether a node is there only to be logged or measured."""
        users = [user for user in self._users[name] if user not in self._gradients]
        return bool(users) and all(self.ops[user] in ("ScalarSummary", "Rank", "Size") for user in users)

    def _join(self, source: str, user: str) -> None:
        source = source.removesuffix(":0")
        if source not in self.ops:  # An iterator gives the labels as well as the features.
            self.ops[source] = self.ops[node_of(source)]
            self._inputs.add(source)
            self._sources[source], self._users[source] = [], []
        self._sources[user].append(source)
        self._users[source].append(user)

    def _with_op(self, pattern: re.Pattern[str]) -> set[str]:
        fitting = set(filter(pattern.search, set(self.ops.values())))
        return {name for name, op in self.ops.items() if op in fitting}

    def _sources_of(self, names: Iterable[str]) -> set[str]:
        return {source for name in names for source in self._sources[name]}

    def _may_be_weight(self, name: str) -> bool:
        return self.ops[name] in _WEIGHT_OPS

    def _carries_values(self, name: str) -> bool:
        op = self.ops[name]
        is_machinery = name in self._gradients or name in self._side or _WRITE_OP.search(op)
        return not is_machinery and op not in _SHAPE_OPS

    def _support(self, layers: set[str]) -> set[str]:
        """The nodes that only work out a variable's new value, or a condition to assert."""
        support = self._with_op(_WRITE_OP) - self._gradients
        checks = {name for name in self._side if "Summary" not in self.ops[name]}
        users_left = {name: len(users) for name, users in self._users.items()}
        pending = [*support, *(checks - support)]
        while pending:
            user = pending.pop()
            for source in self._sources[user]:
                users_left[source] -= 1
                is_kept = source in layers or source in checks or self.ops[source] in _OP_POINTS
                is_condition = bool(_CONDITION_OP.match(self.ops[source]))
                if users_left[source] or is_kept or source in support:
                    continue
                if is_condition or not (user in checks or _CONDITION_OP.match(self.ops[user])):
                    support.add(source)
                    pending.append(source)
        return support

    def _can_be_output(self, name: str) -> bool:
        if self.ops[name] in _FLOW_OPS or not _has_outputs(self._model, self.ops[name]):
            return False
        is_pivot = any(self.ops[source] == "Switch" for source in self._sources[name])
        return not is_pivot

    def _depths(self, layers: set[str], live: set[str]) -> dict[str, int]:
        """How many layers lead to each node. Files list nodes in order, but for a loop's way back."""
        depths: dict[str, int] = {}
        for _ in range(2):
            for name, sources in self._sources.items():
                if name in live:
                    before = max((depths.get(source, 0) for source in sources), default=0)
                    depths[name] = before + 1 if name in layers else before
        return depths

    def _collected(self) -> set[str]:
        """What the author put in a collection, to find it again after loading."""
        names: set[str] = set()
        for key, collection in self._model.meta_graph.collection_def.items():
            if not _TENSORFLOW_COLLECTIONS.search(key):
                names.update(map(node_of, collection.node_list.value))
        return names
