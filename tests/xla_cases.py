"""Seeded shapes and values, and a strict comparison, for the XLA tests."""

import ml_dtypes
import numpy as np

from tfless.xla import PrimitiveType, Shape

NOT_ARRAYS = ("TUPLE", "TOKEN", "OPAQUE_TYPE", "BUFFER")
ELEMENT_TYPES = [
    member
    for member in PrimitiveType
    if member.name not in NOT_ARRAYS
    and (not member.dtype.is_ml_dtype or hasattr(ml_dtypes, member.dtype.name))
]


def random_array_shape(rng, element_type):
    rank = rng.integers(6)
    sizes = rng.choice([0, 1, 2, 3, 4], rank, p=[0.04, 0.16, 0.4, 0.3, 0.1])
    return Shape.array(element_type, sizes, rng.permutation(rank))


def random_shape(rng, element_types, depth=3):
    if depth and rng.random() < 0.35:
        return Shape.tuple_of(random_shape(rng, element_types, depth - 1) for _ in range(rng.integers(7)))
    return random_array_shape(rng, element_types[rng.integers(len(element_types))])


def random_value(rng, shape):
    """Arbitrary bits, so NaN payloads, subnormals and varints of every length all turn up."""
    if shape.is_tuple:
        return tuple(random_value(rng, member) for member in shape.tuple_shapes)
    dtype, bits = shape.numpy_dtype, shape.element_type.bits
    data = rng.integers(0, 1 << min(bits, 8), int(np.prod(shape.dimensions)) * dtype.itemsize, np.uint8)
    array = data.view(dtype)
    if dtype.kind in "iu":
        array = array >> rng.integers(0, bits, array.size, dtype)
    return array.reshape(shape.dimensions)


def assert_same(actual, expected):
    """The same nesting, dtypes, shapes and bits."""
    if isinstance(expected, tuple):
        assert isinstance(actual, tuple)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert type(actual) is np.ndarray
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()


def named_arrays(prefix, values):
    """The arrays of nested tuples under the keys that a dump gives them."""
    named = {}
    for index, value in enumerate(values):
        name = f"{prefix}{index}"
        named |= named_arrays(f"{name}.", value) if isinstance(value, tuple) else {name: value}
    return named
