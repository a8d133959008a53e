"""The values that an op takes as inputs, and their conversion to arrays without loss.

Errors here read on from an argument's name: "must be int32, not float32".
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import InvalidTypeError
from tfless.ops.convert import brief, is_dtype, python_scalar, to_dtype
from tfless.proto.tensor import text_to_bytes
from tfless.proto.variant import Variant

if TYPE_CHECKING:
    from numpy.typing import NDArray


class TensorRef:
    """An output of another node, known only by its name ("node" or "node:1") and its dtype."""

    __slots__ = ("dtype", "name")

    def __init__(self, name: str, dtype: object) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise InvalidTypeError(f"a TensorRef needs a name such as 'node' or 'node:1', not {name!r}")
        self.name = name
        self.dtype = to_dtype(dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorRef) and (self.name, self.dtype) == (other.name, other.dtype)

    def __hash__(self) -> int:
        return hash((self.name, self.dtype))

    def __repr__(self) -> str:
        return f"TensorRef({self.name!r}, {self.dtype.name!r})"


# How firmly an operand holds to its dtype, firmest first. Python values only suggest one.
REFERENCE, ARRAY, PYTHON = range(3)


class Operand:
    """`value` is a TensorRef, an array, or a flat list of Python's values, which have `shape`."""

    __slots__ = ("dtype", "firmness", "shape", "value")

    def __init__(self, firmness: int, dtype: DType, value: Any, shape: tuple[int, ...] = ()) -> None:
        self.firmness = firmness
        self.dtype = dtype
        self.value = value
        self.shape = shape


_BOOL, _INT32, _INT64, _UINT64, _FLOAT32, _COMPLEX128 = (
    dtypes.BY_NAME[name] for name in ("bool", "int32", "int64", "uint64", "float32", "complex128")
)
_SCALARS = frozenset({bool, int, float, complex, str, bytes})
# The kinds of dtype that Python values of each kind may become, and those that an array may.
_PYTHON_TARGETS = {"b": "biuqfc", "i": "iuqfc", "u": "iuqfc", "f": "fc", "c": "c", "o": "o"}
_ARRAY_TARGETS = {"i": "iuq", "u": "iuq", "f": "f", "c": "c"}
_MAX_RANK = 64  # NumPy's


def as_operand(value: Any) -> Operand:
    """Sort a value into one of the three firmnesses, and find the dtype that it has or suggests."""
    kind = type(value)
    if kind is TensorRef:
        return Operand(REFERENCE, value.dtype.base_dtype, value)
    if kind in _SCALARS:
        return Operand(PYTHON, _natural_dtype([value], {kind}), [value])
    import numpy as np

    try:
        if kind is np.ndarray:
            return _array_operand(value)
        if _is_symbolic(value):
            return as_operand(TensorRef(value.name and value.name.removesuffix(":0"), value.dtype))
        if hasattr(value, "__array__") or isinstance(_first_leaf(value), np.ndarray):
            return _array_operand(np.asarray(value))
        cells = np.array(value, object)
    except InvalidTypeError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(f"cannot be made an array: {error}") from error
    items = cells.ravel().tolist()
    kinds = set(map(type, items))
    if not kinds <= _SCALARS:
        items = [_python_scalar(item) for item in items]
        kinds = set(map(type, items))
    return Operand(PYTHON, _natural_dtype(items, kinds), items, cells.shape)


def convert(operand: Operand, dtype: DType) -> NDArray[Any] | TensorRef:
    """The operand's value with this dtype. Raises InvalidTypeError if that would change it."""
    own, value = operand.dtype, operand.value
    if operand.firmness == PYTHON:
        if own is dtype or not value or (dtype.kind in _PYTHON_TARGETS[own.kind] and not dtype.is_object):
            return _from_items(value, dtype).reshape(operand.shape)
    elif own is dtype:
        return value  # type: ignore[no-any-return]
    elif operand.firmness == ARRAY and dtype.kind in _ARRAY_TARGETS.get(own.kind, ""):
        return _cast_exactly(value, dtype)
    raise InvalidTypeError(f"must be {dtype.name}, not {describe(operand)}")


def as_array(value: Any) -> tuple[Any, DType]:
    """A value as an array of the dtype that it has or suggests, and that dtype."""
    try:
        operand = as_operand(value)
        if operand.firmness == REFERENCE:
            raise InvalidTypeError("must have a value, which a TensorRef has not")
        return convert(operand, operand.dtype), operand.dtype
    except InvalidTypeError as error:
        raise InvalidTypeError(f"a tensor {error.reason}") from error


def describe(operand: Operand) -> str:
    if operand.firmness != PYTHON:
        return operand.dtype.name
    return brief(operand.value if operand.shape else operand.value[0])


def _is_symbolic(value: Any) -> bool:
    """Whether `value` names a tensor without holding one, as a TensorSpec or a graph's `tf.Tensor` does."""
    has_values = hasattr(value, "__array__") and (
        hasattr(value, "numpy") or not hasattr(value, "value_index")
    )
    return not has_values and is_dtype(getattr(value, "dtype", None)) and hasattr(value, "name")


