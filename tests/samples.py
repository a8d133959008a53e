"""Predictable tensor values, shared by the fixture script and the tests that read its files."""

import zlib

import ml_dtypes
import numpy as np

V1_DTYPES = [
    "float32",
    "float64",
    "int32",
    "uint8",
    "int16",
    "int8",
    "string",
    "complex64",
    "int64",
    "bool",
    "qint8",
    "quint8",
    "qint32",
    "uint16",
]
V1_DTYPES += ["complex128", "float16"]
TF115_DTYPES = [*V1_DTYPES, "bfloat16", "qint16", "quint16", "uint32", "uint64"]
V2_DTYPES = [*TF115_DTYPES, "int4", "uint4", "int2", "uint2", "float4_e2m1fn"]
V2_DTYPES += [f"float8_{kind}" for kind in ("e5m2", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz")]
SHAPES = {"matrix": (3, 5), "scalar": (), "empty": (2, 0)}

# Each partitioned tensor's dtype, shape and slices. Starts of 64 and 8192 make longer slice keys.
PARTITIONS = {
    "rows": ("float32", (70, 3), ["0,64:-", "64,6:-"]),
    "columns": ("int64", (4, 6), ["-:4,2", "-:0,4"]),
    "irregular": ("complex64", (6, 7), ["0,3:0,7", "3,3:0,1", "3,3:1,6"]),
    "middle": ("int8", (2, 5, 3), ["-:0,2:-", "-:2,3:0,1", "-:2,3:1,2"]),
    "long": ("uint8", (8200,), ["0,8192", "8192,8"]),
    "half": ("float16", (4, 2), ["0,1:-", "1,3:-"]),
    "words": ("string", (4, 2), ["-:0,1", "-:1,1"]),
}


def numpy_type(name):
    return np.dtype(object if name == "string" else getattr(ml_dtypes, name, name.removeprefix("q")))


def sample(dtype, shape, seed=0):
    """Values with every kind of bit pattern, which depend only on the arguments."""
    count = int(np.prod(shape))
    salt = zlib.crc32(f"{dtype} {seed}".encode())
    if dtype == "string":
        words = [b"", b"a", b"nul\0", "café".encode(), b"\xff\xfe", b"long" * 40]
        values = [words[(index + salt) % 6] + b"%d" % index * (index > 5) for index in range(count)]
        return np.array(values, object).reshape(shape)
    kind = numpy_type(dtype)
    noise = np.random.RandomState(salt).bytes(count * kind.itemsize)
    bits = {"bool": 1, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}.get(dtype, 8)
    return (np.frombuffer(noise, np.uint8) & (1 << bits) - 1).view(kind).reshape(shape)


def region(extents):
    """The NumPy index for a slice spelled as "0,2:-"."""
    axes = [None if axis == "-" else [*map(int, axis.split(","))] for axis in extents.split(":")]
    return tuple(slice(None) if axis is None else slice(axis[0], sum(axis)) for axis in axes)


def every_dtype(dtypes):
    return {f"{dtype}/{label}": sample(dtype, shape) for dtype in dtypes for label, shape in SHAPES.items()}


def partitioned():
    return {name: sample(dtype, shape) for name, (dtype, shape, _) in PARTITIONS.items()}


def same(actual, expected):
    """Whether dtype, shape and every bit agree."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    return (
        actual.tolist() == expected.tolist()
        if actual.dtype == object
        else actual.tobytes() == expected.tobytes()
    )


def assert_same(actual, expected):
    """Two mappings hold the same tensors."""
    assert sorted(actual) == sorted(expected)
    assert [name for name in expected if not same(actual[name], expected[name])] == []
