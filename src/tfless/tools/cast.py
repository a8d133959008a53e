"""Casting between float types without losing a value unnoticed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.derived import Bulk
from tfless.tensors.pieces import Array
from tfless.tools import rounding

# float8_e8m0fnu is only an exponent: it has no sign and no zero.
_TARGETS = [dtype for dtype in dtypes.ALL if dtype.is_floating and dtype != "float8_e8m0fnu"]
_SHORT_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64"}
_JOINED_BELOW = 1 << 15  # Copying a tensor of fewer values costs less than casting it alone.


def cast_target(value: object) -> DType:
    if isinstance(value, str):
        value = dtypes.BY_XLA_NAME.get(value) or _SHORT_NAMES.get(value, value)
    try:
        if (dtype := dtypes.as_dtype(value)) in _TARGETS:
            return dtype
    except InvalidTypeError:
        pass
    names = ", ".join(dtype.name for dtype in _TARGETS)
    raise InvalidArgumentError(
        f"cannot cast to {getattr(value, 'name', value)!r}. The float types are {names}."
    )


class BulkCast(Bulk):
    """Casts any number of tensors. `advice` ends the error for a value that does not fit."""

    def __init__(
        self, target: DType, path: str, advice: str = "Cast to a wider type, or leave it out with --exclude."
    ) -> None:
        self.target = target
        self._path = path
        self._advice = advice

    def compute(
        self, names: Sequence[str], read: Callable[[int], list[Array]], checks: PendingChecks
    ) -> list[Array]:
        arrays = read(0)
        groups = []
        small: dict[np.dtype[Any], list[int]] = defaultdict(list)
        for index, array in enumerate(arrays):
            if array.size < _JOINED_BELOW:
                small[array.dtype].append(index)
            else:
                groups.append([index])
        results: list[Any] = [None] * len(arrays)
        for group in (*groups, *small.values()):
            cast = self.together([names[at] for at in group], [arrays[at] for at in group], checks)
            for index, array in zip(group, cast, strict=True):
                results[index] = array
        return results

    def together(self, names: list[str], arrays: list[Array], checks: PendingChecks) -> list[Array]:
        """Cast arrays of one dtype as if they were one."""
        values = arrays[0].reshape(-1) if len(arrays) == 1 else np.concatenate(arrays, axis=None)
        ends = list(accumulate(array.size for array in arrays))
        result = np.empty(arrays[0].shape if len(arrays) == 1 else values.shape, self.target.numpy)
        flat = result.reshape(-1)
        for start in range(0, len(values), rounding.BLOCK):
            block = slice(start, start + rounding.BLOCK)
            try:
                flushed = _cast_block(values[block], self.target, flat[block])
            except _UnfitError as unfit:
                name = names[np.searchsorted(ends, start + unfit.position, "right")]
                raise InvalidArgumentError(f"{unfit}. {self._advice}", path=self._path, tensor=name) from None
            if len(flushed):
                counts = np.bincount(np.searchsorted(ends, start + flushed, "right"))
                for index in np.flatnonzero(counts):
                    checks.flushed[names[index]] += int(counts[index])
        if len(arrays) == 1:
            return [result]
        return [flat[end - it.size : end].reshape(it.shape) for it, end in zip(arrays, ends, strict=True)]


@dataclass
class Cast:
    """Casts one tensor."""

    target: DType
    path: str
    name: str

    def __call__(self, array: Array, checks: PendingChecks) -> Array:
        return BulkCast(self.target, self.path).together([self.name], [array], checks)[0]


class _UnfitError(Exception):
    def __init__(self, reason: str, position: Any) -> None:
        super().__init__(reason)
        self.position = int(position)


class _Limits(NamedTuple):
    largest: float
    vanishing: float  # The largest value that rounds to zero.
    keeps_nan: bool
    keeps_inf: bool


def _cast_block(values: Array, target: DType, out: Array) -> Array:
    """Fill `out`. Returns the positions of the values that became zero."""
    limits = _limits(target)
    with np.errstate(all="ignore"):
        wide = np.ascontiguousarray(values, np.float64 if values.itemsize > 4 else np.float32)
        sizes = np.abs(wide)
        is_ordinary = float(sizes.max()) <= limits.largest  # Not so for a NaN.
        if not is_ordinary:
            _require_fit(sizes, target)
        flushed = np.empty(0, np.intp)
        if not float(sizes.min()) > limits.vanishing:
            flushed = np.flatnonzero((sizes <= limits.vanishing) & (sizes > 0))
        if is_ordinary and wide.itemsize == 4 and target.name in rounding.BY_TARGET:
            rounded = rounding.BY_TARGET[target.name](wide.view(np.uint32), sizes.view(np.uint32))
            np.copyto(out.view(np.uint16), rounded, "unsafe")
        else:
            np.copyto(out, wide, "unsafe")
    return flushed


def _require_fit(sizes: Array, target: DType) -> None:
    limits = _limits(target)
    if not limits.keeps_nan and np.isnan(sizes).any():
        raise _UnfitError(f"it has NaNs, which {target.name} cannot hold", np.isnan(sizes).argmax())
    if not limits.keeps_inf and np.isinf(sizes).any():
        raise _UnfitError(f"it has infinities, which {target.name} cannot hold", np.isinf(sizes).argmax())
    finite = np.where(np.isfinite(sizes), sizes, 0)
    peak = float(finite.max())
    if peak > limits.largest:
        reason = f"it has a value of size {peak:g}, and {target.name} reaches only {limits.largest:g}"
        raise _UnfitError(reason, finite.argmax())


@cache
def _limits(dtype: DType) -> _Limits:
    finfo: Any = np.finfo
    if dtype.is_ml_dtype:
        import ml_dtypes

        finfo = ml_dtypes.finfo
    info = finfo(dtype.numpy)
    nan, inf = np.array([math.nan, math.inf], np.float32).astype(dtype.numpy).astype(np.float32).tolist()
    return _Limits(float(info.max), float(info.smallest_subnormal) / 2, math.isnan(nan), math.isinf(inf))
