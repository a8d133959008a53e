"""Recurrent layers, Keras's and TF1's, in one form: a kernel, a recurrent kernel and a bias."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tfless.porting.layers import SourceLayer, Weights
from tfless.porting.values import Misfit, Shifted, Value, concatenate
from tfless.tensors.units import some

RESET_BEFORE = (
    "it is a GRU with reset_after=False, as TF1's GRUCell is. That applies the reset gate before the "
    "product, and PyTorch and Flax apply it after. Write the cell yourself, and copy its weights by hand"
)

_KINDS_BY_GATES = {1: "rnn", 3: "gru", 4: "lstm"}
_DIRECTION = re.compile(r"(?i)(?:(forward|backward)(?:_\w+)?|(fw|bw))")
_LEVEL = re.compile(r"(?i)cell_?(\d+)")
_WRAPPER = re.compile(
    r"(?i)(?:\w*?_)?(?:multi_?rnn|basic_?rnn|basic_?lstm|lstm|gru|rnn|fused|block)_?cell(?:_\d+)?|cell|Linear"
)


class Place(NamedTuple):
    """Where a cell sits in a network."""

    network: str
    level: int | None
    direction: str

    @property
    def name(self) -> str:
        level = "" if self.level is None else f"l{self.level}"
        return "/".join(filter(None, (self.network, level, self.direction)))


def place_of(scope: str) -> Place:
    """`rnn/fw/multi_rnn_cell/cell_1/lstm_cell` is the forward cell of level 1 of `rnn`."""
    network, level, direction = [], None, ""
    for step in scope.split("/"):
        if _DIRECTION.fullmatch(step):
            direction = "forward" if step[0] in "fF" else "backward"
        elif match := _LEVEL.fullmatch(step):
            level = int(match[1][:9])
        elif not _WRAPPER.fullmatch(step) and not (level is not None and step == "bidirectional_rnn"):
            network.append(step)
    if not network and level is None and not direction:
        return Place(scope, None, "")
    return Place("/".join(network), level, direction)


def keras_cell(weights: Weights) -> dict[str, Weights]:
    recurrent = weights["recurrent_kernel"]
    if recurrent.ndim != 2 or weights["kernel"].ndim != 2 or not recurrent.shape[0]:
        return {}
    gates, rest = divmod(recurrent.shape[1], recurrent.shape[0])
    return {} if rest or gates not in _KINDS_BY_GATES else {_KINDS_BY_GATES[gates]: weights}


def resets_before(weights: Weights, config: Mapping[str, Any]) -> bool:
    if "reset_after" in config:
        return not config["reset_after"]
    return "bias" in weights and weights["bias"].ndim == 1


def tf1_cell(kind: str, weights: Weights, forget_bias: float) -> dict[str, Weights]:
    """One kernel takes the input and the state together. An LSTM's gates are i, c, f, o."""
    kernel, bias = weights["kernel"], weights.get("bias")
    if kernel.ndim != 2 or bias is None:
        return {}
    try:
        units = kernel.shape[1]
        if kind == "lstm":
            units = weights["projection"].shape[-1] if "projection" in weights else units // 4
            kernel, bias = _forget_gate_second(kernel, 0.0), _forget_gate_second(bias, forget_bias)
        inputs = kernel.shape[0] - units
        parts = {"kernel": kernel.part(0, inputs), "recurrent_kernel": kernel.part(inputs, inputs + units)}
    except Misfit:
        return {}
    return {kind: {**weights, **parts, "bias": bias}}


def lacks_forget_bias(layer: SourceLayer, kind: str) -> bool:
    """Whether, taken as `kind`, it is a TF1 LSTM cell whose bias cannot be worked out."""
    return kind == "lstm" and "recurrent_kernel" not in layer.tensors and "forget_bias" not in layer.config


def forget_bias_needed(names: Collection[str]) -> str:
    return (
        "A TF1 LSTM cell adds forget_bias to its bias as it runs, and no graph shows the value for "
        f"{some(names)}. Put the checkpoint's .meta file beside it, or give the value that the cell was "
        "built with: forget_bias=1.0 (--forget-bias 1) if that was TensorFlow's default."
    )


def _forget_gate_second(value: Value, offset: float) -> Value:
    input_gate, candidate, forget_gate, output_gate = value.split(4, axis=-1)
    if offset:
        forget_gate = Shifted(forget_gate, offset)
    return concatenate([input_gate, forget_gate, candidate, output_gate], axis=-1)
