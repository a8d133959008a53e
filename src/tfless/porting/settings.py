"""What weights cannot fix: settings that live in the model's code."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tfless.porting.layers import CONVOLUTIONS, NORMS, RECURRENT, SourceLayer
from tfless.porting.matching import Pair
from tfless.tensors.layers import Layer
from tfless.tensors.units import some

# TensorFlow's fused batch norm raises an epsilon of 1e-5 to 1.001e-5, and Keras's ResNets follow it.
_EPSILON_TOLERANCE = 2e-3
_USUAL_ACTIVATIONS = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_DEFAULT_EPSILON = {"torch": 1e-5, "flax": 1e-6}


def conflicts(pair: Pair, framework: str, keras_generation: int | None) -> Iterator[str]:
    """The settings that the source records and the model contradicts, each with what to write."""
    source, target = pair.source, pair.target
    where = f"{target.name or 'the model'} ({type(target.module).__name__})"
    for setting, attribute in target.rule.settings.items():
        recorded = source.config.get(setting)
        if setting == "groups" and recorded == -1:  # A group for each channel.
            recorded = next(iter(pair.fit.values.values())).shape[0]
        if recorded in (None, [], ()) or not hasattr(target.module, attribute):
            continue
        actual = getattr(target.module, attribute)
        if recorded == "hard_sigmoid" and keras_generation in (1, 2) and callable(actual):
            if not math.isclose(actual(1.0), 0.7, rel_tol=1e-4):
                yield (
                    f"{where} has {attribute}={_shown(actual)}, but the source's {source.name} has Keras 2's "
                    f"hard_sigmoid, of slope 0.2. Write {attribute}=lambda x: nnx.hard_sigmoid(1.2 * x)."
                )
        elif not _agree(setting, recorded, actual):
            yield (
                f"{where} has {attribute}={_shown(actual)}, but the source's {source.name} has "
                f"{setting}={_shown(recorded)}. Write {attribute}={_as_code(recorded, attribute)}."
            )
    if pair.fit.kind in RECURRENT:
        for setting, recorded in unusual_activations(source).items():
            if setting not in target.rule.settings:
                yield (
                    f"{where} has no exact equivalent of the source's {source.name}, which has "
                    f"{setting}={recorded!r}: it always uses {_USUAL_ACTIVATIONS[setting]}."
                )
    if pair.fit.spare_biases and not (framework == "flax" and pair.fit.kind in RECURRENT):
        argument = "bias" if framework == "torch" else "use_bias"
        yield f"{where} has a bias, but the source's {source.name} has none. Write {argument}=False."


def _agree(setting: str, recorded: Any, actual: Any) -> bool:
    if setting == "epsilon":
        is_number = isinstance(recorded, int | float) and isinstance(actual, int | float)
        return is_number and math.isclose(recorded, actual, rel_tol=_EPSILON_TOLERANCE)
    if setting in ("strides", "dilation_rate"):
        ours, theirs = _per_axis(recorded), _per_axis(actual or 1)
        # Lite's 1-D convolution has a first axis more.
        return ours in (theirs, (1, *theirs)) or len({*ours, *theirs}) == 1
    return bool(recorded == getattr(actual, "__name__", actual))


def _per_axis(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return repr(value[0] if len(set(map(repr, value))) == 1 else tuple(value))
    return str(getattr(value, "__name__", repr(value)))


def _as_code(value: Any, attribute: str) -> str:
    return f"nnx.{value}" if attribute.endswith("_fn") else _shown(value)


def cautions(pairs: Sequence[Pair], layers: Sequence[Layer], framework: str) -> Iterator[str]:
    """What the model's own code must get right, and tfless cannot see."""
    advice: dict[str, list[str]] = {}
    for pair in pairs:
        for text in _layer_cautions(pair, framework):
            advice.setdefault(text, []).append(pair.target.name or "the model")
    for text, names in advice.items():
        yield f"{some(names)}: {text}"
    if framework == "torch":
        yield from _flatten_cautions(pairs, layers)


def _layer_cautions(pair: Pair, framework: str) -> Iterator[str]:
    config, target, kind = pair.source.config, pair.target, pair.fit.kind
    if kind in CONVOLUTIONS and framework == "torch":
        yield from _torch_padding(pair)
    elif kind in CONVOLUTIONS and "padding" in config:
        padding, recorded = target.setting("padding", None), str(config["padding"]).upper()
        if isinstance(padding, str) and padding.upper() != recorded:
            yield f"the model pads as {padding!r}, and the source does not. Write padding={recorded!r}."
    if kind in NORMS and "epsilon" not in config:
        epsilon = target.setting(target.rule.settings.get("epsilon", "eps"), None)
        if epsilon in (_DEFAULT_EPSILON[framework], _DEFAULT_EPSILON["torch"]):
            yield (
                f"the source does not record epsilon, and the model has {epsilon:g}. "
                "Keras's and slim's default is 1e-3; BERT's is 1e-12."
            )
    if kind == "gru" and "reset_after" not in config and "bias" not in pair.source.readings[kind]:
        yield "with no bias, the source does not show reset_after. The model computes reset_after=True."
    if target.setting("batch_first", True) is False and not config.get("time_major"):
        yield "the model takes time as its first axis, and TensorFlow the batch. Write batch_first=True."
    if config.get("merge_mode", "concat") != "concat":
        yield f"the source has merge_mode={config['merge_mode']!r}, so merge the two directions that way."
    if config.get("go_backwards") and not pair.source.direction:
        yield "the source has go_backwards=True, so reverse the input in time."


