"""Values as XLA prints them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfless import dtypes
from tfless.tensors.pieces import require_printable
from tfless.xla.shape import Shape

# XLA tries this many digits first, and keeps them if they read back as the same number.
_SHORT_DIGITS = {"float32": 6, "float64": 15}
_BATCH = 1 << 16


def literal_text(shape: Shape, value: Any) -> str:
    """The text of `value`, which is as `Literal.to_numpy` returns it."""
    if shape.is_tuple:
        return "(\n" + ",\n".join(map(literal_text, shape.tuple_shapes, value)) + "\n)"
    if shape.is_token:
        return "token"
    require_printable(value.shape)
    head = shape.to_string(layout=False)
    if shape.is_dynamic:
        head += f"({','.join(map(str, value.shape))})"
    if value.dtype == bool and not value.ndim:
        return f"{head} {str(bool(value)).lower()}"
    flat = value.ravel()
    texts = (text for at in range(0, len(flat), _BATCH) for text in _element_texts(flat[at : at + _BATCH]))
    if value.ndim < 2:
        return f"{head} {{{', '.join(texts)}}}" if value.ndim else f"{head} {next(texts)}"
    return f"{head} {_block(texts, value.shape, 0, 0)}"


def _block(texts: Iterator[str], sizes: tuple[int, ...], axis: int, position: int) -> str:
    """The part of an array that is at `position` along the axis before `axis`."""
    size = sizes[axis]
    if axis == len(sizes) - 1:
        space = " " if size > 1 else ""
        return f"  {{{space}{', '.join(islice(texts, size))}{space}}}"
    opening = "\n"
    if axis and len(sizes) > 3:
        opening = f" /*i{axis - 1}={position}*/" + ("\n" if size else "")
    return "{" + opening + ",\n".join(_block(texts, sizes, axis + 1, at) for at in range(size)) + "\n}"


def _element_texts(flat: NDArray[Any]) -> list[str]:
    dtype = dtypes.from_numpy(flat.dtype)
    if dtype.is_complex:
        return list(map("({}, {})".format, _float_texts(flat.real), _float_texts(flat.imag)))
    if dtype.is_floating:
        return _float_texts(flat)
    return list(map(str, (flat.astype(np.int8) if dtype.is_bool or dtype.is_ml_dtype else flat).tolist()))


def _float_texts(flat: NDArray[Any]) -> list[str]:
    dtype = dtypes.from_numpy(flat.dtype)
    if dtype.is_ml_dtype:
        import ml_dtypes

        mantissa_bits = ml_dtypes.finfo(flat.dtype).nmant  # type: ignore[no-untyped-call]
    else:
        mantissa_bits = np.finfo(flat.dtype).nmant
    exact = f"%.{2 + int((mantissa_bits + 1) * math.log10(2))}g"
    with np.errstate(all="ignore"):
        wide = flat.astype(np.float64)
        numbers = wide.tolist()
        if dtype.name in _SHORT_DIGITS:
            texts = list(map(f"%.{_SHORT_DIGITS[dtype.name]}g".__mod__, numbers))
            for at in np.flatnonzero(np.array(list(map(float, texts)), flat.dtype) != flat).tolist():
                texts[at] = exact % numbers[at]
        else:
            texts = list(map(exact.__mod__, numbers))
    bits = flat.view(f"u{dtype.size}")
    for at in np.flatnonzero(np.isnan(wide)).tolist():
        texts[at] = _nan_text(int(bits[at]), dtype, mantissa_bits)
    return texts


def _nan_text(bits: int, dtype: dtypes.DType, mantissa_bits: int) -> str:
    # The "fn" types have one NaN, or one of each sign; the "fnu" type has no sign bit.
    is_negative = bits >> (8 * dtype.size - 1) and not dtype.name.endswith("fnu")
    sign = "-" if is_negative else ""
    payload = bits & (1 << mantissa_bits) - 1
    if "fn" in dtype.name or payload == 1 << mantissa_bits - 1:
        return f"{sign}nan"
    return f"{sign}nan({payload:#x})"
