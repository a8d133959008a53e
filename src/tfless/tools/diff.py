"""Comparing two files tensor by tensor, streamed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from tfless.api import Openable, opened
from tfless.errors import InvalidArgumentError
from tfless.formats.base import Options
from tfless.storage.paths import StorageOptions
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.chunks import local_mapper, plan_batches, run_batches
from tfless.tensors.derived import DerivedFile, borrowed
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Array, Spec
from tfless.tensors.quantization import with_scales
from tfless.tensors.read import byte_view
from tfless.tensors.threads import Mapper
from tfless.tools.naming import Naming, Patterns
from tfless.tools.pairing import Pair, pair_tensors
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
    ignored: list[str] = field(default_factory=list)  # What only one file has, because of its format.
    is_quantized: bool = False  # Whether stored integers and their scales were compared, not real values.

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
    names: Naming = "key",
    include: Patterns = (),
    exclude: Patterns = (),
    progress: Progress | None = None,
    mapper: Mapper | None = None,
    verify: bool = True,
    constants: bool = False,
    padding: bool = False,
    dequantize: bool = False,
    storage_options: StorageOptions = None,
) -> Comparison:
    """What differs between two files, of any formats.

    Values x and y match if |x - y| <= atol + rtol * max(|x|, |y|), which is also the base of the relative
    difference. NaN matches NaN. With no tolerance, 0.0 and -0.0 differ.

    `names` and the filters are those of `edit`, and the last five arguments those of `open`. Quantized
    tensors are compared as stored, and so are their scales, unless they are dequantized.
    """
    if not all(isinstance(limit, Real) and limit >= 0 for limit in (atol, rtol)):
        raise InvalidArgumentError("a tolerance is a number, zero or more.")
    options = Options(verify, constants, padding, dequantize)
    with opened(a, options, storage_options) as first, opened(b, options, storage_options) as second:
        left, right = with_scales(first), with_scales(second)
        pairs = pair_tensors(left, right, names, include, exclude)
        gaps = _measure_all(left, right, pairs, partial(_compare, atol=atol, rtol=rtol), progress, mapper)
        report = Comparison(is_quantized=left is not first or right is not second)
        for pair in pairs:
            _enter(report, left, right, pair, gaps.get(pair), ignore_dtype, names)
    return report


def _measure_all(
    a: TensorFile,
    b: TensorFile,
    pairs: Sequence[Pair],
    compare: Callable[[Array, Array], Gap],
    progress: Progress | None,
    mapper: Mapper | None,
) -> dict[Pair, Gap]:
    """The gap of each pair whose values can be compared."""
    old, new = a.specs(), b.specs()
    comparable = {}
    partners = {}
    for pair in pairs:
        if pair.a is not None and pair.b is not None and _are_comparable(old[pair.a], new[pair.b]):
            comparable[pair.a], partners[pair.a] = pair, pair.b
    if any(key != partner for key, partner in partners.items()):
        b = DerivedFile(b.path, {key: borrowed(b, partner) for key, partner in partners.items()})
    gaps = dict.fromkeys(comparable.values(), _NO_GAP)
    checks = PendingChecks()
    work = partial(_compare_batch, a, b, compare)
    batches = plan_batches([a, b], comparable)
    for parts, found in run_batches(work, batches, checks, mapper or local_mapper(a, b), progress):
        for (key, _), gap in zip(parts, found, strict=True):
            if gap is not _NO_GAP:
                gaps[comparable[key]] = _merge(gaps[comparable[key]], gap)
    checks.settle(mapper)
    return gaps


def _enter(
    report: Comparison,
    a: TensorFile,
    b: TensorFile,
    pair: Pair,
    gap: Gap | None,
    ignore_dtype: bool,
    naming: Naming,
) -> None:
    before = None if pair.a is None else a.spec(pair.a)
    after = None if pair.b is None else b.spec(pair.b)
    kind = _kind(before, after, gap, ignore_dtype)
    if kind is None:
        report.equal += 1
    elif (after is None and _cannot_travel(pair.a, a, b, naming)) or (
        before is None and _cannot_travel(pair.b, b, a, naming)
    ):
        report.ignored.append(pair.name)
    elif gap is None:
        report.differences.append(Difference(pair.name, kind, before, after))
    elif before is not None and before.dtype.is_object:
        report.differences.append(Difference(pair.name, kind, before, after, gap.count))
    else:
        report.differences.append(Difference(pair.name, kind, before, after, *gap))


_NO_GAP = Gap()


def _are_comparable(a: Spec, b: Spec) -> bool:
    return a.shape == b.shape and (a.dtype is b.dtype or not (a.dtype.is_object or b.dtype.is_object))


def _cannot_travel(key: str | None, holder: TensorFile, other: TensorFile, naming: Naming) -> bool:
    """Whether only one file has this tensor because of its format, and not because of the model."""
    if key is None:
        return False
    role = holder.roles.of(key)
    if role == "bookkeeping" and holder.spec(key).dtype.is_object and not other.holds_objects:
        return True
    # Each format keeps other counters and optimizer settings, under other names.
    return naming == "variable" and holder.format != other.format and role in ("bookkeeping", "optimizer")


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
    a: TensorFile,
    b: TensorFile,
    compare: Callable[[Array, Array], Gap],
    parts: list[Part],
    checks: PendingChecks,
) -> list[Gap]:
    with np.errstate(all="ignore"):
        return [compare(x, y) for x, y in zip(a.read(parts, checks), b.read(parts, checks), strict=True)]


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
            if atol or rtol:
                return gap
            return gap._replace(count=int(np.count_nonzero(a.view("u4") != b.view("u4"))))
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
