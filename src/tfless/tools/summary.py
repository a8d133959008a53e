"""One-pass statistics that merge, so that a tensor can be summarised in any number of chunks.

A histogram's range is unknown until the end. So its bins are 2**exponent wide and start at multiples of
that: two such histograms merge exactly, by joining neighbouring bins until both have the same width.
"""

from __future__ import annotations

import math
import sys
import threading
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from tfless import dtypes
from tfless.tensors.pieces import Array

MAX_BINS = 64
_BLOCK = 1 << 18  # Elements at a time: their float64 copy stays in the processor's cache.


class _Workspace(threading.local):
    """Two blocks for temporary arrays. On Dask's workers, malloc faults in fresh pages for each new one."""

    def __init__(self) -> None:
        self._blocks = np.empty((2, _BLOCK), np.float64)

    def copy(self, values: Array, dtype: type[np.generic], block: int) -> Array:
        copy: Array = self._blocks[block].view(dtype)[: len(values)]
        copy[:] = values
        return copy


_workspace = _Workspace()


@dataclass(slots=True)
class Summary:
    """`min`, `max`, `mean`, `std` and the histogram are of the finite values, and None without any."""

    finite: int = 0
    nans: int = 0
    infs: int = 0
    zeros: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    counts: list[int] = field(default_factory=list)
    first_bin: int = 0
    exponent: int = 0

    @property
    def edges(self) -> list[float]:
        """One more than `counts`. A bin holds its lower edge."""
        bins = range(self.first_bin, self.first_bin + len(self.counts) + 1) if self.counts else ()
        width, largest = 2.0**self.exponent, sys.float_info.max
        return [max(-largest, min(index * width, largest)) for index in bins]


def summarise(array: Array) -> Summary:
    flat = array.reshape(-1)
    if len(flat) <= _BLOCK:
        return _summarise_block(flat)
    return reduce(merge, (_summarise_block(flat[at : at + _BLOCK]) for at in range(0, len(flat), _BLOCK)))


def merge(a: Summary, b: Summary) -> Summary:
    merged = Summary(a.finite + b.finite, a.nans + b.nans, a.infs + b.infs, a.zeros + b.zeros)
    parts = [part for part in (a, b) if part.finite]
    if not parts:
        return merged
    merged.min = min(part.min or 0 for part in parts)
    merged.max = max(part.max or 0 for part in parts)
    weights = [part.finite / merged.finite for part in parts]
    means = [part.mean or 0.0 for part in parts]
    merged.mean = means[0] if means[0] == means[-1] else weights[0] * means[0] + weights[1] * means[1]
    between = math.sqrt(weights[0] * weights[-1]) * (means[0] / 2 - means[-1] / 2) * 2
    within = (math.sqrt(weight) * (part.std or 0) for weight, part in zip(weights, parts, strict=True))
    merged.std = min(math.hypot(between, *within), sys.float_info.max)
    exponent = max(_exponent(merged.min, merged.max), *(part.exponent for part in parts))
    merged.exponent = exponent
    merged.first_bin = min(part.first_bin >> exponent - part.exponent for part in parts)
    last = max(part.first_bin + len(part.counts) - 1 >> exponent - part.exponent for part in parts)
    counts = merged.counts = [0] * (last - merged.first_bin + 1)
    for part in parts:
        shift, first = exponent - part.exponent, merged.first_bin
        for index, count in enumerate(part.counts, part.first_bin):
            counts[(index >> shift) - first] += count
    return merged


def widen(array: Array) -> Array:
    """The same values in a type that NumPy computes quickly with: ml_dtypes and float16 are slow."""
    dtype = dtypes.from_numpy(array.dtype)
    if dtype.is_floating:
        return array if dtype.size > 2 else array.astype(np.float32)
    return array.astype(np.int8) if dtype.is_ml_dtype or dtype.is_bool else array


def _exponent(low: float, high: float) -> int:
    """The narrowest bins that span the range, and that float64 can still tell apart and scale by."""
    for_range = (
        math.frexp((high / 2 - low / 2) / (MAX_BINS - 1))[1] + 1 if float(high) > float(low) else -1000
    )
    for_precision = math.frexp(max(abs(low), abs(high)))[1] - 50 if low or high else -1000
    return max(for_range, for_precision, 0 if isinstance(low, int) and isinstance(high, int) else -1000)


def _summarise_block(values: Array) -> Summary:
    summary = Summary()
    with np.errstate(all="ignore"):
        if values.dtype.kind == "c":
            values = np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
        values = widen(values)
        if not len(values):
            return summary
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            finite = values[np.isfinite(values)]
            summary = _summarise_block(finite)
            summary.nans = int(np.count_nonzero(np.isnan(values)))
            summary.infs = len(values) - len(finite) - summary.nans
            return summary
        summary.finite = len(values)
        summary.min, summary.max = low, high
        summary.zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
        exponent = summary.exponent = _exponent(low, high)
        # In units of one bin, where no sum or square can overflow. Scaling by a power of two is exact.
        scale = 2.0**-exponent
        is_narrow = values.dtype == np.float32 and abs(exponent) < 100
        scaled = _workspace.copy(values, np.float32 if is_narrow else np.float64, 0)
        scaled *= scale
        mean, variance = _moments(scaled) if low < high else (low * scale, 0)
        summary.mean, summary.std = mean / scale, math.sqrt(variance) / scale
        first = summary.first_bin = math.floor(low * scale)
        np.floor(scaled, out=scaled)
        scaled -= float(first)
        summary.counts = _count_bins(_workspace.copy(scaled, np.uint8, 1))
    return summary


def _moments(values: Array) -> tuple[float, float]:
    wide = _workspace.copy(values, np.float64, 1)
    mean = float(np.add.reduce(wide)) / len(wide)
    wide -= mean
    return mean, float(np.einsum("i,i", wide, wide)) / len(wide)


def _count_bins(bins: Array) -> list[int]:
    if len(bins) < _BLOCK or len(bins) % 2:
        return list(np.bincount(bins).tolist())
    # Two at a time halves the work of bincount, which is the slowest step and holds the GIL.
    both = _workspace.copy(bins.view(np.uint16), np.intp, 0)
    pairs = np.bincount(both, minlength=256 * MAX_BINS).reshape(MAX_BINS, 256)[:, :MAX_BINS]
    return list((pairs.sum(0) + pairs.sum(1))[: bins.max() + 1].tolist())
