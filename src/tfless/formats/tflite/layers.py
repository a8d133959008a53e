"""A model's ops as layers, with their settings under Keras's names. Weights keep Lite's own axes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfless.formats.tflite import schema
from tfless.formats.tflite.contents import Contents
from tfless.formats.tflite.flatbuffer import Flatbuffer, as_integers, damaged
from tfless.formats.tflite.operators import OMITTED, Op, Operators, Use, is_unpacking
from tfless.formats.tflite.roles import weight_name
from tfless.tensors.layers import Layer
from tfless.tensors.pieces import MAX_RANK, Shape, Spec
from tfless.tensors.roles import Roles

# Ops after which the elements are in the same order.
_ORDER_KEEPING = frozenset(
    ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE", "CAST", "RELU", "RELU6", "LEAKY_RELU")
) | {"TANH", "LOGISTIC", "ELU", "GELU", "HARD_SWISH"}
_KERNEL_RANKS = {
    "FULLY_CONNECTED": 2,
    "CONV_2D": 4,
    "DEPTHWISE_CONV_2D": 4,
    "TRANSPOSE_CONV": 4,
    "CONV_3D": 5,
    "CONV_3D_TRANSPOSE": 5,
}


def read_layers(reader: Flatbuffer, contents: Contents, operators: Operators, roles: Roles) -> list[Layer]:
    layers: list[Layer] = []
    for number in range(len(contents.subgraphs)):
        layers += _Subgraph(reader, contents, operators, number).layers(roles)
    return layers


class _Dense(NamedTuple):
    config: dict[str, Any]
    weights: dict[str, str]


class _Subgraph:
    def __init__(self, reader: Flatbuffer, contents: Contents, operators: Operators, number: int) -> None:
        self._reader = reader
        self._constants = contents.constants
        self._prefix = f"subgraph_{number}/" if number else ""
        self._ops = operators.by_subgraph[number]
        self._keys = operators.keys[number]
        shapes: list[bytes] = []
        for tensors in reader.batches(schema.Tensor, contents.tensors[number]):
            shapes += reader.data_of(tensors["shape"], 4)
        # Longer shapes are damage, and would make each op that uses one costly.
        self._shapes = {index: as_integers(dims)[: MAX_RANK + 1] for index, dims in enumerate(shapes)}
        self._shapes[OMITTED] = ()
        self._unflattened: dict[int, Shape] = {}  # The shape that a tensor had before it was only reshaped.
        self._use_counts = Counter(reader.numbers("i", contents.subgraphs[number].outputs))
        for op in self._ops:
            self._use_counts.update(op.inputs)
        self._unbiased: dict[int, _Dense] = {}  # By the tensor that has its product.
        self._block_shapes: dict[int, int] = {}  # For a result of SPACE_TO_BATCH_ND, the tensor that has it.

    def layers(self, roles: Roles) -> Iterator[Layer]:
        counts: Counter[str] = Counter()
        for op in self._ops:
            if is_unpacking(op, self._keys):
                continue
            if op.code.name in _ORDER_KEEPING and op.inputs and op.outputs:
                self._unflattened[op.outputs[0]] = self._first_shape(op.inputs[0])
            weights = {}
            for position, number in enumerate(op.inputs):
                if number in self._keys and roles.of(self._keys[number]) == "weight":
                    weights[weight_name(Use(op, position))] = self._keys[number]
            config = self._config(op, weights)
            self._follow_product(op, config, weights)
            self._follow_blocks(op)
            stem = "custom" if op.code.is_custom else op.code.name.lower()
            name = f"{stem}_{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1
            yield Layer(self._prefix + name, op.code.name, config, weights)

    def _follow_product(self, op: Op, config: dict[str, Any], weights: dict[str, str]) -> None:
        """A dense layer on a sequence is left as a product, a reshape and a sum. Give it back its bias."""
        kind = op.code.name
        if len(op.outputs) != 1 or not op.inputs:
            return
        result = op.outputs[0]
        is_used_once = self._use_counts[result] == 1
        if kind == "FULLY_CONNECTED" and is_used_once:
            has_bias = len(op.inputs) > 2 and op.inputs[2] != OMITTED
            if config.get("activation") == "linear" and not has_bias:
                self._unbiased[result] = _Dense(config, weights)
        elif kind == "RESHAPE" and is_used_once:
            dense = self._unbiased.get(op.inputs[0])
            if dense and self._shapes[result][-1:] == (dense.config["units"],):
                self._unbiased[result] = dense
        elif kind == "ADD" and len(op.inputs) == 2 and "input_1" in weights:
            dense = self._unbiased.get(op.inputs[0])
            if dense and self._shapes[op.inputs[1]] == (dense.config["units"],):
                dense.weights["bias"] = weights.pop("input_1")
                dense.config["use_bias"] = True

    def _follow_blocks(self, op: Op) -> None:
        """A dilated convolution may be left as a plain one on a tensor that is split into blocks."""
        if len(op.inputs) < 2 or not op.outputs:
            return
        if op.code.name == "SPACE_TO_BATCH_ND":
            self._block_shapes[op.outputs[0]] = op.inputs[1]
        elif op.code.name in ("EXPAND_DIMS", "RESHAPE") and op.inputs[0] in self._block_shapes:
            self._block_shapes[op.outputs[0]] = self._block_shapes[op.inputs[0]]

    def _dilation(self, block_shape: int, own: Shape) -> Shape | None:
        """None if the file does not state it. A 1-D convolution has an added first axis."""
        if block_shape not in self._keys or set(own) != {1}:
            return None
        constant = self._constants[self._keys[block_shape]]
        spec = constant.spec
        if not isinstance(spec, Spec) or spec.dtype != "int32" or spec.shape not in ((1,), (len(own),)):
            return None
        if constant.sparsity or constant.size < spec.nbytes:
            return None
        blocks = as_integers(self._reader.read(constant.offset, spec.nbytes))
        return (*own[len(blocks) :], *blocks)

    def _first_shape(self, number: int) -> Shape:
        return self._unflattened.get(number, self._shapes[number])

    def _config(self, op: Op, weights: dict[str, str]) -> dict[str, Any]:
        """Also renames a weight that is not what its usual name would promise."""
        kind = op.code.name
        variables = [number for number in op.inputs if number != OMITTED and number not in self._keys]
        if kind in ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"):  # The first input is the shape of the output.
            variables = list(op.inputs[2:3])
        config: dict[str, Any] = {"input_shape": self._shapes[variables[0]]} if variables else {}
        if "embeddings" in weights:
            position = 0 if kind == "GATHER" else 1
            table = self._shapes[op.inputs[position]]
            is_by_row = kind != "GATHER" or not any(self._reader.table(schema.GatherOptions, op.options))
            if len(table) == 2 and is_by_row:
                return config | {"input_dim": table[0], "output_dim": table[1]}
            weights[f"input_{position}"] = weights.pop("embeddings")
        if kind not in _KERNEL_RANKS or "kernel" not in weights or not variables:
            return config
        kernel = self._shapes[op.inputs[1]]
        if len(kernel) != _KERNEL_RANKS[kind]:
            raise damaged(f"a {kind} op has a kernel of shape {list(kernel)}")
        config["use_bias"] = "bias" in weights
        if kind != "FULLY_CONNECTED":
            return config | self._convolution(op, kernel, config["input_shape"])
        options = self._reader.table(schema.FullyConnectedOptions, op.options)
        if options.weights_format:
            weights["shuffled_kernel"] = weights.pop("kernel")
        features = self._first_shape(variables[0])[1:]
        if len(features) > 1 and features[-1] != kernel[1] and math.prod(features) == kernel[1]:
            config["flattened_from"] = features
        return config | {"units": kernel[0], "activation": _activation(options.fused_activation_function)}

    def _convolution(self, op: Op, kernel: Shape, input_shape: Shape) -> dict[str, Any]:
        kind = op.code.name
        channels = input_shape[-1] if input_shape else 0
        options: Any
        config: dict[str, Any]
        if len(kernel) == 5:
            options = self._reader.table(schema.Conv3DOptions, op.options)
            config = {
                "filters": kernel[4] if kind == "CONV_3D" else kernel[3],
                "kernel_size": kernel[:3],
                "strides": (options.stride_d, options.stride_h, options.stride_w),
                "dilation_rate": (
                    options.dilation_d_factor,
                    options.dilation_h_factor,
                    options.dilation_w_factor,
                ),
            }
        else:
            if kind == "TRANSPOSE_CONV":
                options = self._reader.table(schema.TransposeConvOptions, op.options)
                config = {"filters": kernel[0], "dilation_rate": (1, 1)}
            elif kind == "CONV_2D":
                options = self._reader.table(schema.Conv2DOptions, op.options)
                config = {"filters": kernel[0], **_ratio("groups", channels, kernel[3])}
            else:
                options = self._reader.table(schema.DepthwiseConv2DOptions, op.options)
                config = {**_ratio("depth_multiplier", kernel[3], channels)}
            if kind != "TRANSPOSE_CONV":
                config["dilation_rate"] = (options.dilation_h_factor, options.dilation_w_factor)
            config["kernel_size"] = kernel[1:3]
            config["strides"] = (options.stride_h, options.stride_w)
        config["padding"] = schema.PADDINGS.get(options.padding, "unknown")
        config["activation"] = _activation(options.fused_activation_function)
        if op.inputs[0] in self._block_shapes:
            del config["padding"]  # The ops around it do the padding.
            if dilation := self._dilation(self._block_shapes[op.inputs[0]], config.pop("dilation_rate")):
                config["dilation_rate"] = dilation
        return config


def _ratio(name: str, whole: int, part: int) -> dict[str, int]:
    """A setting that follows from two channel counts; none if the file does not state them both."""
    if whole <= 0 or part <= 0 or whole % part:
        return {}
    return {name: whole // part}


def _activation(code: int) -> str:
    return schema.ACTIVATIONS.get(code, "unknown")
