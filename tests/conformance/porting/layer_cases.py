"""One layer of each kind, as Keras, PyTorch and Flax spell it. Each is built square and not square.

In the expressions, `i` and `o` are the numbers of input and output channels.
"""

import random
from typing import NamedTuple


class Case(NamedTuple):
    keras: str
    shape: str  # Of one example.
    torch: str | None
    flax: str | None
    is_channels_first: bool = False  # In PyTorch.


def _convolutions():
    for rank, kernel in ((1, "(3,)"), (2, "(3, 3)"), (3, "(2, 3, 2)")):
        shape = f"{(7, 6, 5)[:rank]} + (i,)"
        yield f"conv{rank}d", Case(
            f"Conv{rank}D(o, {kernel}, strides=2)",
            shape,
            f"Conv{rank}d(i, o, {kernel}, stride=2)",
            f"Conv(i, o, {kernel}, strides=2, padding='VALID', rngs=rngs)",
            True,
        )  # fmt: skip
        yield f"transpose{rank}d", Case(
            f"Conv{rank}DTranspose(o, {kernel}, strides=2)",
            shape,
            f"ConvTranspose{rank}d(i, o, {kernel}, stride=2)",
            f"ConvTranspose(i, o, {kernel}, 2, padding='VALID', transpose_kernel={rank != 2}, rngs=rngs)",
            True,
        )  # fmt: skip


def _recurrent():
    gru = "with_state_bias(GRUCell({0}, o, rngs=rngs))"
    cells = {"SimpleRNN": "SimpleCell({0}, o, rngs=rngs)", "LSTM": "LSTMCell({0}, o, rngs=rngs)", "GRU": gru}
    for name, cell in cells.items():
        layer, module = f"{name}(o, return_sequences=True)", name.removeprefix("Simple")
        first, second, wide = (f"RNN({cell.format(width)})" for width in ("i", "o", "2 * o"))
        yield name, Case(layer, "(5, i)", f"{module}(i, o, batch_first=True)", first)
        yield f"stacked_{name}", Case(
            f"[{layer}, {layer}, {layer}]",
            "(5, i)",
            f"{module}(i, o, num_layers=3, batch_first=True)",
            f"Sequential({first}, {second}, {second})",
        )  # fmt: skip
        yield f"bidirectional_{name}", Case(
            f"[Bidirectional({layer}), Bidirectional({layer})]",
            "(5, i)",
            f"{module}(i, o, num_layers=2, bidirectional=True, batch_first=True)",
            f"Sequential(Bidirectional({first}, {first}), Bidirectional({wide}, {wide}))",
        )  # fmt: skip


