import pickle
import re

import numpy as np
import pytest
from google.protobuf.text_format import Parse

from tfless import errors, ops
from tfless.dtypes import as_dtype
from tfless.ops import AttrType, Function, Placeholder, TensorShape

FLOAT32 = as_dtype("float32")


def attr_value(text):
    return Parse(text, ops.AttrValue())


def test_types_by_name_and_back():
    kinds = ["any", "float", "int", "string", "bool", "type", "shape", "tensor"]
    names = [*kinds, *(f"list({kind})" for kind in kinds)]
    assert [str(AttrType(name)) for name in names] == names
    assert len(AttrType) == 16 + 1
    assert {AttrType(name) for name in ("func", "list(func)", "Int", "")} == {AttrType.UNKNOWN}


@pytest.mark.parametrize(
    ("value", "attr_type", "expected"),
    [
        (None, "any", None),
        (True, "float", 1.0),
        (-3.9, "int", -3),
        (np.array([4]), AttrType.INT, 4),
        (b"\xff", "string", b"\xff"),
        ("half", "type", as_dtype("float16")),
        (5, "shape", TensorShape([5])),
        ("dtype: DT_INT32", "tensor", ops.TensorProto(dtype=3)),
        ((1, 2.0), "list(int)", [1, 2]),
        ("ab", "list(string)", ["a", "b"]),
    ],
)
def test_convert_attr(value, attr_type, expected):
    assert repr(ops.convert_attr(value, attr_type)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "attr_type", "text"),
    [
        ("3", "int", "'str' to type 'int'. Expected a number, not '3'."),
        (1, "bool", "'int' to type 'bool'. Expected True or False, not 1."),
        ([1, "x"], "list(int)", "'list' to type 'list(int)'. At index 1: expected a number, not 'x'."),
        (np.ones(2), "tensor", "'numpy.ndarray' to type 'tensor'. Expected a TensorProto"),
        ([-1], "shape", "'list' to type 'shape'. A dimension cannot be -1; write None"),
        ("float8_e3m4", "type", "'str' to type 'type'. TensorFlow has no float8_e3m4 type."),
        ("f", "func", "'str' to type '<unknown>'. 'func' is not an attribute type."),
    ],
)
def test_convert_attr_errors_give_the_cause(value, attr_type, text):
    with pytest.raises(TypeError, match=re.escape("Failed to convert value of type " + text)) as caught:
        ops.convert_attr(value, attr_type)
    assert isinstance(caught.value, errors.Error)


@pytest.mark.parametrize(
    ("text", "attr_type", "value"),
    [
        ("s: 'a\\000b'", "string", "a\0b"),
        ("s: '\\377'", "string", b"\xff"),
        ("i: 0", "int", 0),
        ("f: 0.1", "float", 0.10000000149011612),
        ("b: false", "bool", False),
        ("type: DT_FLOAT_REF", "type", as_dtype("float32_ref")),
        ("shape {}", "shape", TensorShape([])),
        ("shape { unknown_rank: true }", "shape", TensorShape(None)),
        ("shape { dim { size: -1 } dim { size: 0 } }", "shape", TensorShape([None, 0])),
        ("tensor { dtype: DT_INT64 tensor_shape {} int64_val: 3 }", "tensor", np.array(3, np.int64)),
        ("tensor { dtype: DT_QINT8 tensor_shape {} int_val: 3 }", "tensor", np.array(3, [("qint8", "i1")])),
        ("placeholder: 'T'", "type", Placeholder("T")),
        (
            "func { name: 'f' attr { key: 'T' value { type: DT_FLOAT } } }",
            "func",
            Function("f", {"T": FLOAT32}),
        ),
        ("list {}", "list(int)", []),
        ("list { s: ['a', '\\377'] }", "list(string)", ["a", b"\xff"]),
        ("list { f: [1, -inf] }", "list(float)", [1.0, -np.inf]),
        ("list { b: [true] }", "list(bool)", [True]),
        ("list { shape { dim { size: -1 } } }", "list(shape)", [TensorShape([None])]),
        ("list { func { name: 'f' } }", "list(func)", [Function("f")]),
        ("list { tensor { dtype: DT_BOOL tensor_shape {} bool_val: 1 } }", "list(tensor)", [np.array(True)]),
    ],
)
def test_every_kind_to_python_and_back(text, attr_type, value):
    proto = attr_value(text)
    assert (
        repr(ops.attr_to_python(proto)) == repr(ops.attr_to_python(proto.SerializeToString())) == repr(value)
    )
    assert ops.attr_from_python(value, attr_type) == proto
    assert ops.attr_from_python(value) == proto


