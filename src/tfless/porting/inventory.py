"""Every weight of a source, and what the file says of it: its config, else its graph, else its name."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tfless import graph
from tfless.errors import Error, NotFoundError
from tfless.formats.keras.model import Layers, Model
from tfless.locate import find_graph
from tfless.porting.graph_uses import Use, find_uses
from tfless.porting.names import natural_order
from tfless.porting.vocabulary import LEAVES, split_affix
from tfless.tensors.file import Label, TensorFile
from tfless.tensors.layers import Layer
from tfless.tensors.pieces import Spec

_FROZEN = "frozen graph"
_LITE = "TensorFlow Lite model"
_WITH_GRAPH = (_FROZEN, "V1 checkpoint", "V2 checkpoint")
# Steps of an object path that Keras makes up. They give the order, but no name.
_UNNAMED_PATH = re.compile(
    r"(?:^|/)(?:layer(?:_with_weights)?-\d+|_(?:operations|layers|functional|self_tracked_trackables)"
    r"|_?(?:\w+_)?variables/\d+)(?:/|$)"
)
_VARIABLE_LIST = re.compile(r"_?(?:\w+_)?variables")
_UNNAMED_TENSOR = re.compile(r"ReadVariableOp|(?:^|/)(?:resource|unknown|Const|Variable)(?:_\d+)?(?:@|$)")
# The weights that each weight may follow within one layer.
_PREDECESSORS = {
    "bias": ("kernel", "recurrent_kernel", "pointwise_kernel", "depthwise_kernel"),
    "recurrent_kernel": ("kernel",),
    "pointwise_kernel": ("depthwise_kernel",),
    "beta": ("gamma",),
    "moving_mean": ("gamma", "beta"),
    "moving_variance": ("moving_mean",),
}
_STEPS_WITHIN_LAYER = re.compile(r"/(?:Tensordot|einsum|convolution|separable_conv2d|while(?:/.*)?)$")
_FILLER = re.compile(r"(?:zeros|ones)(?:_like)?(?:_\d+)?(?:@.*)?")
_NOT_WEIGHTS = re.compile(r"seed_generator|(?:^|/)_?(?:compile_)?metrics/|(?:^|/)_loss_tracker/")


@dataclass
class Weight:
    key: str
    spec: Spec
    scopes: list[str]  # What its layer is called. The first is shown.
    leaf: str  # Its name in that layer.
    kind: str = ""  # A Keras class, a TensorFlow Lite op or one of our kinds; empty if the file does not say.
    config: Mapping[str, Any] = field(default_factory=dict)
    is_lite: bool = False
    may_be_flipped: bool = False  # Theano's convolutions flip their kernels.
    shared_scope: str = ""  # Its variable's scope, if other layers have that too, so that it names none.

    @property
    def name(self) -> str:
        return f"{self.scopes[0]}/{self.leaf}".lstrip("/")


class Inventory(NamedTuple):
    weights: list[Weight]  # In the model's order, if `is_ordered`; else by name.
    is_ordered: bool
    layers: list[Layer]  # As the file records them, with or without weights.
    ignored: list[str]  # Optimizer state, moving averages and bookkeeping.
    keras_model: Model | None


def take_inventory(file: TensorFile) -> Inventory:
    specs = {key: spec for key, spec in file.specs().items() if file.roles.of(key) == "weight"}
    original, original_keys = file.provenance()
    keys = {old: key for key, old in original_keys.items() if key in specs}
    layers = list(file.layers() or _follow_edit(original.layers(), keys))
    labels = {key: label for key, label in file.labels().items() if original_keys.get(key) == key}
    weights = list(_recorded_weights(layers, specs, original_keys, labels))
    is_ordered = bool(weights) or any(_UNNAMED_PATH.search("/".join(it.path)) for it in labels.values())
    keras_model = _keras_model(original)
    flipped = _theano_keys(keras_model) if keras_model else set()
    for weight in weights:
        weight.is_lite = original.format.startswith(_LITE)
        weight.may_be_flipped = original_keys.get(weight.key) in flipped
    recorded = {key for layer in layers for key in layer.weights.values()}
    weights += _named_weights({key: spec for key, spec in specs.items() if key not in recorded}, labels)
    if original.format in _WITH_GRAPH and not any(layer.config for layer in layers):
        uses = _read_uses(original, keys)
        _name_after_ops(weights, uses)
        weights = _follow_graph(weights, uses, original.format == _FROZEN)
        is_ordered = is_ordered or bool(uses)
    ignored = file.specs().keys() - {weight.key for weight in weights}
    return Inventory(weights, is_ordered, layers, sorted(ignored), keras_model)


def _keras_model(file: TensorFile) -> Model | None:
    layers = file.layers()
    return layers.model if isinstance(layers, Layers) else None


def _theano_keys(model: Model) -> set[str]:
    return {key for node in model.root.walk() if "Theano" in node.doubt for key in node.weights.values()}


def _follow_edit(layers: Collection[Layer], keys: Mapping[str, str]) -> Iterator[Layer]:
    for layer in layers:
        yield layer._replace(weights={name: keys[old] for name, old in layer.weights.items() if old in keys})


def _recorded_weights(
    layers: list[Layer],
    specs: Mapping[str, Spec],
    original_keys: Mapping[str, str],
    labels: Mapping[str, Label],
) -> Iterator[Weight]:
    for layer in layers:
        for leaf, key in layer.weights.items():
            if key not in specs or _NOT_WEIGHTS.search(leaf):
                continue
            scopes = [layer.name]
            original_key = original_keys.get(key, key)
            if original_key != key and key.endswith(f"/{leaf}"):  # An edit renamed it.
                scopes = [key.removesuffix(f"/{leaf}")]
            elif key in labels and "/.ATTRIBUTES/" in key:  # An object path has the names of attributes.
                path = "/".join(labels[key].path[: -1 - leaf.count("/")])
                if path and not _UNNAMED_PATH.search(path) and path != layer.name:
                    scopes.append(path)
            if leaf == "kernel" and not layer.kind and "/depthwise_kernel" in original_key:
                leaf = "depthwise_kernel"
            yield Weight(key, specs[key], scopes, leaf, layer.kind, layer.config)


def _named_weights(specs: Mapping[str, Spec], labels: Mapping[str, Label]) -> list[Weight]:
    paths = {key: _path(key, labels[key]) if key in labels else key for key in specs}
    # A variable's name is of use only if no other object's variables share its scope.
    owners = defaultdict(set)
    for key in specs.keys() & labels.keys():
        owners[labels[key].variable.rpartition("/")[0]].add(_owner(labels[key]))
    is_keras_3 = any(path.endswith("/_kernel") for path in paths.values())
    weights = []
    for key in sorted(specs, key=lambda key: natural_order(paths[key])):
        scope, _, leaf = paths[key].removesuffix(":0").rpartition("/")
        weight = Weight(key, specs[key], [scope], leaf)
        if key in labels:
            _use_variable_name(weight, labels[key], owners)
            weight.scopes = list(dict.fromkeys([*weight.scopes, *_attribute_path(key)]))
        if is_keras_3 and leaf == "kernel" and len(weight.spec.shape) > 2:
            weight.kind = "DepthwiseOrTranspose"  # Keras 3's ordinary convolution calls it _kernel.
        elif leaf == "_kernel" and len(weight.spec.shape) > 3:
            weight.kind = "conv"
        if "cudnn_compatible_lstm" in scope:
            weight.config = {"forget_bias": 0.0}
        if not _NOT_WEIGHTS.search(paths[key]) and not _NOT_WEIGHTS.search(weight.name):
            weights.append(weight)
    _tell_namesakes_apart(weights, paths)
    _pair_affixes(weights)
    return weights


def _path(key: str, label: Label) -> str:
    """Keras 3 exports two flat lists of the variables. Only the one in the keys is in the model's order."""
    stored = key.partition("/.ATTRIBUTES/")[0]
    if not _owner(label) and _VARIABLE_LIST.fullmatch(stored.rpartition("/")[0]):
        return stored
    return "/".join(label.path)


