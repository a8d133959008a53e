"""PyTorch's rows of the table. It stores a layer's outputs first, where TensorFlow stores them last."""

from __future__ import annotations

import math

from tfless.porting import conversions
from tfless.porting.conversions import reset_gate_first, with_bias
from tfless.porting.layers import PROJECTIONS, Rule, Target, Weights
from tfless.porting.values import Misfit, SecondBias, Value, concatenate


def linear(weights: Weights, target: Target) -> dict[str, Value]:
    kernel = conversions.matrix(weights, target.setting("in_features", None))
    return with_bias(weights, {"weight": kernel.T})


def convolution(weights: Weights, target: Target) -> dict[str, Value]:
    """Both frameworks swap the channel axes for a transposed convolution, so this serves for those too."""
    kernel = weights["kernel"]
    spatial = kernel.ndim - 2
    return with_bias(weights, {"weight": kernel.transpose(spatial + 1, spatial, *range(spatial))})


def depthwise(weights: Weights, target: Target) -> dict[str, Value]:
    kernel = weights["kernel"]
    conversions.require_groups(kernel, target.setting("groups", None), "groups")
    spatial = kernel.ndim - 2
    channels_first = kernel.transpose(spatial, spatial + 1, *range(spatial))
    return with_bias(weights, {"weight": channels_first.reshape(-1, 1, *kernel.shape[:spatial])})


def prelu(weights: Weights, target: Target) -> dict[str, Value]:
    alpha = weights["alpha"]
    if math.prod(alpha.shape) != max(alpha.shape, default=1):
        raise Misfit(
            f"it has a slope for each position, {list(alpha.shape)}, and PyTorch has one for each channel"
        )
    return {"weight": alpha.reshape(-1)}


def rnn_or_lstm(weights: Weights, target: Target) -> dict[str, Value]:
    values = {"weight_ih": weights["kernel"].T, "weight_hh": weights["recurrent_kernel"].T}
    if "bias" in weights:
        values["bias_ih"] = weights["bias"]
        values["bias_hh"] = SecondBias(weights["bias"])
    if "projection" in weights:
        values["weight_hr"] = weights["projection"].T
    return values


def gru(weights: Weights, target: Target) -> dict[str, Value]:
    values = {
        "weight_ih": reset_gate_first(weights["kernel"]).T,
        "weight_hh": reset_gate_first(weights["recurrent_kernel"]).T,
    }
    if "bias" in weights:
        values["bias_ih"], values["bias_hh"] = conversions.gru_biases(weights)
    return values


def attention(weights: Weights, target: Target) -> dict[str, Value]:
    *inputs, output = (conversions.projection(weights, name) for name in PROJECTIONS)
    kernels = [layer["kernel"].reshape(layer["kernel"].shape[0], -1).T for layer in inputs]
    out_kernel = output["kernel"].reshape(-1, output["kernel"].shape[-1]).T
    width = kernels[0].shape[1]
    if {kernel.shape[0] for kernel in kernels} != {width} or out_kernel.shape != (width, width):
        raise Misfit(
            "MultiheadAttention needs the heads together and the output to be as wide as the query. "
            "Write it as four Linear layers: query, key, value and attention_output"
        )
    if len({kernel.shape for kernel in kernels}) == 1:
        values = {"in_proj_weight": concatenate(kernels)}
    else:
        values = dict(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), kernels, strict=True))
    values["out_proj.weight"] = out_kernel
    if all("bias" in layer for layer in inputs):
        values["in_proj_bias"] = concatenate([layer["bias"].reshape(-1) for layer in inputs])
    if "bias" in output:
        values["out_proj.bias"] = output["bias"]
    return values


_SCALE_AND_SHIFT = {"gamma": "weight", "beta": "bias"}
_STATISTICS = {"moving_mean": "running_mean", "moving_variance": "running_var"}
_EPSILON = {"epsilon": "eps"}
_WINDOW = {"strides": "stride", "dilation_rate": "dilation"}

_CONV = Rule({"conv": convolution, "depthwise": depthwise}, _WINDOW)
_CONV_TRANSPOSE = Rule({"conv_transpose": convolution}, _WINDOW)
_EMBEDDING = Rule({"embedding": conversions.as_it_is("embeddings", "weight")})
_RNN = Rule({"rnn": rnn_or_lstm}, {"activation": "nonlinearity"})

# By class name, so that nothing imports PyTorch. The first row for a kind is the one that `--layout` writes.
RULES = {
    "Linear": Rule({"dense": linear}),
    "Conv1d": _CONV,
    "Conv2d": _CONV,
    "Conv3d": _CONV,
    "ConvTranspose1d": _CONV_TRANSPOSE,
    "ConvTranspose2d": _CONV_TRANSPOSE,
    "ConvTranspose3d": _CONV_TRANSPOSE,
    "Embedding": _EMBEDDING,
    "EmbeddingBag": _EMBEDDING,
    "_BatchNorm": Rule({"batch_norm": conversions.norm(_SCALE_AND_SHIFT | _STATISTICS)}, _EPSILON),
    "LayerNorm": Rule({"layer_norm": conversions.norm(_SCALE_AND_SHIFT)}, _EPSILON),
    "GroupNorm": Rule(
        {"group_norm": conversions.norm(_SCALE_AND_SHIFT)}, _EPSILON | {"groups": "num_groups"}
    ),
    "_InstanceNorm": Rule(
        {"group_norm": conversions.norm(_SCALE_AND_SHIFT)}, _EPSILON | {"groups": "num_features"}
    ),
    "RMSNorm": Rule({"rms_norm": conversions.norm({"gamma": "weight"})}, _EPSILON),
    "PReLU": Rule({"prelu": prelu}),
    "RNN": _RNN,
    "RNNCell": _RNN,
    "LSTM": Rule({"lstm": rnn_or_lstm}),
    "LSTMCell": Rule({"lstm": rnn_or_lstm}),
    "GRU": Rule({"gru": gru}),
    "GRUCell": Rule({"gru": gru}),
    "MultiheadAttention": Rule({"attention": attention}, {"num_heads": "num_heads"}, ["out_proj"]),
}
