"""Telling weights from optimizer state, moving averages and bookkeeping by their names.

`--drop-optimizer` acts on this, so every rule asks for evidence, and a tensor in doubt is a weight.
A slot counts only when the variable that it belongs to is in the file too, with a fitting shape.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tfless.tensors.pieces import Shape, Spec

Role = Literal["weight", "optimizer", "ema", "bookkeeping"]
ROLES: tuple[Role, ...] = ("weight", "optimizer", "ema", "bookkeeping")

VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
SLOT_MARK = "/.OPTIMIZER_SLOT/"
AVERAGE_SLOTS = ("average", "ExponentialMovingAverage", "ema")

_SLOT = re.compile(
    r"(?:(?:Adam|AdamW|AdaMax|Adamax|Nadam|AMSGrad|RAdam|LazyAdam|Momentum|MomentumW|LARSOptimizer|RMSProp"
    r"|Adagrad|AdagradDA|ProximalAdagrad|Adadelta|Ftrl|Adafactor|LAMB|Lion|adam_[mv]|lamb_[mv])(?:_\d+)?"
    r"|(?P<ema>ExponentialMovingAverage|EMA)(?:_\d+)?)"
)
# Mesh TensorFlow's Adafactor appends to the name. Factored slots have shapes of their own.
_FACTORED = re.compile(r"(.+?)(?:_slot_|/adafactor_)(vr|vc|v|m)")
# Keras 2 optimizers in graph mode: training/Adam/dense/kernel/m.
_KERAS_SLOT = re.compile(
    r"(?:training(?:_\d+)?/)?(?:Adam|Adamax|Nadam|SGD|RMSprop|Adagrad|Adadelta|Ftrl)(?:_\d+)?/"
    r"(?:(.+)/(?:m|v|vhat|momentum|rms|mg|accumulator|accum_grad|accum_var|linear)"
    r"|iter|beta_1|beta_2|decay|learning_rate|momentum|rho)"
)
_POWER = re.compile(r"beta[12]_power(?:_\d+)?")
_COUNTERS = ("global_step", "Global_Step", "save_counter")


@dataclass
class Roles:
    """What a file knows of its tensors' purposes, and of which belong together. All names are keys."""

    others: dict[str, Role] = field(default_factory=dict)  # Every tensor that is not a weight.
    # Each moving average's weight. An "ema" that is not here could not be paired.
    averages: dict[str, str] = field(default_factory=dict)
    slots: dict[str, str] = field(default_factory=dict)  # The weight of each slot, where that is known.
    # Named like a slot or an average, but a weight for want of evidence; with the weight it is named after.
    lookalikes: dict[str, str | None] = field(default_factory=dict)
    # Groups of averages whose weights share a name and a shape, and so were paired by their order.
    rivals: list[list[str]] = field(default_factory=list)
    metrics: set[str] = field(default_factory=set)  # Bookkeeping: the counters of metrics.
    seeds: set[str] = field(default_factory=set)  # Bookkeeping: the state of random number generators.
    tables: dict[str, str] = field(default_factory=dict)  # Each hash table's values, and its keys.
    # Weights that are keyed under another object, and the keys that their own paths would give them.
    expected_keys: dict[str, str] = field(default_factory=dict)

    def of(self, name: str) -> Role:
        return self.others.get(name, "weight")

    def forget(self, name: str) -> None:
        """Make it a weight again."""
        for known in (self.others, self.averages, self.slots, self.lookalikes):
            known.pop(name, None)

    def add_slot(self, name: str, weight: str | None) -> None:
        self.forget(name)
        self.others[name] = "optimizer"
        if weight is not None:
            self.slots[name] = weight

    def add_average(self, name: str, weight: str | None) -> None:
        self.forget(name)
        self.others[name] = "ema"
        if weight is not None:
            self.averages[name] = weight

    def add_metric(self, name: str) -> None:
        self.others[name] = "bookkeeping"
        self.metrics.add(name)

    def add_seed(self, name: str) -> None:
        self.others[name] = "bookkeeping"
        self.seeds.add(name)

    def renamed(self, names: Mapping[str, str]) -> Roles:
        """The same for the tensors in `names`, under their new names."""

        def keys(known: Mapping[str, Any]) -> dict[str, Any]:
            return {names[key]: value for key, value in known.items() if key in names}

        def pairs(known: Mapping[str, str]) -> dict[str, str]:
            return {name: names[other] for name, other in keys(known).items() if other in names}

        return Roles(
            others=keys(self.others),
            averages=pairs(self.averages),
            slots=pairs(self.slots),
            lookalikes={name: names.get(weight) for name, weight in keys(self.lookalikes).items()},
            rivals=[[names[key] for key in group if key in names] for group in self.rivals],
            metrics={names[key] for key in self.metrics if key in names},
            seeds={names[key] for key in self.seeds if key in names},
            tables=pairs(self.tables),
            expected_keys={key: it for key, it in self.expected_keys.items() if names.get(key) == key},
        )

    def update(self, other: Roles) -> None:
        """Add what is known of other tensors."""
        self.others |= other.others
        self.averages |= other.averages
        self.slots |= other.slots
        self.lookalikes |= other.lookalikes
        self.rivals += other.rivals
        self.metrics |= other.metrics
        self.seeds |= other.seeds
        self.tables |= other.tables
        self.expected_keys |= other.expected_keys