def _owner(label: Label) -> tuple[str, ...]:
    """The object that holds the variable. A flat list of all variables is none."""
    owner = label.path[:-1]
    return () if owner and _VARIABLE_LIST.fullmatch(owner[-1]) else owner


def _use_variable_name(weight: Weight, label: Label, owners: Mapping[str, Collection[object]]) -> None:
    scope, _, leaf = label.variable.rpartition("/")
    path_scope = weight.scopes[0]
    weight.leaf = weight.leaf.lstrip("_") or weight.leaf
    if weight.leaf not in LEAVES and (
        leaf in LEAVES or (leaf and _UNNAMED_PATH.search("/".join(label.path)))
    ):
        is_listed = label.path[:-1] != _owner(label)
        if is_listed and (len(owners[scope]) == 1 or leaf in LEAVES):
            weight.scopes, weight.leaf = [scope], leaf
            return
        if leaf in LEAVES and scope and not is_listed:
            weight.leaf = leaf
    if scope and len(owners[scope]) == 1:
        is_named = path_scope != scope and not _UNNAMED_PATH.search(path_scope)
        weight.scopes = [scope, path_scope] if is_named else [scope]


def _tell_namesakes_apart(weights: list[Weight], paths: Mapping[str, str]) -> None:
    """Keras 3 exports a subclassed model's variables in one list, with every kernel called `net/kernel`."""
    counts = Counter(weight.name for weight in weights)
    crowded = {weight.scopes[0] for weight in weights if counts[weight.name] > 1}
    scope = previous = ""
    for weight in weights:
        if weight.scopes[0] in crowded:
            if previous not in _PREDECESSORS.get(weight.leaf, ()):
                scope = paths[weight.key]
            weight.shared_scope, weight.scopes = weight.scopes[0], [scope]
            previous = weight.leaf


