"""The older layout, of `.h5` files and TF.js: each layer lists its weights by name, in order.

The root, or `model_weights`, has `layer_names`. Each is a group whose `weight_names` are paths below it. A
nested model is one group: its trainable weights, then the others. So freezing a layer reorders the file.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from tfless.formats.keras import classes
from tfless.formats.keras.config import skeleton
from tfless.formats.keras.hdf5.contents import Attribute, Contents
from tfless.formats.keras.model import Layers, Model, Node
from tfless.tensors.pieces import Spec

MODEL_GROUP = "model_weights"
OPTIMIZER_GROUP = "optimizer_weights"
OWN_WEIGHTS_GROUP = "top_level_model_weights"

_KERAS_1_NAMES = {"b": "bias", "running_mean": "moving_mean", "running_std": "moving_variance"}
_CELL_SCOPE = re.compile(r"(?:^|/)(?:lstm|gru|simple_rnn|conv_lstm)_cell(?:_\d+)?\Z")
_DIRECTION = re.compile(r"\A(forward|backward)_[^/]*")


class Stored(NamedTuple):
    path: str  # The variable's name when it was saved, without ":0".
    key: str


def listed(attributes: Mapping[str, Attribute], name: str) -> list[str] | None:
    """A list of names, which Keras splits into `name0`, `name1`, ... when it is long."""
    if name in attributes:
        return attributes[name].texts
    names: list[str] = []
    for part in count():
        if f"{name}{part}" not in attributes:
            break
        names += attributes[f"{name}{part}"].texts
    return names if part else None


def weights_group(contents: Contents) -> str | None:
    """The group that has `layer_names`, if the file has this layout."""
    return next(
        (it for it in ("", MODEL_GROUP) if listed(contents.attributes(it), "layer_names") is not None), None
    )


def stored_in(contents: Contents, group: str) -> list[Stored]:
    names = listed(contents.attributes(group), "weight_names") or []
    return [Stored(name.removesuffix(":0"), _joined(group, name)) for name in names]


def stored_layers(contents: Contents, root: str) -> dict[str, list[Stored]]:
    """Each top-level layer's weights. A shard from transformers lists datasets instead, and has none."""
    groups = {name: _joined(root, name) for name in listed(contents.attributes(root), "layer_names") or ()}
    layers = {
        name: stored_in(contents, group) for name, group in groups.items() if group not in contents.specs
    }
    if own := stored_in(contents, _joined(root, OWN_WEIGHTS_GROUP)):
        layers[OWN_WEIGHTS_GROUP] = own
    return layers


def _joined(group: str, name: str) -> str:
    return "/".join(step for step in f"{group}/{name}".split("/") if step)


def read_model(
    layers: Mapping[str, list[Stored]], config: Mapping[str, Any], specs: Mapping[str, Spec], generation: int
) -> Model:
    """The model of an HDF5 file, from its `stored_layers` and its config, which may be empty."""
    root = skeleton(config, generation)
    root.is_model = True
    described = {child.name: child for child in root.children}
    root.children = []
    binder = _Binder(specs, generation)
    model = Model(root, generation)
    for name, stored in layers.items():
        if name == OWN_WEIGHTS_GROUP:
            root.weights = _by_unique_names([(it.path.rpartition("/")[2], it.key) for it in stored])
            continue
        node = described.get(name) or binder.guess(name, stored)
        if name in described:
            binder.bind(node, stored)
        root.children.append(node)
        if not config:  # Nothing better is known of their names than what Keras called them.
            model.variables.update((it.key, it.path) for it in stored if _is_own_name(it.path, name))
    return model


def layers_from_config(
    config: Mapping[str, Any], weights: Mapping[str, str], specs: Mapping[str, Spec], generation: int = 2
) -> Layers:
    """The layers of a model whose weights come as one list, as in TF.js.

    `config` is `{"class_name": ..., "config": ...}`. `weights` goes from each variable's name, such as
    `dense/kernel`, to its key, in the file's order. `.model.labels()` of the result are the file's labels.
    """
    root = skeleton(config, generation)
    stored = [Stored(name.removesuffix(":0"), key) for name, key in weights.items()]
    binder = _Binder(specs, generation)
    # The list may be layer by layer, or all the trainable weights first. Names settle that, or nothing does.
    if not root.is_model or not (binder.bind_by_name(root, stored) or binder.bind_in_turn(root, stored)):
        root = Node(root.name, is_model=True, is_ordered=False)
    return Layers.of(Model(root, generation))


