"""Flax's rows of the table. It keeps TensorFlow's axes, but for depthwise and transposed convolutions."""

from __future__ import annotations

import math

from tfless.porting import conversions
from tfless.porting.conversions import reset_gate_first, with_bias
from tfless.porting.layers import PROJECTIONS, Rule, Target, Weights
from tfless.porting.values import IfZero, Misfit, Summed, Value, concatenate

_INPUT_GATES = ("ii", "if_", "ig", "io")
_STATE_GATES = ("hi", "hf", "hg", "ho")
_PROJECTIONS = ("query", "key", "value", "out")
_DENSE_PAIR = ("dense_i", "dense_h")


def linear(weights: Weights, target: Target) -> dict[str, Value]:
    return with_bias(weights, {"kernel": conversions.matrix(weights, target.setting("in_features", None))})


def linear_general(weights: Weights, target: Target) -> dict[str, Value]:
    inputs, outputs = target.module.in_features, target.module.out_features
    kernel = weights["kernel"]
    if kernel.shape == (math.prod(inputs), math.prod(outputs)):
        kernel = kernel.reshape(*inputs, *outputs)
    return with_bias(weights, {"kernel": kernel}, outputs)


def convolution(weights: Weights, target: Target) -> dict[str, Value]:
    return with_bias(weights, {"kernel": weights["kernel"]})


def depthwise(weights: Weights, target: Target) -> dict[str, Value]:
    kernel = weights["kernel"]
    conversions.require_groups(kernel, target.setting("feature_group_count", None), "feature_group_count")
    return with_bias(weights, {"kernel": kernel.reshape(*kernel.shape[:-2], 1, -1)})


def conv_transpose(weights: Weights, target: Target) -> dict[str, Value]:
    kernel = weights["kernel"]
    if not target.setting("transpose_kernel", True):
        # What that option would do to the kernel at each call.
        spatial = kernel.ndim - 2
        kernel = kernel.flip(*range(spatial)).transpose(*range(spatial), spatial + 1, spatial)
    return with_bias(weights, {"kernel": kernel})


def prelu(weights: Weights, target: Target) -> dict[str, Value]:
    alpha = weights["alpha"]
    if math.prod(alpha.shape) != 1:
        raise Misfit(f"it has {math.prod(alpha.shape)} slopes, and Flax's PReLU has one")
    return {"negative_slope": alpha.reshape()}


def _two_kernels(weights: Weights, bias: str) -> dict[str, Value]:
    values = {"dense_i.kernel": weights["kernel"], "dense_h.kernel": weights["recurrent_kernel"]}
    if "bias" in weights:
        values[bias] = weights["bias"]
    return values


def simple_cell(weights: Weights, target: Target) -> dict[str, Value]:
    if target.setting("residual", False):
        raise Misfit("write residual=False")
    return _two_kernels(weights, "dense_i.bias")


def fused_lstm(weights: Weights, target: Target) -> dict[str, Value]:
    return _two_kernels(weights, "dense_h.bias")


def lstm(weights: Weights, target: Target) -> dict[str, Value]:
    values: dict[str, Value] = {}
    places = {
        "kernel": [f"{gate}.kernel" for gate in _INPUT_GATES],
        "recurrent_kernel": [f"{gate}.kernel" for gate in _STATE_GATES],
        "bias": [f"{gate}.bias" for gate in _STATE_GATES],
    }
    for weight, parameters in places.items():
        if weight in weights:
            values.update(zip(parameters, weights[weight].split(4, axis=-1), strict=True))
    return values


def gru(weights: Weights, target: Target) -> dict[str, Value]:
    values = {
        "dense_i.kernel": reset_gate_first(weights["kernel"]),
        "dense_h.kernel": reset_gate_first(weights["recurrent_kernel"]),
    }
    if "bias" not in weights:
        return values
    of_input, of_state = conversions.gru_biases(weights)
    if target.shape("dense_h.bias") or target.module is None:
        return values | {"dense_i.bias": of_input, "dense_h.bias": of_state}
    # The two gates add both biases. The new state's second bias is inside the product with the reset gate.
    units = of_input.shape[0] // 3
    gates = Summed(of_input.part(0, 2 * units), of_state.part(0, 2 * units))
    advice = (
        "this GRU has a bias on its state, which Flax's GRUCell lacks. Give the cell one, and port into it: "
        f"cell.dense_h = nnx.Linear({units}, {3 * units}, rngs=rngs)"
    )
    new = IfZero(of_input.part(2 * units, 3 * units), of_state.part(2 * units, 3 * units), advice)
    return values | {"dense_i.bias": concatenate([gates, new])}


def attention(weights: Weights, target: Target) -> dict[str, Value]:
    values = {}
    for name, module in zip(PROJECTIONS, _PROJECTIONS, strict=True):
        for leaf, value in conversions.projection(weights, name).items():
            parameter = f"{module}.{leaf}"
            shape = target.shape(parameter)
            # BERT keeps its heads in one axis. And a wrong number of heads is best reported as that.
            width = -1 if module == "out" else 0
            if shape and (leaf == "bias" or value.shape[width] == shape[width]):
                value = value.reshape(*shape)
            values[parameter] = value
    return values


_SCALE_AND_SHIFT = {"gamma": "scale", "beta": "bias"}
_STATISTICS = {"moving_mean": "mean", "moving_variance": "var"}
_EPSILON = {"epsilon": "epsilon"}
_WINDOW = {"strides": "strides", "dilation_rate": "kernel_dilation"}
_ACTIVATIONS = {"activation": "activation_fn", "recurrent_activation": "gate_fn"}

# By class name, so that nothing imports Flax. The first row for a kind is the one that `--layout` writes.
RULES = {
    "Linear": Rule({"dense": linear}),
    "LinearGeneral": Rule({"dense": linear_general}),
    "Conv": Rule({"conv": convolution, "depthwise": depthwise}, _WINDOW),
    "ConvTranspose": Rule({"conv_transpose": conv_transpose}, _WINDOW),
    "Embed": Rule({"embedding": conversions.as_it_is("embeddings", "embedding")}),
    "BatchNorm": Rule({"batch_norm": conversions.norm(_SCALE_AND_SHIFT | _STATISTICS)}, _EPSILON),
    "LayerNorm": Rule({"layer_norm": conversions.norm(_SCALE_AND_SHIFT)}, _EPSILON),
    "GroupNorm": Rule(
        {"group_norm": conversions.norm(_SCALE_AND_SHIFT)}, _EPSILON | {"groups": "num_groups"}
    ),
    "InstanceNorm": Rule(
        {"group_norm": conversions.norm(_SCALE_AND_SHIFT)}, _EPSILON | {"groups": "num_features"}
    ),
    "RMSNorm": Rule({"rms_norm": conversions.norm({"gamma": "scale"})}, _EPSILON),
    "PReLU": Rule({"prelu": prelu}),
    "SimpleCell": Rule({"rnn": simple_cell}, {"activation": "activation_fn"}, _DENSE_PAIR),
    "OptimizedLSTMCell": Rule({"lstm": fused_lstm}, _ACTIVATIONS, _DENSE_PAIR),
    "LSTMCell": Rule({"lstm": lstm}, _ACTIVATIONS, _INPUT_GATES + _STATE_GATES),
    "GRUCell": Rule({"gru": gru}, _ACTIVATIONS, _DENSE_PAIR),
    "MultiHeadAttention": Rule({"attention": attention}, {"num_heads": "num_heads"}, _PROJECTIONS),
}