def unusual_activations(source: SourceLayer) -> dict[str, Any]:
    """Those of a recurrent layer that PyTorch's and Flax's cells do not use by default."""
    recorded = {setting: source.config.get(setting, usual) for setting, usual in _USUAL_ACTIVATIONS.items()}
    return {setting: name for setting, name in recorded.items() if name != _USUAL_ACTIVATIONS[setting]}


def _torch_padding(pair: Pair) -> Iterator[str]:
    config, target = pair.source.config, pair.target
    sizes, strides = target.setting("kernel_size", ()), target.setting("stride", ())
    dilations = target.setting("dilation", ())
    if not all(isinstance(it, tuple) and it for it in (sizes, strides, dilations)):
        return
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    padding, recorded = target.setting("padding", ()), config.get("padding")
    is_padded = padding == "same" or (isinstance(padding, tuple) and any(padding))
    if recorded == "causal":
        yield f"the source's padding is causal. Write padding=0, and F.pad(x, ({spans[0] - 1}, 0)) first."
    if recorded != "same" and not (recorded is None and is_padded and max(strides) > 1):
        return
    shape = config.get("input_shape")
    lengths: Sequence[Any] = [None] * len(spans)
    if isinstance(shape, list | tuple) and len(shape) == len(spans) + 2 and pair.fit.kind != "conv_transpose":
        lengths = shape[2:] if config.get("data_format") == "channels_first" else shape[1:-1]
    totals = []
    for span, stride, length in zip(spans, strides, lengths, strict=True):
        remainder = length % stride if isinstance(length, int) else 0
        totals.append(max(span - (remainder or stride), 0))
    before = tuple(total // 2 for total in totals)
    lead = "the source's SAME padding is" if recorded else "if the source's padding is SAME, it is"
    if all(total % 2 == 0 for total in totals):
        if recorded and padding not in ("same", before):
            yield f"{lead} {_shown(before)} on each side. Write padding={_shown(before)}."
    elif pair.fit.kind == "conv_transpose":
        yield f"{lead} uneven. Write padding={_shown(before)}, no output_padding, and drop the last output."
    elif padding != "same":
        sides = tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))
        when = "" if all(lengths) or max(strides) == 1 else " where the stride divides the input's size"
        yield f"{lead} uneven{when}. Write padding=0, and call F.pad(x, {sides}) first."


def _flatten_cautions(pairs: Sequence[Pair], layers: Sequence[Layer]) -> Iterator[str]:
    advice = "TensorFlow flattens with channels last, so write x.movedim(1, -1).flatten(1) before it."
    channels = {
        pair.target.setting("out_channels", 0)
        for pair in pairs
        if pair.fit.kind in CONVOLUTIONS and pair.source.config.get("data_format") != "channels_first"
    } - {0}
    if not channels:
        return
    must_guess = not any(layer.config and not layer.weights for layer in layers)  # No Flatten is listed.
    flattened = _keys_after_flatten(layers)
    widths = {pair.target.setting("out_features", 0) for pair in pairs}
    for pair in pairs:
        if pair.fit.kind != "dense":
            continue
        inputs = pair.target.setting("in_features", 0)
        if flattened.intersection(pair.source.stored_keys()) or pair.source.config.get("flattened_from"):
            yield f"{pair.target.name!r} follows a flatten after a convolution. {advice}"
        elif must_guess and inputs not in widths | channels and any(inputs % it == 0 for it in channels):
            yield f"{pair.target.name!r} seems to follow a flatten after a convolution. {advice}"


def _keys_after_flatten(layers: Sequence[Layer]) -> set[str]:
    keys: set[str] = set()
    is_map = is_flattened = False
    for layer in layers:
        if "Conv" in layer.kind:
            is_map, is_flattened = True, False
        elif layer.kind.startswith("Global"):
            is_map = False
        elif layer.kind == "Flatten" or (
            layer.kind == "Reshape" and len(layer.config.get("target_shape", ())) == 1
        ):
            is_map, is_flattened = False, is_map
        elif layer.kind == "Dense" and is_flattened:
            keys.update(layer.weights.values())
            is_flattened = False
    return keys
