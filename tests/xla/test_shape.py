import pickle
import re

import numpy as np
import pytest

from tfless.errors import DataLossError, Error, InvalidArgumentError, ResourceExhaustedError
from tfless.proto.schema import message_class
from tfless.proto.wire import bytes_header
from tfless.xla import MAX_NESTING, Layout, PrimitiveType, Shape

F32, OBJECT = np.dtype("f4"), np.dtype(object)
ShapeProto = message_class("xla", "ShapeProto")


class Duck:
    """Each keyword becomes a method that returns its value."""

    def __init__(self, **answers):
        for name, answer in answers.items():
            setattr(self, name, lambda answer=answer: answer)

    def __repr__(self):
        return "<duck>"


def array_duck(dimensions=(2, 3), minor_to_major=None, numpy_dtype=F32):
    return Duck(numpy_dtype=numpy_dtype, dimensions=dimensions, minor_to_major=minor_to_major)


@pytest.mark.parametrize(
    ("text", "proto"),
    [
        ("f32[]", "100b2a03800101"),
        ("f32[]{:S(1)}", "100b2a054001800101"),
        ("f32[<=2,?]{1,0}", "100b1a0b02808080808080808080012a070a02010080010132020101"),
        ("b(f32[2]{0})", "10222210100b1a01022a060a0100800101320100"),
        ("token[]", "1011"),
        ("opaque[]", "100e"),
        ("()", "100d"),
        (
            "f32[2,3]{1,0:T(8,128)(2,*)L(4)#(s32)*(u8)E(32)S(1)SC(0:2)(1:1,3)M(8)}",
            "100b1a0202032a360a02010032050a03088001320d0a0b0280808080808080808001382040015804600678088001048a"
            "01031201028a010608011202010332020000",
        ),
    ],
)
def test_text_and_proto_are_those_of_xla(text, proto):
    shape = Shape.parse(text)
    assert shape.to_bytes().hex() == proto
    assert str(Shape.from_bytes(bytes.fromhex(proto))) == text
    assert (
        Shape.from_proto(shape.to_proto()) == pickle.loads(pickle.dumps(shape)) == eval(repr(shape)) == shape
    )


def test_attributes():
    shape = Shape.parse(" ( s8[2, <=3]{0,1}, /* why */ (token[], f32[1,2]) ) // done")
    first = shape.tuple_shapes[0]
    assert (first.element_type, first.numpy_dtype, first.rank) == (PrimitiveType.S8, np.int8, 2)
    assert (first.dimensions, first.dynamic_dimensions, first.layout) == (
        (2, 3),
        (False, True),
        Layout((0, 1)),
    )
    assert first in {Shape.array("i1", np.array([2, 3]), [0, 1], [False, True])}
    assert shape.is_tuple and shape.is_dynamic and not shape.is_array
    leaves = {path: str(leaf) for path, leaf in shape.leaves()}
    assert leaves == {(0,): "s8[2,<=3]{0,1}", (1, 0): "token[]", (1, 1): "f32[1,2]{1,0}"}
    assert shape.to_string(layout=False) == "(s8[2,<=3], (token[], f32[1,2]))"


def test_long_tuples_are_indexed():
    assert str(Shape.tuple_of([Shape.token()] * 6)).endswith("token[], /*index=5*/token[])")


BAD_TEXTS = """
F32[1] f32 f32[-1] f32[2,] f32[2,3]{0} f32[2]{} f32[2]{1} f32[2,3]{0,0} f32[2]{0:S(1)E(4)} f32[2]{0:L(0)}
f32[2]{0:T} f32[2]{0:#(f32)} f32[9223372036854775808] f32[٣] f32[<=?] token[2] tuple[] (f32[],) (f32[] f32[]x
b(()) b(token[]) f32[]/*
"""


@pytest.mark.parametrize("text", [*BAD_TEXTS.split(), "", f"f32[{'9' * 5000}]"], ids=lambda text: text[:30])
def test_bad_text(text):
    with pytest.raises(InvalidArgumentError):
        Shape.parse(text)


def test_a_syntax_error_says_where():
    with pytest.raises(ValueError, match=r"expected '\]' at character 6, found ';'"):
        Shape.parse("f32[2;3]")


def test_pairs():
    pair = (OBJECT, ((F32, (2, 3)), (OBJECT, ()), (np.dtype(bool), ())))
    assert Shape.parse("(f32[2,3]{0,1}, (), pred[])").to_pair() == pair
    assert str(Shape.from_pair(pair)) == "(f32[2,3]{1,0}, (), pred[])"
    for bad in (F32, (F32, 3), (F32, (1.5,)), (F32, (-1,)), (OBJECT, (1, 2))):
        with pytest.raises(Error):
            Shape.from_pair(bad)


