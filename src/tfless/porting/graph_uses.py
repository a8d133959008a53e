"""What a graph says of each weight: the kind of layer that uses it, in which role, and with what settings."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfless.graph import Model
from tfless.porting import vocabulary
from tfless.porting.flat_graph import Op, Output, flatten

_VARIABLES = ("VariableV2", "Variable", "VarHandleOp")
_COPIES = {"Identity", "ReadVariableOp", "Cast", "Enter", "RefEnter", "Switch", "RefSwitch", "StopGradient"}
_RESHAPES = {"Reshape", "ExpandDims", "Squeeze"}
_AFTER_KERNEL = _RESHAPES | {"BatchToSpaceND", "Identity"}
_SUMS = ("Add", "AddV2", "BiasAdd", "BiasAddV1")
_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
_CONVOLUTIONS = {
    "Conv2D": "conv",
    "Conv3D": "conv",
    "DepthwiseConv2dNative": "depthwise",
    "Conv2DBackpropInput": "conv_transpose",
    "Conv3DBackpropInputV2": "conv_transpose",
}
_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_ACTIVATIONS = {
    **{
        kind: kind.lower()
        for kind in ("Tanh", "Sigmoid", "Relu", "Relu6", "Elu", "Selu", "Softsign", "Softplus")
    },
    "LeakyRelu": "leaky_relu",
}
_FIRST_PART = "/part_0"
_CLIPS = ("Minimum", "ClipByValue")
_LONGEST_CHAIN = 12  # Of copies and reshapes between a weight and its use.


class Use(NamedTuple):
    """One layer, as its ops show it."""

    kind: str  # Empty for a norm that may be of several kinds.
    scope: str  # Of its main op.
    keys: dict[str, str]  # By Keras's name for the weight; the main one first.
    config: dict[str, Any]


def find_uses(model: Model, shapes: Mapping[str, tuple[int, ...]], is_frozen: bool) -> list[Use]:
    """The layers in the order of the graph. A weight is in one at most: the first to use it."""
    ops = flatten(model)
    keys = {op: op.key for op in ops if op.kind == "Const"} if is_frozen else _variable_keys(ops)
    finder = _Finder({op: key for op, key in keys.items() if key in shapes}, shapes)
    uses = []
    taken: set[str] = set()
    for op in ops:
        if op.kind not in _PATTERNS or "gradient" in op.key:
            continue
        use = _PATTERNS[op.kind](finder, op)
        if use and taken.isdisjoint(use.keys.values()):
            uses.append(use)
            taken.update(use.keys.values())
    return uses


def _variable_keys(ops: list[Op]) -> dict[Op, str]:
    """A variable's key is its name in TF1. In TF2 only the ops that restore it tell."""
    keys = {op: op.key.removesuffix(_FIRST_PART) for op in ops if op.kind in _VARIABLES}
    restored: dict[Op, list[bytes]] = {}
    for op in ops:
        if op.kind == "ConcatV2" and op.inputs:  # A partitioned variable is joined before its use.
            part = _origin(op.inputs[0], _COPIES)
            if part and part.op in keys and part.op.key.endswith(_FIRST_PART):
                keys[op] = keys[part.op]
        if op.kind != "AssignVariableOp" or len(op.inputs) < 2:
            continue
        variable, value = op.input(0), _origin(op.inputs[1], _COPIES)
        if variable and value and value.op.kind == "RestoreV2":
            if value.op not in restored:
                restored[value.op] = np.ravel(_constant(value.op.input(1), [])).tolist()
            for key in restored[value.op][value.number : value.number + 1]:
                if isinstance(key, bytes):
                    keys[variable] = key.decode(errors="surrogateescape")
    return keys


def _origin(output: Output | None, through: Collection[str]) -> Output | None:
    for _ in range(_LONGEST_CHAIN):
        if output is None or output.op.kind not in through or not output.op.inputs:
            break
        output = output.op.inputs[0]
    return output


def _constant(op: Op | None, default: Any) -> Any:
    found = _origin(Output(op, 0), _COPIES) if op else None
    if found is None or found.op.kind != "Const":
        return default
    return found.op.node.attrs.get("value", default)


def _scalar_operand(op: Op) -> float | None:
    for position in (1, 0):
        value = np.asarray(_constant(op.input(position), []))
        if value.size == 1 and value.dtype.kind == "f":
            return float(
                str(value.reshape(()))
            )  # As it was typed: 0.001, not float32's 0.0010000000474974513.
    return None


