"""float32 to the 16-bit float types, to nearest and ties to even, by arithmetic on the bits.

NumPy and ml_dtypes convert one value at a time; these few vector steps give the same bits sooner. Each
takes the bits of finite values that are in range, and their `sizes` (no sign), which it overwrites.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from tfless.tensors.pieces import Array

# The most values at a time. They stay in a cache through all the steps; with fewer, threads wait for the GIL.
BLOCK = 1 << 18
_EXPONENT = 0x7F80_0000
_LEAST_NORMAL_HALF = 0x3880_0000  # 2**-14
_DROPPED_BITS = 13
# Added to a mantissa, it turns float32's exponent bias into float16's once the sum is cut to 16 bits.
_REBIAS = 0x800


def to_float16(bits: Array, sizes: Array) -> Array:
    # Adding 2**13 times a value's own power of two makes the processor round it to 11 bits, which are then
    # the lowest of the sum. Subnormal results all round at the place of the least normal one.
    offset = bits & _EXPONENT
    np.maximum(offset, _least_normal()[: len(offset)], out=offset)
    offset += (_DROPPED_BITS << 23) + _REBIAS
    np.add(sizes.view(np.float32), offset.view(np.float32), out=sizes.view(np.float32))
    exponent = np.right_shift(sizes, _DROPPED_BITS, out=offset)
    sizes += exponent
    sign = np.right_shift(bits, 16, out=offset)
    sign &= 0x8000
    sizes |= sign
    return sizes


@cache
def _least_normal() -> Array:
    """NumPy's maximum is a vector operation only between two arrays."""
    return np.full(BLOCK, _LEAST_NORMAL_HALF, np.uint32)


def to_bfloat16(bits: Array, sizes: Array) -> Array:
    result: Array = np.right_shift(bits, 16, out=sizes)
    result &= 1  # A tie rounds up only from an odd value.
    result += bits
    result += 0x7FFF
    result >>= 16
    return result


# Each gives 32-bit numbers whose low halves are the results.
BY_TARGET = {"float16": to_float16, "bfloat16": to_bfloat16}
