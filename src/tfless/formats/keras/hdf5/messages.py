"""The bodies of the messages in an HDF5 object's header: its element type, shape and attributes.

Everything is little-endian. A body that is too short raises struct.error or IndexError.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

from tfless import dtypes
from tfless.dtypes import DType
from tfless.formats.keras.hdf5.contents import Attribute, OutsideSubset, damaged
from tfless.tensors.pieces import Shape

_FIXED_POINT, _FLOATING_POINT, _STRING, _OPAQUE, _ENUMERATED, _VARIABLE_LENGTH = 0, 1, 3, 5, 8, 9
_LAST_CLASS = 11
_BIG_ENDIAN, _SIGNED = 0x1, 0x8
_NULL_DATASPACE = 2
# Bit offset, precision, the exponent's place and size, the mantissa's place and size, and the bias.
_FLOATS = {
    (0, 16, 10, 5, 0, 10, 15): "float16",
    (0, 16, 7, 8, 0, 7, 127): "bfloat16",
    (0, 32, 23, 8, 0, 23, 127): "float32",
    (0, 64, 52, 11, 0, 52, 1023): "float64",
}
_BOOLEAN_MEMBERS = b"FALSE\0\0\0TRUE\0\0\0\0\0\1"

# From a global heap's address and an index in it, to that object's bytes.
HeapReader = Callable[[int, int], bytes]


class Element(NamedTuple):
    dtype: DType
    big_endian: bool = False


def element_type(body: bytes) -> Element | None:
    """A datatype message's type of number; None if no array has it."""
    kind, flags, size = struct.unpack_from("<BB2xI", body)
    kind &= 0xF
    name = None
    if kind == _FLOATING_POINT:
        name = _FLOATS.get(struct.unpack_from("<HHBBBBI", body, 8))
    elif kind == _FIXED_POINT:
        if struct.unpack_from("<HH", body, 8) == (0, 8 * size):
            name = f"int{8 * size}" if flags & _SIGNED else f"uint{8 * size}"
    elif kind == _OPAQUE:
        name, flags = "bfloat16", 0  # h5py has no type for it.
    elif kind == _ENUMERATED and body.startswith(_BOOLEAN_MEMBERS, 20):
        name, flags = "bool", 0
    elif kind <= _LAST_CLASS:
        raise OutsideSubset("datasets of text or records")
    dtype = dtypes.BY_NAME.get(name or "")
    if dtype is None or dtype.size != size:
        return None
    return Element(dtype, bool(flags & _BIG_ENDIAN))


def dataspace(body: bytes) -> Shape | None:
    """The shape; None for HDF5's null dataspace, which has no values at all."""
    version, rank, has_limits, kind = body[:4] if len(body) >= 4 else bytes(4)
    if version not in (1, 2):
        raise damaged("a shape has an unknown version")
    if version == 2 and kind == _NULL_DATASPACE:
        return None
    start = 8 if version == 1 else 4
    shape = struct.unpack_from(f"<{rank}Q", body, start)
    if has_limits & 1:
        limits = struct.unpack_from(f"<{rank}Q", body, start + 8 * rank)
        if any(size > limit for size, limit in zip(shape, limits, strict=True)):
            raise damaged("a shape is larger than its own limit")
    return shape


def attribute(body: bytes, from_heap: HeapReader) -> tuple[str, Attribute]:
    """A header of three sizes; then the name, type and shape, which version 1 pads to 8 bytes; the data."""
    version, flags, *sizes = struct.unpack_from("<BBHHH", body)
    if version not in (1, 2, 3):
        raise damaged("an attribute has an unknown version")
    position = 9 if version == 3 else 8
    fields = []
    for size in sizes:
        fields.append(body[position : position + size])
        position += size + (-size % 8 if version == 1 else 0)
    name = fields[0].rstrip(b"\0").decode(errors="replace")
    is_shared = version > 1 and flags
    shape = None if is_shared else dataspace(fields[2])
    if shape is None:
        return name, Attribute("", (), [])
    return name, _attribute_value(fields[1], shape, body[position:], from_heap)


def _attribute_value(datatype: bytes, shape: Shape, data: bytes, from_heap: HeapReader) -> Attribute:
    kind, flags, charset, size = struct.unpack_from("<BBBxI", datatype)
    kind &= 0xF
    total = math.prod(shape) * size
    if total > len(data) or not size:
        raise damaged("an attribute is larger than its room")
    if kind == _STRING:
        return Attribute("fixed", shape, [data[at : at + size].rstrip(b"\0") for at in range(0, total, size)])
    if kind == _VARIABLE_LENGTH and flags & 0xF == 1:
        values = []
        for length, address, index in struct.iter_unpack("<IQI", data[:total]):
            values.append(from_heap(address, index) if length else b"")
            if len(values[-1]) != length:
                raise damaged("an attribute's text has two lengths")
        return Attribute("utf-8" if charset & 0xF else "ascii", shape, values)
    try:
        element = element_type(datatype)
    except OutsideSubset:
        element = None
    if element is None or element.dtype.is_ml_dtype:
        return Attribute("", shape, [])
    order = ">" if element.big_endian else "<"
    return Attribute(f"{order}{element.dtype.kind}{size}", shape, [data[:total]])
