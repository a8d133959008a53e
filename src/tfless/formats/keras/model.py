"""A Keras model as a tree of layers, whichever kind of file it came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tfless.errors import ResourceExhaustedError
from tfless.formats.keras.classes import STATISTICS
from tfless.tensors.file import Label
from tfless.tensors.layers import Layer

MAX_LAYER_DEPTH = 64


@dataclass(eq=False)
class Node:
    """A model, a layer, or a layer inside a layer, such as an LSTM's cell."""

    name: str
    kind: str = ""  # Keras 3's class; empty if the file does not say.
    config: Mapping[str, Any] = field(default_factory=dict)
    step: str | None = None  # Its path below its parent in Keras 3's .weights.h5; None if unknown.
    scope: str | None = None  # What it adds to its weights' variable names, if that is not `name`.
    part: str | None = None  # What it adds to their names within the enclosing Layer, likewise.
    is_model: bool = False
    is_graph: bool = False  # Seen to be sequential or functional, even if its class is unknown.
    is_frozen: bool = False
    shared_id: int | None = None  # The same for each listing of one layer, where the config says.
    weights: dict[str, str] = field(default_factory=dict)  # Its own, by name, in Keras 3's order.
    untrained: set[str] = field(default_factory=set)  # Those of them that are known not to be trained.
    children: list[Node] = field(default_factory=list)
    is_ordered: bool = True  # Whether `children` are in the model's order.
    lists_frozen_last: bool = False  # Its children are as an .h5 stores them: the trainable ones first.
    is_partly_frozen: bool = False  # Its batch norms show that this has changed their order.
    may_be_graph: bool = False  # Its `doubt` is void if it is sequential or functional.
    doubt: str = ""  # Why Keras 3 cannot be given its weights; it follows the layer's name.
    order_doubt: str = ""  # The same, for a file that matches weights by position alone.

    def walk(self) -> Iterator[Node]:
        """Itself and all below it, parents first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(node.children)

    def all_keys(self) -> list[str]:
        return [key for node in self.walk() for key in node.weights.values()]

    def trained(self) -> Iterator[tuple[Node, str, bool]]:
        """Each weight's owner and name, in Keras's order, and whether it is trainable."""
        for node in self.walk():
            for name in node.weights:
                yield node, name, not (node.is_frozen or name in STATISTICS or name in node.untrained)


@dataclass
class Model:
    root: Node
    generation: int  # Of the Keras that wrote it: 1, 2 or 3.
    version: str = ""  # In full, where the file has it.
    optimizer: str = ""  # Its class, likewise.
    variables: dict[str, str] = field(default_factory=dict)  # Names to use as they are, by key.
    transient: set[str] = field(default_factory=set)  # No weights to Keras: an RNN's state, say.

    def labels(self) -> dict[str, Label]:
        """Variables are named as by Keras in a functional model: `layer/weight`, whatever model holds it.

        Only where two layers share a name do the nested models' names come first.
        """
        paths: dict[str, tuple[tuple[str, ...], str]] = {}
        self._name_variables(self.root, (), (), paths)
        counts = Counter(variable for _, variable in paths.values())
        labels = {}
        for key, (models, variable) in paths.items():
            path = (*models, *variable.split("/"))
            labels[key] = Label(
                path, self.variables.get(key) or ("/".join(path) if counts[variable] > 1 else variable)
            )
        return labels

    def _name_variables(
        self,
        node: Node,
        models: tuple[str, ...],
        scopes: tuple[str, ...],
        paths: dict[str, tuple[tuple[str, ...], str]],
    ) -> None:
        for name, key in node.weights.items():
            if name == "kernel" and self.generation < 3 and node.kind.startswith("DepthwiseConv"):
                name = "depthwise_kernel"
            owner = models[-1:] if node.is_model and not scopes else scopes
            paths.setdefault(key, (models, "/".join((*owner, name))))
        for child in node.children:
            scope = child.name if child.scope is None else child.scope
            if child.is_model and child.scope is None and not scopes:
                self._name_variables(child, (*models, child.name), (), paths)
            else:
                self._name_variables(child, models, (*scopes, scope) if scope else scopes, paths)


class Layers(tuple[Layer, ...]):
    """What `layers()` returns for Keras. The writers need the tree behind it."""

    model: Model

    @classmethod
    def of(cls, model: Model, is_listed: bool = True) -> Self:
        layers = cls(_flattened(model.root, "") if is_listed and model.root.is_ordered else ())
        layers.model = model
        return layers


def _flattened(model: Node, prefix: str) -> Iterator[Layer]:
    for node in model.children:
        if node.is_model and node.is_ordered:
            yield from _flattened(node, f"{prefix}{node.name}/")
        else:
            yield Layer(prefix + node.name, node.kind, node.config, dict(_weights_within(node, "")))
    if model.weights:
        yield Layer(prefix[:-1] or model.name, model.kind, {}, model.weights)


def _weights_within(node: Node, prefix: str) -> Iterator[tuple[str, str]]:
    for name, key in node.weights.items():
        yield prefix + name, key
    for child in node.children:
        part = child.name if child.part is None else child.part
        yield from _weights_within(child, f"{prefix}{part}/" if part else prefix)


def require_depth(depth: int) -> None:
    if depth > MAX_LAYER_DEPTH:
        raise ResourceExhaustedError(f"its layers nest more deeply than the limit of {MAX_LAYER_DEPTH}.")