def _first_leaf(value: Any) -> Any:
    for _ in range(_MAX_RANK):
        if not isinstance(value, list | tuple) or not value:
            break
        value = value[0]
    return value


def _array_operand(array: NDArray[Any]) -> Operand:
    try:
        dtype = to_dtype(dtypes.from_numpy(array.dtype))
    except InvalidTypeError:
        raise InvalidTypeError(f"must have a dtype that TensorFlow has, not {array.dtype}") from None
    if dtype.is_object:
        items = array.ravel().tolist()
        if items and all(type(item) is Variant for item in items):
            return Operand(ARRAY, dtypes.VARIANT, array)
        if not all(isinstance(item, str | bytes) for item in items):
            raise InvalidTypeError("must hold only str and bytes, being an array of objects")
        array = _from_items(items, dtype).reshape(array.shape)
    elif array.dtype is not dtype.numpy:  # another byte order, or the record of a quantized type
        array = array.astype(dtype.numpy, copy=False)
    return Operand(ARRAY, dtype, array)


def _python_scalar(item: Any) -> Any:
    item = python_scalar(item)
    if type(item) in _SCALARS:
        return item
    if isinstance(item, int | float):  # an enum member, say
        return +item
    if isinstance(item, str):
        return text_to_bytes(item)
    if is_dtype(item):
        raise InvalidTypeError(
            "must be a tensor, not a dtype; give one with no value as TensorRef(name, dtype)"
        )
    if isinstance(item, list | tuple) or hasattr(item, "shape"):
        raise InvalidTypeError("must be rectangular, but its rows differ in length")
    if type(item) is TensorRef:
        raise InvalidTypeError("must be one tensor, not a list with a TensorRef; join them with a Pack op")
    raise InvalidTypeError(f"must be an array, a TensorRef, numbers or strings, not {brief(item)}")


def _natural_dtype(items: list[Any], kinds: set[type]) -> DType:
    if str in kinds or bytes in kinds:
        if not kinds <= {str, bytes}:
            raise InvalidTypeError("must not mix strings and numbers")
        return dtypes.STRING
    if complex in kinds:
        return _COMPLEX128
    if float in kinds or not kinds:
        return _FLOAT32
    if int not in kinds:
        return _BOOL
    low, high = min(items), max(items)
    if low >= -(1 << 31) and high < 1 << 31:
        return _INT32
    return _UINT64 if low >= 0 and high >= 1 << 63 else _INT64


def _from_items(items: list[Any], dtype: DType) -> NDArray[Any]:
    import numpy as np

    if dtype.is_object:
        encoded = (text_to_bytes(item) if isinstance(item, str) else bytes(item) for item in items)
        return np.fromiter(encoded, object, len(items))
    if dtype.is_floating or dtype.is_complex:
        return _rounded(items, dtype)
    if items and not dtype.is_bool:
        _require_range(min(items), max(items), dtype)
    return np.array(items, dtype.numpy)


def _rounded(items: list[Any], dtype: DType) -> NDArray[Any]:
    """Floats may round to the nearest value, but not overflow or vanish. Integers must stay exact."""
    import numpy as np

    wide = complex if dtype.is_complex else float
    try:
        with np.errstate(all="ignore"):
            result = np.array(items, wide).astype(dtype.numpy)
    except OverflowError:
        raise _does_not_fit(max(items, key=abs), dtype) from None
    for given, kept in zip(items, result.astype(wide).tolist(), strict=True):
        if given != kept:
            is_rounded = type(given) is not int and abs((kept - given) / 2) < abs(given / 4)
            if not is_rounded and (given == given or kept == kept):  # NaN may stay NaN
                raise _does_not_fit(given, dtype)
    return result


def _cast_exactly(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    import numpy as np

    if dtype.kind in "iuq":
        values = array.astype(np.int8) if array.dtype.kind == "V" else array  # int4 and the like
        if values.size:
            _require_range(int(values.min()), int(values.max()), dtype)
        return values.astype(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = array.astype(complex if dtype.is_complex else float, copy=False)
        result = wide.astype(dtype.numpy)
        if not np.array_equal(result.astype(wide.dtype), wide, equal_nan=True):
            raise InvalidTypeError(
                f"must be {dtype.name}, and casting this {array.dtype} array would round it"
            )
    return result


def _require_range(low: int, high: int, dtype: DType) -> None:
    least, most = _range_of(dtype.array_name)
    if low < least or high > most:
        raise _does_not_fit(low if low < least else high, dtype)


@cache
def _range_of(name: str) -> tuple[int, int]:
    count = 1 << int(name.partition("int")[2])
    if name.startswith("u"):
        return 0, count - 1
    return -count // 2, count // 2 - 1


def _does_not_fit(value: Any, dtype: DType) -> InvalidTypeError:
    return InvalidTypeError(f"must be {dtype.name}, which cannot hold {brief(value)}")
