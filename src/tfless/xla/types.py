"""XLA's PrimitiveType, to and from NumPy dtypes. The element types come from `tfless.dtypes`."""

from __future__ import annotations

from enum import IntEnum
from numbers import Integral
from typing import TYPE_CHECKING, Any

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import InvalidTypeError, UnimplementedError

if TYPE_CHECKING:
    import numpy as np

_FIRST_USER_TYPE_NUMBER = 256


class PrimitiveType(IntEnum):
    """What a shape holds: `F32`, `PRED`, `BF16` and the other element types, or one of the four below.

    `PrimitiveType(...)` finds one by number or by name.
    """

    _ignore_ = "number element"

    TUPLE = 13
    OPAQUE_TYPE = 14
    TOKEN = 17
    BUFFER = 34
    for number, element in sorted(dtypes.BY_XLA_ENUM.items()):
        vars()[str(element.xla_name).upper()] = number

    @classmethod
    def _missing_(cls, value: object) -> PrimitiveType:
        if isinstance(value, str) and (text := value.lower().removesuffix("_type")) in BY_TEXT:
            return BY_TEXT[text]
        if not isinstance(value, Integral):
            raise InvalidTypeError(f"XLA has no primitive type {value!r}; give a name such as 'f32'")
        if value == 0:
            raise InvalidTypeError("PRIMITIVE_TYPE_INVALID (0) is not a type: the element type is unset")
        raise UnimplementedError(f"XLA primitive type {value!r} is unknown; a newer tfless may have it")

    @property
    def text(self) -> str:
        """The name in XLA's text: `f32`, `token`."""
        return self.name.lower().removesuffix("_type")

    @property
    def dtype(self) -> DType:
        """The tfless type of one element."""
        if self not in dtypes.BY_XLA_ENUM:
            raise InvalidTypeError(f"XLA's {self.name} has no elements, so it has no NumPy type")
        return dtypes.BY_XLA_ENUM[self]

    @property
    def bits(self) -> int:
        """The bits that one element needs. In an array, one of under 8 bits still takes a byte."""
        # Only the types of one byte can be narrower, and their names start with the width: s4, f6e3m2fn.
        if self.dtype.size > 1:
            return 8 * self.dtype.size
        return 1 if self.dtype.is_bool else int(self.name[1])


BY_TEXT = {member.text: member for member in PrimitiveType}


def to_numpy_dtype(primitive_type: int | str) -> np.dtype[Any]:
    """The dtype for a PrimitiveType, its number or its name. TUPLE gives the object dtype."""
    import numpy as np

    member = PrimitiveType(primitive_type)  # type: ignore[arg-type]
    return np.dtype(object) if member is PrimitiveType.TUPLE else member.dtype.numpy


def to_primitive_type(dtype: Any) -> PrimitiveType:
    """The PrimitiveType for a dtype in either byte order, its name or its NumPy type number.

    The object dtype gives TUPLE.
    """
    import numpy as np

    if type(dtype) is int or isinstance(dtype, np.integer):
        dtype = _of_type_number(int(dtype))
    known = dtypes.BY_NAME.get(dtype) if isinstance(dtype, str) else dtype
    if not isinstance(known, DType) and hasattr(known, "as_datatype_enum"):  # TensorFlow's
        known = dtypes.as_dtype(known)
    if not isinstance(known, DType):
        try:
            # NumPy reads None as float64.
            dtype = np.dtype("None" if dtype is None else dtype)
        except (TypeError, ValueError, SyntaxError):
            raise InvalidTypeError(f"{dtype!r} is not a NumPy dtype") from None
        if dtype.kind == "O":
            return PrimitiveType.TUPLE
        known = dtypes.from_numpy(dtype)
    if known.xla_enum is None:
        raise InvalidTypeError(f"XLA has no primitive type for {dtype}")
    return PrimitiveType(known.xla_enum)


def _of_type_number(number: int) -> np.dtype[Any]:
    """The dtype whose `num` this is. Those of ml_dtypes are given out when it is imported."""
    import numpy as np

    known = [np.dtype(code) for code in np.typecodes["All"]]
    if number >= _FIRST_USER_TYPE_NUMBER:
        known += [element.numpy for element in dtypes.BY_XLA_ENUM.values()]
    for dtype in known:
        if dtype.num == number:
            return dtype
    raise InvalidTypeError(f"XLA has no primitive type for the NumPy type number {number}")


def is_valid_numpy_type(dtype: Any) -> bool:
    """Whether `to_primitive_type` accepts this dtype."""
    try:
        to_primitive_type(dtype)
    except InvalidTypeError:
        return False
    return True
