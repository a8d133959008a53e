"""A constant's quantization: pairs in its own table or, in a blockwise scheme, in other constants."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tfless.errors import UnimplementedError
from tfless.formats.tflite import schema
from tfless.formats.tflite.flatbuffer import Flatbuffer, damaged
from tfless.tensors.pieces import Array, Shape
from tfless.tensors.scales import Quantization


def read_quantization(
    reader: Flatbuffer, position: int, shape: Shape, read_constant: Callable[[int], Array]
) -> Quantization | None:
    """`read_constant` gives a tensor of the same subgraph by its number."""
    parameters = reader.table(schema.QuantizationParameters, position)
    if parameters.details_type == schema.BLOCKWISE:
        return _blockwise(reader, parameters.details, shape, read_constant)
    if parameters.details_type:
        raise _unknown_scheme()
    scale = np.frombuffer(reader.data(parameters.scale, 4), "<f4").astype(np.float32)
    zero_point = np.frombuffer(reader.data(parameters.zero_point, 8), "<i8").astype(np.int64)
    if not len(scale):
        return None
    if len(zero_point) == 1:  # One may stand for all.
        zero_point = zero_point.repeat(len(scale))
    if len(zero_point) != len(scale):
        raise damaged(f"the tensor has {len(scale):,} scales and {len(zero_point):,} zero points")
    if len(scale) == 1:
        if scale[0] == 0 and zero_point[0] == 0:  # LiteRT's own way to say "not quantized".
            return None
        return Quantization(scale.reshape(()), zero_point.reshape(()))
    # TOCO gave a depthwise convolution's bias the axis of its kernel.
    axis = 0 if len(shape) == 1 else parameters.quantized_dimension
    if not 0 <= axis < len(shape) or shape[axis] != len(scale):
        raise damaged(f"{len(scale):,} scales do not fit axis {axis} of the shape {list(shape)}")
    return Quantization(scale, zero_point, axis)


def _blockwise(
    reader: Flatbuffer, position: int, shape: Shape, read_constant: Callable[[int], Array]
) -> Quantization:
    """Blocks run along the last axis, whatever `quantized_dimension` says."""
    details = reader.table(schema.BlockwiseQuantization, position)
    size = details.block_size
    if reader.numbers("i", details.block_shape) not in ((), (1,) * (len(shape) - 1) + (size,)):
        raise _unknown_scheme()
    if not shape or size <= 0 or shape[-1] % size:
        raise damaged(f"blocks of {size:,} do not fit the shape {list(shape)}")
    blocks = (*shape[:-1], shape[-1] // size)

    def one_a_block(number: int) -> Array:
        values = read_constant(number)
        if values.size != math.prod(blocks):
            raise damaged(f"the tensor has {math.prod(blocks):,} blocks, and scales for {values.size:,}")
        return values.reshape(blocks)

    with np.errstate(all="ignore"):
        scale = one_a_block(details.scales).astype(np.float32)
        if details.zero_points < 0:
            zero_point = np.zeros(blocks, np.int8)
        else:
            zero_point = one_a_block(details.zero_points)
    if zero_point.dtype.kind not in "iuf":  # One of ml_dtypes', which not every format holds.
        zero_point = zero_point.astype(np.float32)
    return Quantization(scale, zero_point, len(shape) - 1, size)


def _unknown_scheme() -> UnimplementedError:
    return UnimplementedError(
        "it is quantized by a custom scheme, or along several axes, and tfless cannot give its scales. Its "
        "stored values can be read; to convert the rest, leave it out with --exclude."
    )
