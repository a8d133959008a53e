"""Building TensorFlow Lite files that no converter writes: odd, damaged and hostile ones.

A table is a dict by field number. A field is a Number, a table, a list of tables, text or an array.
"""

import struct
from collections import deque
from typing import NamedTuple

import numpy as np

FLOAT32, FLOAT16, INT32, STRING, INT8, INT4 = 0, 1, 2, 5, 9, 17


class Number(NamedTuple):
    code: str
    value: int


def flatbuffer(root):
    """Whatever is given twice, as one object, is stored once."""
    data = bytearray(b"\0\0\0\0TFL3")
    waiting = deque([(0, root)])
    placed = {}
    while waiting:
        link, value = waiting.popleft()
        if id(value) not in placed:
            placed[id(value)] = _append(data, value, waiting), value
        struct.pack_into("<I", data, link, placed[id(value)][0] - link)
    return bytes(data)


def _append(data, value, waiting):
    data += bytes(-len(data) % 8)
    if isinstance(value, dict):
        count = max(value, default=-1) + 1
        offsets = [8 + 8 * number if number in value else 0 for number in range(count)]
        vtable = len(data)
        data += struct.pack(f"<{count + 2}H", 4 + 2 * count, 8 + 8 * count, *offsets)
        data += bytes(-len(data) % 8)
        start = len(data)
        data += struct.pack("<i", start - vtable) + bytes(4 + 8 * count)
        for number, field in value.items():
            if isinstance(field, Number):
                struct.pack_into("<" + field.code, data, start + offsets[number], field.value)
            else:
                waiting.append((start + offsets[number], field))
        return start
    start = len(data)
    if isinstance(value, list):
        data += struct.pack("<I", len(value)) + bytes(4 * len(value))
        waiting.extend((start + 4 + 4 * index, item) for index, item in enumerate(value))
    else:
        array = np.frombuffer(value.encode(), np.uint8) if isinstance(value, str) else value
        data += struct.pack("<I", array.size) + array.tobytes()
    return start


def ints(*values):
    return np.array(values, "<i4")


def tensor(name, shape, buffer, kind=FLOAT32, more=None):
    return {0: ints(*shape), 1: Number("B", kind), 2: Number("I", buffer), 3: name, **(more or {})}


def holding(values):
    """A buffer."""
    return {0: np.frombuffer(values if isinstance(values, bytes) else values.tobytes(), np.uint8)}


def scales(scale, zero_point, axis=0):
    """The `more` of a tensor that is quantized as a whole or by channel."""
    return {4: {2: np.array(scale, "<f4"), 3: np.array(zero_point, "<i8"), 6: Number("i", axis)}}


def blocks(scales, zero_points, size, scheme=2):
    details = {0: Number("i", scales), 1: Number("i", zero_points), 2: Number("i", size)}
    return {4: {4: Number("B", scheme), 5: details}}


def sparse_rows(rows, segments, columns):
    """The `more` of a matrix whose rows list their columns."""
    int32 = Number("B", 1)
    listed = {0: Number("B", 1), 2: int32, 3: {0: ints(*segments)}, 4: int32, 5: {0: ints(*columns)}}
    return {6: {0: ints(0, 1), 2: [{1: Number("i", rows)}, listed]}}


def model(tensors, buffers, *, others=(), custom_op=None, more=None):
    """`buffers` are numbered from 1. `others` has the tensors of further subgraphs."""
    main = {0: tensors}
    root = {0: Number("I", 3), 2: [main, *({0: it} for it in others)], 4: [{}, *buffers]}
    if custom_op:
        root[1] = [{0: Number("b", 32), 1: custom_op}]
        main[3] = [{}]
    return flatbuffer(root | (more or {}))
