"""Comparing two files tensor by tensor, streamed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial, reduce
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from tfless.api import Openable, opened
from tfless.errors import InvalidArgumentError
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.chunks import local_mapper, plan_batches, run_batches
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array, Spec
from tfless.tensors.read import byte_view
from tfless.tensors.threads import Mapper
from tfless.tools.summary import widen

Kind = Literal["added", "removed", "reshaped", "retyped", "changed"]
_BLOCK = 1 << 18  # Elements at a time, so that the temporary arrays stay in the processor's cache.


class Gap(NamedTuple):
    """How many values differ beyond the tolerance, and the largest differences among all of them."""

    count: int = 0  # type: ignore[assignment]
    absolute: float = 0
    relative: float = 0


@dataclass
class Difference:
    """`a` and `b` are the tensor's Spec in each file. The figures are None where not comparable."""

    name: str
    kind: Kind
    a: Spec | None
    b: Spec | None
    count: int | None = None
    max_abs: float | None = None  # An exact int for integer tensors; inf where only one side is NaN or Inf.
    max_rel: float | None = None


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    equal: int = 0  # How many tensors match.
    ignored: list[str] = field(default_factory=list)  # Bookkeeping that the other file's format cannot hold.

    @property
    def same(self) -> bool:
        return not self.differences


def diff(
    a: Openable,
    b: Openable,
    *,
    atol: float = 0,
    rtol: float = 0,
    ignore_dtype: bool = False,
    progress: Progress | None = None,
    mapper: Mapper | None = None,
    **options: Any,
) -> Comparison:
    """What differs between two files, of any formats.

    Values x and y match if |x - y| <= atol + rtol * max(|x|, |y|), which is also the base of the relative
    difference. NaN matches NaN. With no tolerance, 0.0 and -0.0 differ. `options` are those of `open`.
    """
    if not all(isinstance(limit, Real) and limit >= 0 for limit in (atol, rtol)):
        raise InvalidArgumentError("a tolerance is a number, zero or more.")
    with opened(a, **options) as left, opened(b, **options) as right:
        old, new = left.specs(), right.specs()
        comparable = [name for name, spec in old.items() if name in new and _are_comparable(spec, new[name])]
        gaps = dict.fromkeys(comparable, Gap())
        checks = PendingChecks()
        work = partial(_compare_batch, left, right, atol, rtol)
        batches = plan_batches([left, right], comparable)
        for parts, found in run_batches(work, batches, checks, mapper or local_mapper(left, right), progress):
            for (name, _), gap in zip(parts, found, strict=True):
                if gap is not _NO_GAP:
                    gaps[name] = _merge(gaps[name], gap)
        checks.settle(mapper)
        report = Comparison()
        for name in sorted(old.keys() | new.keys()):
            before, after, gap_found = old.get(name), new.get(name), gaps.get(name)
            kind = _kind(before, after, gap_found, ignore_dtype)
            holder, other = (left, right) if before else (right, left)
            if kind is None:
                report.equal += 1
            elif kind in ("added", "removed") and _cannot_travel(name, holder, other):
                report.ignored.append(name)
            elif gap_found is None or (before and before.dtype.is_object):
                report.differences.append(
                    Difference(name, kind, before, after, gap_found and gap_found.count)
                )
            else:
                report.differences.append(Difference(name, kind, before, after, *gap_found))
    return report


_NO_GAP = Gap()


def _are_comparable(a: Spec, b: Spec) -> bool:
    return a.shape == b.shape and (a.dtype is b.dtype or not (a.dtype.is_object or b.dtype.is_object))


def _cannot_travel(name: str, holder: TensorFile, other: TensorFile) -> bool:
    return (
        not other.holds_objects
        and holder.spec(name).dtype.is_object
        and holder.roles.of(name) == "bookkeeping"
    )


def _kind(a: Spec | None, b: Spec | None, gap: Gap | None, ignore_dtype: bool) -> Kind | None:
    if a is None or b is None:
        return "added" if a is None else "removed"
    if a.shape != b.shape:
        return "reshaped"
    if gap is None or (a.dtype is not b.dtype and not ignore_dtype):
        return "retyped"
    return "changed" if gap.count else None


