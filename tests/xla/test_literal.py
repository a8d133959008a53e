import contextlib
import pickle
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from tfless.errors import DataLossError, Error, InvalidArgumentError, InvalidTypeError, ResourceExhaustedError
from tfless.proto.schema import message_class
from tfless.xla import MAX_NESTING, Literal, Shape

from xla_cases import ELEMENT_TYPES, assert_same, random_shape, random_value

every_type = pytest.mark.parametrize("element_type", ELEMENT_TYPES, ids=lambda member: member.name)


def proto(shape, **fields):
    return message_class("xla", "LiteralProto")(shape=Shape.parse(shape).to_proto(), **fields)


def through_bytes(value, shape=None):
    return Literal.from_bytes(Literal.from_numpy(value, shape).to_bytes()).to_numpy()


def test_data_is_stored_in_layout_order():
    array = np.float32([[1, 2, 3], [4, 5, 6]])
    stored = proto("f32[2,3]{0,1}", f32s=[1, 4, 2, 5, 3, 6])
    assert Literal.from_numpy(array, "f32[2,3]{0,1}").to_proto() == stored
    assert_same(Literal.from_proto(stored).to_numpy(), array)


def test_any_nesting_type_and_layout():
    rng = np.random.default_rng(1)
    for _ in range(150):
        shape = random_shape(rng, ELEMENT_TYPES)
        value = random_value(rng, shape)
        data = Literal.from_numpy(value, shape).to_bytes()
        literal = Literal.from_bytes(data)
        assert literal.shape == shape
        assert_same(literal.to_numpy(), value)
        assert literal.to_bytes() == data


@every_type
def test_any_strides_and_byte_order(element_type):
    base = random_value(np.random.default_rng(2), Shape.array(element_type, (4, 3, 6)))
    views = [np.asfortranarray(base), base[::-1, :, ::2], base[1, 2, ::3], base[0, 0, 0, ...], base[:0]]
    views += [
        base.transpose(1, 2, 0),
        np.broadcast_to(base[0, 0], (3, 6)),
        np.broadcast_to(base[0, 0, :1], 5),
    ]
    for view in views:
        assert_same(through_bytes(view), view)
        # Older ml_dtypes does not swap bfloat16.
        swapped = (view.view("u2") if view.itemsize == 2 else view).byteswap()
        assert_same(through_bytes(swapped.view(view.dtype.newbyteorder())), view)


@pytest.mark.parametrize("layout", [(2, 1, 0), (0, 1, 2), (1, 0, 2)])
def test_arrays_large_enough_for_threads(layout):
    for dtype in ("f4", "i8"):
        shape = Shape.array(dtype, (101, 70, 90), layout)
        array = random_value(np.random.default_rng(3), shape)
        for view in (array, array[::-1], np.broadcast_to(array[0, 0], array.shape)):
            assert_same(through_bytes(view, shape), view)


@every_type
def test_nothing_is_shared_with_the_caller(element_type):
    array = np.ones((2, 3), element_type.dtype.numpy)
    expected = array.copy()
    data = bytearray(Literal.from_numpy(array).to_bytes())
    for literal in (Literal.from_numpy(array), Literal.from_bytes(data)):
        array.view("u1")[...] = data[-1] = 0
        result = literal.to_numpy()
        assert result.flags.c_contiguous and result.flags.aligned
        result.view("u1")[...] = 0
        assert_same(literal.to_numpy(), expected)


def test_bits_that_are_no_part_of_the_value():
    assert Literal.from_proto(proto("s4[2]", s4s=b"\xff\x17")).to_numpy().tobytes() == b"\x0f\x07"
    assert Literal.from_numpy(np.int8([-1, 7]).view(ml_dtypes.int4)).to_proto().s4s == b"\x0f\x07"
    assert Literal.from_numpy(np.uint8([0, 200]).view(bool)).to_proto().preds == [False, True]