def roles_from_names(specs: Mapping[str, Spec]) -> Roles:
    roles = Roles({}, {})
    for name, spec in specs.items():
        if spec.dtype.kind == "o" and _is_bookkeeping(name, spec):
            roles.others[name] = "bookkeeping"
        elif name.endswith(VARIABLE_SUFFIX):
            _classify_object_key(name, spec, specs, roles)
        else:
            _classify_variable(name, spec, specs, roles)
    # An optimizer's scalars (step count, learning rate) sit directly under the path that its slots name.
    optimizers = {_optimizer_of(name) for name, role in roles.others.items() if role == "optimizer"} - {""}
    for name, spec in specs.items() if optimizers else ():
        if not spec.shape and name.removesuffix(VARIABLE_SUFFIX).rpartition("/")[0] in optimizers:
            roles.others.setdefault(name, "optimizer")
    return roles


def _is_bookkeeping(name: str, spec: Spec) -> bool:
    marks = ("_CHECKPOINTABLE_OBJECT_GRAPH", "/OBJECT_CONFIG_JSON", "/.ATTRIBUTES/ITERATOR_STATE")
    return name.endswith(marks) or spec.dtype == "variant"


def _optimizer_of(slot_key: str) -> str:
    return slot_key.removesuffix(VARIABLE_SUFFIX).partition(SLOT_MARK)[2].rpartition("/")[0]


def _classify_object_key(name: str, spec: Spec, specs: Mapping[str, Spec], roles: Roles) -> None:
    path = name.removesuffix(VARIABLE_SUFFIX)
    variable, is_slot, slot = path.partition(SLOT_MARK)
    if is_slot and slot.rpartition("/")[2] in AVERAGE_SLOTS:
        roles.others[name] = "ema"
        if variable + VARIABLE_SUFFIX in specs:
            roles.averages[name] = variable + VARIABLE_SUFFIX
    elif is_slot:
        roles.others[name] = "optimizer"
    elif path in _COUNTERS and not spec.shape:
        roles.others[name] = "bookkeeping"


def _classify_variable(name: str, spec: Spec, specs: Mapping[str, Spec], roles: Roles) -> None:
    scope, _, last = name.rpartition("/")
    if not spec.shape and last in _COUNTERS:
        roles.others[name] = "bookkeeping"
    elif not spec.shape and _POWER.fullmatch(last):
        roles.others[name] = "optimizer"
    elif slot := _SLOT.fullmatch(last):
        owner = _owner(scope, specs)
        # Adafactor's row and column slots are smaller than their variable.
        if owner and (specs[owner].shape == spec.shape or last.startswith("Adafactor")):
            roles.others[name] = "ema" if slot["ema"] else "optimizer"
            if slot["ema"]:
                roles.averages[name] = owner
    elif "_" in last and (factored := _FACTORED.fullmatch(name)):
        if factored[1] in specs and spec.shape in _slot_shapes(specs[factored[1]].shape, factored[2]):
            roles.others[name] = "optimizer"
    elif keras := _KERAS_SLOT.fullmatch(name):
        expected = (specs[keras[1]].shape if keras[1] in specs else None) if keras[1] else ()
        if spec.shape == expected:
            roles.others[name] = "optimizer"


def _slot_shapes(shape: Shape, slot: str) -> list[Shape]:
    """A row or column slot lacks one of its variable's axes."""
    if slot in ("vr", "vc"):
        return [shape[:axis] + shape[axis + 1 :] for axis in range(len(shape))]
    return [shape]


def _owner(scope: str, specs: Mapping[str, Spec]) -> str | None:
    """The variable that a slot is named after. An enclosing variable scope may stand before its name."""
    while scope and scope not in specs:
        scope = scope.partition("/")[2]
    return scope or None
