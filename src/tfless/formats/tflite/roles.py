"""What a constant is for. Its name is only a debugging aid, so this goes by the ops that use it."""

from __future__ import annotations

from tfless.formats.tflite import schema
from tfless.formats.tflite.contents import Contents
from tfless.formats.tflite.flatbuffer import Flatbuffer
from tfless.formats.tflite.operators import Operators, Use
from tfless.tensors.pieces import Spec

_KERNEL_AND_BIAS = {1: "kernel", 2: "bias"}
_TRANSPOSED = {0: "output_shape", 1: "kernel", 3: "bias"}
_RECURRENT = {1: "kernel", 2: "recurrent_kernel", 3: "bias"}
_GATES = ("input", "forget", "cell", "output")
_LSTM = {
    **{1 + index: f"{gate}_gate/kernel" for index, gate in enumerate(_GATES)},
    **{5 + index: f"{gate}_gate/recurrent_kernel" for index, gate in enumerate(_GATES)},
    **{9 + index: f"{gate}_gate/peephole" for index, gate in enumerate(("input", "forget", "output"))},
    **{12 + index: f"{gate}_gate/bias" for index, gate in enumerate(_GATES)},
    16: "projection/kernel",
    17: "projection/bias",
    **{20 + index: f"{gate}_gate/gamma" for index, gate in enumerate(_GATES)},
}
# Each op's weights, by their position among its inputs.
_WEIGHTS = {
    "FULLY_CONNECTED": _KERNEL_AND_BIAS,
    "CONV_2D": _KERNEL_AND_BIAS,
    "DEPTHWISE_CONV_2D": _KERNEL_AND_BIAS,
    "CONV_3D": _KERNEL_AND_BIAS,
    "TRANSPOSE_CONV": _TRANSPOSED,
    "CONV_3D_TRANSPOSE": _TRANSPOSED,
    "EMBEDDING_LOOKUP": {1: "embeddings"},
    "GATHER": {0: "embeddings"},
    "PRELU": {1: "alpha"},
    "RNN": _RECURRENT,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _RECURRENT,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _LSTM,
    "SVDF": {1: "feature_kernel", 2: "time_kernel", 3: "bias"},
}


def weight_name(use: Use) -> str:
    return _WEIGHTS.get(use.op.code.name, {}).get(use.position) or f"input_{use.position}"


def bookkeeping(reader: Flatbuffer, contents: Contents, operators: Operators) -> set[str]:
    """The constants that are shapes, axes and indices, or the scales of another constant."""
    found: set[str] = set()
    for key, constant in contents.constants.items():
        if not isinstance(constant.spec, Spec) or not constant.spec.dtype.is_integer:
            continue
        parameters = reader.table(schema.QuantizationParameters, constant.quantization)
        if parameters.details_type == schema.BLOCKWISE:
            details = reader.table(schema.BlockwiseQuantization, parameters.details)
            keys = operators.keys[constant.subgraph]
            found.update(keys[number] for number in (details.scales, details.zero_points) if number in keys)
        elif constant.spec.dtype.size >= 4 and not reader.count(parameters.scale):
            uses = operators.uses.get(key, ())
            if uses and not any(map(_is_weight, uses)):
                found.add(key)
    return found


def _is_weight(use: Use) -> bool:
    name = weight_name(use)
    return name not in (f"input_{use.position}", "output_shape")