def test_an_optimizers_symbolic_dimensions_are_unknown():
    assert ops.attr_to_python(attr_value("shape { dim { size: -3 } }")) == [None]


def test_values_without_a_python_form():
    with pytest.raises(ValueError, match="no value"):
        ops.attr_to_python(ops.AttrValue())
    with pytest.raises(TypeError, match="DataType 0"):
        ops.attr_to_python(attr_value("list { type: DT_INVALID }"))


@pytest.mark.parametrize(
    ("value", "attr_type", "text"),
    [
        (2.0, "int", "i: 2"),
        (np.arange(2), "list(int)", "list { i: [0, 1] }"),
        (np.bool_(True), "bool", "b: true"),
        ([1, 0.5], "any", "list { f: [1, 0.5] }"),
        ([2, None], "shape", "shape { dim { size: 2 } dim { size: -1 } }"),
        ("f", "func", "func { name: 'f' }"),
        (7, "tensor", "tensor { dtype: DT_INT32 tensor_shape {} int_val: 7 }"),
    ],
)
def test_other_spellings(value, attr_type, text):
    assert ops.attr_from_python(value, attr_type) == attr_value(text)


LOSSY = {
    "int": [3.9, 2**63, 10**5000, "3", b"12", None, float("nan"), np.ones(2)],
    "float": [1e300, 1e-300, 2**24 + 1, 10**5000, "1", 1j, np.ones(2)],
    "bool": [1, "true"],
    "string": [3, "\ud800"],
    "shape": [[-1], [2**63], "", [1.5]],
    "list(string)": ["ab", {"a"}],
    "list(int)": [b"ab", 3, [1, 2.5], {1: 2}],
    "tensor": [None, [[1], [2, 3]], 2**70, ops.TensorRef("x", "int32")],
    "func": [3],
    "any": [None, [1, "a"]],
    "integer": [1],
}


@pytest.mark.parametrize("attr_type", LOSSY)
def test_attr_from_python_refuses_what_it_would_change(attr_type):
    for value in LOSSY[attr_type]:
        with pytest.raises(errors.InvalidTypeError):
            ops.attr_from_python(value, attr_type)


@pytest.mark.parametrize(
    ("spec", "text", "problem"),
    [
        ("int >= 2", "i: 2", None),
        ("int >= 2", "placeholder: 'N'", None),
        ("list(int)", "", None),
        ("int >= 2", "i: 1", ("minimum", "must be at least 2, not 1")),
        ("list(int) >= 2", "list { i: 5 }", ("minimum", "must have at least 2 items, not 1")),
        ("int", "", ("kind", "must be of type int, but holds no value")),
        ("float", "i: 1", ("kind", "must be of type float, but holds int")),
        ("int", "list {}", ("kind", "must be of type int, but holds an empty list")),
        ("list(int)", "i: 1", ("kind", "must be of type list(int), but holds int")),
        ("list(int)", "list { i: 1 f: 2 }", ("kind", "must be of type list(int), but holds list(float)")),
        ("type", "type: DT_FLOAT_REF", ("dtype", "must be a dtype of values, not float32_ref")),
        ("type", "type: DT_INVALID", ("dtype", "must be a dtype of values, not DataType 0")),
        ("list({half})", "list { type: [19, 3] }", ("allowed", "must be one of {float16}, not int32")),
        ("{'a', 'b'}", "s: 'c'", ("allowed", "must be one of {'a', 'b'}, not 'c'")),
    ],
)
def test_check_attr(spec, text, problem):
    assert ops.check_attr(attr_value(text), ops.define_op("Op", attrs={"a": spec}).attr[0]) == problem


def test_tensor_shape():
    shape = TensorShape([2, None, np.int8(3)])
    assert (shape.rank, shape[-1], shape[:1], str(shape)) == (3, 3, [2], "(2, None, 3)")
    assert shape.is_compatible_with([2, 9, 3])
    assert not shape.is_compatible_with([2, 9])
    assert (shape.num_elements(), TensorShape([2, 3]).num_elements()) == (None, 6)
    assert {shape: 1}[pickle.loads(pickle.dumps(shape))] == 1
    assert shape != "other"
    with pytest.raises(ValueError, match="rank is unknown"):
        TensorShape(None).as_list()
    with pytest.raises(IndexError):
        shape[3]
