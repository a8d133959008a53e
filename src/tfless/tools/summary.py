"""One-pass statistics that merge, so that a tensor can be summarised in any number of chunks.

A histogram's range is unknown until the end. So its bins are 2**exponent wide and start at multiples of
that: two such histograms merge exactly, by joining neighbouring bins until both have the same width.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, reduce
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from tfless import dtypes
from tfless.tensors.pieces import Array

MAX_BINS = 64
_LEAST_EXPONENT = -1000
_DISTINCT_BITS = 50
_SMALL = 4096  # Elements.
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
        return list(_edges(self.first_bin, len(self.counts), self.exponent)) if self.counts else []


@lru_cache(maxsize=4096)
def _edges(first_bin: int, bins: int, exponent: int) -> tuple[float, ...]:
    width, largest = 2.0**exponent, sys.float_info.max
    edges = [index * width for index in range(first_bin, first_bin + bins + 1)]
    if math.isinf(edges[0]) or math.isinf(edges[-1]):
        return tuple(max(-largest, min(edge, largest)) for edge in edges)
    return tuple(edges)


def summarise_all(arrays: Sequence[Array]) -> list[Summary]:
    """Small tensors are taken together, as NumPy's fixed costs would be nearly all of their time."""
    small = [
        index for index, array in enumerate(arrays) if 0 < array.size <= _SMALL and _is_narrow(array.dtype)
    ]
    together = {}
    if len(small) > 1:
        together = dict(zip(small, _summarise_together([arrays[index] for index in small]), strict=True))
    return [together.get(index) or summarise(array) for index, array in enumerate(arrays)]


@cache
def _is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether these are floats that cannot overflow float64, however they are scaled and summed."""
    return dtypes.from_numpy(dtype).is_floating and dtype.itemsize <= 4


def _summarise_together(arrays: Sequence[Array]) -> list[Summary | None]:
    """As `_summarise_block` of each. None for one that has a NaN or an infinity."""
    sizes = np.array([array.size for array in arrays])
    starts = np.cumsum(sizes) - sizes
    with np.errstate(all="ignore"):
        values = np.concatenate(arrays, axis=None, dtype=np.float64, casting="unsafe")
        lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        is_finite = np.isfinite(lows) & np.isfinite(highs)
        if not is_finite.all():
            values[np.repeat(~is_finite, sizes)] = lows[~is_finite] = highs[~is_finite] = 0
        zeros = np.add.reduceat(values == 0, starts, dtype=np.intp)
        means = np.where(lows < highs, np.add.reduceat(values, starts) / sizes, lows)
        deviations = values - np.repeat(means, sizes)
        stds = np.sqrt(np.add.reduceat(deviations * deviations, starts) / sizes)
        exponents = _exponents(lows, highs)
        scales = np.ldexp(1.0, -exponents)
        firsts = np.floor(lows * scales).astype(np.int64)
        widths = np.floor(highs * scales).astype(np.int64) - firsts + 1
        offsets = np.cumsum(widths) - widths
        values *= np.repeat(scales, sizes)
        bins = np.floor(values, out=values).astype(np.int64)
        bins += np.repeat(offsets - firsts, sizes)
    counts = np.bincount(bins.astype(np.intp, copy=False)).tolist()
    histograms = [counts[start:end] for start, end in pairwise([*offsets.tolist(), len(counts)])]
    before = [column.tolist() for column in (zeros, lows, highs, means, stds)]
    no_nans, no_infs = repeat(0), repeat(0)
    summaries: list[Summary | None] = list(
        map(
            Summary,
            sizes.tolist(),
            no_nans,
            no_infs,
            *before,
            histograms,
            firsts.tolist(),
            exponents.tolist(),
        )
    )
    for index in np.flatnonzero(~is_finite):
        summaries[index] = None
    return summaries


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
    merged.min = min(part.min for part in parts if part.min is not None)
    merged.max = max(part.max for part in parts if part.max is not None)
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
    exponent = 0 if isinstance(low, int) and isinstance(high, int) else _LEAST_EXPONENT
    if float(high) > float(low):
        exponent = max(exponent, math.frexp((high / 2 - low / 2) / (MAX_BINS - 1))[1] + 1)
    if low or high:
        exponent = max(exponent, math.frexp(max(-low, high))[1] - _DISTINCT_BITS)
    return exponent


def _exponents(lows: Array, highs: Array) -> Array:
    """`_exponent` of many ranges of floats."""
    _, of_range = np.frexp((highs / 2 - lows / 2) / (MAX_BINS - 1))
    _, of_size = np.frexp(np.maximum(-lows, highs))
    spanning = np.where(highs > lows, of_range + 1, _LEAST_EXPONENT)
    distinct = np.where((lows != 0) | (highs != 0), of_size - _DISTINCT_BITS, _LEAST_EXPONENT)
    exponents: Array = np.maximum(spanning, distinct).astype(np.intc)
    return exponents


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