IMAGE = "(7, 6, i)"
CASES = {
    "dense": Case("Dense(o)", "(i,)", "Linear(i, o)", "Linear(i, o, rngs=rngs)"),
    "einsum": Case(
        "[EinsumDense('ab,bcd->acd', (2, o), bias_axes='cd'), Flatten()]",
        "(i,)",
        "Linear(i, 2 * o)",
        "Linear(i, 2 * o, rngs=rngs)",
    ),
    **dict(_convolutions()),
    "dilated": Case(
        "Conv2D(o, (3, 2), dilation_rate=2, use_bias=False)",
        IMAGE,
        "Conv2d(i, o, (3, 2), dilation=2, bias=False)",
        "Conv(i, o, (3, 2), kernel_dilation=2, padding='VALID', use_bias=False, rngs=rngs)",
        True,
    ),
    "grouped": Case(
        "Conv2D(2 * o, 3, groups=2)",
        "(7, 6, 2 * i)",
        "Conv2d(2 * i, 2 * o, 3, groups=2)",
        "Conv(2 * i, 2 * o, (3, 3), feature_group_count=2, padding='VALID', rngs=rngs)",
        True,
    ),
    "depthwise1d": Case(
        "DepthwiseConv1D(3)",
        "(7, i)",
        "Conv1d(i, i, 3, groups=i)",
        "Conv(i, i, (3,), feature_group_count=i, padding='VALID', rngs=rngs)",
        True,
    ),
    "depthwise2d": Case(
        "DepthwiseConv2D(3, depth_multiplier=o)",
        IMAGE,
        "Conv2d(i, i * o, 3, groups=i)",
        "Conv(i, i * o, (3, 3), feature_group_count=i, padding='VALID', rngs=rngs)",
        True,
    ),
    "separable": Case(
        "SeparableConv2D(o, 3, strides=2, depth_multiplier=2)",
        IMAGE,
        "Sequential(Conv2d(i, 2 * i, 3, stride=2, groups=i, bias=False), Conv2d(2 * i, o, 1))",
        "Sequential(Conv(i, 2 * i, (3, 3), 2, feature_group_count=i, padding='VALID', use_bias=False, "
        "rngs=rngs), Conv(2 * i, o, (1, 1), rngs=rngs))",
        True,
    ),
    "embedding": Case("Embedding(i, o)", "(5,)", "Embedding(i, o)", "Embed(i, o, rngs=rngs)"),
    "batch_norm": Case(
        "BatchNormalization()",
        IMAGE,
        "BatchNorm2d(i, eps=1e-3)",
        "BatchNorm(i, epsilon=1e-3, rngs=rngs)",
        True,
    ),
    "batch_norm_no_gamma": Case(
        "BatchNormalization(scale=False)",
        "(i,)",
        "BatchNorm1d(i, eps=1e-3)",
        "BatchNorm(i, epsilon=1e-3, use_scale=False, rngs=rngs)",
    ),
    "layer_norm": Case(
        "LayerNormalization()", "(5, i)", "LayerNorm(i, eps=1e-3)", "LayerNorm(i, epsilon=1e-3, rngs=rngs)"
    ),
    "group_norm": Case(
        "GroupNormalization(2)",
        "(7, 6, 2 * i)",
        "GroupNorm(2, 2 * i, eps=1e-3)",
        "GroupNorm(2 * i, 2, epsilon=1e-3, rngs=rngs)",
        True,
    ),
    "instance_norm": Case(
        "GroupNormalization(-1)",
        IMAGE,
        "InstanceNorm2d(i, eps=1e-3, affine=True)",
        "InstanceNorm(i, epsilon=1e-3, rngs=rngs)",
        True,
    ),
    "rms_norm": Case("RMSNormalization()", "(i,)", "RMSNorm(i, eps=1e-6)", "RMSNorm(i, rngs=rngs)"),
    "prelu": Case("PReLU(shared_axes=[1, 2])", IMAGE, "PReLU(i)", None, True),
    "shared_prelu": Case("PReLU(shared_axes=[1])", "(i,)", "PReLU()", "PReLU()"),
    **dict(_recurrent()),
    "fused_lstm": Case(
        "LSTM(o, return_sequences=True)", "(5, i)", None, "RNN(OptimizedLSTMCell(i, o, rngs=rngs))"
    ),
    "gru_no_bias": Case(
        "GRU(o, return_sequences=True, use_bias=False)",
        "(5, i)",
        "GRU(i, o, bias=False, batch_first=True)",
        "RNN(GRUCell(i, o, rngs=rngs))",
    ),
    "stacked_cells": Case(
        "RNN([LSTMCell(o), LSTMCell(o), LSTMCell(o)], return_sequences=True)",
        "(5, i)",
        "LSTM(i, o, num_layers=3, batch_first=True)",
        None,
    ),
    "attention": Case(
        "MultiHeadAttention(i, o)",
        "(5, i * o)",
        "MultiheadAttention(i * o, i, batch_first=True)",
        "MultiHeadAttention(i, i * o, decode=False, rngs=rngs)",
    ),
    "narrow_attention": Case(
        "MultiHeadAttention(2, o)", "(5, i)", None, "MultiHeadAttention(2, i, 2 * o, decode=False, rngs=rngs)"
    ),
}


def variants(framework):
    """Each case's name, itself, and its sizes. The sizes are random, but the same in every process."""
    for name, case in CASES.items():
        inputs, outputs = random.Random(name).sample(range(3, 8), 2)
        if getattr(case, framework):
            yield f"{name}-oblong", case, {"i": inputs, "o": outputs}
            yield f"{name}-square", case, {"i": inputs, "o": inputs}
