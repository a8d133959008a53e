"""Ranges, means, NaN counts and histograms, streamed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tfless.api import Openable, opened
from tfless.dtypes import DType
from tfless.tensors.checksums import PendingChecks, Progress
from tfless.tensors.chunks import local_mapper, plan_batches, run_batches
from tfless.tensors.file import Part, TensorFile
from tfless.tensors.pieces import Shape
from tfless.tensors.threads import Mapper
from tfless.tools.summary import Summary, merge, summarise


@dataclass(slots=True)
class TensorStats:
    """The figures and histogram are of the finite values (for complex numbers, of their magnitudes).

    They are None or empty if there are none, and for strings and variants.
    """

    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    size: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    zeros: int
    nans: int
    infs: int
    counts: list[int]
    edges: list[float]  # One more than `counts`; a bin holds its lower edge.


def stats(
    source: Openable,
    names: Iterable[str] | None = None,
    *,
    progress: Progress | None = None,
    mapper: Mapper | None = None,
    **options: Any,
) -> dict[str, TensorStats]:
    """Statistics of each tensor, or of those in `names`. `options` are those of `open`."""
    with opened(source, **options) as file:
        specs = file.specs() if names is None else {name: file.spec(name) for name in file.chosen(names)}
        batches = plan_batches([file], [name for name, spec in specs.items() if not spec.dtype.is_object])
        summaries: dict[str, Summary] = {}
        checks = PendingChecks()
        work = partial(_summarise_batch, file)
        for parts, found in run_batches(work, batches, checks, mapper or local_mapper(file), progress):
            for (name, _), summary in zip(parts, found, strict=True):
                summaries[name] = merge(summaries[name], summary) if name in summaries else summary
        checks.settle(mapper)
    report = {}
    for name, (dtype, shape, nbytes) in specs.items():
        it = summaries.get(name) or Summary()
        figures = it.min, it.max, it.mean, it.std, it.zeros, it.nans, it.infs, it.counts, it.edges
        report[name] = TensorStats(name, dtype, shape, nbytes, math.prod(shape), *figures)
    return report


def _summarise_batch(file: TensorFile, parts: list[Part], checks: PendingChecks) -> list[Summary]:
    return list(map(summarise, file.read(parts, checks)))
