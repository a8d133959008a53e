"""CRC-32C and zip's CRC-32, and joining the CRCs of neighbouring ranges so that threads can share one."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import fastcrc

# f(data, crc so far). Both use the processor's instructions and release the GIL.
CrcFunction = Callable[[Any, int], int]
crc32c: CrcFunction = fastcrc.crc32.iscsi

_ONE = 1 << 31  # Polynomials are bit-reversed: x**0 is the top bit.
_ALL_ONES = 0xFFFFFFFF
_ZEROS = memoryview(bytes(64 << 10))


def crc_function(is_zip: bool) -> CrcFunction:
    return fastcrc.crc32.iso_hdlc if is_zip else crc32c


def combine(first: int, second: int, second_size: int, is_zip: bool = False) -> int:
    """The CRC of two ranges end to end, from the CRC of each."""
    if not first:
        return second
    # Appending zeros multiplies by a power of x. For a few, the processor does that faster than Python can.
    blocks, rest = divmod(second_size, len(_ZEROS))
    shifted = crc_function(is_zip)(_ZEROS[:rest], first ^ _ALL_ONES) ^ _ALL_ONES
    if blocks:
        polynomial = 0xEDB88320 if is_zip else 0x82F63B78
        shifted = _multiply(shifted, _power_of_x(8 * blocks * len(_ZEROS), polynomial), polynomial)
    return shifted ^ second


def _multiply(a: int, b: int, polynomial: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = a << 1 & 0xFFFFFFFF
        b = b >> 1 ^ polynomial if b & 1 else b >> 1
    return product


@lru_cache(maxsize=4096)
def _power_of_x(exponent: int, polynomial: int) -> int:
    if exponent < 32:
        return _ONE >> exponent
    low = exponent & -exponent
    part = low if low != exponent else low // 2
    return _multiply(_power_of_x(part, polynomial), _power_of_x(exponent - part, polynomial), polynomial)