def _consumers(op: Op, kinds: Collection[str], through: Collection[str] = ()) -> Iterator[Op]:
    """The ops of these kinds that take the result, perhaps by way of others."""
    level = [op]
    for _ in range(_LONGEST_CHAIN):
        takers = dict.fromkeys(taker for source in level for taker in source.consumers)
        yield from (taker for taker in takers if taker.kind in kinds and "gradient" not in taker.key)
        level = [taker for taker in takers if taker.kind in through]
        if not level:
            return


def _scope(op: Op) -> str:
    return op.node.name.rpartition("/")[0]


def _activation(output: Output) -> str | None:
    """The function that is applied to the output, once other terms have been added to it."""
    for taker in output.op.consumers:
        if output not in taker.inputs or "gradient" in taker.key:
            continue
        found = next(_consumers(taker, _ACTIVATIONS, _SUMS), taker) if taker.kind in _SUMS else taker
        if found.kind in _ACTIVATIONS:
            return _ACTIVATIONS[found.kind]
    return None


def _cell_settings(product: Op) -> dict[str, Any]:
    """What the ops after a kernel's product would mean in a recurrent cell."""
    gates = next(_consumers(product, ("Split",), _SUMS), None)
    if gates is None:
        settings: dict[str, Any] = {"activation": _activation(Output(product, 0))}
    else:
        settings = {
            "recurrent_activation": _activation(Output(gates, 0)),
            "activation": _activation(Output(gates, 2)),
        }
        if settings["recurrent_activation"] == "relu6":  # Keras 3 computes relu6(x + 3) / 6.
            settings["recurrent_activation"] = "hard_sigmoid"
        # A TF1 LSTM has its candidate second, and adds a constant to its third gate.
        for shifted in _consumers(gates, _SUMS):
            if Output(gates, 2) in shifted.inputs and (offset := _scalar_operand(shifted)) is not None:
                settings["forget_bias"] = offset
                settings["activation"] = _activation(Output(gates, 1))
                settings["clips"] = any(_consumers(shifted, _CLIPS, ("Sigmoid", "Mul", *_SUMS)))
    return {name: value for name, value in settings.items() if value is not None}


