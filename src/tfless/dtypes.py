"""The one table of element types: TensorFlow <-> XLA <-> NumPy and ml_dtypes <-> safetensors.

The table holds only names and numbers. NumPy and ml_dtypes, which are slow to import, load when an
array type is first asked for.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from tfless.errors import InvalidTypeError, UnimplementedError

if TYPE_CHECKING:
    import numpy as np

REF_OFFSET = 100

# kind: f float, i signed, u unsigned, c complex, b bool, q quantized, o Python object.
# size: bytes an element in memory; types under 8 bits take a whole byte.
# array: the NumPy type when it is not `name`, or "ml" for the ml_dtypes type called `name`.
_TABLE = """
name                kind size array   enum DT_                 xla           xla_enum safetensors
float32             f    4    -       1    FLOAT               f32           11       F32
float64             f    8    -       2    DOUBLE              f64           12       F64
int32               i    4    -       3    INT32               s32           4        I32
uint8               u    1    -       4    UINT8               u8            6        U8
int16               i    2    -       5    INT16               s16           3        I16
int8                i    1    -       6    INT8                s8            2        I8
string              o    0    object  7    STRING              -             -        -
complex64           c    8    -       8    COMPLEX64           c64           15       C64
int64               i    8    -       9    INT64               s64           5        I64
bool                b    1    -       10   BOOL                pred          1        BOOL
qint8               q    1    int8    11   QINT8               -             -        -
quint8              q    1    uint8   12   QUINT8              -             -        -
qint32              q    4    int32   13   QINT32              -             -        -
bfloat16            f    2    ml      14   BFLOAT16            bf16          16       BF16
qint16              q    2    int16   15   QINT16              -             -        -
quint16             q    2    uint16  16   QUINT16             -             -        -
uint16              u    2    -       17   UINT16              u16           7        U16
complex128          c    16   -       18   COMPLEX128          c128          18       -
float16             f    2    -       19   HALF                f16           10       F16
resource            o    0    object  20   RESOURCE            -             -        -
variant             o    0    object  21   VARIANT             -             -        -
uint32              u    4    -       22   UINT32              u32           8        U32
uint64              u    8    -       23   UINT64              u64           9        U64
float8_e5m2         f    1    ml      24   FLOAT8_E5M2         f8e5m2        19       F8_E5M2
float8_e4m3fn       f    1    ml      25   FLOAT8_E4M3FN       f8e4m3fn      20       F8_E4M3
float8_e4m3fnuz     f    1    ml      26   FLOAT8_E4M3FNUZ     f8e4m3fnuz    25       F8_E4M3FNUZ
float8_e4m3b11fnuz  f    1    ml      27   FLOAT8_E4M3B11FNUZ  f8e4m3b11fnuz 23       -
float8_e5m2fnuz     f    1    ml      28   FLOAT8_E5M2FNUZ     f8e5m2fnuz    24       F8_E5M2FNUZ
int4                i    1    ml      29   INT4                s4            21       -
uint4               u    1    ml      30   UINT4               u4            22       -
int2                i    1    ml      31   INT2                s2            26       -
uint2               u    1    ml      32   UINT2               u2            27       -
float4_e2m1fn       f    1    ml      33   FLOAT4_E2M1FN       f4e2m1fn      32       -
float8_e4m3         f    1    ml      -    -                   f8e4m3        28       -
float8_e3m4         f    1    ml      -    -                   f8e3m4        29       -
float8_e8m0fnu      f    1    ml      -    -                   f8e8m0fnu     33       F8_E8M0
float6_e3m2fn       f    1    ml      -    -                   f6e3m2fn      35       -
float6_e2m3fn       f    1    ml      -    -                   f6e2m3fn      36       -
int1                i    1    ml      -    -                   s1            30       -
uint1               u    1    ml      -    -                   u1            31       -
"""


class DType:
    """An element type, with the attributes of `tf.DType`. There is one object a type, equal to its name.

    `enum` and `proto_name` (TensorFlow), `xla_name`, `xla_enum` and `safetensors_name` are None where that
    format lacks the type.
    """

    def __init__(self, row: str, base: DType | None = None) -> None:
        name, self.kind, size, *rest = row.split()
        array, enum, proto, xla, xla_enum, safetensors = (None if cell == "-" else cell for cell in rest)
        self.base_dtype = base or self
        self.is_ref = base is not None
        self.name = name + "_ref" * self.is_ref
        self.size = int(size)
        self.is_ml_dtype = array == "ml"
        self.array_name = name if array in (None, "ml") else str(array)
        self.enum = int(enum) + REF_OFFSET * self.is_ref if enum else None
        self.proto_name = proto and f"DT_{proto}" + "_REF" * self.is_ref
        self.xla_name = xla
        self.xla_enum = int(xla_enum) if xla_enum else None
        self.safetensors_name = safetensors
        self.is_floating = self.kind == "f"
        self.is_integer = self.kind in "iu"
        self.is_unsigned = self.kind == "u"
        self.is_complex = self.kind == "c"
        self.is_bool = self.kind == "b"
        self.is_quantized = self.kind == "q"
        self.is_numeric = self.kind in "fiucq"
        self.is_object = self.kind == "o"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The dtype of arrays of this type, in native byte order."""
        import numpy as np

        if not self.is_ml_dtype:
            return np.dtype(self.array_name)
        import ml_dtypes

        if not hasattr(ml_dtypes, self.array_name):
            raise UnimplementedError(f"{self.name} needs a newer ml_dtypes: pip install --upgrade ml_dtypes")
        scalar: type[np.generic] = getattr(ml_dtypes, self.array_name)
        return np.dtype(scalar)

    @property
    def as_numpy_dtype(self) -> type[Any]:
        return self.numpy.type

    @property
    def as_datatype_enum(self) -> int:
        if self.enum is None:
            raise UnimplementedError(f"TensorFlow has no {self.name} type")
        return self.enum

    def is_compatible_with(self, other: object) -> bool:
        return as_dtype(other) in (self, self.base_dtype)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self is other
        try:
            return self is as_dtype(other)
        except InvalidTypeError:
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    # Both as TensorFlow prints them, so that a ported script's output does not change.
    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: {self.name!r}>"