def test_scalars_and_tokens():
    assert_same(through_bytes(np.float32(2.5)), np.array(2.5, "f4"))
    assert Literal.from_numpy(np.int8(1)).to_proto().shape.HasField("layout")
    assert through_bytes((None, ()), "(token[], ())") == (None, ())


def test_dynamic_sizes():
    stored = proto("s32[<=3,2]{0,1}", s32s=[1, 3, 0, 2, 4, 0], dynamic_sizes=[2, 2])
    array = np.int32([[1, 2], [3, 4]])
    assert_same(Literal.from_proto(stored).to_numpy(), array)
    assert Literal.from_numpy(array, "s32[<=3,2]{0,1}").to_proto() == stored


def test_padding_is_not_data():
    stored = proto("s32[<=3]", s32s=[1, 2, 777])
    with pytest.raises(DataLossError, match="padding=True"):
        Literal.from_proto(stored)
    assert Literal.from_proto(stored, padding=True).to_numpy().tolist() == [1, 2, 777]


def test_fields_need_not_be_packed():
    floats = proto("f32[3]", f32s=[1]).SerializeToString() + struct.pack("<BfBf", 0x45, 2, 0x45, 3)
    assert Literal.from_bytes(floats).to_proto() == proto("f32[3]", f32s=[1, 2, 3])
    integers = b"\x20\xac\x02" + proto("s32[3]", s32s=[-1, 2]).SerializeToString()
    assert Literal.from_bytes(integers).to_numpy().tolist() == [300, -1, 2]


def test_a_layout_is_needed_only_where_it_matters():
    vector, matrix = proto("u8[2]", u8s=b"ab"), proto("u8[1,2]", u8s=b"ab")
    vector.shape.ClearField("layout")
    matrix.shape.ClearField("layout")
    assert Literal.from_proto(vector).to_proto() == proto("u8[2]", u8s=b"ab")
    with pytest.raises(DataLossError, match="no layout"):
        Literal.from_proto(matrix)


@pytest.mark.parametrize(
    ("shape", "fields", "message"),
    [
        ("f32[2]", {"f32s": [1]}, r"f32\[2\] has 2 elements, but the literal holds 1$"),
        ("f32[2]", {"f64s": [1, 2]}, "holds 0$"),
        ("c64[2]", {"c64s": [1, 2, 3]}, "holds 1.5$"),
        ("s32[2]", {"s32s": [300]}, "holds 1$"),
        ("s64[2]", {"s64s": [1, 2, 3]}, "holds 3$"),
        ("pred[0]", {"preds": [True]}, "holds 1$"),
        ("s4[4]", {"s4s": b"\x21\x43"}, "holds 2$"),
        ("s32[4000000000,4000000000]", {"s32s": [1]}, "holds 1$"),
        ("u8[?]", {}, "unbounded"),
        ("u8[<=1]", {"u8s": b"a", "dynamic_sizes": [2]}, "do not fit"),
        ("u8[<=1]", {"u8s": b"a", "dynamic_sizes": [-1]}, "do not fit"),
        ("u8[<=1]", {"u8s": b"a", "dynamic_sizes": [1, 1]}, "do not fit"),
        ("((), ())", {"tuple_literals": [proto("()")]}, "has 2 members, but the literal holds 1"),
        ("(u8[])", {"tuple_literals": [proto("s8[]", s8s=b"a")]}, r"should be u8\[\], but is s8\[\]"),
    ],
)
def test_inconsistent_literals(shape, fields, message):
    with pytest.raises(DataLossError, match=message):
        Literal.from_proto(proto(shape, **fields))


def test_every_cut_is_an_error_and_no_changed_byte_is_a_traceback():
    data = Literal.from_numpy((np.int64([-1, 300]), (np.float32([[1, 2]]), np.array([True])))).to_bytes()
    for at in range(len(data)):
        with pytest.raises(DataLossError):
            Literal.from_bytes(data[:at])
        for byte in (0, 0x0D, 0x7F, 0xFF, data[at] ^ 2):
            with contextlib.suppress(Error):
                str(Literal.from_bytes(data[:at] + bytes([byte]) + data[at + 1 :]))


