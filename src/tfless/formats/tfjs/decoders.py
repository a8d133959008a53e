"""Weights that are not stored as plain elements, decoded to the bit as TF.js does."""

from __future__ import annotations

import math

import numpy as np

from tfless.dtypes import DType
from tfless.formats.fixed_width import FixedWidth
from tfless.formats.tfjs.manifest import Encoding
from tfless.storage.source import Source
from tfless.tensors.pieces import Array, Decoder, Shape

_STEP = 1 << 16  # Elements widened at a time, so that the float64 copy stays in the processor's cache.


class Quantized(FixedWidth):
    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding

    def decode_stretch(self, stored: Source, dtype: DType, first: int, count: int) -> Array:
        stored_type, scale, minimum = self._encoding
        data = stored.read(first * stored_type.size, count * stored_type.size)
        codes = np.frombuffer(data, stored_type.numpy.newbyteorder("<"))
        with np.errstate(all="ignore"):
            if stored_type.is_floating:
                return codes.astype(dtype.numpy)
            result = np.empty(count, dtype.numpy)
            for start in range(0, count, _STEP):
                # JavaScript computes in float64, and float32 arithmetic would differ in the last bit.
                values = codes[start : start + _STEP].astype(np.float64)
                values *= scale
                values += minimum
                result[start : start + _STEP] = values if dtype.is_floating else _as_int32(values)
        return result


class Strings(Decoder):
    """The format has walked these lengths already, to find where the next weight starts."""

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        data = stored.read(0, stored.size)
        result = np.empty(math.prod(shape), object)
        end = 0
        for index in range(len(result)):
            start = end + 4
            end = start + int.from_bytes(data[end:start], "little")
            result[index] = data[start:end]
        return result.reshape(shape)


def _as_int32(values: Array) -> Array:
    """As `Math.round` and an Int32Array do it: halves go up, the result wraps, and NaN and Inf are 0."""
    floor = np.floor(values)
    rounded = np.nan_to_num(floor + (values - floor >= 0.5), posinf=0, neginf=0)
    wrapped: Array = np.fmod(rounded, 2.0**32).astype(np.int64).astype(np.int32)
    return wrapped
