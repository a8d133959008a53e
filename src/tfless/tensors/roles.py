"""What each tensor is for: a weight, optimizer state, a moving average or bookkeeping.

A format fills this in from its own evidence. `--drop-optimizer` acts on it, so a tensor in doubt is a weight.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from tfless.errors import Error

Role = Literal["weight", "optimizer", "ema", "bookkeeping"]
ROLES: tuple[Role, ...] = ("weight", "optimizer", "ema", "bookkeeping")


class Roles:
    """What a file knows of its tensors' purposes, and of which belong together. All names are keys."""

    # Not a dataclass: importing those would slow every `ls`.
    def __init__(self, others: dict[str, Role] | None = None, averages: dict[str, str] | None = None) -> None:
        self.others = {} if others is None else others  # Every tensor that is not a weight.
        # Each moving average's weight. An "ema" that is not here could not be paired.
        self.averages = {} if averages is None else averages
        self.slots: dict[str, str] = {}  # The weight of each slot, where that is known.
        # Named like a slot or an average, but a weight for want of evidence; and whom it is named after.
        self.lookalikes: dict[str, str | None] = {}
        self.possible_averages: set[str] = set()  # An optimizer's, among which may be unmarked averages.
        # Groups of averages whose weights share a name and a shape, and so were paired by their order.
        self.rivals: list[list[str]] = []
        self.series: list[list[str]] = []  # Averages that were paired by name, in the order of their making.
        self.in_model_order: set[str] = set()  # Those whose series has kernels and fits the model's order.
        self.metrics: set[str] = set()  # Bookkeeping: the counters of metrics.
        self.possible_metrics: set[str] = set()  # Named like those, but weights for want of evidence.
        self.seeds: set[str] = set()  # Bookkeeping: the state of random number generators.
        self.tables: dict[str, str] = {}  # Each hash table's values, and its keys.
        # Weights that are keyed under another object, and the keys that their own paths would give them.
        self.expected_keys: dict[str, str] = {}
        self.damage: Error | None = None  # To the graph or config that would have told more.

    def require_evidence(self) -> None:
        """A listing can do with what names show. What acts on the roles cannot."""
        if damage := self.damage:
            reason = f"{damage.reason} It is needed to tell the weights from averages and optimizer state."
            raise type(damage)(reason, path=damage.path, tensor=damage.tensor)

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

        roles = Roles(keys(self.others), pairs(self.averages))
        roles.slots = pairs(self.slots)
        roles.lookalikes = {name: names.get(weight) for name, weight in keys(self.lookalikes).items()}
        roles.possible_averages = {names[key] for key in self.possible_averages if key in names}
        roles.rivals = [[names[key] for key in group if key in names] for group in self.rivals]
        roles.series = [[names[key] for key in series if key in names] for series in self.series]
        roles.in_model_order = {names[key] for key in self.in_model_order if key in names}
        roles.metrics = {names[key] for key in self.metrics if key in names}
        roles.possible_metrics = {names[key] for key in self.possible_metrics if key in names}
        roles.seeds = {names[key] for key in self.seeds if key in names}
        roles.tables = pairs(self.tables)
        roles.expected_keys = {key: it for key, it in self.expected_keys.items() if names.get(key) == key}
        roles.damage = self.damage
        return roles

    def update(self, other: Roles) -> None:
        """Add what is known of other tensors."""
        self.others |= other.others
        self.averages |= other.averages
        self.slots |= other.slots
        self.lookalikes |= other.lookalikes
        self.possible_averages |= other.possible_averages
        self.rivals += other.rivals
        self.series += other.series
        self.in_model_order |= other.in_model_order
        self.metrics |= other.metrics
        self.possible_metrics |= other.possible_metrics
        self.seeds |= other.seeds
        self.tables |= other.tables
        self.expected_keys |= other.expected_keys
        self.damage = self.damage or other.damage