def _is_own_name(path: str, layer: str) -> bool:
    """False for Keras 1's `dense_1_W`, and for `conv1_5/bias` in `conv1`, where a graph added a counter."""
    scope = path.rpartition("/")[0]
    return bool(scope) and (scope == layer or classes.without_counter(scope)[0] != layer)


class _Binder:
    """Gives stored weights to the nodes of a skeleton."""

    def __init__(self, specs: Mapping[str, Spec], generation: int) -> None:
        self._specs = specs
        self._generation = generation

    def bind(self, node: Node, stored: Sequence[Stored]) -> None:
        if node.is_model and self.bind_by_name(node, stored):
            return
        if not self._bind_in_order(node, stored):
            self._keep_names(node, stored)

    def guess(self, name: str, stored: Sequence[Stored]) -> Node:
        """A layer that no config describes. Its class is known if its default name and weights agree."""
        kind = classes.class_named(name)
        specs = [self._specs[it.key] for it in stored]
        node = Node(name)
        self._keep_names(node, stored)
        if kind in classes.SLOTS and classes.fits(kind, specs) and not node.children:
            if classes.KNOWN_WEIGHTS.issuperset(node.weights):
                node.kind = kind
            if kind.startswith("DepthwiseConv"):
                node.weights = {name.removeprefix("depthwise_"): key for name, key in node.weights.items()}
        elif kind in classes.CELLS and classes.fits(classes.CELLS[kind], specs):
            node.kind = kind
        return node

    def bind_by_name(self, model: Node, stored: Sequence[Stored]) -> bool:
        """If each weight's path has the name of one layer, and that layer's class accounts for them."""
        layers = _plain_layers(model)
        by_name = {layer.name: layer for layer in layers}
        if len(by_name) < len(layers):
            return False
        longest = max((name.count("/") + 1 for name in by_name), default=1)
        shares: dict[Node, list[Stored]] = {layer: [] for layer in layers}
        models = {node.name for node in model.walk() if node.is_model}
        for weight in stored:
            owner = _first_named(weight.path.split("/")[:-1], by_name, longest, models)
            if owner is None:
                return False
            shares[owner].append(weight)
        if any(_is_known(layer) and self._pairs(layer, share) is None for layer, share in shares.items()):
            return False
        for layer, share in shares.items():
            self.bind(layer, share)
        return True

    def bind_in_turn(self, model: Node, stored: Sequence[Stored]) -> bool:
        """Layer by layer, if no frozen layer leaves it open whether the trainable weights came first."""
        return not any(node.is_frozen for node in model.walk()) and self._bind_in_order(model, stored)

    def _bind_in_order(self, node: Node, stored: Sequence[Stored]) -> bool:
        pairs = self._pairs(node, stored) if _is_known(node) else None
        for owner, name, key in pairs or ():
            owner.weights[name] = key
        return pairs is not None

    def _pairs(self, top: Node, stored: Sequence[Stored]) -> list[tuple[Node, str, str]] | None:
        """As Keras loads them: the nth stored `kernel` is the nth that the layers ask for."""
        waiting: dict[str, deque[Stored]] = defaultdict(deque)
        for weight in stored:
            waiting[self._leaf(weight, top.name)].append(weight)
        owners = [node for node in top.walk() if node.kind in classes.SLOTS]
        twins = _twins(owners) if top.is_model else {}
        slots = [
            (node, name)
            for node in owners
            for name in classes.expected_weights(node.kind, node.config)
            if node not in twins
        ]
        if len(slots) != len(stored):
            return None
        in_turn = slots
        if not (top.is_frozen and self._generation == 3):
            in_turn = sorted(slots, key=lambda slot: slot[0].is_frozen or slot[1] in classes.STATISTICS)
        keys: dict[tuple[Node, str], str] = {}
        scopes: dict[Node, str] = {}
        for node, name in in_turn:
            queue = waiting[_stored_leaf(node, name, self._generation)] or waiting[name]
            if not queue:
                return None
            path, keys[node, name] = queue.popleft()
            scope = path.rpartition("/")[0]
            if scopes.setdefault(node, scope) != scope:
                return None
        pairs = [(node, name, keys[node, name]) for node, name in slots]
        for twin, first in twins.items():
            pairs += [
                (twin, name, keys[first, name]) for name in classes.expected_weights(twin.kind, twin.config)
            ]
        return pairs

    def _leaf(self, weight: Stored, layer: str) -> str:
        """The weight's name in its own layer. Keras 1's kernels stay `W` where their axes may differ."""
        scope, _, leaf = weight.path.rpartition("/")
        if scope or self._generation > 1:
            plain = classes.without_counter(leaf)[0]
            return plain if plain in classes.KNOWN_WEIGHTS and scope == layer else leaf
        leaf = classes.without_counter(leaf.removeprefix(layer + "_"))[0]
        if leaf == "W" and len(self._specs[weight.key].shape) == 2:
            return "embeddings" if layer.startswith("embedding") else "kernel"
        return _KERAS_1_NAMES.get(leaf, leaf)

    def _keep_names(self, node: Node, stored: Sequence[Stored]) -> None:
        """For a class of the user's own, or weights that do not fit the class: group them by their scopes."""
        if not stored:
            return
        if node.kind in classes.SLOTS or node.kind in classes.COMPOSITES:
            node.doubt = (
                node.doubt or f"has weights that Keras 3's {node.kind} does not, or they cannot be told apart"
            )
        scopes: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for weight in stored:
            scope = _scope_within(weight.path.rpartition("/")[0], node.name)
            scopes[scope].append((self._leaf(weight, node.name), weight.key))
        node.is_model = False
        node.lists_frozen_last = True
        # Statistics are never trainable, so theirs is the model's order.
        means = [it.path.rpartition("/")[0] for it in stored if it.path.endswith("/moving_mean")]
        norms = [_scope_within(scope, node.name) for scope in means]
        places = {scope: place for place, scope in enumerate(scopes)}
        node.is_partly_frozen = norms != sorted(norms, key=places.__getitem__)
        node.weights = _by_unique_names(scopes.pop("", []))
        parts = {scope: _CELL_SCOPE.sub("", _DIRECTION.sub(r"\1", scope)) for scope in scopes}
        if len({*parts.values(), *([""] if node.weights else [])}) < len(parts) + bool(node.weights):
            parts = {scope: scope for scope in scopes}
        node.children = [
            Node(scope, part=parts[scope], weights=_by_unique_names(weights), is_frozen=node.is_frozen)
            for scope, weights in scopes.items()
        ]


