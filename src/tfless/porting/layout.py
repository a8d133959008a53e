"""`edit(layout=...)`: a source in PyTorch's or Flax's names and axes, with no model and no framework."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.porting import recurrent, settings, vocabulary
from tfless.porting.fitting import apply_rule
from tfless.porting.inventory import Weight, take_inventory
from tfless.porting.layers import KINDS, RECURRENT, SourceLayer, Target
from tfless.porting.renaming import matching
from tfless.porting.report import PortError
from tfless.porting.rules import BUILT_IN, PLAIN, require_kind
from tfless.porting.sources import join_attention, list_layers
from tfless.porting.transfer import copy_in_strips
from tfless.porting.values import Constant, Misfit, Stored, Value, as_permutation
from tfless.tensors.derived import Derived, Input, borrowed
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array, Region, make_spec
from tfless.tensors.units import some


def relayout(
    file: TensorFile,
    kept: Mapping[str, str],
    layout: str,
    kinds: Mapping[str, str] | None = None,
    values: TensorFile | None = None,
    forget_bias: float | None = None,
    notes: list[str] | None = None,
) -> dict[str, Derived]:
    """The weights among `kept` (keys, and what the edit calls them), by their new names.

    `kinds` has the user's patterns and kinds. `values` holds the tensors under `file`'s keys, if it does not.
    What the user's model must get right is added to `notes`.
    """
    if layout not in tuple(BUILT_IN):
        raise InvalidArgumentError(f"layout is 'torch' or 'flax', not {layout!r}.")
    values = file if values is None else values
    inventory = take_inventory(file)
    weights = [weight for weight in inventory.weights if weight.key in kept]
    for weight in weights:
        if file.quantization(weight.key) and not values.spec(weight.key).dtype.is_floating:
            reason = "it is quantized. Add --dequantize (in Python, dequantize=True)."
            raise PortError(reason, path=file.path, tensor=weight.key)
        weight.spec = values.spec(weight.key)
        scope = kept[weight.key].rpartition("/")[0]
        if scope in weight.scopes:  # As after names="path".
            weight.scopes = [scope]
    said = _said_kinds(weights, kinds or {})
    unheeded = set(said.values())
    tensors: dict[str, Derived] = {}
    doubtful: dict[str, list[str]] = {}
    cells: list[str] = []  # Those whose forget_bias is unknown.
    cautions: dict[str, list[str]] = {}
    for layer in join_attention(list_layers(weights, forget_bias), even_flat=False):
        try:
            choices = _choices(layer, layout, said.get(layer.stored_keys()[0]))
        except Misfit as misfit:
            reason = f"{layer.name} cannot be laid out for {layout}: {misfit.reason}. Or use --exclude."
            raise PortError(reason, path=file.path) from None
        first, *others = choices.values()
        unheeded -= choices.keys()
        if any(other != first for other in others):
            doubtful[layer.name] = list(choices)
            continue
        kind = next(iter(choices))
        if recurrent.lacks_forget_bias(layer, kind):
            cells.append(layer.name)
        for text in _cautions(layer, kind, layout):
            cautions.setdefault(text, []).append(layer.name)
        for name, value in first.items():
            if name in tensors:
                raise PortError(
                    f"two weights would be called {name!r}. If --names path does not tell them apart, lay "
                    f"out {some([kept[key] for key in layer.stored_keys()])} alone, with --include and "
                    "--rename. Then --exclude them, and give that file to --add.",
                    path=file.path,
                )
            tensors[name] = _derive(value, values, layer)
    if unheeded:
        kind = min(unheeded)
        names = [weight.name for weight in weights if said.get(weight.key) == kind]
        raise PortError(f"{some(names)} cannot be {kind}.", path=file.path)
    if doubtful:
        name, options = next(iter(doubtful.items()))
        options.sort(key=KINDS.index)
        raise PortError(
            f"the file does not say what kind of layer {some(doubtful)} is, and the layout depends on it. "
            f"{name!r} could be {' or '.join(options)}. Say which with --kind PATTERN KIND, as in "
            f"--kind '{name}' {options[0]} (in Python, kinds={{{name!r}: {options[0]!r}}}).",
            path=file.path,
        )
    if cells:
        raise PortError(
            f"the weights cannot be laid out yet. {recurrent.forget_bias_needed(cells)}", path=file.path
        )
    if not tensors:
        raise PortError("there are no weights to lay out.", path=file.path)
    if notes is not None:
        notes += [f"{some(names)}: {text}" for text, names in cautions.items()]
    return tensors


def _cautions(layer: SourceLayer, kind: str, layout: str) -> Iterator[str]:
    """Where the framework's own recurrent layer would not compute what the source's does."""
    if kind not in RECURRENT:
        return
    for setting, name in settings.unusual_activations(layer).items():
        yield f"the source has {setting}={name!r}, so the model's cell needs that too."
    if (kind, layout) == ("gru", "flax") and "bias" in layer.readings[kind]:
        yield "Flax's GRUCell has no dense_h.bias. Replace its dense_h by a Linear that has one."


def _said_kinds(weights: list[Weight], kinds: Mapping[str, str]) -> dict[str, str]:
    """The kind that the user gives each key. The first pattern that fits counts."""
    if not isinstance(kinds, Mapping):
        raise InvalidTypeError("give kinds as {pattern: kind}.")
    said: dict[str, str] = {}
    for pattern, kind in kinds.items():
        kind = "dense" if kind == "kernel" else kind
        require_kind(kind)
        said = dict.fromkeys(matching(weights, pattern), kind) | said
    return said


def _choices(layer: SourceLayer, layout: str, said: str | None) -> dict[str, dict[str, Value]]:
    """The layer's tensors by their new names, for each kind that it may be."""
    if said == "plain":
        scope = layer.name.rpartition("/")[0] if "plain" in layer.readings else layer.name
        return {said: {_dotted(scope, leaf): value for leaf, value in layer.tensors.items()}}
    if layer.obstacle:
        raise Misfit(layer.obstacle)
    readings = dict(layer.readings)
    if said == "embedding" and len(layer.tensors) == 1 and "dense" in readings:
        readings[said] = {"embeddings": next(iter(layer.tensors.values()))}
    if said == "dense" and "embedding" in readings:
        readings.setdefault(said, {"kernel": readings["embedding"]["embeddings"]})
    choices: dict[str, dict[str, Value]] = {}
    failure = Misfit("it is of no known kind")
    # A pattern may cover a whole block, whose norms are not the kernels that the user means.
    kinds = [said] if said in readings else _likely_kinds(layer)
    for kind in kinds:
        rule = next((rule for rule in BUILT_IN[layout].values() if kind in rule.converters), PLAIN)
        try:
            found = apply_rule(rule.converters[kind], readings[kind], layer, Target(layer.name, rule))
        except Misfit as misfit:
            failure = misfit
            choices[kind] = {}  # It is still in doubt.
        else:
            choices[kind] = {
                _full_name(layer, kind, name, layout): value
                for name, value in found.items()
                if _is_wanted(name, value, kind, layout)
            }
    if not any(choices.values()):
        raise failure
    return choices