def test_from_object():
    members = (array_duck(), array_duck((2, np.int64(3)), (0, 1)), array_duck((), ()), Shape.token())
    shape = Shape.from_object(Duck(numpy_dtype=OBJECT, tuple_shapes=members))
    assert str(shape) == "(f32[2,3]{1,0}, f32[2,3]{0,1}, f32[], token[])"


@pytest.mark.parametrize(
    ("duck", "reason"),
    [
        (Duck(), "Failed to call method of shape object:numpy_dtype"),
        (Duck(numpy_dtype=OBJECT), "Failed to call method of shape object:tuple_shapes"),
        (Duck(numpy_dtype=F32), "Failed to call method of shape object:dimensions"),
        (Duck(numpy_dtype=F32, dimensions=()), "Failed to call method of shape object:minor_to_major"),
        (array_duck(numpy_dtype=np.float32), "numpy_dtype is not an integer numpy dtype"),
        (array_duck(numpy_dtype=np.dtype("U1")), "numpy_dtype is not a valid integer numpy dtype"),
        (Duck(numpy_dtype=OBJECT, tuple_shapes=[]), "tuple_shapes() is not a tuple"),
        (array_duck([2]), "dimensions() is not a tuple"),
        (array_duck((2,), [0]), "minor_to_major() is neither a tuple nor None"),
        (array_duck((2,), ()), "return different-length tuples"),
        (array_duck((2.0,)), "Dimension is not an int"),
        (array_duck((None,)), "Dimension is not an int"),
        (array_duck((1 << 63,)), "Dimension is not an int"),
        (array_duck((2,), ("0",)), "Minor-to-major value is not an int"),
        (array_duck((2, -1)), "dimension -1 is negative"),
        (array_duck((2, 3), (1, 1)), "(1, 1) is not a permutation of the axes"),
        (array_duck((2, 3), (0, -1)), "(0, -1) is not a permutation of the axes"),
    ],
)
def test_from_object_checks(duck, reason):
    with pytest.raises(InvalidArgumentError, match=re.escape(f"{reason}; got <duck>") + "$"):
        Shape.from_object(duck)


def test_old_protos():
    shape = Shape.from_proto(ShapeProto(element_type="F32", dimensions=[2, 3]))
    assert (str(shape), shape.layout, shape.minor_to_major) == ("f32[2,3]", None, (1, 0))
    assert str(Shape.from_proto(ShapeProto(element_type="TUPLE", layout={}))) == "()"


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"element_type": 99},
        {"element_type": "F32", "dimensions": [-1]},
        {"element_type": "F32", "dimensions": [-(1 << 63)]},
        {"element_type": "F32", "dimensions": [1], "layout": {}},
        {"element_type": "F32", "dimensions": [1], "is_dynamic_dimension": [True, True]},
        {"element_type": "F32", "tuple_shapes": [{"element_type": "F32"}]},
        {"element_type": "TOKEN", "dimensions": [1]},
    ],
)
def test_invalid_protos(fields):
    with pytest.raises(Error):
        Shape.from_proto(ShapeProto(**fields))


def test_bytes_that_are_no_shape():
    with pytest.raises(DataLossError):
        Shape.from_bytes(b"\x10\x0b\x1a\x05")
    with pytest.raises(TypeError, match="ShapeProto"):
        Shape.from_proto("f32[]")


def nested(depth):
    """Every way to a shape of that many tuples."""
    data, pair, duck = b"\x10\x0d", (OBJECT, ()), Duck(numpy_dtype=OBJECT, tuple_shapes=())
    for _ in range(depth - 1):
        data = b"\x10\x0d" + bytes_header(4, len(data)) + data
        pair, duck = (OBJECT, (pair,)), Duck(numpy_dtype=OBJECT, tuple_shapes=(duck,))
    text = "(" * depth + ")" * depth
    return (Shape.from_bytes, data), (Shape.from_pair, pair), (Shape.from_object, duck), (Shape.parse, text)


def test_nesting_up_to_the_limit():
    assert {str(convert(given)) for convert, given in nested(MAX_NESTING)} == {"(" * 64 + ")" * 64}


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 3000])
def test_nesting_past_the_limit(depth):
    for convert, given in nested(depth):
        with pytest.raises(ResourceExhaustedError, match="more than 64 deep"):
            convert(given)
