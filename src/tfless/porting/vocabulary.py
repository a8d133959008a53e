"""What Keras, slim, Sonnet, BERT and GPT-2 call their weights, and what Keras and Lite call their layers."""

from __future__ import annotations

import re
from typing import NamedTuple

from tfless.porting.layers import CONVOLUTIONS, RECURRENT

_SPELLINGS = {
    "kernel": "weights weight Weights w W Matrix filter filters DW",
    "bias": "biases Bias b B",
    "depthwise_kernel": "depthwise_weights depthwise_filter",
    "pointwise_kernel": "pointwise_weights pointwise_filter",
    "recurrent_kernel": "",
    "embeddings": "embedding",
    "gamma": "scale g",
    "beta": "offset",
    "moving_mean": "",
    "moving_variance": "",
    "alpha": "alphas",
}
# Each known name of a weight, and Keras 3's name for it.
LEAVES = {name: leaf for leaf, others in _SPELLINGS.items() for name in (leaf, *others.split())}

EMBEDDING = re.compile(r"(?i)embed|(?:^|[/_])(?:emb|wte|wpe)(?:$|[/_])")
DEPTHWISE = re.compile(r"(?i)depthwise|(?:^|[/_])dw(?:$|[/_\d]|conv)")
DENSE = re.compile(r"(?i)dense|fully_connected|linear|logits|(?:^|[/_])fc(?:$|[/_\d])")
CONVOLUTION = re.compile(r"(?i)conv")
DEFAULT_CONVOLUTION = re.compile(r"(?:conv[123]d|Conv)(?:_\d+)?")
RECURRENT_SCOPE = re.compile(r"(?i)(?:^|/)(?:bidirectional_)?rnn/|lstm")
TF1_LSTM = re.compile(r"(?i)lstm_?(?:fused_|block_)?cell(?:_\d+)?(?:/Linear)?$")
TF1_RNN = re.compile(r"(?i)basic_?rnn_?cell(?:_\d+)?(?:/Linear)?$")
TF1_GRU = re.compile(r"(?i)gru_?cell(?:_\d+)?/(?:gates|candidate)(?:/|$)")

# What attention's four dense layers are called.
PROJECTION = re.compile(r"_?(?:(query|key|value)|attention_output|output|out)(?:_dense)?")

_CLASSES = {
    "Dense|EinsumDense|FULLY_CONNECTED|MultiHeadAttention|GroupedQueryAttention": ("dense",),
    "Conv(olution)?[123]D|CONV_[23]D": ("conv",),
    "Conv(olution)?[123]DTranspose|TRANSPOSE_CONV|CONV_3D_TRANSPOSE": ("conv_transpose",),
    "DepthwiseConv[12]D|DEPTHWISE_CONV_2D": ("depthwise",),
    "DepthwiseOrTranspose": ("depthwise", "conv_transpose"),
    "SeparableConv(olution)?[12]D": CONVOLUTIONS,
    "Embedding|EMBEDDING_LOOKUP|GATHER": ("embedding",),
    "(Sync)?BatchNormalization(V1)?": ("batch_norm",),
    "LayerNormalization": ("layer_norm",),
    "(Group|Instance)Normalization": ("group_norm",),
    "RMSNormalization": ("rms_norm",),
    "PReLU|PRELU": ("prelu",),
    "(SimpleRNN|LSTM|GRU)(Cell)?": RECURRENT,
}
_NO_EQUIVALENT = re.compile(r"ConvLSTM.*|LocallyConnected.*|CuDNN(LSTM|GRU)|PeepholeLSTMCell")
_AFFIXED = re.compile(
    r"(?i)(?P<before>.+)_(?P<last>w|weights?|kernel|b|bias(?:es)?)|(?P<first>w|weights?|b|bias(?:es)?)(?:_|(?=\d))(?P<after>.+)"
)


class Affixed(NamedTuple):
    stem: str
    leaf: str


def kinds_of_class(name: str) -> tuple[str, ...] | None:
    """None for a class that we do not know, whose weights then go by their names."""
    for pattern, kinds in _CLASSES.items():
        if name in kinds:
            return (name,)
        if re.fullmatch(pattern, name):
            return kinds
    return None


def has_no_equivalent(name: str) -> bool:
    return bool(_NO_EQUIVALENT.fullmatch(name))


def is_matrix_product(equation: str) -> bool:
    """Whether the kernel's first axes are the input's last, and its other axes take their place."""
    inputs, _, rest = equation.partition(",")
    kernel, _, outputs = rest.partition("->")
    summed = "".join(axis for axis in kernel if axis not in outputs)
    if not kernel.startswith(summed) or not inputs.endswith(summed):
        return False
    return outputs == inputs.removesuffix(summed) + kernel.removeprefix(summed)


def split_affix(leaf: str) -> Affixed | None:
    """`conv1_w` is the kernel of `conv1`, and `b2` is the bias of `2`."""
    match = _AFFIXED.fullmatch(leaf)
    if match is None:
        return None
    is_bias = (match["last"] or match["first"])[0] in "bB"
    return Affixed(match["before"] or match["after"], "bias" if is_bias else "kernel")
