import numpy as np
import pytest
from google.protobuf.text_format import Parse

from tfless import dtypes, errors
from tfless.ops import TensorProto, TensorShape
from tfless.proto import tensor
from tfless.proto.tensor import MAX_EXPANSION_BYTES, MAX_RANK, VALUE_FIELDS, from_array, to_array
from tfless.proto.variant import Variant


def proto(shape, text, **fields):
    return Parse(text, TensorProto(tensor_shape=TensorShape(shape).as_proto(), **fields))


def test_the_table_names_real_fields_for_every_tensorflow_dtype():
    assert len(VALUE_FIELDS) == 33
    for field in VALUE_FIELDS.values():
        assert TensorProto.DESCRIPTOR.fields_by_name[field.name].number == field.number


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dtype: DT_FLOAT float_val: [1, 2.5]", np.float32([1, 2.5, 2.5])),
        ("dtype: DT_FLOAT", np.float32([0, 0, 0])),
        ("dtype: DT_INT64_REF int64_val: -7", np.int64([-7, -7, -7])),
        ("dtype: DT_QINT8 int_val: [-1, 2, 3]", np.int8([-1, 2, 3])),
        ("dtype: DT_HALF half_val: [15360, 49152]", np.float16([1, -2, -2])),
        ("dtype: DT_COMPLEX64 scomplex_val: [1, 2, 3, 4]", np.complex64([1 + 2j, 3 + 4j, 3 + 4j])),
        ("dtype: DT_BOOL tensor_content: '\\000\\002\\001'", np.array([False, True, True])),
        ("dtype: DT_INT16 tensor_content: '\\1\\0\\0\\1\\377\\377'", np.int16([1, 256, -1])),
        ("dtype: DT_STRING string_val: ['a\\000', 'b']", np.array([b"a\0", b"b", b"b"], object)),
        ("dtype: DT_STRING", np.array([b""] * 3, object)),
        ("dtype: DT_STRING tensor_content: '\\2\\0\\1abc'", np.array([b"ab", b"", b"c"], object)),
    ],
)
def test_each_encoding(text, expected):
    array = to_array(proto([3], text))
    assert (array.dtype, array.tolist()) == (expected.dtype, expected.tolist())
    assert array.dtype == object or array.tobytes() == expected.tobytes()
    assert array.flags.writeable


@pytest.mark.parametrize("dtype", [d for d in VALUE_FIELDS if not d.is_object], ids=lambda d: d.name)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 2)])
def test_round_trip(dtype, shape):
    array = np.array([1, -1, 0, 2][: int(np.prod(shape))]).astype(dtype.numpy).reshape(shape)
    written = from_array(array, dtype)
    back = to_array(written.SerializeToString())
    assert written.dtype == dtype.enum
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())


@pytest.mark.parametrize("kind", ["i4", "u2", "c8"])
def test_order_in_memory_does_not_matter(kind):
    plain = np.arange(6).astype(kind).reshape(2, 3)
    assert from_array(np.asfortranarray(plain.astype(">" + kind))) == from_array(plain)


def test_text_and_variants():
    assert to_array(from_array(np.array(["é", ""]))).tolist() == ["é".encode(), b""]
    variant = Variant(b"\n\x03Foo")
    written = from_array(np.array([variant], object))
    assert written.dtype == dtypes.VARIANT.enum
    assert to_array(written).tolist() == [variant]


def test_an_empty_shape_may_come_with_a_value():
    assert to_array(proto([0, 4], "dtype: DT_FLOAT float_val: 0")).shape == (0, 4)


@pytest.mark.parametrize(
    ("shape", "text", "error", "words"),
    [
        ([1], "float_val: 1", errors.DataLossError, "no dtype"),
        ([1], "dtype: 77", errors.UnimplementedError, "DataType 77"),
        ([None], "dtype: DT_FLOAT", errors.DataLossError, "negative"),
        ([1], "dtype: DT_FLOAT float_val: [1, 2]", errors.DataLossError, "2 values"),
        ([2], "dtype: DT_FLOAT tensor_content: 'abcd'", errors.DataLossError, "4 bytes"),
        ([2], "dtype: DT_COMPLEX64 scomplex_val: 1", errors.DataLossError, "imaginary"),
        ([2], "dtype: DT_STRING tensor_content: '\\5\\1ab'", errors.DataLossError, "lengths"),
        ([1 << 60], "dtype: DT_STRING tensor_content: '\\1a'", errors.DataLossError, "values"),
        ([1] * (MAX_RANK + 1), "dtype: DT_FLOAT", errors.DataLossError, "255 dimensions"),
        ([1] * 100, "dtype: DT_FLOAT", errors.UnimplementedError, "NumPy"),
        ([0, 1 << 62, 1 << 62], "dtype: DT_FLOAT", errors.UnimplementedError, "NumPy"),
        ([1 << 62] * MAX_RANK, "dtype: DT_FLOAT tensor_content: 'a'", errors.ResourceExhaustedError, "limit"),
        ([MAX_EXPANSION_BYTES + 2], "dtype: DT_INT8 int_val: 1", errors.ResourceExhaustedError, "limit"),
        ([1 << 40], "dtype: DT_STRING", errors.ResourceExhaustedError, "limit"),
    ],
)
def test_bad_protos(shape, text, error, words):
    with pytest.raises(error, match=words):
        to_array(proto(shape, text))


def test_the_expansion_limit_counts_only_what_is_added():
    stored = proto([4], "dtype: DT_INT32 int_val: [1, 2]")
    assert to_array(stored, max_expansion=8).tolist() == [1, 2, 2, 2]
    with pytest.raises(errors.ResourceExhaustedError):
        to_array(stored, max_expansion=7)


def test_from_array_never_casts():
    with pytest.raises(TypeError, match="holds float64, not float32"):
        from_array(np.ones(2), "float32")
    with pytest.raises(TypeError, match="type int"):
        from_array(np.array([b"a", 1], object))


def test_an_array_too_large_for_protobuf_is_refused_before_it_is_copied():
    with pytest.raises(errors.ResourceExhaustedError, match="2 GiB"):
        from_array(np.broadcast_to(np.uint8(1), tensor.MAX_PROTO_BYTES + 1))