_ROWS = _TABLE.strip().splitlines()[1:]
ALL = tuple(DType(row) for row in _ROWS)
_REFS = tuple(DType(row, base) for row, base in zip(_ROWS, ALL, strict=True) if base.enum)

BY_NAME = {dtype.name: dtype for dtype in ALL + _REFS}
BY_ENUM = {dtype.enum: dtype for dtype in ALL + _REFS if dtype.enum}
BY_XLA_ENUM = {dtype.xla_enum: dtype for dtype in ALL if dtype.xla_enum}
BY_XLA_NAME = {dtype.xla_name: dtype for dtype in ALL if dtype.xla_name}
BY_SAFETENSORS_NAME = {dtype.safetensors_name: dtype for dtype in ALL if dtype.safetensors_name}

STRING = BY_NAME["string"]
VARIANT = BY_NAME["variant"]

_ALIASES = {"float": "float32", "double": "float64", "half": "float16"}
_SPELLINGS = BY_NAME | {
    alias + ref: BY_NAME[name + ref] for alias, name in _ALIASES.items() for ref in ("", "_ref")
}
_by_numpy: dict[np.dtype[Any], DType] = {}


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The type of arrays with this NumPy dtype, in either byte order. Object and text arrays are strings."""
    found = _by_numpy.get(dtype)
    if found is None:
        # TensorFlow marks a quantized array by a record dtype with one field, named after the type.
        name = dtype.names[0] if dtype.names and len(dtype.names) == 1 else dtype.name
        found = STRING if dtype.kind in "OSUT" else BY_NAME.get(name)
        if found is None or bool(dtype.names) != found.is_quantized:
            raise InvalidTypeError(f"NumPy's {dtype} has no TensorFlow or XLA counterpart")
        _by_numpy[dtype] = found
    return found


def as_dtype(value: object) -> DType:
    """The DType for a name, DataType number, NumPy type or TensorFlow dtype, by `tf.as_dtype`'s rules."""
    if isinstance(value, DType):
        return value
    found = None
    if isinstance(value, str):
        found = _SPELLINGS.get(value)
    elif isinstance(value, int | float):
        found = BY_ENUM.get(value)  # type: ignore[arg-type]
    elif hasattr(value, "as_datatype_enum"):
        found = BY_ENUM.get(value.as_datatype_enum)
    elif value is float or value is bool or value is object:
        found = BY_NAME[{"float": "float32", "bool": "bool", "object": "string"}[value.__name__]]
    elif value is not None:
        import numpy as np

        if isinstance(value, np.integer):
            found = BY_ENUM.get(int(value))
        elif isinstance(value, np.dtype):
            found = from_numpy(value)
        elif isinstance(value, type) and issubclass(value, np.generic):
            found = from_numpy(np.dtype(value))
    if found is None:
        raise InvalidTypeError(f"{value!r} is not a dtype; give a name such as 'float32' or a NumPy type")
    return found
