"""The order in which `by_order` takes the source's layers that tie, and when a Keras file does not show it.

An `.h5` lists a nested model's trainable layers before its frozen ones. The newer files list the layers
that no config has by attribute or by class, alphabetically.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tfless.formats.keras.classes import without_counter
from tfless.formats.keras.model import Model, Node
from tfless.porting.layers import SourceLayer
from tfless.porting.names import natural_order

IN_DOUBT = "The file does not show their order, so by_order cannot help"
_NUMBER = re.compile(r"_?\d+")


class Order:
    """It goes by keys and by the file's own names, which `rename` does not change."""

    def __init__(self, model: Model | None) -> None:
        nodes = list(model.root.walk()) if model else []
        self._owners = {key: node for node in nodes for key in node.weights.values()}
        self._parents = {child: node for node in nodes for child in node.children}

    def arranged(self, sources: Sequence[SourceLayer]) -> list[SourceLayer] | None:
        """None if the order is in doubt."""
        owners = {it: self._owners[key] for it in sources if (key := it.stored_keys()[0]) in self._owners}
        ranks: dict[Node, int] = {}
        branches = self._branches(owners.values())
        for parent, children in branches.items():
            in_order = self._in_order(parent, children)
            if in_order is None:
                return None
            ranks.update((child, at) for at, child in enumerate(in_order))
        if all(parent.is_ordered for parent in branches):
            return list(sources)
        if len(owners) < len(sources):
            return None
        return sorted(sources, key=lambda it: [ranks.get(node, 0) for node in self._way_to(owners[it])])

    def _way_to(self, node: Node) -> list[Node]:
        """From the root's child down to the node itself."""
        way = []
        while node in self._parents:
            way.append(node)
            node = self._parents[node]
        return way[::-1]

    def _branches(self, layers: Iterable[Node]) -> dict[Node, list[Node]]:
        """The nodes at which the ways to these layers part, and the children that those ways take."""
        taken: dict[Node, dict[Node, None]] = defaultdict(dict)
        for layer in layers:
            for node in self._way_to(layer):
                taken[self._parents[node]][node] = None
        return {parent: list(children) for parent, children in taken.items() if len(children) > 1}

    def _in_order(self, parent: Node, children: list[Node]) -> list[Node] | None:
        families = defaultdict(list)  # The names that differ only in their numbers.
        for child in children:
            families[_NUMBER.sub("", child.name)].append(child.name)
        if parent.lists_frozen_last:
            is_contradicted = any(names != sorted(names, key=natural_order) for names in families.values())
            if is_contradicted or (parent.is_partly_frozen and len(families) > 1):
                return None
        if parent.is_ordered:
            places = {child: at for at, child in enumerate(parent.children)}
            return sorted(children, key=places.__getitem__)
        stems = {without_counter(child.step or "")[0] for child in children}
        if len(stems) == 1 and "/" in min(stems):  # Members of one list and class are numbered in its order.
            return sorted(children, key=lambda child: without_counter(child.step or ""))
        # Keras numbers its default names as the layers are made.
        return sorted(children, key=lambda child: natural_order(child.name)) if len(families) == 1 else None