def _likely_kinds(layer: SourceLayer) -> list[str]:
    """Where neither a config nor a graph tells, the layer's name and shapes may."""
    kinds, name = list(layer.readings), layer.name.rpartition("/")[2]
    if "embedding" in kinds and vocabulary.EMBEDDING.search(name):
        return ["embedding"]
    if "dense" in kinds and vocabulary.DENSE.search(name):
        return ["dense"]
    if "layer_norm" in kinds:  # The other norms that it may be have the same layout.
        return ["layer_norm"]
    if "plain" in kinds:
        return ["plain"] if "prelu" in kinds else kinds
    if "depthwise" in kinds and len(kinds) > 1:
        return _likely_convolutions(layer, name)
    return kinds


def _likely_convolutions(layer: SourceLayer, name: str) -> list[str]:
    weights = layer.readings["depthwise"]
    first, *_, inputs, outputs = weights["kernel"].shape
    bias = weights.get("bias")
    if "dense" in layer.readings and not vocabulary.CONVOLUTION.search(name):
        # Only GPT-2's kernel, [1, in, out], and one whose bias shows its heads are surely dense.
        is_sure = bias is not None and (first == 1 or bias.ndim > 1)
        return ["dense"] if is_sure else ["conv", "dense"]
    widths = {"conv": outputs, "conv_transpose": inputs, "depthwise": inputs * outputs}
    kinds = [kind for kind in widths if kind in layer.readings]
    if bias is not None:
        kinds = [kind for kind in kinds if math.prod(bias.shape) == widths[kind]]
    if "depthwise" in kinds and vocabulary.DEPTHWISE.search(layer.name):
        return ["depthwise"]
    # Keras 2, slim and TF1 give a depthwise kernel a name of its own; one with another name ends in 1.
    is_ordinary = "conv" in kinds and (outputs > 1 or vocabulary.DEFAULT_CONVOLUTION.fullmatch(name))
    if is_ordinary or "transpose" in name.lower():
        return [kind for kind in kinds if kind != "depthwise"]
    return kinds


def _is_wanted(name: str, value: Value, kind: str, layout: str) -> bool:
    """Flax's norms can do without a scale or a bias. Of PyTorch's, a LayerNorm can do without a bias."""
    if not isinstance(value, Constant):
        return True
    return layout == "torch" and (kind, name) != ("layer_norm", "bias")


def _dotted(*steps: str) -> str:
    return ".".join(filter(None, steps)).replace("/", ".")


def _full_name(layer: SourceLayer, kind: str, parameter: str, layout: str) -> str:
    if kind == "plain":
        return _dotted(layer.name)
    if kind not in RECURRENT:
        return _dotted(layer.name, parameter)
    place = recurrent.place_of(layer.names[-1])
    network = recurrent.place_of(layer.name).network.removesuffix(f"l{place.level}").rstrip("/")
    if layout == "torch":
        suffix = "_reverse" if layer.direction == "backward" else ""
        return _dotted(network, f"{parameter}_l{place.level or 0}{suffix}")
    level = "" if place.level is None else f"l{place.level}"
    return _dotted(network, level, layer.direction and f"{layer.direction}_rnn", "cell", parameter)


def _derive(value: Value, file: TensorFile, layer: SourceLayer) -> Derived:
    keys = value.stored_keys()
    dtype = file.spec((keys or layer.stored_keys())[0]).dtype
    inputs = [Input(file, key) for key in keys]
    if isinstance(value, Stored):
        return borrowed(file, value.key)
    permutation = as_permutation(value)
    regions = partial(_stored_region, permutation[1]) if permutation else None
    compute = partial(_compute, value, dtype)
    return Derived(make_spec(dtype, value.shape), inputs, compute, regions, transposes=regions is not None)


def _compute(value: Value, dtype: DType, *arrays: Array) -> Array:
    try:
        array = value.compute(dict(zip(value.stored_keys(), arrays, strict=True)))
    except Misfit as misfit:
        raise PortError(f"{misfit.reason}.") from None
    if array.flags.c_contiguous:
        return array.astype(dtype.numpy, copy=False)
    ordered = np.empty(array.shape, dtype.numpy)
    copy_in_strips(array, ordered)
    return ordered


def _stored_region(axes: tuple[int, ...], region: Region) -> list[Region | None]:
    return [tuple(region[axes.index(axis)] for axis in range(len(axes)))]