class _Finder:
    """Each method takes the op at the heart of a layer, and gives the layer if that op uses a weight."""

    def __init__(self, keys: Mapping[Op, str], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._keys = keys
        self._shapes = shapes

    def _weight(self, op: Op, position: int, through: Collection[str] = _COPIES) -> str | None:
        found = _origin(op.inputs[position], through) if position < len(op.inputs) else None
        return self._keys.get(found.op) if found else None

    def _operand(self, op: Op) -> str | None:
        """The weight that an elementwise op takes."""
        through = _COPIES | _RESHAPES
        return self._weight(op, 1, through) or self._weight(op, 0, through)

    def _matrix(self, op: Op, position: int) -> tuple[str, bool] | None:
        """The weight that a product takes, and whether it was transposed on the way."""
        through = _COPIES | {"Reshape"}
        found = _origin(op.inputs[position], through) if position < len(op.inputs) else None
        is_transposed = False
        if found and found.op.kind == "Transpose":
            is_transposed = np.ravel(_constant(found.op.input(1), [1, 0])).tolist() == [1, 0]
            op, position = found.op, 0
        key = self._weight(op, position, through)
        if key is None or len(self._shapes[key]) < 2:
            return None
        is_reshaped = self._weight(op, position) is None
        is_projection = vocabulary.PROJECTION.fullmatch(_scope(op).rpartition("/")[2])
        if is_reshaped and not is_projection and any(length != 1 for length in self._shapes[key][:-2]):
            return None  # From more axes, in a way that only its name may tell.
        return key, is_transposed

    def _add_bias(self, use: Use, op: Op) -> None:
        for total in _consumers(op, _SUMS, _AFTER_KERNEL):
            bias = self._operand(total)
            # Any other weight that is added, such as a position embedding, varies along more than one axis.
            if bias and sum(length > 1 for length in self._shapes[bias]) <= 1:
                use.keys["bias"] = bias
                return

    def product(self, op: Op) -> Use | None:
        attrs = op.node.attrs
        if found := self._matrix(op, 1):
            kernel, is_transposed = found
            outputs_first = is_transposed != bool(attrs.get("transpose_b") or attrs.get("adj_y"))
        elif found := self._matrix(op, 0):  # As in a textbook: W @ x.
            kernel, is_transposed = found
            outputs_first = is_transposed == bool(attrs.get("transpose_a") or attrs.get("adj_x"))
        else:
            return None
        rows = _origin(op.inputs[0], _COPIES | _RESHAPES)
        if rows and rows.op.kind == "OneHot" and not outputs_first:
            return Use("embedding", _scope(op), {"embeddings": kernel}, {})
        config = {"outputs_first": outputs_first, **_cell_settings(op)}
        use = Use("dense", _scope(op), {"kernel": kernel}, config)
        self._add_bias(use, op)
        return use

    def einsum(self, op: Op) -> Use | None:
        kernel, equation = self._weight(op, 1), op.node.attrs.get("equation")
        if kernel is None or len(self._shapes[kernel]) < 2:
            return None
        if not isinstance(equation, str) or not vocabulary.is_matrix_product(equation):
            return None
        use = Use("dense", _scope(op), {"kernel": kernel}, {})
        self._add_bias(use, op)
        return use

    def lstm_block(self, op: Op) -> Use | None:
        first = 3 if op.kind == "LSTMBlockCell" else 4
        kernel, bias = self._weight(op, first), self._weight(op, first + 4)
        if kernel is None or bias is None:
            return None
        attrs = op.node.attrs
        limit = attrs.get("cell_clip")
        config = {"forget_bias": attrs.get("forget_bias"), "clips": isinstance(limit, float) and limit > 0}
        return Use("lstm", _scope(op), {"kernel": kernel, "bias": bias}, config)

    def convolution(self, op: Op) -> Use | None:
        kernel = self._weight(op, 1, _COPIES | {"ExpandDims"})
        if kernel is None or len(self._shapes[kernel]) < 3:
            return None
        attrs = op.node.attrs
        spatial = len(self._shapes[kernel]) - 2  # A 1-D convolution runs as 2-D, with a first axis of 1.
        is_channels_first = attrs.get("data_format") in ("NCHW", "NCDHW", b"NCHW", b"NCDHW")
        axes = slice(-spatial, None) if is_channels_first else slice(-spatial - 1, -1)
        config: dict[str, Any] = {"strides": np.ravel(attrs.get("strides", ()))[axes].tolist()}
        images = _origin(op.inputs[0], _RESHAPES)
        if not (images and images.op.kind == "SpaceToBatchND"):  # Which pads and dilates in the op's stead.
            config["dilation_rate"] = np.ravel(attrs.get("dilations", ()))[axes].tolist()
            config["padding"] = "same" if attrs.get("padding") in ("SAME", b"SAME") else "valid"
        use = Use(_CONVOLUTIONS[op.kind], _scope(op), {"kernel": kernel}, config)
        self._add_bias(use, op)
        return use

    def lookup(self, op: Op) -> Use | None:
        table = self._weight(op, 0)
        if table is None or len(self._shapes[table]) != 2:
            return None
        return Use("embedding", _scope(op), {"embeddings": table}, {})

    def batch_norm(self, op: Op) -> Use | None:
        names = ("gamma", "beta", "moving_mean", "moving_variance")
        keys = {name: key for at, name in enumerate(names, 1) if (key := self._weight(op, at))}
        epsilon = op.node.attrs.get("epsilon")
        if not keys or not isinstance(epsilon, float):
            return None
        return Use("batch_norm", _scope(op), keys, {"epsilon": float(f"{epsilon:.6g}")})

    def unfused_norm(self, op: Op) -> Use | None:
        """scale = rsqrt(variance + epsilon) * gamma; result = x * scale + (beta - mean * scale)"""
        total = op.input(0)
        if total is None or total.kind not in _SUMS or (epsilon := _scalar_operand(total)) is None:
            return None
        through = _COPIES | _RESHAPES
        variance = self._weight(total, 0, through)
        keys = {"moving_variance": variance} if variance else {}
        scale = op
        for product in _consumers(op, ("Mul",)):
            # Without a gamma, the mean is multiplied in here, and the product is subtracted.
            if (gamma := self._operand(product)) and not any(_consumers(product, ("Sub",))):
                keys["gamma"], scale = gamma, product
        for product in _consumers(scale, ("Mul",)):
            if variance and (mean := self._weight(product, 0, through | {"Neg"})):
                keys["moving_mean"] = mean
            for shift in _consumers(product, ("Sub", *_SUMS)):
                if beta := self._operand(shift):
                    keys["beta"] = beta
        if not keys:
            return None
        scope = _scope(op).removesuffix("/batchnorm")
        return Use("batch_norm" if variance else "", scope, keys, {"epsilon": epsilon})


_PATTERNS = {
    **dict.fromkeys(_PRODUCTS, _Finder.product),
    **dict.fromkeys(_CONVOLUTIONS, _Finder.convolution),
    **dict.fromkeys(("Gather", "GatherV2", "ResourceGather"), _Finder.lookup),
    **dict.fromkeys(_BATCH_NORMS, _Finder.batch_norm),
    **dict.fromkeys(("LSTMBlockCell", "BlockLSTM"), _Finder.lstm_block),
    "Einsum": _Finder.einsum,
    "Rsqrt": _Finder.unfused_norm,
}
