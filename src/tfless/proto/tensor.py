"""TensorProto to array and back.

A TensorProto holds its elements in one of two ways:

- `tensor_content`: their little-endian bytes in C order. For strings, variants and resources, a varint
  length for each element and then the elements.
- A repeated field that depends on the dtype (`VALUE_FIELDS`). If it has fewer values than the shape calls
  for, the last one repeats; if it has none, every element is zero.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import DataLossError, InvalidTypeError, ResourceExhaustedError, UnimplementedError
from tfless.proto.schema import Message, adopt, message_class
from tfless.proto.variant import Variant
from tfless.proto.wire import bytes_header
from tfless.storage.source import BytesSource

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

# The most that repeating the last value may add to an array. A few bytes can claim any shape.
MAX_EXPANSION_BYTES = 1 << 30
# Protobuf cannot serialize or parse a longer message.
MAX_PROTO_BYTES = (1 << 31) - 1
MAX_RANK = 254  # TensorFlow's


class ValueField(NamedTuple):
    """A field of TensorProto that holds elements.

    `encoding` is how they lie on the wire: "raw" (packed, the same bytes as the array's), "varint" (packed;
    16-bit floats as their bit patterns) or "bytes" (a length-delimited field for each element).
    """

    name: str
    number: int
    encoding: str


_FIELD_OF = {
    "float32": ValueField("float_val", 5, "raw"),
    "float64": ValueField("double_val", 6, "raw"),
    "string": ValueField("string_val", 8, "bytes"),
    "complex64": ValueField("scomplex_val", 9, "raw"),
    "int64": ValueField("int64_val", 10, "varint"),
    "bool": ValueField("bool_val", 11, "varint"),
    "complex128": ValueField("dcomplex_val", 12, "raw"),
    "float16": ValueField("half_val", 13, "varint"),
    "bfloat16": ValueField("half_val", 13, "varint"),
    "resource": ValueField("resource_handle_val", 14, "bytes"),
    "variant": ValueField("variant_val", 15, "bytes"),
    "uint32": ValueField("uint32_val", 16, "varint"),
    "uint64": ValueField("uint64_val", 17, "varint"),
}
_SMALL_INTS = ValueField("int_val", 7, "varint")
_SMALL_FLOATS = ValueField("float8_val", 18, "raw")

VALUE_FIELDS = {
    dtype: _FIELD_OF.get(dtype.name, _SMALL_FLOATS if dtype.is_floating else _SMALL_INTS)
    for dtype in dtypes.ALL
    if dtype.enum
}

# `tf.make_tensor_proto` never puts these in tensor_content, so neither do we.
_NEVER_CONTENT = {"bool", "uint16", "complex64", "complex128", "int4", "uint4", "int2", "uint2"}


def dtype_and_shape(tensor: Message) -> tuple[DType, tuple[int, ...]]:
    """What a TensorProto holds, without decoding it."""
    dtype = dtypes.BY_ENUM.get(tensor.dtype)
    if not tensor.dtype:
        raise DataLossError("the tensor has no dtype")
    if dtype is None:
        raise UnimplementedError(f"DataType {tensor.dtype} is unknown; a newer tfless may read it")
    shape = tuple([dim.size for dim in tensor.tensor_shape.dim])
    if len(shape) > MAX_RANK:
        raise DataLossError(f"the tensor has {len(shape):,} dimensions, and TensorFlow allows {MAX_RANK}")
    if shape and min(shape) < 0:
        raise DataLossError(f"the tensor's shape {list(shape)} has a negative dimension")
    return dtype.base_dtype, shape


def to_array(tensor: object, *, max_expansion: int = MAX_EXPANSION_BYTES) -> NDArray[Any]:
    """The value of a TensorProto (ours, TensorFlow's or serialized) as a new, writable array.

    Quantized types come as their plain integers. Strings, resources (serialized ResourceHandleProtos) and
    variants are object arrays of bytes, bytes and `Variant`.
    """
    proto = adopt("tensor", "TensorProto", tensor)
    dtype, shape = dtype_and_shape(proto)
    count = math.prod(shape)
    if count >> 63:
        raise ResourceExhaustedError("the tensor's shape has more elements than the limit of 2**63")
    values = stored_values(proto, dtype, count)
    if len(values) != count:
        values = _repeat_last(values, dtype, count, max_expansion)
    try:
        return values.reshape(shape)
    except ValueError as error:
        raise UnimplementedError(f"NumPy cannot hold a tensor of this shape: {error}") from error


def stored_values(proto: Message, dtype: DType, count: int) -> NDArray[Any]:
    """The flat values of a TensorProto of `count` elements, before the last is repeated."""
    if content := proto.tensor_content:
        return _decode_content(content, dtype, count)
    values = _decode_field(proto, dtype)
    if len(values) > count > 0:
        raise DataLossError(f"{len(values):,} values are stored for a shape that holds {count:,}")
    return values if count else values[:0]  # tf.zeros([0]) stores its one zero beside an empty shape.


def from_array(array: ArrayLike, dtype: object = None) -> Message:
    """The TensorProto that `tf.make_tensor_proto` gives for an array.

    Values are never cast. `dtype` says what the array cannot: that its int8 are qint8, for one.
    """
    import numpy as np

    values = np.asarray(array)
    stored = _stored_dtype(values, dtype)
    proto = message_class("tensor", "TensorProto")(dtype=stored.as_datatype_enum)
    proto.tensor_shape.SetInParent()
    for size in values.shape:
        proto.tensor_shape.dim.add(size=size)
    if stored.is_object:
        _encode_objects(proto, stored, values.ravel().tolist())
        return proto
    _require_fit(values.nbytes)
    values = values.astype(values.dtype.newbyteorder("<"), copy=False)
    if values.size > 1 and stored.name not in _NEVER_CONTENT:
        proto.tensor_content = values.tobytes()
    elif values.size:
        _encode_field(proto, stored, values.ravel().view(stored.numpy))
    return proto


def _decode_content(content: bytes, dtype: DType, count: int) -> NDArray[Any]:
    import numpy as np

    if dtype.is_object:
        return _objects(_split_content(content, count), dtype)
    if len(content) != count * dtype.size:
        raise DataLossError(f"{len(content):,} bytes are stored for {count:,} {dtype.name} values")
    return np.frombuffer(content, np.uint8 if dtype.is_bool else dtype.numpy).astype(dtype.numpy)


def _split_content(content: bytes, count: int) -> list[bytes]:
    from itertools import accumulate, pairwise

    from tfless.proto.varints import iter_varints

    sizes: list[int] = []
    start = 0
    for batch, start in iter_varints(BytesSource(content), count):  # noqa: B007
        sizes += batch.tolist()
    if start + sum(sizes) != len(content):
        raise DataLossError(f"the lengths of the {count:,} elements do not add up to the bytes stored")
    return [content[begin:end] for begin, end in pairwise(accumulate(sizes, initial=start))]


def _decode_field(proto: Message, dtype: DType) -> NDArray[Any]:
    import numpy as np

    field = VALUE_FIELDS[dtype]
    values = getattr(proto, field.name)
    if dtype is dtypes.STRING:
        return _objects(values[:], dtype)
    if dtype.is_object:
        return _objects([value.SerializeToString() for value in values], dtype)
    if field is _SMALL_FLOATS:
        return np.frombuffer(values, dtype.numpy).copy()
    if field is _SMALL_INTS:
        return np.array(values, np.int32).astype(dtype.numpy, copy=False)
    if field.name == "half_val":
        return np.array(values, np.int32).astype(np.uint16).view(dtype.numpy)
    if dtype.is_complex:
        if len(values) % 2:
            raise DataLossError("a complex value has no imaginary part")
        return np.array(values, f"f{dtype.size // 2}").view(dtype.numpy)
    return np.array(values, dtype.numpy)


def _objects(elements: list[bytes], dtype: DType) -> NDArray[Any]:
    import numpy as np

    return np.fromiter(map(Variant, elements) if dtype is dtypes.VARIANT else elements, object, len(elements))


def _repeat_last(values: NDArray[Any], dtype: DType, count: int, max_expansion: int) -> NDArray[Any]:
    import numpy as np

    if (count - len(values)) * values.itemsize > max_expansion:
        raise ResourceExhaustedError(
            f"repeating the last of the {len(values):,} stored values to fill the shape would take more "
            f"than the limit of {max_expansion:,} bytes"
        )
    if not len(values) and dtype.is_object:
        values = _objects([b""], dtype)
    result = np.zeros(count, values.dtype)
    if len(values):
        result[: len(values)] = values
        result[len(values) :] = values[-1:]
    return result


def _stored_dtype(values: NDArray[Any], asked: object) -> DType:
    found = dtypes.from_numpy(values.dtype)
    if asked is None:
        holds_variants = found.is_object and values.size and type(values.flat[0]) is Variant
        return dtypes.VARIANT if holds_variants else found
    dtype = dtypes.as_dtype(asked).base_dtype
    if dtype.array_name != found.array_name:
        raise InvalidTypeError(f"the array holds {found.name}, not {dtype.name}; cast it first")
    return dtype


def _encode_field(proto: Message, dtype: DType, values: NDArray[Any]) -> None:
    from tfless.proto.varints import encode_varints

    field = VALUE_FIELDS[dtype]
    if field.encoding == "raw":
        packed = values.tobytes()
    elif field is _SMALL_INTS:
        packed = encode_varints(values.astype("i4"))
    else:
        packed = encode_varints(values.view("u2") if dtype.is_floating else values)
    _require_fit(len(packed))
    proto.MergeFromString(bytes_header(field.number, len(packed)) + packed)


def _encode_objects(proto: Message, dtype: DType, elements: list[Any]) -> None:
    kinds = (Variant,) if dtype is dtypes.VARIANT else (bytes, str)
    if wrong := [kind for kind in set(map(type, elements)) if not issubclass(kind, kinds)]:
        raise InvalidTypeError(f"a {dtype.name} tensor cannot hold a value of type {wrong[0].__name__}")
    if dtype is dtypes.VARIANT:
        proto.variant_val.extend(variant.to_proto() for variant in elements)
        return
    data = [text_to_bytes(element) if isinstance(element, str) else element for element in elements]
    _require_fit(sum(map(len, data)))
    if dtype is dtypes.STRING:
        proto.string_val.extend(data)
    else:
        proto.resource_handle_val.extend(adopt("tensor", "ResourceHandleProto", handle) for handle in data)


def text_to_bytes(text: str) -> bytes:
    """UTF-8, as TensorFlow stores a Python string."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidTypeError(f"{text[:40]!r} is not valid Unicode; give bytes instead") from error


def _require_fit(size: int) -> None:
    if size > MAX_PROTO_BYTES:
        raise ResourceExhaustedError(f"a TensorProto holds under 2 GiB, and this tensor takes {size:,} bytes")
