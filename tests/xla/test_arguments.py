"""The forms in which arguments come, and what a wrong one raises."""

from types import SimpleNamespace

import numpy as np
import pytest

from tfless import errors, xla
from tfless.xla import Layout, Literal, PrimitiveType, Shape

MATRIX = np.float32([[1, 2, 3], [4, 5, 6]])


class Traced:
    def __array__(self, dtype=None, copy=None):
        raise NotImplementedError("no values")


def test_types_by_xlas_name_and_from_tensorflows_dtype():
    assert PrimitiveType("f32") is PrimitiveType("F32") is PrimitiveType.F32
    assert xla.to_primitive_type(SimpleNamespace(as_datatype_enum=14)) is PrimitiveType.BF16


def test_messages_where_objects_or_bytes_are_expected():
    literal = Literal.from_numpy(MATRIX, Shape.parse("f32[2,3]{0,1}").to_proto())
    assert literal.shape.minor_to_major == (0, 1)
    assert Literal.from_bytes(literal.to_proto()) == literal


def test_numpy_takes_a_literal_as_its_array():
    literal = Literal.from_numpy(MATRIX, "f32[2,3]{0,1}")
    np.testing.assert_array_equal(np.asarray(literal), MATRIX, strict=True)
    np.testing.assert_array_equal(np.asarray(literal, np.int8), MATRIX.astype(np.int8), strict=True)


def test_tiles_may_be_lists():
    assert {Shape.array("float32", [8], Layout([0], tiles=[[4]]))} == {Shape.parse("f32[8]{0:T(4)}")}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Shape("f32[2]"), "Shape.parse"),
        (lambda: Shape.array("float32", 3), "dimensions"),
        (lambda: Shape.array("float32", [2], 0), "layout"),
        (lambda: Shape.array("float32", [2], None, True), "dynamic_dimensions"),
        (lambda: Shape.tuple_of(Shape.token()), "sequence"),
        (lambda: Layout([0], tiles=3), "tiles"),
        (lambda: Layout([0], memory_space="host"), "memory space"),
        (lambda: xla.to_numpy_dtype(None), "no primitive type None"),
        (lambda: Literal.from_numpy(Traced()), "no values"),
        (lambda: np.asarray(Literal.from_numpy((MATRIX,))), "to_numpy"),
    ],
)
def test_a_wrong_argument(mistake, message):
    with pytest.raises(errors.InvalidTypeError, match=message):
        mistake()
