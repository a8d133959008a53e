"""Encodings in which every element takes the same number of bits, so that any stretch decodes by itself."""

from __future__ import annotations

import math
from abc import abstractmethod

import numpy as np

from tfless.dtypes import DType
from tfless.storage.source import Source
from tfless.tensors.pieces import Array, Decoder, Region, Shape


class FixedWidth(Decoder):
    can_seek = True

    @abstractmethod
    def decode_stretch(self, stored: Source, dtype: DType, first: int, count: int) -> Array:
        """`count` elements, from number `first` in C order."""

    def decode(self, stored: Source, dtype: DType, shape: Shape, verify: bool) -> Array:
        return self.decode_stretch(stored, dtype, 0, math.prod(shape)).reshape(shape)

    def decode_region(
        self, stored: Source, dtype: DType, shape: Shape, region: Region, verify: bool
    ) -> Array:
        lengths = tuple(map(len, region))
        if 0 in lengths:
            return np.empty(lengths, dtype.numpy)
        first = last = 0
        strides = []
        for axis, wanted in enumerate(region):
            stride = math.prod(shape[axis + 1 :])
            first += wanted[0] * stride
            last += wanted[-1] * stride
            strides.append(wanted.step * stride * dtype.size if len(wanted) > 1 else 0)
        stretch = self.decode_stretch(stored, dtype, first, last + 1 - first)
        return np.ndarray(lengths, dtype.numpy, stretch.view(np.uint8), 0, strides)

    def check(self, stored: Source, dtype: DType, shape: Shape) -> None:
        """Any bits are a value, and the format has checked their number."""
