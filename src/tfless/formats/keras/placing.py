"""Where Keras 3 keeps the layers that a Keras 2 checkpoint has in attributes, and when that is in doubt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from tfless.formats.keras import classes
from tfless.formats.keras.config import name_inner_layers, number_members
from tfless.formats.keras.model import Node
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Shape


class Held(NamedTuple):
    """A layer in another's attribute."""

    attribute: str
    lists: tuple[int, ...]  # The nodes of the lists and dicts that it is in, outermost first.
    node: Node


def add_held(node: Node, held: list[Held], file: TensorFile) -> None:
    """Keras 3 visits attributes by name, private ones last, and stores a layer where it first is."""
    is_subclassed = node.is_model and not node.children
    if node.kind == "Bidirectional":  # `layer` is only the pattern for the other two.
        held = [it for it in held if it.attribute != "layer"]
    firsts: dict[Node, Held] = {}
    by_attribute: dict[str, list[Held]] = defaultdict(list)
    for it in held:
        firsts.setdefault(it.node, it)
        is_projection = node.kind in classes.ATTENTIONS
        by_attribute[it.attribute.removeprefix("_") if is_projection else it.attribute].append(it)
    node.children += firsts
    if is_subclassed:  # Its `layers` property is visited like any list.
        by_attribute["layers"] = [Held("layers", (0,), layer) for layer in firsts]
    # Last to first, so that the first visit's step is the one that stays.
    for attribute in sorted(by_attribute, key=lambda name: (name.startswith("_"), name), reverse=True):
        _give_steps(attribute, by_attribute[attribute])
    held = list(firsts.values())
    for layer in _unordered(held, file):
        layer.order_doubt = "may have been added to its list before or after a layer with the same shapes"
        if is_subclassed and (layer.step or "").startswith("layers/"):
            layer.doubt = layer.order_doubt
    name_inner_layers(node, 2)
    if not node.kind:
        _name_parts(held)


def _unordered(held: list[Held], file: TensorFile) -> Iterator[Node]:
    """Keras 2 puts a list's layers where the list was set; Keras 3, where each was appended.

    Keras 3 itself notices a mistake, unless the shapes are the same. Default names give the true order.
    """
    alike: dict[tuple[str, tuple[Shape, ...]], list[Held]] = defaultdict(list)
    for it in held:
        if keys := it.node.all_keys():
            alike[it.node.kind, tuple(file.spec(key).shape for key in keys)].append(it)
    for group in alike.values():
        if any(first.lists and first.attribute != second.attribute for first, second in pairwise(group)):
            names = [classes.without_counter(it.node.name) for it in group]
            if not all(first[0] == second[0] and first[1] < second[1] for first, second in pairwise(names)):
                yield from (it.node for it in group)


def _give_steps(attribute: str, held: list[Held]) -> None:
    """Where the layers in one attribute are stored. In lists within lists, that varies with the release."""
    layers = [it.node for it in held]
    if all(len(it.lists) == 1 for it in held) and len(set(layers)) == len(layers):
        number_members(layers, attribute)
        return
    for it in held:
        it.node.step = None if it.lists else attribute


def judge_order(root: Node, file: TensorFile, trained: set[str]) -> None:
    """Keras lists a layer's trainable weights first, and in a checkpoint only slots show which those are."""
    if trained:
        for node in root.walk():
            node.untrained = {name for name, key in node.weights.items() if key not in trained}
    for layer in root.children:
        # Where a layer is frozen whole, slots do not show which of its weights were made trainable.
        owners = [node for node in layer.walk() if node.weights and trained.isdisjoint(node.weights.values())]
        is_statistic = [name in classes.STATISTICS for node in owners for name in node.weights]
        shapes = [tuple(file.spec(key).shape for key in node.weights.values()) for node in owners]
        has_twins = any(node.is_model for node in layer.walk()) and len(set(shapes)) < len(shapes)
        if not trained and (is_statistic != sorted(is_statistic) or has_twins):
            layer.order_doubt = "holds layers whose order in the file depends on which of them are frozen"
        for node, own in zip(owners, shapes, strict=True):
            if not classes.KNOWN_WEIGHTS.issuperset(node.weights) and len(set(own)) < len(own):
                layer.order_doubt = "has weights whose order depends on which of them are trainable"


def _name_parts(held: list[Held]) -> None:
    """Without classes, Keras's own attributes still show a cell, a direction or a projection."""
    for attribute, lists, node in held:
        if attribute in ("cell", "layer") and len(held) == 1 and not lists:
            node.part = ""
        elif attribute in ("forward_layer", "backward_layer"):
            node.part = attribute.removesuffix("_layer")
