import ml_dtypes
import numpy as np
import pytest

import tfless
from tfless import dtypes, xla
from tfless.errors import Error
from tfless.proto.schema import message_class
from tfless.xla import PrimitiveType

from xla_cases import ELEMENT_TYPES


@pytest.mark.parametrize("member", ELEMENT_TYPES, ids=lambda member: member.name)
def test_both_ways(member):
    dtype = xla.to_numpy_dtype(member)
    assert xla.to_numpy_dtype(int(member)) == xla.to_numpy_dtype(member.name) == dtype
    for spelling in (dtype, dtype.type, dtype.name, dtype.newbyteorder(), dtypes.BY_NAME[dtype.name]):
        assert xla.to_primitive_type(spelling) is member
        assert xla.is_valid_numpy_type(spelling)


def test_the_schema_and_the_table_agree():
    values = message_class("xla", "ShapeProto").DESCRIPTOR.fields_by_name["element_type"].enum_type.values
    assert {value.name: value.number for value in values[1:]} == {m.name: m.value for m in PrimitiveType}


def test_particular_types():
    assert xla.to_primitive_type(np.longlong) is PrimitiveType.S64
    assert xla.to_primitive_type(object) is PrimitiveType.TUPLE
    assert xla.to_numpy_dtype(PrimitiveType.TUPLE) == np.dtype(object)
    assert xla.to_numpy_dtype(16) == ml_dtypes.bfloat16
    names = ["PRED", "U1", "S2", "S4", "F4E2M1FN", "F6E2M3FN", "U8", "F8E5M2", "BF16", "C128"]
    assert [PrimitiveType[name].bits for name in names] == [1, 1, 2, 4, 4, 6, 8, 8, 16, 128]


@pytest.mark.parametrize("dtype", ["<U3", "|S2", "datetime64[s]", "V4", "qint8", "nonsense", None, 3.5])
def test_a_type_that_xla_lacks_is_named(dtype):
    assert not xla.is_valid_numpy_type(dtype)
    with pytest.raises(TypeError) as caught:
        xla.to_primitive_type(dtype)
    assert isinstance(caught.value, Error)
    assert str(dtype) in str(caught.value)


@pytest.mark.parametrize(
    ("given", "named"),
    [(17, "TOKEN"), (14, "OPAQUE"), (34, "BUFFER"), (0, "INVALID"), (99, "99"), ("f7", "f7")],
)
def test_a_type_that_numpy_lacks_is_named(given, named):
    with pytest.raises(Error, match=named):
        xla.to_numpy_dtype(given)


def test_numpy_type_numbers():
    for member in xla.PrimitiveType:
        if member in tfless.dtypes.BY_XLA_ENUM:
            assert xla.to_primitive_type(member.dtype.numpy.num) is member
    assert xla.to_primitive_type(np.dtype(np.longlong).num) is xla.PrimitiveType.S64
    assert xla.to_primitive_type(np.int32(np.dtype(object).num)) is xla.PrimitiveType.TUPLE
    assert not any(map(xla.is_valid_numpy_type, (np.dtype("M8").num, np.dtype("U").num, -1, 9999, True)))
