"""What a graph's quantized constants stand for: the ops that use one say, with constants for its range."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfless.errors import DataLossError, UnimplementedError
from tfless.formats.graphdef.file import bodies, read_in_parts
from tfless.proto.schema import Message
from tfless.storage.source import Source
from tfless.tensors.file import TensorFile
from tfless.tensors.pieces import Array
from tfless.tensors.scales import Quantization

_TWO_OPERANDS = ((0, 2, 3), (1, 4, 5))
# For each op, the positions among its inputs of a quantized value, its minimum and its maximum.
_RANGES = {
    "Dequantize": ((0, 1, 2),),
    "QuantizedAdd": _TWO_OPERANDS,
    "QuantizedBiasAdd": _TWO_OPERANDS,
    "QuantizedConv2D": _TWO_OPERANDS,
    "QuantizedMatMul": _TWO_OPERANDS,
    "QuantizedMul": _TWO_OPERANDS,
    "QuantizedBatchNormWithGlobalNormalization": tuple((at, at + 1, at + 2) for at in range(0, 15, 3)),
}


class Reading(NamedTuple):
    """How one op takes a quantized value."""

    minimum: str
    maximum: str
    mode: str = "MIN_FIRST"  # That of every op but Dequantize.
    narrow_range: bool = False
    axis: int = -1


def find_readings(source: Source) -> Mapping[str, set[Reading]]:
    """By the name of the value. All names are those of the nodes behind any Identity."""
    aliases: dict[str, str] = {}
    found: list[tuple[str, Reading]] = []
    for part in read_in_parts(source):
        for function, nodes in bodies(part.main_graph().graph_def):
            suffix = f"@{function.signature.name}" if function else ""
            for node in nodes:
                if node.op != "Identity" and node.op not in _RANGES:
                    continue
                inputs = [name.partition(":")[0] + suffix for name in node.input]
                if node.op == "Identity" and inputs:
                    aliases[node.name + suffix] = inputs[0]
                for value, minimum, maximum in _RANGES.get(node.op, ()):
                    if maximum < len(inputs):
                        found.append((inputs[value], _reading(node, inputs[minimum], inputs[maximum])))
    readings = defaultdict(set)
    for name, reading in found:
        low, high = _origin(reading.minimum, aliases), _origin(reading.maximum, aliases)
        readings[_origin(name, aliases)].add(reading._replace(minimum=low, maximum=high))
    return readings


def quantization_of(constants: TensorFile, name: str, readings: set[Reading]) -> Quantization | None:
    """None if nothing uses it, or its range is computed when the graph runs."""
    if not readings or not all(it.minimum in constants and it.maximum in constants for it in readings):
        return None
    first, *others = (_quantization(constants, name, reading) for reading in sorted(readings))
    for other in others:
        is_alike = np.array_equal(first.scale, other.scale) and np.array_equal(
            first.zero_point, other.zero_point
        )
        if not is_alike or first.axis != other.axis:
            raise UnimplementedError(
                "the graph's ops give it different ranges, so it has no one scale. Leave it out.",
                path=constants.path,
                tensor=name,
            )
    return first


def _reading(node: Message, minimum: str, maximum: str) -> Reading:
    if node.op != "Dequantize":
        return Reading(minimum, maximum)
    mode, narrow_range, axis = (node.attr.get(key) for key in ("mode", "narrow_range", "axis"))
    return Reading(
        minimum,
        maximum,
        "MIN_COMBINED" if mode is None else mode.s.decode(errors="replace"),
        narrow_range is not None and narrow_range.b,
        -1 if axis is None else axis.i,
    )


def _origin(name: str, aliases: dict[str, str]) -> str:
    """Shortens the chain that it follows, so that many long ones stay cheap."""
    chain: dict[str, None] = {}
    while name in aliases and name not in chain:
        chain[name] = None
        name = aliases[name]
    aliases.update(dict.fromkeys(chain, name))
    return name


def _quantization(constants: TensorFile, name: str, reading: Reading) -> Quantization:
    dtype, shape, _ = constants.spec(name)
    axis = None if reading.axis == -1 else reading.axis
    count = 1 if axis is None else dict(enumerate(shape)).get(axis)
    specs = constants.spec(reading.minimum), constants.spec(reading.maximum)
    is_known_mode = reading.mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")
    if not is_known_mode or any(spec.dtype != "float32" or spec.nbytes / 4 != count for spec in specs):
        reason = "its range or mode does not fit it, so the graph is damaged."
        raise DataLossError(reason, path=constants.path, tensor=name)
    low, high = constants[reading.minimum].reshape(-1), constants[reading.maximum].reshape(-1)
    limits = np.iinfo(dtype.numpy)
    with np.errstate(all="ignore"):
        if reading.mode == "SCALED":
            scale: Array = high / np.float32(limits.max)
            if limits.min:
                scale = np.maximum(low / np.float32(limits.min + reading.narrow_range), scale)
            arrays = [scale, np.zeros(len(scale), np.int64)]
        else:
            arrays = _affine(low, high, limits.min, limits.max, reading.mode)
    scale, zero_point, *intercept = (array.reshape(()) if axis is None else array for array in arrays)
    return Quantization(scale, zero_point, axis, intercept=intercept[0] if intercept else None)


def _affine(low: Array, high: Array, lowest: int, highest: int, mode: str) -> list[Array]:
    """The scale, zero point and intercept, rounded at each step as TensorFlow rounds them."""
    scale: Array
    if mode == "MIN_COMBINED":
        scale = (high - low) / (np.float32(highest) - np.float32(lowest))
    else:
        scale = ((high - low).astype(np.float64) / (highest - lowest)).astype(np.float32)
        # The minimum moves to a whole number of steps, so that 0 is exact. Halves round away from 0.
        steps = np.asarray(low / scale, np.float64)
        low = np.where(scale == 0, low, np.trunc(steps + np.copysign(0.5, steps)).astype(np.float32) * scale)
    intercept: Array = low - np.float32(lowest) * scale
    # An empty range is its minimum throughout, which a zero point can express only with a vanishing scale.
    scale = np.where(scale == 0, np.abs(low) * np.float32(2.0**-60), scale)
    zero_point = np.where(scale == 0, 0, -intercept.astype(np.float64) / scale)
    return [scale, zero_point, intercept]
