"""A literal's elements, to and from NumPy arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfless.errors import DataLossError, ResourceExhaustedError
from tfless.proto.varints import encode_varints, read_varints
from tfless.tensors.threads import gather
from tfless.xla.shape import Shape
from tfless.xla.stored import Encoding, StoredArray, bounds_of, data_field

_SLAB_BYTES = 2 << 20
_LEAST_SLAB_ROWS = 16  # With fewer, a transposition would write part of each cache line at a time.


def decode(stored: StoredArray) -> NDArray[Any]:
    """A fresh C-order array of the real size or, where that is lost, of the bounds."""
    flat = _elements(stored)
    order = stored.order
    try:
        array = flat.reshape([stored.bounds[axis] for axis in order])
    except ValueError as error:
        raise ResourceExhaustedError(f"NumPy cannot hold {stored.shape}: {error}") from None
    array = array.transpose([order.index(axis) for axis in range(len(order))])
    if stored.sizes not in (None, stored.bounds):
        return _c_order_copy(array[tuple(map(slice, stored.sizes))])
    return array if flat.flags.owndata and array.flags.c_contiguous else _c_order_copy(array)


def encode(array: NDArray[Any], shape: Shape) -> bytes | memoryview:
    """A LiteralProto's data field for `array`, a value of `shape`. It may share the array's memory."""
    element_type, bounds = shape.element_type, bounds_of(shape)
    if array.shape != bounds:
        padded = np.zeros(bounds, array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        array = padded
    if not array.dtype.isnative:
        array = array.astype(element_type.dtype.numpy)
    array = array.transpose(shape.minor_to_major[::-1])
    flat = (array if array.flags.c_contiguous else _c_order_copy(array)).ravel()
    if element_type.dtype.is_bool:
        flat = flat.view(np.uint8) != 0
    elif data_field(element_type).encoding is Encoding.VARINTS:
        return encode_varints(flat)
    elif element_type.bits < 8:
        flat = flat.view(np.uint8) & _mask(element_type.bits)
    return _swap_if_big_endian(flat).view(np.uint8).data


def _elements(stored: StoredArray) -> NDArray[Any]:
    """The elements in stored order. Unless the result owns its data, it is a view of the source."""
    element_type = stored.shape.element_type
    dtype, bits = element_type.dtype.numpy, element_type.bits
    if stored.encoding is Encoding.VARINTS:
        try:
            return read_varints(stored.window(), stored.elements, dtype, gather)
        except DataLossError:
            stored.check_count()  # Its message has both numbers.
            raise
    data = np.frombuffer(stored.payload(), np.uint8)
    if bits >= 8:
        return _swap_if_big_endian(data.view(dtype))
    # XLA ignores the bits above an element, and ml_dtypes does not always.
    flat = np.empty(stored.elements, dtype)
    per_byte = 8 // bits if stored.encoding is Encoding.BITS else 1
    for place in range(per_byte):
        target = flat.view(np.uint8)[place::per_byte]
        np.bitwise_and(data[: len(target)] >> place * bits if place else data, _mask(bits), out=target)
    return flat


def _c_order_copy(array: NDArray[Any]) -> NDArray[Any]:
    """Like `array.copy()`, but a slab at a time on all cores, so that a transposition stays in the cache."""
    if array.nbytes <= _SLAB_BYTES:
        return array.copy()
    axis = max(range(array.ndim), key=lambda at: (array.shape[at] > 1, abs(array.strides[at])))
    step = max(_SLAB_BYTES * array.shape[axis] // array.nbytes, _LEAST_SLAB_ROWS)
    result = np.empty(array.shape, array.dtype)
    slabs = [(*(slice(None),) * axis, slice(at, at + step)) for at in range(0, array.shape[axis], step)]
    gather(lambda slab: np.copyto(result[slab], array[slab]), slabs)
    return result


def _mask(bits: int) -> np.uint8:
    return np.uint8((1 << bits) - 1)


def _swap_if_big_endian(flat: NDArray[Any]) -> NDArray[Any]:
    return flat.byteswap() if sys.byteorder == "big" else flat
