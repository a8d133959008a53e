"""`edit(layout=...)`: a source in PyTorch's or Flax's names and axes, with no model and no framework."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.porting import recurrent, vocabulary
from tfless.porting.fitting import apply_rule
from tfless.porting.inventory import Weight, take_inventory
from tfless.porting.layers import RECURRENT, SourceLayer, Target
from tfless.porting.renaming import matching
from tfless.porting.report import PortError
from tfless.porting.rules import BUILT_IN, PLAIN, require_kind
from tfless.porting.sources import join_attention, list_layers
from tfless.porting.values import Misfit, Value, as_permutation
from tfless.tensors.derived import Derived, Input
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array, Region, make_spec
from tfless.tensors.units import some


def relayout(
    file: TensorFile,
    kept: Mapping[str, str],
    layout: str,
    kinds: Mapping[str, str] | None = None,
    values: TensorFile | None = None,
) -> dict[str, Derived]:
    """The weights among `kept` (keys, and what the edit calls them), by their new names.

    `kinds` has the user's patterns and kinds. `values` holds the tensors under `file`'s keys, if it does not.
    """
    if layout not in tuple(BUILT_IN):
        raise InvalidArgumentError(f"layout is 'torch' or 'flax', not {layout!r}.")
    values = file if values is None else values
    weights = [weight for weight in take_inventory(file).weights if weight.key in kept]
    for weight in weights:
        if file.quantization(weight.key) and not values.spec(weight.key).dtype.is_floating:
            reason = "it is quantized. Add --dequantize (in Python, dequantize=True)."
            raise PortError(reason, path=file.path, tensor=weight.key)
        weight.spec = values.spec(weight.key)
        scope = kept[weight.key].rpartition("/")[0]
        if scope in weight.scopes:  # As after names="path".
            weight.scopes = [scope]
    said = _said_kinds(weights, kinds or {})
    tensors: dict[str, Derived] = {}
    doubtful: dict[str, list[str]] = {}
    for layer in join_attention(list_layers(weights), even_flat=False):
        try:
            choices = _choices(
                layer, layout, next((said[key] for key in layer.stored_keys() if key in said), None)
            )
        except Misfit as misfit:
            reason = f"{layer.name} cannot be laid out for {layout}: {misfit.reason}. Or use --exclude."
            raise PortError(reason, path=file.path) from None
        first, *others = choices.values()
        if any(other != first for other in others):
            doubtful[layer.name] = list(choices)
            continue
        for name, value in first.items():
            if name in tensors:
                raise PortError(f"two weights would be called {name!r}. Try --names path.", path=file.path)
            tensors[name] = _derive(value, values, layer)
    if doubtful:
        name, options = next(iter(doubtful.items()))
        raise PortError(
            f"the file does not say what kind of layer {some(doubtful)} is, and the layout depends on it. "
            f"{name!r} could be {' or '.join(options)}. Say which with --kind PATTERN KIND, as in "
            f"--kind '{name}' {options[0]} (in Python, kinds={{{name!r}: {options[0]!r}}}).",
            path=file.path,
        )
    if not tensors:
        raise PortError("there are no weights to lay out.", path=file.path)
    return tensors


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
    choices = {}
    failure = Misfit("it is of no known kind")
    for kind in [said] if said in readings else _likely_kinds(layer):
        rule = next((rule for rule in BUILT_IN[layout].values() if kind in rule.converters), PLAIN)
        try:
            found = apply_rule(rule.converters[kind], readings[kind], layer, Target(layer.name, rule))
        except Misfit as misfit:
            failure = misfit
        else:
            choices[kind] = {_full_name(layer, kind, name, layout): value for name, value in found.items()}
    if not choices:
        raise failure
    return choices


def _likely_kinds(layer: SourceLayer) -> list[str]:
    """Where neither a config nor a graph tells, the shapes and then the layer's name may."""
    kinds = list(layer.readings)
    if "plain" in kinds and len(kinds) > 1 and next(iter(layer.tensors.values())).ndim == 2:
        kinds.remove("plain")
    if "embedding" in kinds and vocabulary.EMBEDDING.search(layer.name.rpartition("/")[2]):
        return ["embedding"]
    if "dense" in kinds and vocabulary.DENSE.search(layer.name.rpartition("/")[2]):
        return ["dense"]
    if "rms_norm" in kinds:
        return ["rms_norm"] if "rms" in layer.name.lower() or len(kinds) == 1 else ["layer_norm"]
    if "depthwise" not in kinds or len(kinds) == 1 or "plain" in kinds:
        return kinds
    weights = layer.readings["depthwise"]
    *_, channels, multiplier = weights["kernel"].shape
    biases = weights["bias"].shape[-1] if "bias" in weights and weights["bias"].shape else None
    outputs = {"conv": multiplier, "conv_transpose": channels, "depthwise": channels * multiplier}
    kinds = [kind for kind in kinds if kind not in outputs or biases in (None, outputs[kind])]
    if "depthwise" in kinds and vocabulary.DEPTHWISE.search(layer.name):
        return ["depthwise"]
    if "transpose" in layer.name.lower() or ("conv" in kinds and multiplier > 1):
        # Keras 2, slim and TF1 give a depthwise kernel a name of its own.
        kinds = [kind for kind in kinds if kind != "depthwise"]
    return ["dense"] if "dense" in kinds and "conv" not in layer.name.lower() else kinds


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
    permutation = as_permutation(value)
    if permutation and not permutation[1]:
        return Derived(file.spec(keys[0]), inputs, partial(_compute, value, dtype.numpy))
    regions = partial(_stored_region, permutation[1]) if permutation else None
    spec = make_spec(dtype, value.shape, file.spec(keys[0]).nbytes if dtype.is_object else 0)
    return Derived(spec, inputs, partial(_compute, value, dtype.numpy), regions)


def _compute(value: Value, dtype: object, *arrays: Array) -> Array:
    try:
        array = value.compute(dict(zip(value.stored_keys(), arrays, strict=True)))
    except Misfit as misfit:
        raise PortError(f"{misfit.reason}.") from None
    return array.astype(dtype, copy=False)  # type: ignore[call-overload,no-any-return]


def _stored_region(axes: tuple[int, ...], region: Region) -> list[Region | None]:
    return [tuple(region[axes.index(axis)] for axis in range(len(axes)))]
