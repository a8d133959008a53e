"""Python values to the arrays that an op takes as inputs."""

from __future__ import annotations

from typing import Any

from tfless import dtypes
from tfless.dtypes import DType


def as_array(value: Any) -> tuple[Any, DType]:
    import numpy as np

    array = np.asarray(value)
    return array, dtypes.from_numpy(array.dtype)