@pytest.mark.parametrize(
    "value", [[1.0], 1.0, "text", None, (np.ones(1), [2]), np.array(["a"]), np.array([None])]
)
def test_values_without_an_xla_type(value):
    with pytest.raises(InvalidTypeError):
        Literal.from_numpy(value)


@pytest.mark.parametrize(
    "shape", ["f64[2]", "f32[3]", "f32[<=1]", "f32[2,1]", "f32[?]", "(f32[2])", "token[]"]
)
def test_a_shape_must_fit_the_value(shape):
    with pytest.raises(InvalidArgumentError, match="is not a value of"):
        Literal.from_numpy(np.ones(2, "f4"), shape)


def test_limits():
    value = np.ones(1, "f4")
    for _ in range(MAX_NESTING):
        value = (value,)
    assert_same(Literal.from_proto(Literal.from_numpy(value).to_proto()).to_numpy(), value)
    with pytest.raises(ResourceExhaustedError, match="64 deep"):
        Literal.from_numpy((value,))
    with pytest.raises(ResourceExhaustedError, match="at most 2,147,483,647"):
        Literal.from_numpy(np.broadcast_to(np.float32(1), 1 << 29))
    for shape, fields in (("u8[" + "1," * 70 + "1]", {"u8s": b"a"}), (f"f32[0,{2**62},{2**62}]", {})):
        with pytest.raises(ResourceExhaustedError, match="NumPy cannot hold"):
            Literal.from_proto(proto(shape, **fields)).to_numpy()


@pytest.mark.parametrize("layout", ["{1,0}", "{0,1}"])
def test_floats_are_copied_once_on_the_way_to_numpy(layout):
    data = Literal.from_numpy(np.ones((1000, 1000), "f4"), "f32[1000,1000]" + layout).to_bytes()
    tracemalloc.start()
    Literal.from_bytes(data).to_numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * len(data)


def test_equality_is_of_bits():
    literal = Literal.from_numpy(np.float32([[np.nan, 0]]))
    assert pickle.loads(pickle.dumps(literal)) in {literal}
    assert literal != Literal.from_numpy(np.float32([[np.nan, -0.0]]))
    assert literal != Literal.from_numpy(np.float32([[np.nan, 0]]), "f32[1,2]{0,1}")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.True_, "pred[] true"),
        (np.array([False, True]), "pred[2] {0, 1}"),
        (np.float32([1 / 3, 0.1, -0.0, 1e10, -np.inf]), "f32[5] {0.333333343, 0.1, -0, 1e+10, -inf}"),
        (np.uint32([0x7FC00000, 0xFF800001]).view("f4"), "f32[2] {nan, -nan(0x1)}"),
        (np.array([1 / 3], ml_dtypes.bfloat16), "bf16[1] {0.334}"),
        (np.complex64(1 - 2.5j), "c64[] (1, -2.5)"),
        (np.arange(4, dtype="i1").reshape(2, 2), "s8[2,2] {\n  { 0, 1 },\n  { 2, 3 }\n}"),
        (np.ones((1,) * 4, "u1"), "u8[1,1,1,1] {\n{ /*i0=0*/\n{ /*i1=0*/\n  {1}\n}\n}\n}"),
        ((np.int32(0), ()), "(\ns32[] 0,\n(\n\n)\n)"),
    ],
)
def test_printing(value, text):
    assert str(Literal.from_numpy(value)) == repr(Literal.from_numpy(value)) == text


def test_the_repr_of_a_large_literal_is_short():
    assert repr(Literal.from_numpy(np.ones((100, 100), "f4"))) == "f32[100,100] {...}"
    assert repr(Literal.from_numpy(np.ones((10**9, 0), "f4"))) == "f32[1000000000,0] {...}"
