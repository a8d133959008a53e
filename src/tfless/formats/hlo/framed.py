"""The arguments of a framed unoptimized snapshot, which is not one protobuf message.

    file     = varint(length) HloUnoptimizedSnapshot argument*     the snapshot has only the arguments' sizes
    argument = uint64(length) ShapeProto array*                    a tuple's arrays follow depth first
    array    = [int32(size) for each dimension, if any is dynamic] elements

Numbers are little-endian. Elements are in layout order; those of under 8 bits are packed. PRED is 1 bit.
"""

from __future__ import annotations

import math
import struct

from tfless.errors import DataLossError, UnimplementedError
from tfless.proto.wire import Scanner
from tfless.xla.stored import Encoding, StoredArray, bounds_of, checked_sizes, stored_shape


def scan_framed(scanner: Scanner, start: int, end: int) -> list[StoredArray]:
    """The arrays of the argument in `[start, end)`."""
    position = start

    def skip(size: int) -> tuple[int, int]:
        nonlocal position
        position += size
        if position > end:
            raise DataLossError(f"its shape needs more than the {end - start:,} bytes that it is given")
        return position - size, position

    shape_size = int.from_bytes(scanner.read(*skip(8)), "little")
    arrays = []
    for path, shape in stored_shape(scanner.read(*skip(shape_size))).leaves():
        if shape.is_token:
            continue
        bits = shape.element_type.bits if shape.is_array else 0
        if bits.bit_count() != 1:
            raise UnimplementedError(f"{shape.element_type.name} is not supported in a framed snapshot")
        bounds = sizes = bounds_of(shape)
        if shape.is_dynamic:
            sizes = checked_sizes(
                shape, struct.unpack(f"<{shape.rank}i", scanner.read(*skip(4 * shape.rank)))
            )
        span = skip((math.prod(bounds) * bits + 7) // 8)
        encoding = Encoding.BITS if bits < 8 else Encoding.RAW
        arrays.append(StoredArray(path, shape, bounds, sizes, encoding, scanner.source, *span))
    if position != end:
        raise DataLossError(f"it has {end - position:,} bytes more than its shape needs")
    return arrays