def _stored_leaf(node: Node, name: str, generation: int) -> str:
    if name == "kernel" and generation < 3 and node.kind.startswith("DepthwiseConv"):
        return "depthwise_kernel"
    return name


def _is_known(node: Node) -> bool:
    """Whether its class says which weights it has. In a model, other classes are taken to have none."""
    if node.is_model or node.kind in classes.SLOTS:
        return True
    return node.kind in classes.COMPOSITES and all(map(_is_known, node.children))


def _plain_layers(model: Node) -> list[Node]:
    """The layers that may have weights, through nested models."""
    layers = []
    for child in model.children:
        if child.is_model:
            layers += _plain_layers(child)
        elif child.kind != "InputLayer":
            layers.append(child)
    return layers


def _twins(owners: Sequence[Node]) -> dict[Node, Node]:
    """Layers that a config lists again, because two models share them, and their first listing."""
    first: dict[Any, Node] = {}
    twins = {}
    for node in owners:
        if node.shared_id is not None and first.setdefault(node.shared_id, node) is not node:
            twins[node] = first[node.shared_id]
    return {twin: it for twin, it in twins.items() if (twin.kind, twin.config) == (it.kind, it.config)}


def _first_named(steps: list[str], layers: Mapping[str, Node], longest: int, models: set[str]) -> Node | None:
    """The first layer that a path names. In Keras 2 a layer's name may have slashes."""
    for start, step in enumerate(steps):
        for end in range(min(start + longest, len(steps)), start, -1):
            name = "/".join(steps[start:end])
            if name in layers and not (step in models and end < len(steps)):
                return layers[name]
    return None


def _scope_within(scope: str, layer: str) -> str:
    """What follows the layer's name in a variable's scope; all of it, if the name is not there."""
    _, found, rest = f"/{scope}/".partition(f"/{layer}/")
    if found:
        return rest.removesuffix("/")
    first, _, rest = scope.partition("/")
    return rest if classes.without_counter(first)[0] == layer else scope


def _by_unique_names(weights: Sequence[tuple[str, str]]) -> dict[str, str]:
    """By name; or by number, if two have one name."""
    named = dict(weights)
    if len(named) == len(weights):
        return named
    return {str(number): key for number, (_, key) in enumerate(weights)}
