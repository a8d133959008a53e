"""Casting between float types without losing a value unnoticed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tfless import dtypes
from tfless.dtypes import DType
from tfless.errors import InvalidArgumentError, InvalidTypeError
from tfless.tensors.checksums import PendingChecks
from tfless.tensors.pieces import Array

# float8_e8m0fnu is only an exponent: it has no sign and no zero.
_TARGETS = [dtype for dtype in dtypes.ALL if dtype.is_floating and dtype != "float8_e8m0fnu"]
_SHORT_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64"}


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


@dataclass
class Cast:
    target: DType
    path: str
    name: str

    def __call__(self, array: Array, checks: PendingChecks) -> Array:
        largest, vanishing, keeps_nan, keeps_inf = _limits(self.target)
        with np.errstate(all="ignore"):
            wide = array if array.itemsize > 2 else array.astype(np.float32)
            sizes = np.abs(wide).reshape(-1)
            peak = float(sizes.max(initial=0))
            if not math.isfinite(peak):
                if not keeps_nan and math.isnan(peak):
                    raise self._refuse("it has NaNs, which {} cannot hold")
                if not keeps_inf and np.isinf(sizes).any():
                    raise self._refuse("it has infinities, which {} cannot hold")
                peak = float(sizes[np.isfinite(sizes)].max(initial=0))
            if peak > largest:
                raise self._refuse(f"it has a value of size {peak:g}, and {{}} reaches only {largest:g}")
            tiny = np.count_nonzero(sizes <= vanishing)
            checks.flushed[self.name] += int(tiny and tiny - np.count_nonzero(sizes == 0))
            return wide.astype(self.target.numpy, order="C")

    def _refuse(self, reason: str) -> InvalidArgumentError:
        reason = reason.format(self.target.name) + ". Cast to a wider type, or leave it out with --exclude."
        return InvalidArgumentError(reason, path=self.path, tensor=self.name)


@cache
def _limits(dtype: DType) -> tuple[float, float, bool, bool]:
    """The largest value, the largest that rounds to zero, and whether NaN and Inf survive."""
    finfo: Any = np.finfo
    if dtype.is_ml_dtype:
        import ml_dtypes

        finfo = ml_dtypes.finfo
    info = finfo(dtype.numpy)
    nan, inf = np.array([math.nan, math.inf], np.float32).astype(dtype.numpy).astype(np.float32).tolist()
    return float(info.max), float(info.smallest_subnormal) / 2, math.isnan(nan), math.isinf(inf)
