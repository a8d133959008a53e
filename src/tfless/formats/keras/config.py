"""The tree of layers that a model's JSON config describes, before any weight is found. Nothing is run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tfless.formats.keras import classes
from tfless.formats.keras.classes import as_mapping, as_text, snake_case
from tfless.formats.keras.model import MAX_LAYER_DEPTH, Node, require_depth


def described(entry: Mapping[str, Any]) -> Node:
    """One layer, from `{"class_name": ..., "config": ...}`, without what is inside it."""
    config = as_mapping(entry.get("config"))
    shape = as_mapping(entry.get("build_config")).get("input_shape") or entry.get("build_input_shape")
    if shape and config:
        config = {"input_shape": shape, **config}
    kind = classes.current_name(as_text(entry.get("class_name")))
    name = as_text(config.get("name")) or as_text(entry.get("name")) or snake_case(kind)
    is_frozen = config.get("trainable", entry.get("trainable")) is False
    node = Node(name, kind, config, is_model=kind in classes.MODELS, is_frozen=is_frozen)
    if isinstance(entry.get("shared_object_id"), int):
        node.shared_id = entry["shared_object_id"]
    if kind.startswith("CuDNN"):
        node.doubt = f"is a {kind}, whose weights are laid out as no Keras 3 layer's are"
    return node


def skeleton(entry: Mapping[str, Any], generation: int, depth: int = 0) -> Node:
    """A model or layer, and all that its class and config say is inside it."""
    require_depth(depth)
    node = described(entry)
    listed = _listed_layers(entry)
    if listed is None:
        # A Bidirectional doubles what is inside it, so a few within one another must use up the depth.
        depth += MAX_LAYER_DEPTH // 3 if node.kind == "Bidirectional" else 0
        for step, inner in _inner_layers(node):
            child = skeleton(inner, generation, depth + 1)
            child.step = step
            child.is_frozen |= node.is_frozen
            node.children.append(child)
        if node.kind == "StackedRNNCells":
            number_members(node.children, "cells")
        name_inner_layers(node, generation)
        return node
    node.is_model = True
    node.children = [skeleton(layer, generation, depth + 1) for layer in listed]
    if node.kind == "Sequential":
        node.children = [child for child in node.children if child.kind != "InputLayer"]
    number_members(node.children, "layers")
    return node


def number_members(members: Iterable[Node], attribute: str) -> None:
    """In a list, Keras 3 stores a layer under its class and a counter, whatever the layer's name."""
    counts: Counter[str] = Counter()
    for member in members:
        name = snake_case(member.kind)
        if name:
            member.step = f"{attribute}/{name}_{counts[name]}" if counts[name] else f"{attribute}/{name}"
        counts[name] += 1


def name_inner_layers(node: Node, generation: int) -> None:
    """Name the insides of Keras's own classes alike in every file. Keras 2 numbers cells as it goes."""
    for place, child in enumerate(node.children):
        if node.kind == "StackedRNNCells":
            child.part = str(place)
        elif child.step == "cell" and (node.kind in classes.CELLS or node.kind == "RNN"):
            child.part = ""
            if node.kind in classes.CELLS:
                child.name = snake_case(classes.CELLS[node.kind])
            if child.kind == "ConvLSTMCell" and generation < 3:
                child.scope = ""
        elif node.kind == "Bidirectional":
            child.part = (child.step or "").removesuffix("_layer")
            if not child.name.startswith(f"{child.part}_"):
                child.name = f"{child.part}_{child.name}"
        elif node.kind == "TimeDistributed":
            child.part = ""
            if generation < 3 or child.is_model:
                child.scope = ""


def _listed_layers(entry: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """A functional or sequential model's layers; None for anything else."""
    config = entry.get("config")
    kind = classes.current_name(as_text(entry.get("class_name")))
    # An early Sequential's config is the list itself.
    listed = config if isinstance(config, list) else as_mapping(config).get("layers")
    if not isinstance(listed, list) or not (kind in classes.MODELS or "input_layers" in as_mapping(config)):
        return None
    # Keras 3 lists `x + y` among the layers, but it is none.
    return [it for it in map(as_mapping, listed) if not as_text(it.get("module")).startswith("keras.src.ops")]


def _inner_layers(node: Node) -> Iterator[tuple[str | None, Mapping[str, Any]]]:
    """The attribute and config of each layer that one of Keras's classes makes or wraps."""
    config = node.config

    def made(kind: str, name: str, **settings: Any) -> dict[str, Any]:
        return {"class_name": kind, "name": name, "config": settings if config else {}}

    use_bias = config.get("use_bias", True)
    if node.kind in classes.CELLS:
        yield "cell", made(classes.CELLS[node.kind], "cell", use_bias=use_bias)
    elif node.kind in classes.ATTENTIONS:
        for attribute, name in classes.PROJECTIONS.items():
            yield attribute, made("EinsumDense", name, bias_axes=use_bias)
    elif node.kind == "RNN":
        yield "cell", as_mapping(config.get("cell")) or made("RNNCell", "cell")
    elif node.kind == "StackedRNNCells":
        for cell in config["cells"] if isinstance(config.get("cells"), list) else ():
            yield None, as_mapping(cell)
    elif node.kind == "TimeDistributed":
        yield "layer", as_mapping(config.get("layer")) or made("", "layer")
    elif node.kind == "Bidirectional":
        forward = as_mapping(config.get("layer")) or made("RNN", "layer")
        yield "forward_layer", forward
        yield "backward_layer", as_mapping(config.get("backward_layer")) or forward


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Every JSON object in a config, at any depth."""
    values = [value]
    for value in values:
        if isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            values += value.values()
            yield value


def carries_code(kind: str, config: Mapping[str, Any]) -> bool:
    """Whether a layer's config holds Python bytecode. A named function is only a name."""
    for entry in objects_in({"class_name": kind, "config": config}):
        function = as_mapping(entry.get("config")).get("function")
        if entry.get("class_name") == "Lambda" and isinstance(function, list):
            return True
        if entry.get("class_name") == "__lambda__":
            return True
        if "lambda" in (entry.get("function_type"), entry.get("output_shape_type")):
            return True
    return False