def _name_after_ops(weights: list[Weight], uses: list[Use]) -> None:
    """The ops of those namesakes still have their layers' names."""
    nameless = {weight.key: weight for weight in weights if weight.shared_scope}
    names: dict[str, str] = {}
    for use in uses:
        for key in use.keys.values():
            if key not in nameless:
                continue
            shared = nameless[key].shared_scope  # A functional model's name is before it in ops only.
            if inner := f"/{use.scope}".partition(f"/{shared}/")[2]:
                names.setdefault(nameless[key].scopes[0], _STEPS_WITHIN_LAYER.sub("", f"{shared}/{inner}"))
    counts = Counter([*names.values(), *{weight.scopes[0] for weight in weights}])
    for weight in nameless.values():
        if (name := names.get(weight.scopes[0])) and counts[name] == 1:
            weight.scopes = [name]


def _attribute_path(key: str) -> list[str]:
    """What the program that saved a Keras weight called its layer, if that was an attribute of the model."""
    path, is_numbered, _ = key.rpartition("/vars/")
    is_named = is_numbered and "layers" not in path.split("/") and not _UNNAMED_PATH.search(path)
    return [path] if is_named else []


def _pair_affixes(weights: list[Weight]) -> None:
    """Make a layer of `conv1_w` and `conv1_b`, of `W2` and `b2`, and of BERT's `output_*`."""
    pairs: dict[tuple[str, str], dict[str, Weight]] = defaultdict(dict)
    for weight in weights:
        if weight.leaf not in LEAVES and (found := split_affix(weight.leaf)):
            pairs[weight.scopes[0], found.stem][found.leaf] = weight
        if weight.leaf == "output_bias":
            weight.leaf = "bias"
    for (scope, stem), pair in pairs.items():
        if len(pair) < 2 or len(pair["kernel"].spec.shape) < 2:
            continue
        is_bert_head = pair["kernel"].leaf == "output_weights"
        name = pair["kernel"].leaf if stem.isdecimal() else stem
        for leaf, weight in pair.items():
            weight.leaf = leaf
            if is_bert_head:
                weight.scopes, weight.config = [scope or "classifier"], {"outputs_first": True}
            else:
                weight.scopes = [f"{scope}/{name}".lstrip("/") for scope in weight.scopes]


def _read_uses(original: TensorFile, keys: Mapping[str, str]) -> list[Use]:
    is_frozen = original.format == _FROZEN
    if original.location is None:
        return []
    try:
        place = find_graph(original.location)
    except NotFoundError:
        return []
    if place.canonical() == original.location.canonical() and not is_frozen:
        return []  # A V1 checkpoint with no graph beside it.
    shapes = {old: original.spec(old).shape for old in keys if original.spec(old).dtype.is_floating}
    try:
        uses = find_uses(graph.load(place), shapes, is_frozen)
    except Error as error:
        error.reason += (
            " The graph shows how each weight is used, so the port could be wrong without it. To go by names "
            "alone, first copy the weights with `tfless convert`."
        )
        raise
    return [use._replace(keys={leaf: keys[old] for leaf, old in use.keys.items()}) for use in uses]


def _follow_graph(weights: list[Weight], uses: list[Use], is_frozen: bool) -> list[Weight]:
    """The weights in the graph's order. Those that one op uses become one layer."""
    rest = {weight.key: weight for weight in weights}
    ordered: list[Weight] = []
    taken: set[str] = set()
    for use in uses:
        members = {leaf: rest.pop(key) for leaf, key in use.keys.items() if key in rest}
        if not members:
            continue
        if any("/" in weight.leaf for weight in members.values()):  # Part of a layer that the file records.
            ordered += members.values()
            continue
        scopes = _layer_names(use, list(members.values()), taken)
        taken.add(scopes[0])
        for leaf, weight in members.items():
            if weight.leaf in LEAVES and weight.scopes == scopes:
                leaf = weight.leaf  # A name such as recurrent_kernel says more than the op does.
            config = {**weight.config, **use.config}
            ordered.append(replace(weight, scopes=scopes, leaf=leaf, kind=use.kind, config=config))
    return ordered + [weight for weight in rest.values() if not is_frozen or _may_be_weight(weight)]


def _layer_names(use: Use, members: list[Weight], taken: Collection[str]) -> list[str]:
    """Its weights' scope if their names are known, its op's if they have none, else a weight's name."""
    main = members[0]
    is_norm = use.kind in ("batch_norm", "")
    for weight in members if is_norm else [main]:
        if weight.leaf in LEAVES:
            return weight.scopes
    if _UNNAMED_TENSOR.search(main.name) and use.scope and use.scope not in taken:
        return [use.scope]
    return [f"{scope}/{main.leaf}".lstrip("/") for scope in main.scopes]


def _may_be_weight(constant: Weight) -> bool:
    """A graph's other constants are axes, shapes, factors and initial states."""
    dtype, shape, nbytes = constant.spec
    return dtype.is_floating and bool(shape) and nbytes > 0 and not _FILLER.fullmatch(constant.leaf)