def _merge(a: Gap, b: Gap) -> Gap:
    return Gap(a.count + b.count, max(a.absolute, b.absolute), max(a.relative, b.relative))


def _compare_batch(
    a: TensorFile, b: TensorFile, atol: float, rtol: float, parts: list[Part], checks: PendingChecks
) -> list[Gap]:
    with np.errstate(all="ignore"):
        return [
            _compare(x, y, atol, rtol)
            for x, y in zip(a.read(parts, checks), b.read(parts, checks), strict=True)
        ]


def _compare(a: Array, b: Array, atol: float, rtol: float) -> Gap:
    a, b = a.reshape(-1), b.reshape(-1)
    if a.dtype.hasobject:
        return Gap(int(np.count_nonzero(a != b)))
    if a.dtype == b.dtype and _same_bytes(a, b):
        return _NO_GAP
    blocks = ((widen(a[at : at + _BLOCK]), widen(b[at : at + _BLOCK])) for at in range(0, len(a), _BLOCK))
    return reduce(_merge, (_compare_block(x, y, atol, rtol) for x, y in blocks), _NO_GAP)


def _same_bytes(a: Array, b: Array) -> bool:
    if a.nbytes < 1 << 16:
        return a.tobytes() == b.tobytes()
    word = np.uint64 if a.nbytes % 8 == 0 else np.uint8
    x, y = (np.frombuffer(byte_view(np.ascontiguousarray(array)), word) for array in (a, b))
    return x[0] == y[0] and np.array_equal(x, y)


def _compare_block(a: Array, b: Array, atol: float, rtol: float) -> Gap:
    if a.dtype.kind in "iu" and a.dtype == b.dtype:
        # The larger minus the smaller is exact once it wraps into the unsigned type.
        gaps = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}")
        return _measure(gaps, np.maximum(np.abs(a.astype(float)), np.abs(b.astype(float))), atol, rtol)
    if a.dtype == b.dtype == np.float32:
        sizes = np.abs(a)
        np.maximum(sizes, np.abs(b), out=sizes)
        if sizes.max() < 1e38:  # No NaN, no Inf and no overflow: the usual case needs no widening.
            gaps = a - b
            gap = _measure(np.abs(gaps, out=gaps), sizes, atol, rtol)
            return (
                gap
                if atol or rtol
                else gap._replace(count=int(np.count_nonzero(a.view("u4") != b.view("u4"))))
            )
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    x, y = a.astype(wide), b.astype(wide)
    gaps, sizes = np.abs(x - y), np.maximum(np.abs(x), np.abs(y))
    largest = sizes.max()
    if not largest < 2.0**53 and wide is np.float64 and {a.dtype.kind, b.dtype.kind} != {"f"}:
        for index in np.flatnonzero((sizes >= 2.0**53) & np.isfinite(sizes)):  # Past float64's integers.
            gaps[index] = abs(int(a[index]) - int(b[index]))
    if not math.isfinite(largest):
        special = ~(np.isfinite(x) & np.isfinite(y))
        gaps[special] = np.where(
            _alike(x[special], y[special], lambda p, q: (p == q) | (p != p) & (q != q)), 0, np.inf
        )
        sizes[special] = 1
    gap = _measure(gaps, sizes, atol, rtol)
    if atol or rtol or gap.count == len(a):
        return gap
    signs = (gaps == 0) & ~_alike(x, y, lambda p, q: (p != 0) | (np.signbit(p) == np.signbit(q)))
    return gap._replace(count=gap.count + int(np.count_nonzero(signs)))


def _alike(x: Array, y: Array, test: Any) -> Array:
    """`test` of each pair, and of both parts for complex numbers."""
    alike: Array = test(x.real, y.real)
    return alike & test(x.imag, y.imag) if x.dtype.kind == "c" else alike


def _measure(gaps: Array, sizes: Array, atol: float, rtol: float) -> Gap:
    count = np.count_nonzero(gaps > atol + rtol * sizes if rtol else gaps > atol)
    return Gap(
        int(count), gaps.max().item(), float(np.fmax.reduce(np.divide(gaps, sizes, out=sizes), initial=0))
    )
