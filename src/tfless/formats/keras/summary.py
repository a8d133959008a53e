"""What `tfless graph` says of a Keras model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tfless.errors import printable
from tfless.formats.keras.config import carries_code
from tfless.formats.keras.model import Layers, Node
from tfless.tensors.file import Description, TensorFile
from tfless.tensors.layers import Layer
from tfless.tensors.pieces import Spec
from tfless.tensors.units import counted

_WIDEST_COLUMN = 60
_MOST_WEIGHTS_SHOWN = 6


def describe(file: TensorFile) -> Description | None:
    """For a file of another format, such as a SavedModel's variables; None unless it has Keras layers."""
    layers = file.layers()
    return summarise(file, layers) if isinstance(layers, Layers) and layers else None


def summarise(file: TensorFile, listed: Layers) -> Description:
    model, root, specs = listed.model, listed.model.root, file.intact_specs()[0]
    with_code = _layers_with_code(root)
    layers = [_record(layer, specs) for layer in listed]
    weights = [key for key in specs if file.roles.of(key) == "weight"]
    parameters = _count(weights, specs)
    facts = {
        "path": file.path,
        "format": file.format,
        "keras_version": model.version or None,
        "name": root.name or None,
        "kind": root.kind or None,
        "parameters": parameters,
        "optimizer": model.optimizer or None,
        "layers": layers,
        "layers_with_code": with_code,
    }
    writer = f"written by Keras {model.version}" if model.version else "with no Keras version recorded"
    totals = [counted(len(layers), "layer")] if layers else []
    totals.append(counted(parameters, "parameter"))
    if model.optimizer:
        totals.append(f"optimizer {model.optimizer}")
    title = f"{root.kind} model {root.name!r}" if root.kind else "Weights only"
    lines = [f"{file.path}: {file.format}, {writer}", f"{title}: {', '.join(totals)}"]
    if layers:
        lines += ["", *_table(layers)]
    else:
        lines.append("The file does not record its layers' order. `tfless ls --tree` lists the weights.")
    if with_code:
        lines += ["", "These layers carry Python code, which Keras runs on loading and tfless never does:"]
        lines += [f"  {name}" for name in with_code]
    return Description(facts, list(map(printable, lines)))


def _layers_with_code(root: Node) -> list[str]:
    names = []
    models = [("", root)]
    for prefix, model in models:
        if not any(child.config for child in model.children) and carries_code(model.kind, model.config):
            names.append(prefix[:-1] or model.name)  # A subclassed model, with the code in its own config.
        for child in model.children:
            if child.is_model:
                models.append((f"{prefix}{child.name}/", child))
            elif carries_code(child.kind, child.config):
                names.append(prefix + child.name)
    return names


def _count(keys: Iterable[str], specs: Mapping[str, Spec]) -> int:
    return sum(math.prod(specs[key].shape) for key in keys)


def _record(layer: Layer, specs: Mapping[str, Spec]) -> dict[str, Any]:
    return {
        "name": layer.name,
        "kind": layer.kind,
        "parameters": _count(layer.weights.values(), specs),
        "weights": {name: {"key": key, "shape": specs[key].shape} for name, key in layer.weights.items()},
        "config": layer.config,
    }


def _table(layers: list[dict[str, Any]]) -> list[str]:
    rows = [("Layer", "Class", "Parameters", "Weights")]
    for layer in layers:
        shapes = [f"{name} {list(weight['shape'])}" for name, weight in layer["weights"].items()]
        if len(shapes) > _MOST_WEIGHTS_SHOWN:
            shapes = [counted(len(shapes), "weight")]
        count = f"{layer['parameters']:,}" if shapes else ""
        rows.append((printable(layer["name"]), printable(layer["kind"]), count, ", ".join(shapes)))
    widths = [min(max(len(row[column]) for row in rows), _WIDEST_COLUMN) for column in range(3)]
    return [
        f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {count:>{widths[2]}}  {shapes}".rstrip()
        for name, kind, count, shapes in rows
    ]
